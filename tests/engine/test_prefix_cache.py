"""What the prefix cache reveals of other requests, and what it keeps when memory is short."""

import dataclasses

import pytest
from support.engines import engine_of
from support.native import some_tokens
from support.tables import TableBackend, random_table

from specrace import SamplingParams
from specrace.engine.api import core_of

TARGET = random_table(16, seed=0, spread=2)
ONE, SOME = SamplingParams(seed=1, max_tokens=1), SamplingParams(seed=1, max_tokens=20)
END_OF_TURN = 0  # The tiny tokenizer's template has no other special token.


def text(length, seed=0):
    return [token + 1 for token in some_tokens(length, 15, seed)]


def num_cached(engine, prompt, params=ONE):
    return engine.generate(prompt, params).stats.cached_tokens


@pytest.fixture
def make(table_model):
    """An engine whose budget is in tokens. The prefix cache may take half of it."""
    return lambda budget=None: engine_of(table_model(TARGET), cache_gb=budget and budget / 1e9)


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("num_known", [5, 32, 45, 62, 70, 75])
def test_a_right_guess_at_the_next_token_costs_both_models_what_a_wrong_one_does(table_model, num_known, is_running):
    """The secret has 70 tokens of prompt, and then its reply."""
    outcomes = set()
    for token in range(16):
        target, draft = table_model(TARGET), TableBackend(TARGET)
        engine = engine_of(target, draft, tree="chain:2")
        stream = engine.stream(text(70), dataclasses.replace(SOME, max_tokens=200 if is_running else 20))
        secret = text(70) + [next(stream).token_id for _ in range(20)]
        guess = core_of(engine).make_request([*secret[:num_known], token, 1, 1, 1], SOME)
        core_of(engine).scheduler._start(guess)
        (draft_state,) = guess.sequence.sources.values()
        outcomes.add((guess.stats.cached_tokens, len(draft_state.cache.computed)))
    ((num_reused, _),) = outcomes
    assert num_reused == (70 if num_known >= 70 else num_known // 32 * 32)


def test_a_right_guess_waits_no_longer_for_a_prompt_that_is_being_read(make):
    outcomes = set()
    for token in range(16):
        core, secret = core_of(make()), text(1000)
        requests = [core.make_request(prompt, ONE) for prompt in (secret, [*secret[:255], token, 1, 1])]
        core.add(requests[:1])
        core.advance(())
        list(core.stream(requests[1:]))
        outcomes.add((requests[1].stats.cached_tokens, requests[1].stats.shared_calls))
    # Only the last token of a page completes one.
    assert sorted(count for count, _ in outcomes) == [224, 256]


def test_a_client_that_has_the_earlier_text_reuses_all_of_it(make):
    engine, prompt = make(), [*text(50), END_OF_TURN, 1, 2, 3]
    reply = engine.generate(prompt, SOME).token_ids
    assert num_cached(engine, [*prompt, *reply, 4]) == 54 + 19
    assert num_cached(engine, prompt) == 53
    assert num_cached(engine, [*prompt, reply[0] ^ 1, 4]) == 54
    assert num_cached(engine, [*prompt[:-1], 4, 4]) == 51  # The template opens an earlier reply in another way.


def test_scopes_share_nothing(table_model):
    core = core_of(engine_of(table_model(random_table(16, seed=0, spread=0.1)), lookup=True, tree="chain:4"))

    def gains(scope):
        request = core.make_request(text(100), SOME)
        request.scope = scope
        list(core.stream([request]))
        return request.stats.cached_tokens, request.stats.accepted_tokens >= 12

    cold, warm = (0, False), (99, True)
    assert list(map(gains, ["a", "b", "", None, None, "a", "b", ""])) == [cold] * 5 + [warm] * 3


def test_a_long_text_outlasts_many_short_ones_but_not_for_ever(make):
    engine, seeds = make(4000), iter(range(1, 10**6))

    def flood(count):
        for _ in range(count):
            engine.generate(text(60, next(seeds)), ONE)

    engine.generate(text(1000), ONE)
    flood(80)  # These would fill the cache five times.
    assert num_cached(engine, [*text(1000), 1]) == 1000
    flood(200)
    assert num_cached(engine, [*text(1000), 2]) == 0


def test_there_is_no_limit_on_the_number_of_texts(make):
    engine = make()
    prompts = [text(100) + text(5, seed) for seed in range(1, 200)]
    engine.generate_many(prompts, ONE)
    assert {num_cached(engine, [*prompt, 1]) for prompt in prompts} == {105}


def test_shared_pages_count_once_and_the_rest_is_bounded(make):
    engine = make(8000)
    prompts = [text(2016) + text(30, seed) for seed in range(1, 41)]
    for prompt in prompts:
        engine.generate(prompt, ONE)
    engine.generate([1], ONE)
    # Beside the opening, each takes its 30 tokens and two pages, so that 4,000 tokens hold 21 of them.
    kept = [sequence.target.computed for sequence in core_of(engine).scheduler.prefix_cache.finished]
    assert [each for each in kept if len(each) > 1] == prompts[-21:]


def test_a_text_that_takes_most_of_the_budget_is_there_for_its_next_turn(make):
    engine = make(4000)
    engine.generate(text(3000), ONE)
    assert num_cached(engine, [*text(3000), 1]) == 3000
