"""Engines share one account of memory, and give their share back when they are closed or collected."""

import gc
import json
import threading
import weakref

import pytest
from support.engines import pretend_free_memory
from support.tiny import write_model

from specrace import Drafter, Engine, SamplingParams, SpecraceError, TokenTree
from specrace.backends.resources import HOST, RESOURCES, room_beside
from specrace.engine.api import core_of

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
FREE = 10**9


@pytest.fixture(autouse=True)
def one_gigabyte(monkeypatch):
    pretend_free_memory(monkeypatch, FREE)


@pytest.fixture
def make(folders):
    return lambda draft="none", **options: Engine(folders["target"], draft, backend="native", threads=1, **options)


def budget_of(engine):
    return core_of(engine)._budget.num_bytes


def room():
    return room_beside(RESOURCES.reservations(HOST), HOST)


def test_default_budgets_share_half_of_the_free_memory(make):
    first = make()
    assert budget_of(first) == FREE / 2
    others = [make() for _ in range(3)]
    assert [budget_of(engine) for engine in [first, *others]] == [FREE / 8] * 4
    others.pop().close()
    assert budget_of(first) == FREE / 6


def test_the_longest_text_follows_the_share(make, monkeypatch):
    monkeypatch.setattr("specrace.backends.loader.WORKING_BYTES", 0)
    pretend_free_memory(monkeypatch, 2 * core_of(make())._budget.bytes_for(600))
    first = make()
    with make():
        assert core_of(first).max_length == 300 - 96
    assert core_of(first).max_length == 600 - 96


def test_a_budget_is_promised_until_its_cache_fills(make):
    engine = make(cache_gb=0.6)
    assert budget_of(make()) == 0.2e9
    assert room() == 0.4e9
    engine.generate("hello", PARAMS)
    assert room() > 0.4e9  # What a cache holds is missing from the system's figure, and must not count twice.
    engine.clear_cache()
    assert room() == 0.4e9


def test_weights_must_fit_beside_another_engines_budget(make):
    engine = make(cache_gb=0.9)
    with pytest.raises(SpecraceError, match=r"is free beside 0\.9 GB for other models and other engines' cache_gb"):
        make()
    engine.close()
    assert make().generate("hello", PARAMS).stats.new_tokens == 40


def test_a_target_and_its_draft_must_fit_together_and_a_refusal_keeps_no_memory(tmp_path):
    config_file = write_model(tmp_path) / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"intermediate_size": 2**20}))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SpecraceError, match=r"needs 0\.3 GB .* beside 0\.6 GB .*--draft-weights q4") as refusal:
        Engine(tmp_path, tmp_path, backend="native")
    assert refusal.traceback and room() == FREE  # A notebook keeps the traceback, as this test does.


def test_an_engine_that_is_collected_gives_its_share_back(make, folders):
    make(folders["good"], cache_gb=0.5).generate("hello", PARAMS)
    assert room() == FREE
    gc.collect()
    assert RESOURCES.reservations(HOST) == []


@pytest.mark.parametrize("tree", ["auto", "optimal:4"])
def test_closing_frees_everything_although_streams_are_open(make, folders, tree):
    with make(folders["good"], tree=tree, cache_gb=0.5) as engine:
        started, unstarted = engine.stream("hello", PARAMS), engine.stream("there", PARAMS)
        next(started)
        (request,) = core_of(engine).scheduler.running
        held = [weakref.ref(part) for part in [request.sequence.target, *core_of(engine).models.backends]]
    assert [reference() for reference in held] == [None] * 3
    assert RESOURCES.reservations(HOST) == []
    engine.close()
    calls = [
        lambda: list(started),
        lambda: next(unstarted),
        lambda: engine.generate("hello"),
        lambda: engine.stream("hello"),
        lambda: engine.generate_many(["hello"]),
        lambda: engine.draft,
        engine.clear_cache,
    ]
    for call in calls:
        with pytest.raises(SpecraceError, match="this engine is closed"):
            call()


def test_closing_waits_for_one_step_and_ends_another_threads_call(make, monkeypatch):
    is_waiting, events = threading.Event(), []

    class Slow(Drafter):
        def propose(self, requests, budgets):
            closer.start()
            is_waiting.wait()
            events.append("step")
            return [TokenTree(request.tokens[-1]) for request in requests]

        def finish(self, request):
            events.append("finish")

    engine = make(Slow(), tree="chain:2")
    closer, changed = threading.Thread(target=engine.close), core_of(engine)._changed
    monkeypatch.setattr(changed, "wait", lambda *args, wait=changed.wait: (is_waiting.set(), wait(*args)))
    with pytest.raises(SpecraceError, match="this engine is closed"):
        engine.generate("hello", PARAMS)
    closer.join()
    assert events == ["step", "finish"]


def test_closing_leaves_the_cache_on_disk_complete(make, tmp_path):
    prompt = list(range(1, 50)) * 3
    with make(cache_dir=tmp_path) as engine:
        backend, stream = weakref.ref(core_of(engine).target.backend), engine.stream(prompt, PARAMS)
        next(stream)
    assert backend() is None and len(list(tmp_path.iterdir())) == 4
    assert make(cache_dir=tmp_path).generate(prompt, PARAMS).stats.cached_tokens == 128
