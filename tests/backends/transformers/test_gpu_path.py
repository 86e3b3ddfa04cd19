"""The whole path that a GPU takes: sampling on the device, and compiled calls. On a CPU, we ask for it by force."""

import logging
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from support.families import greedy_tokens, random_prompt, tiny_model
from support.head_checkpoints import write_head
from support.head_configs import VOCAB_SIZE, WIDTH
from torch._dynamo.utils import counters

from specrace import Engine, SamplingParams
from specrace.backends.base import ForwardInput
from specrace.backends.transformers import device_logits
from specrace.backends.transformers.device_logits import DeviceSampler
from specrace.engine.api import core_of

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
        "specrace.backends.transformers.torch_backend.sampler_for",
        lambda device, compile: DeviceSampler(device, compile=compile).logits,
    )


@pytest.fixture
def compiler(monkeypatch, device):
    """Notes each program that is compiled, and each CUDA graph that torch would record for a model's program.

    torch records one for each shape of the inputs, and again if a tensor that was promised to stay has moved. On a CPU
    the programs run as traced, since generating C++ for them takes minutes.
    """
    notes, real_compile = SimpleNamespace(programs=[], graphs=Counter()), torch.compile

    def noting(function, mode=None, **options):
        def backend(graph, inputs):
            notes.programs.append(function.__name__)
            run = graph if device == "cpu" else torch._TorchCompileInductorWrapper(mode, None, None)(graph, inputs)

            def call(*values):
                if mode == "reduce-overhead":
                    notes.graphs[graph, *map(recorded_part, values)] += 1
                return run(*values)

            return call

        return real_compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", noting)
    counters.clear()
    return notes


def recorded_part(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.shape, value.data_ptr() if hasattr(value, "_dynamo_static_input_type") else None


def test_no_row_of_logits_crosses_to_the_host(monkeypatch, device):
    expected, sizes = outputs(Engine(tiny_model("gemma3", vocab_size=2000), "none")), []
    sample_on_the_device(monkeypatch)
    download = device_logits._download
    monkeypatch.setattr(device_logits, "_download", lambda tensor: sizes.append(tensor.shape[-1]) or download(tensor))
    target, draft = (tiny_model("gemma3", vocab_size=2000, blur=blur).to(device) for blur in (0, 0.01))
    assert outputs(Engine(target, draft, tree="dynamic:6")) == expected
    assert 0 < max(sizes) < 30


def test_nothing_is_compiled_or_recorded_after_loading(monkeypatch, compiler, device):
    """The target has sliding layers. The draft has a wider vocabulary, which is cut to the target's."""
    target, draft = tiny_model("gemma3"), tiny_model("llama", vocab_size=70)
    expected = outputs(Engine(target, "none"))
    sample_on_the_device(monkeypatch)
    engine = Engine(target.to(device), draft.to(device), tree="fanout:3x2", compile=True)
    programs, graphs = list(compiler.programs), compiler.graphs.copy()
    assert programs.count("_logits") == 2 and min(graphs.values()) >= 2  # torch records on a shape's second call

    assert outputs(engine) == expected
    assert compiler.programs == programs and compiler.graphs.keys() == graphs.keys()
    assert len(compiler.graphs - graphs) >= 6  # of the graphs were replayed
    assert not counters["graph_break"]


def test_compiled_calls_stay_right_and_record_nothing_when_the_cache_outgrows_them(compiler, device):
    """Together, the prompts are longer than any graph, so requests take turns in the graphs' store."""
    model = tiny_model("llama", max_position_embeddings=4096).to(device)
    prompts = [random_prompt(2100, seed) for seed in range(4)]
    later = [prompts[0] + greedy_tokens(model, prompts[0], 12) + random_prompt(100), prompts[1][:300]]
    engine = Engine(model, tiny_model("llama", max_position_embeddings=4096).to(device), tree="chain:2", compile=True)
    programs, graphs = list(compiler.programs), compiler.graphs.copy()

    for batch, count in ((prompts[:1], 12), (later, 12), (prompts, 100)):
        dones = engine.generate_many(batch, SamplingParams(temperature=0, max_tokens=count))
        assert [done.token_ids for done in dones] == [greedy_tokens(model, prompt, count) for prompt in batch]
        assert all(done.stats.accepted_tokens for done in dones)
        assert batch is not later or dones[0].stats.cached_tokens > 2100  # with what compiled calls had computed
    assert compiler.programs == programs and compiler.graphs.keys() == graphs.keys()
    assert compiler.graphs.total() > graphs.total() + 100


def test_an_unforeseen_call_for_hidden_states_runs_uncompiled_between_compiled_ones(compiler, device):
    model, text = tiny_model("llama", num_hidden_layers=1).to(device), random_prompt(9)
    backend = core_of(Engine(model, "none", compile=True)).target.backend
    programs, num_replays, cache = list(compiler.programs), compiler.graphs.total(), backend.new_cache()
    _, tapped, last = [
        backend.forward([ForwardInput(cache, text[start : start + 3], range(start - 1, start + 2), [2])], taps=taps)[0]
        for start, taps in ((0, []), (3, [1]), (6, []))
    ]
    assert (compiler.programs, compiler.graphs.total()) == (programs, num_replays + 2)
    with torch.no_grad():
        expected = model(torch.tensor([text], device=device), output_hidden_states=True)
    torch.testing.assert_close(tapped.hidden[:, 0], expected.hidden_states[1][0, 3:6], atol=1e-4, rtol=0)
    assert last.logits.row(0) == pytest.approx(expected.logits[0, -1].cpu().numpy(), abs=1e-4)


def test_a_target_stays_compiled_for_a_head(tmp_path, monkeypatch, compiler, device):
    """Medusa's guesses follow from the target's last hidden state alone."""
    monkeypatch.setattr("specrace.backends.transformers.compiled._COLUMN_COUNTS", (256,))
    model = tiny_model("llama", num_hidden_layers=1, vocab_size=VOCAB_SIZE, hidden_size=WIDTH).to(device)
    head, params = write_head(tmp_path, "medusa"), SamplingParams(temperature=0, max_tokens=8, trace=True)
    expected = Engine(model, head, tree="fanout:3x2").generate(PROMPTS[1], params)
    engine = Engine(model, head, tree="fanout:3x2", compile=True)
    programs, graphs = list(compiler.programs), compiler.graphs.copy()
    done = engine.generate(PROMPTS[1], params)
    assert [each.tokens for each in done.trace] == [each.tokens for each in expected.trace]
    assert done.token_ids == expected.token_ids
    assert compiler.programs == programs and compiler.graphs.keys() == graphs.keys()
    assert compiler.graphs.total() == graphs.total() + 1 + done.stats.target_calls


def test_a_model_that_cannot_be_compiled_runs_as_it_is_and_says_so(compiler, caplog):
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits if logits.sum() < 1e30 else -logits)
    with caplog.at_level(logging.WARNING, "specrace"):
        engine = Engine(model, "lookup", tree="dynamic:6", compile=True)
    assert "without compiling it" in caplog.text and "Data-dependent branching" in caplog.text
    assert outputs(engine) == outputs(Engine(model, "none"))


def test_without_a_working_compiler_the_model_and_the_sampler_run_as_they_are_and_say_why(monkeypatch, caplog):
    def broken(graph, inputs):
        raise RuntimeError("Triton is not installed")

    model, real_compile = tiny_model("llama", num_hidden_layers=1), torch.compile
    expected = outputs(Engine(model, "none"))
    sample_on_the_device(monkeypatch)
    monkeypatch.setattr(
        torch, "compile", lambda function, mode=None, **rest: real_compile(function, backend=broken, **rest)
    )
    with caplog.at_level(logging.WARNING, "specrace"):
        engine = Engine(model, "lookup", tree="dynamic:6", compile=True)
    assert caplog.messages == [
        "Running LlamaForCausalLM without compiling it: RuntimeError: Triton is not installed",
        "Sampling without compiling: RuntimeError: Triton is not installed",
    ]
    assert outputs(engine) == expected
