"""Requests that join, wait, are put back and fail, on table models."""

import numpy as np
import pytest
from support.engines import engine_of, visible
from support.tables import TableBackend, random_table

from specrace import SamplingParams, SpecraceError
from specrace.engine.api import core_of
from specrace.engine.budget import SPARE_TOKENS
from specrace.errors import NonFiniteLogitsError

TARGET = random_table(16, seed=0, spread=2)
DRAFT = random_table(16, seed=1, spread=0.5, like=TARGET)


def prompt(length, seed):
    return np.random.default_rng(seed).integers(1, 15, length).tolist()


def params(max_tokens=30, **changes):
    return SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, **changes)


@pytest.fixture
def make(table_model):
    """An engine whose budget is in tokens. Each table model takes a byte for one."""

    def make(budget=None, *, rule="race", max_batch=16, reuse=True, target=TARGET):
        options = {"max_batch": max_batch, "cache_gb": budget and (2 * budget + 1) / 1e9, "reuse": reuse}
        return engine_of(table_model(target), TableBackend(DRAFT), rule, "chain:3", lookup=rule == "race", **options)

    return make


def started(engine, *prompts, each=None):
    """Each request is a group of its own, as on a server."""
    core = core_of(engine)
    requests = [core.make_request(text, each or params()) for text in prompts]
    for request in requests:
        core.add([request])
    return core, requests


def step(core):
    """Run one step, and return the requests that it gave output."""
    return [output.request for output in core.advance(Everything())]


class Everything:
    def __contains__(self, request):
        return True


def is_running(requests):
    return any(each.completion is None and each.error is None for each in requests)


def test_a_stream_keeps_flowing_while_a_long_prompt_is_read(make):
    engine = make()
    core, (stream,) = started(engine, [1, 2], each=params(200))
    step(core)
    long, short = (core.make_request(text, params(), None) for text in (prompt(1000, 0), [3, 4, 5]))
    core.add([long])
    core.add([short])
    num_steps = 0
    while not long.stats.new_tokens:
        before = stream.stats.new_tokens
        step(core)
        num_steps += 1
        assert stream.stats.new_tokens > before and short.stats.new_tokens
    assert num_steps > 10
    assert max(core.target.backend.rows_per_call + core.models.draft_models[0].rows_per_call) <= 80


def test_a_cached_turn_does_not_wait_for_a_long_prompt(make):
    engine, text = make(), prompt(300, 1)
    text += engine.generate(text, params()).token_ids
    core, (_, turn) = started(engine, prompt(2000, 0), [*text, 7, 7])
    step(core)
    assert turn.stats.new_tokens == 1


def test_a_waiting_request_joins_as_soon_as_one_leaves(make):
    core, (first, second, third) = started(make(max_batch=2), [1], [2], [3])
    assert step(core) == [first, second]
    core.abort([first])
    assert step(core) == [second, third]


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize("reuse", [True, False])
def test_work_beyond_the_budget_waits_or_is_put_back_and_keeps_its_text(make, rule, reuse):
    engine, prompts = make(600, rule=rule, reuse=reuse), [prompt(20, seed) for seed in range(6)]
    core, requests = started(engine, *prompts, each=params(200, logprobs=1, prompt_logprobs=True))
    scheduler, put_back = core.scheduler, set()
    while is_running(requests):
        put_back |= {request for request in scheduler.waiting if request.stats.new_tokens}
        step(core)
        held = [*filter(None, (each.sequence for each in requests)), *scheduler.prefix_cache.finished]
        assert sum(len(each.target.cache) for each in held) <= 600
    alone = [make(rule=rule).generate(text, params(200, logprobs=1, prompt_logprobs=True)) for text in prompts]
    assert put_back and [visible(request.completion) for request in requests] == [visible(done) for done in alone]
    assert [request.prompt_logprobs for request in requests] == [done.prompt_logprobs for done in alone]


def test_the_budget_bounds_a_single_request_too(make):
    engine = make((SPARE_TOKENS + 50) // 2)  # The target alone has twice as many tokens, and one more.
    done = engine.generate([1] * 10, params(200))
    assert (len(done.token_ids), done.finish_reason) == (41, "length")
    with pytest.raises(SpecraceError, match="maximum context length is 51 tokens within cache_gb"):
        engine.generate([1] * 51)
    with pytest.raises(SpecraceError, match="cache_gb is"):
        make(10)


def test_chats_that_take_turns_each_find_their_prefix(make):
    engine, texts = make(), [prompt(100, seed) for seed in range(5)]
    for text in texts:
        text += [*engine.generate(text, params()).token_ids, 7, 7]
    assert [engine.generate(text, params()).stats.cached_tokens for text in texts] == [129] * 5


def test_replies_to_one_prompt_read_it_once(make):
    dones = make().generate_many([prompt(100, 0)] * 4, params())
    assert [done.stats.cached_tokens for done in dones] == [0, 99, 99, 99]


def test_without_reuse_no_request_gains_from_another(make):
    def second_stats(engine):
        engine.generate(prompt(100, 0), params(200))
        return engine.generate_many([prompt(100, 0)] * 2, params(200))[1].stats

    with_reuse, without = second_stats(make()), second_stats(make(reuse=False))
    assert (with_reuse.cached_tokens, without.cached_tokens) == (99, 0)
    assert with_reuse.target_calls < without.target_calls
    assert without.target_calls == make(reuse=False).generate(prompt(100, 0), params(200)).stats.target_calls


@pytest.mark.parametrize("failure", ["logits", "call"])
def test_a_failure_costs_only_the_request_that_caused_it(make, failure):
    def fragile(text):
        if text[0] == 15 and len(text) > 9:
            if failure == "call":
                raise RuntimeError("the whole call fails")
            return np.full(16, np.nan)
        return TARGET(text)

    core, (first, *doomed, last) = started(make(target=fragile), [1, 2], [15, 2], [15] * 6, [15] * 9, [3, 4])
    while is_running([first, *doomed, last]):
        step(core)
    assert {type(each.error) for each in doomed} == {RuntimeError if failure == "call" else NonFiniteLogitsError}
    plain = engine_of(core_of(make()).target).generate_many([[1, 2], [3, 4]], params())
    assert [visible(first.completion), visible(last.completion)] == [visible(done) for done in plain]
