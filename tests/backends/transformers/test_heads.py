"""Draft heads on the transformers back end. A mistake in a head costs only speed, so its logits are checked too."""

import dataclasses
import functools
import itertools
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.families import random_prompt
from support.family_models import write_family
from support.head_checkpoints import KINDS, write_head, write_pair
from support.head_recording import TREE, assert_matches_reference
from support.tiny import write_tokenizer

from specrace import SamplingParams, SpecraceError
from specrace.backends.base import ForwardInput
from specrace.backends.transformers import torch_backend
from specrace.backends.transformers.device_logits import DeviceSampler
from specrace.backends.transformers.head_ops import Attention, LayerWeights, TorchHeadOps
from specrace.config import EngineConfig
from specrace.engine.api import core_of, engine_over
from specrace.engine.core import EngineCore
from specrace.engine.loading import load_models
from specrace.engine.scheduler import Scheduler
from specrace.errors import OutOfMemoryError
from specrace.speculation.speculative_config import LoadedModels

SUPPORTED = [name for name, kind in KINDS.items() if kind.method != "assistant" and "gguf" not in name]
SUPPORTED += ["eagle3_speculators_gguf", "dflash2_sliding_gguf"]
TRAINED = Path(__file__).parents[2] / "speculation/heads/trained"
EXPECTED = json.loads((TRAINED / "expected.json").read_text())
SAMPLED = SamplingParams(seed=3, temperature=1.5, max_tokens=12, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, max_tokens=33, ignore_eos=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """This is the trained target, with a tokenizer."""
    write_tokenizer(folder := shutil.copytree(TRAINED / "target", tmp_path_factory.mktemp("trained") / "target"))
    return folder


def load(target, draft, device="cpu", **options):
    options |= {"backend": "transformers", "device": device, "threads": 1}
    return EngineCore.load(EngineConfig(model=target, draft=draft, **options)).models


@pytest.fixture(scope="module")
def models_of(tmp_path_factory):
    """Return a function that gives a kind's models, which sample as on a GPU. Heads for one target share it."""

    @functools.cache
    def load_heads(target_name, device):
        folder, names = (
            tmp_path_factory.mktemp("pairs"),
            [name for name in SUPPORTED if KINDS[name].target == target_name],
        )
        target, first = write_pair(folder, names[0])
        drafts = [first, *(str(write_head(folder / name, name)) for name in names[1:])]
        config = EngineConfig(model=target, backend="transformers", device=device, threads=1)
        with mock.patch.object(
            torch_backend, "sampler_for", lambda on, compile: DeviceSampler(on, compile=False).logits
        ):
            return dict(zip(names, load_models(config, drafts), strict=True))

    return lambda kind, device="cpu": load_heads(KINDS[kind].target, device)[kind]


def engine_with(models, **options):
    return engine_over(EngineCore(models, EngineConfig(**options)))


def record_roots(engine):
    """Return a dict that fills with the draft's logits after each text that was the root of a round."""
    source, recorded = core_of(engine)._drafter._models[0], {}
    expand = source.expand

    def recording(frontiers):
        results = expand(frontiers)
        for frontier, logits in zip(frontiers, results, strict=True):
            if frontier.nodes[0] == 0:
                recorded[frontier.text] = logits.row(source.rows(frontier)[0]).copy()
        return results

    source.expand = recording
    return recorded


def fresh_logits(models, text):
    recorded = record_roots(engine := engine_with(models, tree="chain:1"))
    engine.generate(text[:-1], dataclasses.replace(GREEDY, max_tokens=3, logit_bias={text[-1]: 100}))
    return recorded[text]


def tokens_per_call(dones):
    return sum(each.stats.new_tokens - 1 for each in dones) / sum(each.stats.target_calls for each in dones)


def plain(models, prompts, params):
    return [done.token_ids for done in engine_with(LoadedModels(models.target)).generate_many(prompts, params)]


@pytest.mark.parametrize("kind", SUPPORTED)
def test_draft_logits_equal_the_reference_implementations(models_of, monkeypatch, kind, device):
    models = models_of(kind, device)
    monkeypatch.setattr(models.target.backend, "draft_support", "trees")  # Qwen3.5 then takes a call per branch.
    assert_matches_reference(engine_with(models, tree=TREE), kind)


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash"])
def test_trained_heads_are_accepted_as_often_as_by_their_own_code(trained, head, device):
    models = load(trained, "mtp" if head == "mtp" else TRAINED / head, device, dtype="float32")
    dones = engine_with(models, tree="chain:3").generate_many(EXPECTED["prompts"], GREEDY)
    assert [done.token_ids for done in dones] == EXPECTED["replies"]
    assert tokens_per_call(dones) == pytest.approx(EXPECTED["tokens_per_call"][head], rel=0.02)


@pytest.mark.parametrize(("head", "dtype"), [("mtp", "bfloat16"), ("eagle3", "float16")])
def test_trained_heads_guess_well_in_16_bits(trained, monkeypatch, head, dtype, device):
    monkeypatch.setattr("specrace.backends.transformers.kernels.torch_lacks_bf16", lambda: True)
    models = load(trained, "mtp" if head == "mtp" else TRAINED / head, device, dtype=dtype)
    assert tokens_per_call(engine_with(models, tree="chain:3").generate_many(EXPECTED["prompts"][:2], GREEDY)) > 2.5


@pytest.mark.parametrize("kind", ["mtp_moe", "eagle3_speculators_norm_output", "dflash_sliding", "dflash2", "medusa"])
def test_batches_reuse_and_preemption_change_neither_text_nor_guess(models_of, monkeypatch, kind, device):
    """The longer batches are split into several calls."""
    models = models_of(kind, device)
    monkeypatch.setattr("specrace.backends.transformers.trees._MAX_COLUMNS", 70)
    prompts = [random_prompt(length, seed=length) for length in (1, 27, 28)]
    settings = [SAMPLED, dataclasses.replace(GREEDY, max_tokens=12), SAMPLED]
    expected = plain(models, prompts, settings)
    recorded = record_roots(engine := engine_with(models, tree="dynamic:6"))
    scheduler, steps = core_of(engine).scheduler, itertools.count()

    def schedule():
        if next(steps) == 3:
            scheduler._preempt(scheduler.running[-1])
        return Scheduler.schedule(scheduler)

    scheduler.schedule = schedule
    dones = engine.generate_many(prompts, settings)
    assert next(steps) > 3 and [done.token_ids for done in dones] == expected
    assert sum(done.stats.drafted_tokens for done in dones) > 10

    follow_up = [*prompts[2], *expected[2], 7, 8]
    done = engine.generate(follow_up, params := dataclasses.replace(SAMPLED, max_tokens=4))
    assert [done.token_ids] == plain(models, [follow_up], params) and done.stats.cached_tokens > 30
    for text in list(recorded)[-1 :: -(len(recorded) // 3)]:
        np.testing.assert_allclose(recorded[text], fresh_logits(models, text), rtol=0, atol=2e-3)


def test_a_head_keeps_to_its_own_modes(models_of):
    """Keys that were cached in inference mode could not be written outside it, and autocast would change their type."""
    models, prompt = models_of("eagle3_specforge"), random_prompt(300)
    engine = engine_with(models, tree="chain:2")
    recorded = record_roots(engine)
    with torch.inference_mode(), torch.autocast("cpu"):
        engine.generate_many([prompt, prompt[::-1]], dataclasses.replace(GREEDY, max_tokens=3))  # The pool grows.
    text, logits = recorded.popitem()
    np.testing.assert_allclose(logits, fresh_logits(models, text), rtol=0, atol=1e-4)


def test_a_few_rows_among_many_experts_get_the_native_logits(tmp_path, device):
    target, text = write_family(tmp_path, "qwen3_5_moe", num_experts=16), tuple(random_prompt(9))
    native = EngineCore.load(EngineConfig(model=target, draft="mtp", draft_weights="stored", threads=1)).models
    ours = fresh_logits(load(target, "mtp", device), text)
    np.testing.assert_allclose(ours, fresh_logits(native, text), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", ["mtp_moe", "dflash_sliding"])
def test_the_layers_never_read_from_their_device(tmp_path, monkeypatch, kind):
    """Tensors on "meta" have no values to read, and refuse to mix with those of the host."""
    layers, arguments = TorchHeadOps.layers, []
    monkeypatch.setattr(TorchHeadOps, "layers", lambda *given: arguments.extend(given) or layers(*given))
    load(*write_pair(tmp_path, kind))
    ops, spec, tensors = arguments
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It does not know that device.
    ops.like = ops.like.to("meta")
    on_meta = layers(ops, spec, tensors)
    on_meta.store([ForwardInput(cache := on_meta.new_cache(), [0], [-1], [])], ops.like.new_empty(1, spec.hidden_size))
    block = ForwardInput(cache, [0] * 9, range(9), [1, 8])
    assert on_meta.run([block], ops.like.new_empty(9, spec.hidden_size)).shape == (2, spec.hidden_size)


def test_running_out_of_memory_in_a_head_is_named_and_loses_nothing(models_of, monkeypatch):
    models, prompt = models_of("eagle3_specforge"), random_prompt(9)
    stream = (engine := engine_with(models, tree="chain:2")).stream(prompt, SAMPLED)
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="out of memory"):
        patch.setattr(Attention, "attend", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        list(stream)
    assert [engine.generate(prompt, SAMPLED).token_ids] == plain(models, [prompt], SAMPLED)


def test_auto_takes_the_mtp_head_if_it_fits_in_memory(trained, monkeypatch, caplog):
    assert load(trained, "auto").draft_name == "mtp"
    monkeypatch.setattr(LayerWeights, "linear", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert load(trained, "auto").draft_name == "lookup"
    assert "the MTP head cannot draft: the device is out of memory" in caplog.text


def test_gemmas_assistant_is_refused(tmp_path):
    with pytest.raises(SpecraceError, match="needs a Gemma 4 on the native or the gpu back end"):
        load(*write_pair(tmp_path, "assistant_keys_as_values"))
