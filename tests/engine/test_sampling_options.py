"""Every sampling option does what it says, and the same under speculation."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax
from support.drafters import Oracle
from support.engines import engine_of, load, visible
from support.tables import TableBackend, random_table
from support.tiny import write_model

from specrace import SamplingParams

OPTIONS = [
    {"temperature": 0.3},
    {"top_k": 2},
    {"top_p": 0.4},
    {"min_p": 0.3},
    {"repetition_penalty": 1.8},
    {"presence_penalty": 2},
    {"frequency_penalty": 2},
    {"frequency_penalty": -2},
    {"logit_bias": {7: 4, 8: -math.inf}},
    {"top_k": 9, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 0.5},
]


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_an_option_changes_the_text_and_speculation_does_not(target, good, option):
    common = {"seed": 5, "max_tokens": 60, "ignore_eos": True, "logprobs": 3}
    plain = engine_of(target).generate("hello " * 20, SamplingParams(**common, **option))
    assert plain.token_ids != engine_of(target).generate("hello " * 20, SamplingParams(**common)).token_ids
    for drafter, tree in [(good, "dynamic:10"), (Oracle(plain.token_ids, [9, 20]), "chain:12")]:
        done = engine_of(target, drafter, tree=tree).generate("hello " * 20, SamplingParams(**common, **option))
        assert visible(done) == visible(plain)
        assert done.stats.tokens_per_call > 1.5


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize(
    ("logits", "option", "expected"),
    [
        ([3, 2, 0.5], {}, [0, 0, 0, 0, 0]),
        ([3, 3, 3], {}, [0, 0, 0, 0, 0]),
        ([3, 2, 0.5], {"presence_penalty": 2.8}, [0, 1, 2, 0, 0]),  # once each; the prompt does not count
        ([3, 2, 0.5], {"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ([3, 2, 0.5], {"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # the prompt counts
        ([-1, -1.5, -9], {"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # negative logits are multiplied
        ([3, 2, 0.5], {"repetition_penalty": 2, "logit_bias": {0: 0.8}}, [1, 0, 0, 0, 0]),  # the bias comes first
    ],
)
def test_penalties_count_accepted_guesses_one_by_one(table_model, logits, option, expected, rule):
    engine = engine_of(table_model(lambda text: logits), TableBackend(lambda text: logits), rule, "chain:4")
    done = engine.generate([0], SamplingParams(temperature=0, max_tokens=5, **option))
    assert done.token_ids == expected
    assert done.stats.target_calls == 1


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_banned_token_is_absent_however_often_it_is_proposed(target, rule):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, min_p=0.1, logit_bias={7: -100})
    done = engine_of(target, Oracle([7] * 60), rule, "chain:4").generate("hello", params)
    assert done.stats.drafted_tokens > 100
    assert 7 not in done.token_ids


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_logprobs_are_the_targets_before_any_processing(table_model, rule):
    table = random_table(8, seed=1)
    engine = engine_of(table_model(table), TableBackend(random_table(8, 2, 0.5, like=table)), rule, "chain:3")
    params = SamplingParams(temperature=0.6, top_k=3, presence_penalty=1, seed=1, max_tokens=40, logprobs=5)
    chunks, text = list(engine.stream([1, 2], params)), (1, 2)
    assert {chunk.drafted for chunk in chunks} == {True, False}
    assert chunks[-1].completion.logprobs == [chunk.logprob for chunk in chunks]
    for chunk in chunks:
        exact = log_softmax(table(text))
        assert [each.token_id for each in chunk.logprob.top] == np.argsort(-exact)[:5].tolist()
        for each in (chunk.logprob, *chunk.logprob.top):
            assert each.logprob == pytest.approx(exact[each.token_id], abs=1e-5)
            assert each.text == ["<eos>", *"abcdefg"][each.token_id]
        text += (chunk.token_id,)


@pytest.mark.parametrize(
    ("generation", "same_as"),
    [
        (None, {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}),
        ({"do_sample": True, "temperature": 0.5, "top_k": 3}, {"temperature": 0.5, "top_k": 3}),
        ({"top_p": 0.5, "repetition_penalty": 2.0, "min_p": None}, {"top_p": 0.5, "repetition_penalty": 2}),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
    ],
)
def test_unset_fields_follow_the_generation_config(tmp_path, target, generation, same_as):
    engine, common = engine_of(load(write_model(tmp_path, generation=generation))), {"seed": 1, "max_tokens": 30}
    expected = engine_of(target).generate("hello", SamplingParams(**common, **same_as))
    assert engine.generate("hello", SamplingParams(**common)).token_ids == expected.token_ids
    explicit = SamplingParams(**common, temperature=2, top_k=0, top_p=1, repetition_penalty=1)
    assert engine.generate("hello", explicit).token_ids == engine_of(target).generate("hello", explicit).token_ids


def test_an_unset_seed_is_drawn_and_reported(target):
    engine = engine_of(target)
    first, second = engine.generate_many(["hello"] * 2, SamplingParams(max_tokens=30, ignore_eos=True))
    assert first.token_ids != second.token_ids
    again = engine.generate("hello", SamplingParams(max_tokens=30, ignore_eos=True, seed=first.seed))
    assert again.token_ids == first.token_ids


def test_one_seed_does_not_steer_different_prompts_alike(table_model):
    engine, params = engine_of(table_model(lambda text: [0.0] * 64)), SamplingParams(seed=1, max_tokens=20)
    assert engine.generate([1], params).token_ids != engine.generate([2], params).token_ids


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize("option", [{"temperature": 5e-324}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}])
def test_extreme_settings_come_to_greedy(target, good, option, rule):
    greedy = engine_of(target).generate("hello", SamplingParams(temperature=0, max_tokens=20))
    done = engine_of(target, good, rule, "chain:4").generate("hello", SamplingParams(max_tokens=20, **option))
    assert done.text == greedy.text and done.stats.accepted_tokens


def test_huge_settings_are_harmless(target, good):
    params = SamplingParams(temperature=1e308, top_k=10**30, top_p=0.999, logprobs=10**30, max_tokens=5, seed=1)
    done = engine_of(target, good, tree="dynamic:4").generate("hello", params)
    assert [len(each.top) for each in done.logprobs] == [64] * 5 and done.stats.drafted_tokens


def test_asking_for_truncation_overrides_a_greedy_generation_config(tmp_path, target):
    engine = engine_of(load(write_model(tmp_path, generation={"do_sample": False})))
    params = SamplingParams(top_p=0.9, seed=1, max_tokens=20)
    assert engine.generate("hello", params).token_ids == engine_of(target).generate("hello", params).token_ids
