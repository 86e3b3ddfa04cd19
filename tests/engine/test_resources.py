"""Engines share one account of memory, and give their share back when they are closed or collected."""

import gc
import json
import signal
import threading
import weakref

import pytest
from support.engines import pretend_free_memory
from support.tiny import write_model

from specrace import Drafter, Engine, SamplingParams, SpecraceError, TokenTree
from specrace.backends.resources import HOST, RESOURCES, free_bytes
from specrace.engine.api import core_of

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
FREE = 10**9


@pytest.fixture(autouse=True)
def one_gigabyte(monkeypatch):
    pretend_free_memory(monkeypatch, FREE)


@pytest.fixture
def make(folders):
    return lambda draft="none", **options: Engine(folders["target"], draft, backend="native", threads=1, **options)


class Calling(Drafter):
    def __init__(self, function):
        self.function = function

    def propose(self, requests, budgets):
        self.function()
        return [TokenTree(request.tokens[-1]) for request in requests]


def budget_of(engine):
    return core_of(engine).budget.num_bytes


def room():
    return free_bytes(HOST)


def test_default_budgets_share_half_of_the_free_memory(make):
    first = make()
    assert budget_of(first) == FREE / 2
    others = [make() for _ in range(3)]
    assert [budget_of(engine) for engine in [first, *others]] == [FREE / 8] * 4
    others.pop().close()
    assert budget_of(first) == FREE / 6


def test_the_longest_text_follows_the_share(make, monkeypatch):
    monkeypatch.setattr("specrace.backends.loader.WORKING_BYTES", 0)
    pretend_free_memory(monkeypatch, 2 * core_of(make()).budget.bytes_for(600))
    first = make()
    with make():
        assert core_of(first).max_length == 300 - 96
    assert core_of(first).max_length == 600 - 96


@pytest.mark.parametrize("is_first", [True, False])
def test_a_default_budget_leaves_room_for_a_limit_until_its_engine_closes(make, is_first):
    default, limited = (make(), make(cache_gb=0.6)) if is_first else reversed([make(cache_gb=0.6), make()])
    assert (budget_of(default), budget_of(limited)) == (0.2e9, 0.6e9)
    limited.close()
    assert budget_of(default) == FREE / 2


def test_what_a_cache_holds_does_not_count_twice(make, monkeypatch):
    engine = make(cache_gb=0.6)
    engine.generate("hello", PARAMS)
    used = core_of(engine).scheduler.used_bytes
    assert used > 0
    monkeypatch.setattr("specrace.backends.resources.usable_memory_bytes", lambda: FREE - used)
    assert budget_of(make()) == 0.2e9


def test_a_generous_limit_stops_no_other_engine(make):
    generous, limited, default = make(cache_gb=100), make(cache_gb=0.1), make()
    assert list(map(budget_of, [generous, limited, default])) == [100e9, 0.1e9, FREE / 10]
    assert default.generate("hello", PARAMS).stats.new_tokens == 40


def test_a_newcomer_that_shortens_texts_says_so_and_draft_models_give_way_sooner(make, folders, monkeypatch, caplog):
    monkeypatch.setattr("specrace.backends.loader.WORKING_BYTES", 0)
    pretend_free_memory(monkeypatch, 2 * core_of(make(folders["good"])).budget.bytes_for(400))
    first = make(folders["good"], tree="chain:2")

    def drafted_length():
        done = first.generate([1], SamplingParams(seed=1, ignore_eos=True, trace=True))
        first.clear_cache()
        return max(each.position for each in done.trace if len(each.tokens) > 1)

    assert drafted_length() > 290 and "Another engine" not in caplog.text
    with make():
        assert f"a cache for only {core_of(first).max_length} tokens" in caplog.text
        assert drafted_length() <= 200 - 96
    assert drafted_length() > 290


def test_a_failed_load_keeps_nothing_although_its_traceback_lives(make):
    class Bad(Calling):
        target_layers = (99,)

    with pytest.raises(SpecraceError) as refusal:
        make(Bad(None), cache_gb=0.9)
    assert refusal.traceback and RESOURCES.reservations(HOST) == []


def test_a_dropped_engine_with_a_calibrated_tree_needs_no_collector(make, folders):
    first = make()
    gc.disable()
    try:
        make(folders["good"], tree="optimal:4").generate("hello", PARAMS)
        assert budget_of(first) == FREE / 2
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_error_that_leaves_the_block_keeps_the_users_variables_but_no_weights(make, folders, kind):
    def fail():
        clue = "mine"
        raise kind(clue)

    with pytest.raises(kind) as caught, make([folders["good"], Calling(fail)], tree="chain:2") as engine:
        held = list(map(weakref.ref, core_of(engine).models.backends))
        engine.generate("hello", PARAMS)
    assert [reference() for reference in held] == [None] * 2
    assert caught.traceback[-1].locals["clue"] == "mine"


def test_a_signal_handler_closes_the_engine_at_the_end_of_the_step(make):
    engine = make(Calling(lambda: signal.raise_signal(signal.SIGUSR1)), tree="chain:2")
    earlier = signal.signal(signal.SIGUSR1, lambda *args: engine.close())
    try:
        with pytest.raises(SpecraceError, match="this engine is closed"):
            engine.generate("hello", PARAMS)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert core_of(engine).budget not in RESOURCES.reservations(HOST)


def test_a_target_and_its_draft_must_fit_together_and_a_refusal_keeps_no_memory(tmp_path):
    config_file = write_model(tmp_path) / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"intermediate_size": 2**20}))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SpecraceError, match=r"needs 0\.3 GB .* beside 0\.6 GB .*--draft-weights q4") as refusal:
        Engine(tmp_path, tmp_path, backend="native")
    assert refusal.traceback and room() == FREE  # A notebook keeps the traceback, as this test does.


def test_an_engine_that_is_collected_gives_its_share_back(make, folders):
    make(folders["good"], cache_gb=0.5).generate("hello", PARAMS)
    assert budget_of(make()) == FREE / 2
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
