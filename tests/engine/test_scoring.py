"""A scored prompt reuses the prefix cache, and gets the very numbers of a cold request."""

import numpy as np
import pytest
from support.engines import engine_of, load
from support.family_models import write_family
from support.head_checkpoints import write_head
from support.native import some_tokens
from support.tables import random_table

from specrace import Engine, SamplingParams
from specrace.engine.api import core_of

CONTEXT = [token + 1 for token in some_tokens(400, 15)]
PLAIN = SamplingParams(seed=1, max_tokens=1)


def scored(num_top=1, max_tokens=1):
    return SamplingParams(seed=1, max_tokens=max_tokens, logprobs=num_top, prompt_logprobs=True)


def num_cached(engine, prompt, params=None):
    """The result is checked against that of an engine without reuse."""
    params = params or scored()
    done, cold = (
        engine.generate(prompt, params),
        engine_of(core_of(engine).target, reuse=False).generate(prompt, params),
    )
    assert (done.prompt_logprobs, done.logprobs) == (cold.prompt_logprobs, cold.logprobs)
    return done.stats.cached_tokens


@pytest.fixture
def model(table_model):
    return table_model(random_table(16, seed=0, spread=2))


@pytest.mark.parametrize(("num_shared", "num_reused"), [(20, 0), (32, 31), (64, 63), (69, 63), (70, 69)])
def test_the_next_token_is_scored_anew_and_a_right_guess_at_it_gains_nothing(model, num_shared, num_reused):
    for token in range(16):
        engine = engine_of(model)
        engine.generate(CONTEXT[:70], scored(max_tokens=5))
        is_whole = (num_shared, token) == (69, CONTEXT[69])
        assert num_cached(engine, [*CONTEXT[:num_shared], token, 0, 0]) == (69 if is_whole else num_reused)


def test_only_a_text_with_enough_alternatives_is_reused(model):
    engine = engine_of(model)
    runs = [PLAIN, scored(1), scored(3), scored(None), PLAIN, scored(3), scored(99), scored(16)]
    assert [num_cached(engine, CONTEXT[:70], params) for params in runs] == [0, 0, 0, 69, 69, 69, 0, 69]


def test_tied_and_impossible_alternatives_are_those_of_a_reply(table_model):
    engine, prompt = engine_of(table_model(lambda text: np.array([0] * 4 + [-np.inf] * 12))), [1, 2, 3, 9] * 10
    for num_top in 8, 2:
        done = engine.generate(prompt, scored(num_top))
        assert {entry.top for entry in done.prompt_logprobs} == {done.logprobs[0].top}
    assert done.stats.cached_tokens == 39 and done.prompt_logprobs[2].logprob == -np.inf


@pytest.mark.parametrize("first", [PLAIN, scored(0), scored(1)])
def test_options_that_arrive_together_share_one_prefill(model, first):
    core, prompts = core_of(engine_of(model)), [[*CONTEXT[:330], token, 1] for token in range(5)]
    requests = [core.make_request(prompts[0], first), *(core.make_request(prompt, scored()) for prompt in prompts[1:])]
    list(core.stream(requests))
    assert [request.stats.cached_tokens for request in requests] == [0, 319 * (first == scored(1)), 319, 319, 319]
    for request, prompt in zip(requests[1:], prompts[1:], strict=True):
        assert request.prompt_logprobs == engine_of(model).generate(prompt, scored()).prompt_logprobs


@pytest.mark.parametrize("params", [PLAIN, scored()])
def test_those_that_waited_for_a_prefill_do_not_wait_for_each_other(model, params):
    core = core_of(engine_of(model))
    core.add(requests := core.make_choices(CONTEXT[:60], params, None, 5))
    core.advance(()), core.advance(())
    assert all(request.is_finished for request in requests)


def test_a_preempted_prefill_resumes_and_leaves_no_score_of_a_token_that_it_never_read(model):
    engine = engine_of(model)
    core = core_of(engine)
    core.add([request := core.make_request(CONTEXT, scored())])
    core.advance(())
    core.scheduler._preempt(request)
    other = [*CONTEXT[:240], 0, *CONTEXT[:50]]
    core.abort([request])
    assert [num_cached(engine, other, PLAIN), num_cached(engine, other)] == [240, 239]

    core = core_of(engine_of(model))
    core.add([request := core.make_request(CONTEXT, scored())])
    core.advance(())
    core.scheduler._preempt(request)
    core.advance(())
    assert request.prompt_logprobs == engine_of(model).generate(CONTEXT, scored()).prompt_logprobs


def test_scores_count_in_the_budget(model):
    def num_kept(params):
        engine = engine_of(model, cache_gb=20_000 / 1e9)  # A token takes one byte.
        for token in range(8):
            engine.generate([token, *CONTEXT[:100]], params)
        core_of(engine).trim_cache()
        return len(core_of(engine).scheduler.prefix_cache.finished)

    assert [num_kept(params) for params in (PLAIN, scored(1), scored(16))] == [8, 3, 0]


def test_scopes_share_no_scores(model):
    core, counts = core_of(engine_of(model)), []
    for scope in "a", "b", None, None, "a":
        request = core.make_request(CONTEXT[:70], scored())
        request.scope = scope
        list(core.stream([request]))
        counts.append(request.stats.cached_tokens)
    assert counts == [0, 0, 0, 0, 69]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("length", [352, 360, 380])
def test_recurrent_and_sliding_layers_have_a_snapshot_before_the_options(tmp_path, family, length):
    engine = engine_of(load(write_family(tmp_path, family, "BF16", max_position_embeddings=4096)))
    counts = [num_cached(engine, [*CONTEXT[:length], token, 1, 2]) for token in (20, 21, 22)]
    assert counts[0] == 0 and min(counts[1:]) >= 320


def test_long_rope_scores_each_token_on_its_own_side(tmp_path):
    engine = engine_of(load(write_family(tmp_path, "phi3_longrope", original_max_position_embeddings=100)))
    counts = [
        num_cached(engine, [*CONTEXT[:shared], *[20] * own])
        for shared, own in [(70, 3), (70, 9), (200, 3), (200, 9), (70, 60)]
    ]
    assert counts == [0, 72, 0, 202, 63]


def test_a_head_gets_its_hidden_states(tmp_path):
    target = write_family(
        tmp_path / "target", "phi3_longrope", num_hidden_layers=10, original_max_position_embeddings=100
    )
    engine = Engine(
        target, write_head(tmp_path / "head", "eagle3_specforge"), backend="native", tree="chain:3", threads=1
    )
    assert [num_cached(engine, [*CONTEXT[:70], token], scored(max_tokens=8)) for token in (20, 21)] == [0, 62]


def test_each_token_of_a_prompt_has_its_rank(target):
    def scored(num_top):
        params = SamplingParams(max_tokens=1, prompt_logprobs=True, logprobs=num_top)
        return engine_of(target).generate("hello there", params).prompt_logprobs

    ranks = [[top.token_id for top in own.top].index(own.token_id) + 1 for own in scored(64)]
    assert [own.rank for own in scored(0)] == ranks and max(ranks) > 20


def test_the_replies_to_a_short_prompt_share_its_prefill(target):
    requests = core_of(engine := engine_of(target)).make_choices("hello", SamplingParams(max_tokens=2), None, 20)
    list(core_of(engine).stream(requests))
    assert sorted(request.stats.cached_tokens for request in requests) == [0] + [4] * 19
