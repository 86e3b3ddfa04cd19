"""The promise on a GPU: neither the device nor any drafter on it changes a token or a log-probability."""

import dataclasses

import numpy as np
import pytest
from support import gpu
from support.clock import where_drafting_pays
from support.engines import engine_of, load, visible
from support.family_models import FAMILY_CONFIGS, write_family
from support.head_checkpoints import KINDS, PICKLED, write_pair
from support.head_recording import PROMPT, TREE, assert_matches_reference, record_logits
from support.native import assert_same_bits, some_tokens
from support.tiny import write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.gpu import head_ops
from specrace.backends.gpu.gpu_backend import GpuBackend
from specrace.backends.native.disk_cache import wait_for_writes
from specrace.backends.native.native_backend import NativeBackend
from specrace.engine.api import core_of

PARAMS = SamplingParams(seed=3, temperature=1.2, max_tokens=24, ignore_eos=True, logprobs=2)
PROMPTS = [[5], some_tokens(9), some_tokens(300, seed=1), [3, 4, 5] * 12]
LONG = {"max_position_embeddings": 1024}


def on_gpu(*models, device=gpu.DEVICE, placement=None, **options):
    gpu.require_device(device.split(",")[-1])
    with gpu.trusting(placement=placement):
        engine = Engine(*models, device=device, threads=1, **options)
    assert isinstance(core_of(engine).target.backend, GpuBackend)
    return engine


def assert_as_plain_on_the_cpu(engine, target):
    with where_drafting_pays(engine):
        for params in PARAMS, dataclasses.replace(PARAMS, temperature=0):
            results, plain = engine.generate_many(PROMPTS, params), engine_of(load(target))
            assert list(map(visible, results)) == [visible(plain.generate(prompt, params)) for prompt in PROMPTS]
            assert sum(done.stats.drafted_tokens for done in results) > 10
            assert params.temperature == 0 or any(done.stats.accepted_tokens for done in results)


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_each_family_with_a_copy_of_itself_as_the_draft(tmp_path, name):
    path = write_family(tmp_path, name, "BF16", **({} if name == "phi3_longrope" else LONG))
    assert_as_plain_on_the_cpu(on_gpu(path, "self+lookup", tree="dynamic:9"), path)


@pytest.mark.parametrize("tree", ["auto", "chain:5", "batch:6"])
@pytest.mark.parametrize(
    ("draft_device", "kind"), [(None, GpuBackend), ("opencl:1", GpuBackend), ("cpu", NativeBackend)]
)
def test_a_draft_on_any_device(folders, draft_device, kind, tree):
    engine = on_gpu(folders["target"], folders["good"], draft_device=draft_device, tree=tree)
    assert isinstance(core_of(engine).models.draft_models[0], kind)
    assert_as_plain_on_the_cpu(engine, folders["target"])


@pytest.mark.parametrize("first_on_gpu", [0, 1, 2, 3])
def test_the_first_layers_as_the_draft(tmp_path, first_on_gpu):
    path = write_model(tmp_path, num_hidden_layers=4)
    assert_as_plain_on_the_cpu(on_gpu(path, "layers:2", tree="chain:3", placement=gpu.split(first_on_gpu)), path)


def pair(folder, kind):
    if kind in PICKLED:
        pytest.importorskip("torch")
    return write_pair(folder, kind)


def guesses(engine):
    text = [*PROMPT, *engine.generate(PROMPT, SamplingParams(temperature=0, max_tokens=19, ignore_eos=True)).token_ids]
    engine.clear_cache()
    return record_logits(engine, text, len(PROMPT))


@pytest.mark.parametrize("kind", KINDS)
def test_each_head_guesses_as_on_the_cpu_and_as_its_reference(tmp_path, kind):
    models, options = pair(tmp_path, kind), {"tree": TREE, "draft_weights": "stored"}
    engine = on_gpu(*models, **options)
    found, expected = guesses(engine), guesses(Engine(*models, device="cpu", threads=1, **options))
    assert found.keys() == expected.keys()
    assert_same_bits(np.array(list(found.values())), np.array(list(expected.values())))
    engine.clear_cache()
    assert_matches_reference(engine, kind, first_round=4)


@pytest.mark.parametrize(
    "kind", ["mtp_moe_gguf", "assistant_ordered", "eagle3_specforge", "dflash2", "dspark", "medusa", "pard"]
)
def test_each_kind_of_head_in_a_batch_beside_a_split_target(tmp_path, kind):
    target, draft = pair(tmp_path, kind)
    assert_as_plain_on_the_cpu(on_gpu(target, draft, tree="dynamic:12", placement=gpu.split(1)), target)


def test_a_head_stays_on_the_cpu_if_the_device_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(head_ops, "room_for_weights", lambda runtime: 0)
    monkeypatch.setattr(head_ops, "Layer", None)
    target, draft = pair(tmp_path, "eagle3_specforge")
    assert_as_plain_on_the_cpu(on_gpu(target, draft, tree="dynamic:12"), target)


def test_an_assistant_needs_the_caches_that_it_reads_on_its_own_device(tmp_path):
    target, draft = pair(tmp_path, "assistant_keys_as_values")
    last_layer = load(target).backend.num_layers - 1
    with pytest.raises(SpecraceError, match="not all on the target's last device"):
        on_gpu(target, draft, placement=gpu.split(last_layer))


@pytest.mark.parametrize("first_on_gpu", [0, 1])
@pytest.mark.parametrize("name", ["granite", "qwen3_5", "lfm2", "gemma3", "gemma4_e", "phi3_longrope"])
def test_a_prompt_comes_back_from_the_disk(tmp_path, name, first_on_gpu):
    path = write_family(tmp_path / "model", name, "BF16", **({} if name == "phi3_longrope" else LONG))
    expected, num_cached = visible(engine_of(load(path)).generate(PROMPTS[2], PARAMS)), []
    for _ in range(2):
        with on_gpu(path, "lookup", cache_dir=tmp_path / "cache", placement=gpu.split(first_on_gpu)) as engine:
            done = engine.generate(PROMPTS[2], PARAMS)
        wait_for_writes()
        assert visible(done) == expected
        num_cached.append(done.stats.cached_tokens)
    assert num_cached == [0, 256 if name in ("qwen3_5", "lfm2") else 288]
    on_cpu = engine_of(load(path), cache_dir=tmp_path / "cache").generate(PROMPTS[2], PARAMS)
    assert (visible(on_cpu), on_cpu.stats.cached_tokens) == (expected, 0)  # Its pages have another layout.


def test_a_receipt_from_the_cpu_verifies_on_the_gpu_and_back(tmp_path):
    target, draft = write_model(tmp_path / "target"), write_model(tmp_path / "draft", blur=0.1)
    params = SamplingParams(seed=1, max_tokens=300, ignore_eos=True, receipt=True)
    on_cpu, on_gpu = Engine(target, draft, device="cpu", threads=1), engine_of(gpu.load_model(target), model=target)
    receipt = on_cpu.generate_many(["a", "hello"], params)[1].receipt
    assert on_gpu.verify(receipt) and on_gpu.generate("hello", params).receipt == receipt
    receipt["token_ids"][250] ^= 1
    assert on_gpu.verify(receipt).index == 250
