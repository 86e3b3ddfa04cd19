"""Drafting without a second model, predictions, and a model as its own draft."""

import random

import pytest
from support.clock import where_drafting_pays
from support.engines import engine_of, visible
from support.tables import TableBackend, random_table
from support.tiny import LETTERS

from specrace import Engine, SamplingParams, SpecraceError
from specrace.engine.api import core_of
from specrace.speculation.drafters import token_recycling
from specrace.speculation.drafters.ngram_lookup import NgramIndex
from specrace.speculation.drafters.prediction import Place, Prediction

LENGTHS = (1, 2, 3, 5, 8, 14, 24)
RNG = random.Random(0)
FILE = "".join("".join(RNG.choices(LETTERS[:26], k=12)) + "\n" for _ in range(60))


def ids(text):
    return [LETTERS.index(letter) + 1 for letter in text]


def reciting(reply, num_prompt_tokens):
    """Logits of a model that gives this reply to any prompt of that length."""
    script = [0] * num_prompt_tokens + ids(reply) + [0] * 99
    return lambda text: [30.0 * (token == script[len(text)]) for token in range(64)]


@pytest.mark.parametrize("tree", ["auto", "chain:4", "batch:3", "dynamic:12"])
@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.8}, {"frequency_penalty": -2}])
def test_lookup_gives_plain_text(target, good, tree, with_model, options):
    engine = engine_of(target, good if with_model else None, tree=tree, lookup=True)
    params = SamplingParams(seed=1, max_tokens=120, ignore_eos=True, logprobs=1, prediction=FILE, **options)
    prompts = ["hello " * 20, "a", "hello " * 20]
    without = SamplingParams(seed=1, max_tokens=120, ignore_eos=True, logprobs=1, **options)
    plain = [visible(engine_of(target).generate(prompt, without)) for prompt in prompts]
    with where_drafting_pays(engine):
        done = [engine.generate(prompt, params) for prompt in prompts]
        together = engine.generate_many(prompts, params)
    assert list(map(visible, done)) == list(map(visible, together)) == plain
    assert done[2].stats.accepted_tokens > 30 and together[2].stats.accepted_tokens > 30


def test_a_copy_of_the_prompt_needs_few_calls_of_either_model(table_model):
    script = reciting(FILE, len(FILE))
    draft = TableBackend(script)
    engine = engine_of(table_model(script), draft, tree="dynamic:24", lookup=True)
    done = engine.generate(FILE, SamplingParams(temperature=0, max_tokens=len(FILE)))
    assert done.text == FILE
    assert done.stats.tokens_per_call > 18
    assert len(draft.rows_per_call) < len(FILE) / 10  # alone, it would need a call per guess


def test_an_earlier_reply_is_found_until_the_cache_is_cleared(table_model):
    engine = engine_of(table_model(reciting(FILE, 1)), tree="dynamic:16", lookup=True)
    params = SamplingParams(temperature=0, max_tokens=300)
    first, second = engine.generate("a", params), engine.generate("b", params)
    engine.clear_cache()
    third = engine.generate("c", params)
    assert second.stats.tokens_per_call > 10
    assert max(first.stats.tokens_per_call, third.stats.tokens_per_call) < 2


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize(
    "reply",
    [FILE, FILE[:300] + "NEW LINE\n" + FILE[300:], FILE[:200] + FILE[420:], "OK:\n" + FILE[400:] + FILE[:400]],
    ids=["same", "insertion", "deletion", "move"],
)
def test_a_prediction_is_followed_across_an_edit(table_model, reply, rule):
    engine = engine_of(table_model(reciting(reply, 1)), None, rule, "chain:20", lookup=True)
    done = engine.generate("a", SamplingParams(temperature=0, max_tokens=len(reply), prediction=FILE))
    assert done.text == reply
    assert done.stats.target_calls <= len(reply) / 21 + 15


def test_after_an_edit_the_nearest_of_several_equal_passages_is_taken():
    same, heads = tuple(range(100, 112)), [tuple(range(start, start + 10)) for start in (0, 20, 40)]
    prediction = Prediction(heads[0] + same + heads[1] + same + heads[2] + same)
    output, place = (*heads[0], *same, *heads[1], 99, *same), Place()
    for end in range(1, len(output) + 1):
        place = prediction.advance(place, output[:end])
    assert prediction.next_token(place) == 40


def test_the_targets_own_candidates_are_raced_against_the_noise(table_model):
    # Four equally likely tokens: without the noise, a single guess could be right only a quarter of the time.
    engine = engine_of(table_model(lambda text: [0, 0, 0, 0, -50, -50]), tree="chain:1", lookup=True)
    stats = engine.generate([1], SamplingParams(temperature=1, seed=0, max_tokens=400)).stats
    assert stats.accepted_tokens > 0.7 * stats.target_calls


def test_under_rejection_earlier_requests_do_not_change_the_text(table_model):
    model, params = table_model(random_table(4, 1, spread=2)), SamplingParams(seed=1, max_tokens=80)
    engine = engine_of(model, None, "rejection", lookup=True)
    first = engine.generate([1], params)
    engine.generate_many([[2], [3]], params)
    assert engine.generate([1], params).token_ids == first.token_ids
    assert first.stats.accepted_tokens > 10


@pytest.mark.parametrize("seed", range(10))
def test_suffix_matches_agree_with_a_search(seed):
    rng = random.Random(seed)
    text, index = tuple(rng.choices(range(3), [8, 1, 1], k=300)), NgramIndex(LENGTHS)
    index.add(text[:100], 0)
    index.add(text, 100)
    expected = []
    for length in reversed(LENGTHS):
        if followers := [text[end] for end in range(length, 300) if text[end - length : end] == text[-length:]]:
            expected.append((length, followers[-1], len(followers)))
    assert [(each.length, each.token, each.occurrences) for each in index.matches(text)] == expected


def test_the_ngram_index_is_bounded_and_keeps_what_is_recent():
    index, text = NgramIndex(LENGTHS, capacity=500), tuple(range(5000))
    index.add(text, 0)
    assert len(index) < 1100
    assert index.matches(text[:-1])[0].token == 4999 and not index.matches(text[:50])


def test_token_recycling_is_bounded_and_keeps_what_is_recent(table_model, monkeypatch):
    monkeypatch.setattr(token_recycling, "_CAPACITY", 50)
    model = table_model(lambda text: [9.0 * (token == (text[-1] + 1) % 200) for token in range(200)])
    engine = engine_of(model, tree="chain:1", lookup=True)
    engine.generate([0], SamplingParams(temperature=0, max_tokens=150))
    (source,) = (each for each in core_of(engine)._drafter._sources if isinstance(each, token_recycling.TokenRecycling))
    assert len(source._table) == 50
    assert source._table["", 147].tokens[0] == 148 and ("", 1) not in source._table


def test_a_model_can_draft_for_itself_at_four_bits(folders, target):
    params = SamplingParams(seed=1, max_tokens=80, ignore_eos=True)
    engine = Engine(folders["target"], "self", tree="chain:3")
    done = engine.generate("hello", params)
    assert visible(done) == visible(engine_of(target).generate("hello", params))
    assert 0.4 * done.stats.drafted_tokens < done.stats.accepted_tokens < done.stats.drafted_tokens
    assert engine.draft == "self"
    with pytest.raises(SpecraceError, match="q4 already"):
        Engine(folders["target"], "self", weights="q4")


def test_a_prediction_that_nothing_would_read_is_refused(folders):
    with pytest.raises(SpecraceError, match="prediction needs lookup"):
        Engine(folders["target"], "none").generate("a", SamplingParams(prediction="b"))
