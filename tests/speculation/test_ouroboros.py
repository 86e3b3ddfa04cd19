"""Lookup speeds up and extends a draft model, in each of the ways of Ouroboros (Zhao et al. 2024)."""

import itertools

import numpy as np
from support.engines import engine_of
from support.tables import TableBackend

from specrace import SamplingParams

VOCAB = 800
PHRASE = list(range(500, 512))


def sure_of(choose):
    return lambda text: 20.0 * (np.arange(VOCAB) == choose(text))


def reciting(script):
    return sure_of(lambda text: script[len(text) % len(script)])


def run(engine, draft, prompt, num_tokens):
    """Return the completion, and how many calls the draft model took for each token."""
    draft.rows_per_call.clear()
    done = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=num_tokens, trace=True))
    return done, len(draft.rows_per_call) / num_tokens


def test_phrases_save_calls_of_the_draft_model(table_model):
    script = [token for start in range(1, 100, 4) for token in (*range(start, start + 4), *PHRASE)]
    target, draft = table_model(reciting(script)), TableBackend(reciting(script))
    (alone, alone_calls), (both, both_calls) = (
        run(engine_of(target, draft, tree="dynamic:16", lookup=lookup), draft, script[:1], 399)
        for lookup in (False, True)
    )
    assert both.token_ids == alone.token_ids
    assert both_calls < 0.5 * alone_calls and both.stats.target_calls <= 1.1 * alone.stats.target_calls


def test_a_phrase_is_hung_on_the_end_of_the_draft(table_model):
    script = [token for start in range(1, 100, 4) for token in (*range(start, start + 4), *PHRASE)]
    draft = TableBackend(reciting([0 if token in PHRASE[2:] else token for token in script]))  # It can only begin one.
    (alone, _), (both, _) = (
        run(engine_of(table_model(reciting(script)), draft, tree="dynamic:24", lookup=lookup), draft, script[:1], 399)
        for lookup in (False, True)
    )
    rounds = [dict(zip(each.output, each.sources, strict=True)) for each in both.trace]
    extended = [each for each in rounds if "model" in each.values() and each.get(PHRASE[-1]) in ("lookup", "recycling")]
    assert len(extended) > 12
    assert both.stats.tokens_per_call > 4 * alone.stats.tokens_per_call


def test_phrases_come_from_earlier_requests(table_model):
    script = list(range(1, 300))
    draft = TableBackend(reciting(script))
    engine = engine_of(table_model(reciting(script)), draft, tree="dynamic:16", lookup=True)
    (_, first_calls), (second, second_calls) = (run(engine, draft, [prompt], 200) for prompt in (700, 701))
    assert second_calls < 0.2 * first_calls and second.stats.tokens_per_call > 14


def test_phrases_come_from_verification_past_the_first_miss(table_model):
    """The text counts up, so it never repeats. The draft says a synonym for every eighth token, and goes on rightly."""
    target = table_model(sure_of(lambda text: text[-1] % 400 + 1))
    draft = TableBackend(sure_of(lambda text: (token := text[-1] % 400 + 1) + 400 * (token % 8 == 0) * (token < 400)))
    (forgetful, forgetful_calls), (learning, learning_calls) = (
        run(engine_of(target, draft, tree="dynamic:24", lookup=True, reuse=reuse), draft, [1], 380)
        for reuse in (False, True)
    )
    assert learning.token_ids == forgetful.token_ids == list(range(2, 382))
    assert "recycling" in itertools.chain.from_iterable(each.sources for each in learning.trace)
    assert learning_calls < 0.6 * forgetful_calls
    assert learning.stats.tokens_per_call >= forgetful.stats.tokens_per_call
