"""Requests that join, wait, are put back and fail, on table models."""

import numpy as np
import pytest
from support.engines import engine_of, visible
from support.tables import TableBackend, random_table

from specrace import Engine, SamplingParams, SpecraceError
from specrace.engine.loading import Pair
from specrace.engine.scheduler import SPARE_TOKENS
from specrace.errors import NonFiniteLogitsError
from specrace.speculation.speculative_config import Strategy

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
        engine, pair = Engine.__new__(Engine), Pair(table_model(target), TableBackend(DRAFT), "test", rule == "race")
        engine._assemble(pair, Strategy(rule, "chain:3", reuse=reuse), max_batch, budget and (2 * budget + 1) / 1e9)
        return engine

    return make


def started(engine, *prompts, each=None):
    scheduler, requests = (
        engine._scheduler(isolates=True),
        [engine._request(text, each or params(), None) for text in prompts],
    )
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def test_a_stream_keeps_flowing_while_a_long_prompt_is_read(make):
    engine = make()
    scheduler, (stream,) = started(engine, [1, 2], each=params(200))
    scheduler.step()
    long, short = (engine._request(text, params(), None) for text in (prompt(1000, 0), [3, 4, 5]))
    scheduler.add(long)
    scheduler.add(short)
    num_steps = 0
    while not long.stats.new_tokens:
        before = stream.stats.new_tokens
        scheduler.step()
        num_steps += 1
        assert stream.stats.new_tokens > before and short.stats.new_tokens
    assert num_steps > 10
    assert max(engine._pair.target.backend.rows_per_call + engine._pair.draft.rows_per_call) <= 80


def test_a_cached_turn_does_not_wait_for_a_long_prompt(make):
    engine, text = make(), prompt(300, 1)
    text += engine.generate(text, params()).token_ids
    scheduler, (_, turn) = started(engine, prompt(2000, 0), [*text, 7, 7])
    scheduler.step()
    assert turn.stats.new_tokens == 1


def test_a_waiting_request_joins_as_soon_as_one_leaves(make):
    scheduler, (first, second, third) = started(make(max_batch=2), [1], [2], [3])
    assert scheduler.step() == [first, second]
    scheduler.remove(first)
    assert scheduler.step() == [second, third]


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize("reuse", [True, False])
def test_work_beyond_the_budget_waits_or_is_put_back_and_keeps_its_text(make, rule, reuse):
    engine, prompts = make(600, rule=rule, reuse=reuse), [prompt(20, seed) for seed in range(6)]
    scheduler, requests = started(engine, *prompts, each=params(200, logprobs=1, prompt_logprobs=True))
    contexts, put_back = engine._loop.contexts, set()
    while scheduler:
        put_back |= {request for request in scheduler.waiting if request.stats.new_tokens}
        scheduler.step()
        assert sum(len(each.cache) for each in {*engine._loop._running.values(), *contexts._kept}) <= 600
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
    lookup = make(reuse=False)._loop._drafter._lookup
    assert with_reuse.target_calls < without.target_calls and not lookup.remembers


@pytest.mark.parametrize("failure", ["logits", "call"])
def test_a_failure_costs_only_the_request_that_caused_it(make, failure):
    def fragile(text):
        if text[0] == 15 and len(text) > 9:
            if failure == "call":
                raise RuntimeError("the whole call fails")
            return np.full(16, np.nan)
        return TARGET(text)

    scheduler, (first, *doomed, last) = started(make(target=fragile), [1, 2], [15, 2], [15] * 6, [15] * 9, [3, 4])
    while scheduler:
        scheduler.step()
    assert {type(each.error) for each in doomed} == {RuntimeError if failure == "call" else NonFiniteLogitsError}
    plain = engine_of(make()._pair.target).generate_many([[1, 2], [3, 4]], params())
    assert [visible(first.completion), visible(last.completion)] == [visible(done) for done in plain]
