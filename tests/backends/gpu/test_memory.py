"""Where a model's parts go for the memory that is free, and what happens when a device runs out of it."""

import gc
import json
import logging
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import gpu
from support.engines import engine_of, load, visible
from support.family_models import write_family
from support.native import assert_same_bits, score, score_text, some_tokens
from support.tiny import write_model

from specrace import Engine, SamplingParams
from specrace._native import Format
from specrace.backends.gpu import placement
from specrace.backends.gpu.runtime import DeviceInfo
from specrace.backends.loader import WORKING_BYTES, LoadConfig, PendingModel
from specrace.backends.native.weights import choose_formats, matrix_bytes
from specrace.backends.resources import HOST
from specrace.engine.api import core_of
from specrace.errors import OutOfMemoryError
from specrace.models.families import read_spec
from specrace.models.spec import matrix_sizes

PUBLISHED = Path(__file__).parents[2] / "models/published"
PARAMS = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=1)
DENSE, WITH_EXPERTS = "ibm-granite--granite-3.3-8b-instruct", "Qwen--Qwen3-30B-A3B"


def planned(name, *free_gb, max_buffer_gb=4, max_model_len=None):
    """Return the spec of a published model, and its placement in Q4_K on devices with this much free memory."""
    spec = read_spec(json.loads((PUBLISHED / f"{name}.json").read_text()), name, "config.json", None)
    formats = choose_formats(dict.fromkeys(matrix_sizes(spec), Format.q4_k), "stored")
    runtimes = [
        SimpleNamespace(
            info=DeviceInfo(f"cuda:{index}", "Card", "", True, 0, int(max_buffer_gb * 1e9), 256),
            free_bytes=lambda gb=gb: int(gb * 1e9),
        )
        for index, gb in enumerate(free_gb)
    ]
    found = placement.plan(spec, formats, runtimes, max_model_len)
    for stage in found.stages:
        on_device = [size for place, size in matrix_bytes(spec, formats).items() if place.layer in stage.layers]
        assert stage.weight_bytes >= sum(on_device) or found.host_experts
        assert stage.weight_bytes + stage.spare_bytes + WORKING_BYTES <= stage.runtime.free_bytes()
    layers = [index for stage in found.stages for index in stage.layers]
    assert layers == list(range(len(spec.layers) - len(layers), len(spec.layers)))
    return spec, found


@pytest.mark.parametrize(
    ("name", "free_gb", "description"),
    [
        (DENSE, [24, 24], "40 layers on cuda:0 (Card)"),
        (DENSE, [4, 24], "21 layers on cuda:1 (Card), 19 layers on cuda:0 (Card)"),
        (DENSE, [4, 2], "12 layers on the CPU, 9 layers on cuda:1 (Card), 19 layers on cuda:0 (Card)"),
        (DENSE, [0.3, 24], "40 layers on cuda:1 (Card)"),
        (DENSE, [0.3], "40 layers on the CPU"),
        (WITH_EXPERTS, [24], "48 layers on cuda:0 (Card)"),
        (WITH_EXPERTS, [8], "48 layers on cuda:0 (Card), the experts of 33 of them on the CPU"),
    ],
)
def test_layers_go_where_there_is_room(name, free_gb, description):
    """A dense layer takes 115 MB and twice 34 MB for its cache. The work takes 210 MB, and the output 166 MB."""
    spec, found = planned(name, *free_gb)
    assert found.describe(len(spec.layers)) == description


def test_a_longer_context_leaves_fewer_layers_on_the_device():
    counts = [len(planned(DENSE, 6, max_model_len=length)[1].stages[0].layers) for length in (1024, None, 32768)]
    assert counts[0] == 40 > counts[1] > counts[2] > 0


def test_what_exceeds_a_device_s_largest_buffer_stays_on_the_cpu():
    _, found = planned(WITH_EXPERTS, 24, max_buffer_gb=0.1)
    assert (len(found.stages[0].layers), len(found.host_experts), found.has_host_output) == (48, 48, True)


def test_layers_that_share_keys_stay_together():
    firsts = {
        stage.layers.start for gb in range(3, 20) for stage in planned("google--gemma-4-E2B-it", gb / 10)[1].stages
    }
    assert 0 in firsts and len(firsts) > 1 and max(firsts) <= 13  # Its layers from 15 on read layers 13 and 14.


def test_a_model_is_split_by_the_free_memory_and_says_so(tmp_path, monkeypatch, caplog):
    path, runtimes = write_model(tmp_path, num_hidden_layers=6), [gpu.require_device(f"opencl:{n}") for n in (0, 1)]
    monkeypatch.setattr(placement, "room_for_weights", lambda runtime: 900_000)
    with gpu.trusting(), caplog.at_level(logging.INFO, "specrace"):
        engine = Engine(path, "lookup", device="opencl:0,opencl:1", threads=1)
    assert [len(stack.layers) for stack in core_of(engine).target.backend.stages.stacks] == [3, 2]
    assert (
        f"with 1 layer on the CPU, 3 layers on opencl:1 ({runtimes[1].info.label}), 2 layers on opencl:0" in caplog.text
    )
    assert visible(engine.generate("hello", PARAMS)) == visible(engine_of(load(path)).generate("hello", PARAMS))


def test_a_later_model_leaves_the_room_for_an_earlier_one_s_cache(tmp_path, monkeypatch):
    runtime = gpu.require_device()
    monkeypatch.setattr(runtime, "free_bytes", lambda: 10**9)
    gc.collect()
    before, backend = placement.room_for_weights(runtime), gpu.load(write_model(tmp_path))
    assert before - placement.room_for_weights(runtime) >= 2 * backend.max_positions * backend.cache_size.per_token
    del backend
    assert placement.room_for_weights(runtime) == before


@pytest.mark.parametrize("name", ["granite", "qwen3_5", "lfm2", "gemma3"])
def test_running_out_of_memory_fails_only_the_request_that_needs_more(tmp_path, monkeypatch, name):
    path = write_family(tmp_path, name, "BF16", max_position_embeddings=8192)
    engine, plain = engine_of(gpu.load_model(path), lookup=True), engine_of(load(path))
    engine.generate_many([some_tokens(70), some_tokens(30, seed=1)], PARAMS)
    runtime, allocate = gpu.require_device(), gpu.require_device().allocate

    def without_room_for_pages(num_bytes, is_zeroed=False):
        if is_zeroed:
            raise MemoryError
        return allocate(num_bytes)

    monkeypatch.setattr(runtime, "allocate", without_room_for_pages)
    with pytest.raises(OutOfMemoryError, match=f"out of memory for the cache on {gpu.DEVICE}; use a shorter") as kept:
        engine.generate(some_tokens(2100, seed=2), PARAMS)
    for seed in range(12):  # Together, these texts need more pages than there are.
        prompt = some_tokens(200, seed=seed)
        assert visible(engine.generate(prompt, PARAMS)) == visible(plain.generate(prompt, PARAMS))
    del kept  # The error was held until now, and must not have held its pages.


def test_memory_that_a_gpu_shares_with_the_cpu_is_counted_once(tmp_path, monkeypatch):
    runtime, path = gpu.require_device(), write_model(tmp_path)
    with gpu.trusting():
        loader = PendingModel(path, LoadConfig(backend="gpu", device=gpu.DEVICE)).loader
    on_host = []
    for is_shared in False, True:
        monkeypatch.setattr(runtime, "info", runtime.info._replace(shares_host_memory=is_shared))
        on_host.append(loader.memory()[HOST])
    assert on_host[0] < loader.num_bytes_as("stored") / 4 and on_host[1] >= loader.num_bytes_as("stored")


def test_pages_survive_the_growth_of_their_pool_and_are_used_again(tmp_path):
    backend, text = gpu.load(write_model(tmp_path)), some_tokens(40)
    score(backend, first := backend.new_cache(), text[:35])
    pool = backend.stages.stacks[0].pools["full"]
    sizes = [pool.buffers[0].num_bytes]
    for _ in range(2):
        forks = [first.fork() for _ in range(100)]
        for fork in forks:
            score(backend, fork, [1])
        sizes.append(pool.buffers[0].num_bytes)
        del forks, fork
    assert sizes[0] < sizes[1] == sizes[2]
    assert_same_bits(score(backend, first, text[35:]), score_text(load(tmp_path).backend, text)[35:])


def test_closing_an_engine_frees_every_buffer(folders, monkeypatch):
    runtime, live = gpu.require_device(), weakref.WeakSet()
    allocate = runtime.allocate
    monkeypatch.setattr(runtime, "allocate", lambda *args, **more: live.add(own := allocate(*args, **more)) or own)
    with gpu.trusting(), Engine(folders["target"], folders["good"], device=gpu.DEVICE, tree="dynamic:6") as engine:
        engine.generate("hello", PARAMS)
        assert len(live) > 20
    assert not live
