"""The whole path that a GPU takes: sampling on the device, and compiled calls. On a CPU, we ask for it by force."""

import logging

import pytest
import torch
from support.families import random_prompt, tiny_model
from torch._dynamo.utils import counters

from specrace import Engine, SamplingParams
from specrace.backends.transformers import device_logits
from specrace.backends.transformers.compiled import CompiledTreeReader
from specrace.backends.transformers.device_logits import DeviceSampler

PROMPTS = [random_prompt(length, seed=length) for length in (3, 20, 250)]
SETTINGS = [
    SamplingParams(temperature=0, max_tokens=16),
    SamplingParams(temperature=0.8, top_p=0.9, top_k=30, repetition_penalty=1.1, seed=1, max_tokens=16),
    SamplingParams(temperature=1.2, min_p=0.02, seed=2, max_tokens=16),
]


def outputs(engine):
    alone = [engine.generate(prompt, params) for prompt, params in zip(PROMPTS, SETTINGS, strict=True)]
    return [done.token_ids for done in alone + engine.generate_many(PROMPTS, SETTINGS)]


def sample_on_the_device(monkeypatch):
    monkeypatch.setattr(
        "specrace.backends.transformers.backend.sampler_for",
        lambda device, compile: DeviceSampler(device, compile=compile).logits,
    )


@pytest.fixture
def graphs(monkeypatch, device):
    """Each graph that is compiled. On a CPU they then run as traced, since generating C++ for them takes minutes."""
    compiled, real_compile = [], torch.compile

    def counting(function, mode=None, **options):
        def backend(graph, inputs):
            compiled.append(function.__name__)
            return graph if device == "cpu" else torch._TorchCompileInductorWrapper(mode, None, None)(graph, inputs)

        return real_compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", counting)
    counters.clear()
    return compiled


def test_no_row_of_logits_crosses_to_the_host(monkeypatch, device):
    expected, sizes = outputs(Engine(tiny_model("gemma3", vocab_size=2000), "none")), []
    sample_on_the_device(monkeypatch)
    download = device_logits._download
    monkeypatch.setattr(device_logits, "_download", lambda tensor: sizes.append(tensor.shape[-1]) or download(tensor))
    target, draft = (tiny_model("gemma3", vocab_size=2000, blur=blur).to(device) for blur in (0, 0.01))
    assert outputs(Engine(target, draft)) == expected
    assert 0 < max(sizes) < 30


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_each_model_is_one_graph_that_is_never_compiled_again(monkeypatch, graphs, device, family):
    expected = outputs(Engine(tiny_model(family), "none"))
    sample_on_the_device(monkeypatch)
    monkeypatch.setattr(CompiledTreeReader, "first_capacity", 100)  # so that the pool has to grow
    engine = Engine(
        tiny_model(family).to(device), tiny_model(family, blur=0.01).to(device), tree="dynamic:6", compile=True
    )
    assert graphs.count("_forward") == 2
    reader, row_counts = engine._pair.target.backend._reader, set()
    compiled = reader._compiled
    reader._compiled = lambda tokens, *rest: row_counts.add(tokens.shape[1]) or compiled(tokens, *rest)

    assert outputs(engine) == expected
    num_graphs = len(graphs)  # the sampler's passes are compiled on first use
    assert outputs(engine) == expected
    assert (len(graphs), graphs.count("_forward")) == (num_graphs, 2)
    assert not counters["graph_break"]
    assert {8, 32} <= row_counts <= {2, 8, 16, 32, 64}


def test_a_model_that_cannot_be_compiled_runs_as_it_is_and_says_so(graphs, caplog):
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits if logits.sum() < 1e30 else -logits)
    with caplog.at_level(logging.WARNING, "specrace"):
        engine = Engine(model, "lookup", compile=True)
    assert "without compiling it" in caplog.text
    assert outputs(engine) == outputs(Engine(model, "none"))
