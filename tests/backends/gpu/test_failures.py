"""A failure on a device names its cause, and never leaves a wrong cache in use."""

import multiprocessing
import signal

import pytest
from fastapi.testclient import TestClient
from support import gpu
from support.engines import engine_of
from support.native import assert_same_bits, load, score, score_text, some_tokens
from support.tiny import write_model

from specrace import SamplingParams
from specrace.backends.gpu.drivers import open_runtime
from specrace.backends.gpu.runtime import Program
from specrace.engine.api import core_of
from specrace.entrypoints.server.app import ServerConfig, make_app
from specrace.entrypoints.server.catalog import Catalog, ModelEntry
from specrace.entrypoints.server.middleware import Access, DrainDeadline
from specrace.entrypoints.server.pool import ModelPool
from specrace.errors import DeviceError, OutOfMemoryError

TEXT = some_tokens(9)


@pytest.fixture
def moving(tmp_path):
    """Return a back end, a cache with moves that the device has yet to make, and what makes them."""
    backend = gpu.load(write_model(tmp_path))
    score(backend, cache := backend.new_cache(), [*TEXT[:5], 63, TEXT[5], TEXT[6]], [-1, 0, 1, 2, 3, 4, 4, 6])
    cache.keep(7)  # Slot 6 moves to 5, and then 7 to 6. Doing that twice would spoil slot 5.
    return backend, cache, backend.stages.stacks[0].pools["full"]._mover


def test_ctrl_c_amid_the_moves_of_pages_corrupts_no_cache(tmp_path, monkeypatch, moving):
    backend, cache, mover = moving
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mover, "replay", lambda replay=mover.replay: (replay(), signal.raise_signal(signal.SIGINT)))
        score(backend, backend.new_cache(), [1])
    assert_same_bits(score(backend, cache, TEXT[7:]), score_text(load(tmp_path), TEXT)[7:])


def test_after_a_failure_amid_the_moves_no_cache_is_used(monkeypatch, moving):
    backend, cache, mover = moving

    def fail(replay=mover.replay):
        replay()
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(mover, "replay", fail)
        score(backend, backend.new_cache(), [1])
    with pytest.raises(DeviceError, match="failed while it copied the cache"):
        score(backend, cache, TEXT[7:])


def test_a_compiler_s_complaint_is_quoted():
    with pytest.raises(DeviceError, match=r"look_up\.cl.*FORMAT"):
        gpu.require_device().compile(Program("look_up.cl", 32))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_not_hang(tmp_path):
    engine, context = engine_of(gpu.load_model(write_model(tmp_path))), multiprocessing.get_context("fork")

    def use_it():
        signal.alarm(60)
        for use in lambda: engine.generate("a", SamplingParams(max_tokens=2)), lambda: open_runtime(gpu.DEVICE):
            with pytest.raises(DeviceError, match="cannot be used after a fork"):
                use()

    (child := context.Process(target=use_it)).start()
    child.join()
    assert child.exitcode == 0
    assert engine.generate("a", SamplingParams(max_tokens=2, ignore_eos=True)).stats.new_tokens == 2


def test_a_server_whose_gpu_has_failed_is_not_healthy(tmp_path, monkeypatch):
    def fail():
        raise DeviceError("the card fell off the bus")

    core = core_of(engine_of(gpu.load_model(write_model(tmp_path)), model=tmp_path))
    body = {"model": "m", "prompt": "a", "max_tokens": 2}
    limits = {"max_queue": 1, "max_reply_bytes": 10**7, "timeout_s": 60}
    config = ServerConfig(access=Access([], [], []), log=print, **limits)
    catalog, pool = Catalog([ModelEntry(name="m", config=core.config)]), ModelPool(lambda _: core)
    with TestClient(make_app(catalog, pool, config, DrainDeadline()), "http://127.0.0.1") as client:
        with monkeypatch.context() as patch:
            patch.setattr(gpu.require_device(), "wait", fail)
            reply = client.post("/v1/completions", json=body)
        assert (reply.status_code, client.get("/health").status_code) == (500, 503) and "the bus" in reply.text
        assert (client.post("/v1/completions", json=body).status_code, client.get("/health").status_code) == (200, 200)
