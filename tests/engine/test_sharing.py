"""Threads and open streams share one engine's forward passes, its budget and its batch size."""

import gc
import inspect
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import engine_of, visible
from support.tables import TableBackend, random_table

from specrace import Drafter, SamplingParams, SpecraceError, TokenTree
from specrace.engine.api import core_of

TARGET = random_table(16, seed=0, spread=2)
PARAMS = SamplingParams(seed=1, max_tokens=40)
PROMPTS = [[first, 2] for first in range(4)]


class Watcher(Drafter):
    """Guesses nothing, and notes which requests are live."""

    def __init__(self, on_round=lambda requests: None):
        self.live, self.batch_sizes, self._on_round = set(), [], on_round

    def start(self, request):
        self.live.add(request.id)

    def propose(self, requests, budgets):
        self.batch_sizes.append(len(requests))
        self._on_round(requests)
        return [TokenTree(request.tokens[-1]) for request in requests]

    def finish(self, request):
        self.live.remove(request.id)


@pytest.fixture
def alone(table_model):
    return [visible(engine_of(table_model(TARGET)).generate(prompt, PARAMS)) for prompt in PROMPTS]


@pytest.mark.parametrize(("max_batch", "most_calls"), [(16, 44), (2, 84)])
def test_open_streams_share_passes_within_max_batch(table_model, alone, max_batch, most_calls):
    model = table_model(TARGET)
    engine = engine_of(model, max_batch=max_batch)
    *_, last_chunks = zip(*(engine.stream(prompt, PARAMS) for prompt in PROMPTS), strict=True)
    assert [visible(chunk.completion) for chunk in last_chunks] == alone
    assert len(model.backend.rows_per_call) <= most_calls
    assert max(model.backend.rows_per_call) <= max_batch + 1  # A prompt here has two rows.


def test_threads_share_passes(table_model, alone):
    """Each thread has begun before any goes on, so that none can finish before the others arrive."""
    model, barrier = table_model(TARGET), threading.Barrier(4)
    engine = engine_of(model)

    def reply(prompt):
        stream = engine.stream(prompt, PARAMS)
        next(stream)
        barrier.wait()
        return visible(list(stream)[-1].completion)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, PROMPTS)) == alone
    assert len(model.backend.rows_per_call) <= 48


def test_many_threads_that_drop_their_streams_disturb_nobody(table_model, alone):
    watcher = Watcher()
    engine = engine_of(table_model(TARGET), watcher, tree="chain:2", max_batch=3)

    def work(index):
        abandoned = engine.stream(PROMPTS[0], PARAMS)
        next(abandoned)
        abandoned.close()
        return visible(engine.generate(PROMPTS[index % 4], PARAMS))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(64))) == alone * 16
    assert watcher.live == set() and max(watcher.batch_sizes) <= 3


def test_the_cache_budget_holds_for_all_streams_together(table_model):
    watcher = Watcher()
    engine = engine_of(table_model(TARGET), watcher, tree="chain:2", cache_gb=300 / 1e9)  # A token takes a byte.
    streams = [engine.stream(prompt, PARAMS) for prompt in PROMPTS]
    assert [len(list(chunks)) for chunks in zip(*zip(*streams, strict=True), strict=True)] == [40] * 4
    assert max(watcher.batch_sizes) == 2


def test_a_failure_reaches_only_the_stream_that_caused_it(table_model, alone):
    def fragile(text):
        if text[0] == 15 and len(text) > 9:
            raise RuntimeError("the whole call fails")
        return TARGET(text)

    engine = engine_of(table_model(fragile))
    doomed, sound = engine.stream([15, 2], PARAMS), engine.stream(PROMPTS[0], PARAMS)
    next(doomed)
    assert visible(list(sound)[-1].completion) == alone[0]
    with pytest.raises(RuntimeError, match="the whole call fails"):
        list(doomed)


def test_a_drafter_that_cannot_take_a_batch_fails_the_call(table_model):
    class OneTree(Drafter):
        def propose(self, requests, budgets):
            return [TokenTree(0)]

    with pytest.raises(SpecraceError, match="one TokenTree per request"):
        engine_of(table_model(TARGET), OneTree(), tree="chain:2").generate_many(PROMPTS, PARAMS)


def test_a_stream_may_be_collected_in_the_middle_of_a_step(table_model, alone):
    streams = []
    watcher = Watcher(lambda requests: len(requests) == 2 and (streams.clear(), gc.collect()))
    engine = engine_of(table_model(TARGET), watcher, tree="chain:2")
    streams.append(engine.stream(PROMPTS[1], PARAMS))
    next(streams[0])
    assert visible(engine.generate(PROMPTS[0], PARAMS)) == alone[0]
    assert watcher.batch_sizes.count(2) == 1 and watcher.live == set()


def test_ctrl_c_in_one_stream_spoils_no_other(table_model, alone):
    interrupts = [KeyboardInterrupt()]

    def interrupted(text):
        if len(text) == 9 and interrupts:
            raise interrupts.pop()
        return TARGET(text)

    engine = engine_of(table_model(interrupted), TableBackend(TARGET), tree="chain:3")
    other = engine.stream(PROMPTS[0], PARAMS)
    next(other)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS[1], PARAMS)
    assert visible(list(other)[-1].completion) == alone[0]


def test_a_drafter_that_calls_its_own_engine_gets_an_error(table_model, alone):
    calls = [lambda: engine.generate(PROMPTS[1], PARAMS), lambda: engine.clear_cache()]
    engine = engine_of(table_model(TARGET), Watcher(lambda requests: calls and calls.pop()()), tree="chain:2")
    for _ in range(2):
        with pytest.raises(SpecraceError, match="cannot call the engine that runs it"):
            engine.generate(PROMPTS[0], PARAMS)
    assert visible(engine.generate(PROMPTS[0], PARAMS)) == alone[0]


def test_clear_cache_waits_for_one_step_of_a_busy_engine(table_model, monkeypatch):
    """Under `optimal:K`, each new request waits for the engine in the same way."""
    is_waiting, rounds_at_clear = threading.Event(), []
    watcher = Watcher(lambda requests: is_waiting.is_set() or (clearer.start(), is_waiting.wait()))
    watcher.clear_cache = lambda: rounds_at_clear.append(len(watcher.batch_sizes))
    engine = engine_of(table_model(TARGET), watcher, tree="chain:2")
    clearer, changed = threading.Thread(target=engine.clear_cache), core_of(engine)._changed
    monkeypatch.setattr(changed, "wait", lambda *args, wait=changed.wait: (is_waiting.set(), wait(*args)))
    engine.generate(PROMPTS[0], PARAMS)
    clearer.join()
    assert rounds_at_clear == [1]


def test_a_stream_that_closes_as_a_step_ends_is_freed_at_once(table_model, monkeypatch):
    watcher = Watcher()
    engine = engine_of(table_model(TARGET), watcher, tree="chain:2")
    stream, core = engine.stream(PROMPTS[0], PARAMS), core_of(engine)
    next(stream)
    monkeypatch.setattr(core, "_take_in_changes", lambda take_in=core._take_in_changes: (take_in(), stream.close()))
    engine.clear_cache()
    assert watcher.live == set()


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_ctrl_c_at_any_call_leaves_other_streams_right_or_failed(table_model, rule):
    """Python raises KeyboardInterrupt as a function begins, so each call of a request's steps is tried in turn."""
    params = SamplingParams(seed=1, max_tokens=6, logprobs=0)
    engine = engine_of(table_model(TARGET), TableBackend(TARGET), rule, "chain:2")
    expected, core, num_failed = engine.generate(PROMPTS[0], params), core_of(engine), 0
    for index in itertools.count():
        engine.clear_cache()
        other = core.make_request(PROMPTS[0], params)
        core.add([other])
        calls = itertools.count()

        def interrupt(frame, event, arg, calls=calls, index=index):
            # Python ignores an exception in a generator that is being collected.
            is_ours = "specrace" in frame.f_globals["__name__"] and not frame.f_code.co_flags & inspect.CO_GENERATOR
            if is_ours and next(calls) == index:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            while not other.is_finished:
                core.advance(())
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        outputs = [output for _ in range(8) for output in core.advance([other])]
        assert [output.is_finished for output in outputs].count(True) == 1
        assert not (core.scheduler.running or core.scheduler.waiting or core.scheduler.prefix_cache._running)
        if other.error is None:
            assert [chunk.token_id for output in outputs for chunk in output.chunks] == expected.token_ids
            assert visible(other.completion) == visible(expected)
        else:
            assert "was interrupted" in str(other.error)
            num_failed += 1
    assert num_failed < index / 2


def test_ctrl_c_as_another_request_ends_still_delivers_it(table_model, alone):
    interrupts = [KeyboardInterrupt()]

    class Interrupted(Watcher):
        def finish(self, request):
            if interrupts:
                raise interrupts.pop()

    core = core_of(engine_of(table_model(TARGET), Interrupted(), tree="chain:2"))
    other = core.make_request(PROMPTS[0], PARAMS)
    core.add([other])
    with pytest.raises(KeyboardInterrupt):
        list(core.stream([core.make_request(PROMPTS[1], PARAMS)]))
    (output,) = core.advance([other])
    assert output.is_finished and visible(output.chunks[-1].completion) == alone[0]


def test_a_failure_that_no_request_repeats_alone_is_logged(table_model, alone, caplog):
    def refuse_batches(requests):
        if len(requests) > 1:
            raise RuntimeError("one at a time")

    engine = engine_of(table_model(TARGET), Watcher(refuse_batches), tree="chain:2")
    *_, last_chunks = zip(*(engine.stream(prompt, PARAMS) for prompt in PROMPTS[:2]), strict=True)
    assert [visible(chunk.completion) for chunk in last_chunks] == alone[:2]
    assert caplog.text.count("RuntimeError") == 1 and "one at a time" not in caplog.text
