"""Each rule in examples/methods/ follows its paper, says that it is lossy, and fails an audit."""

import dataclasses
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support.engines import engine_of
from support.enumeration import exact_law
from support.methods import method
from support.tables import TableBackend, random_table

from specrace import SamplingParams, SpecraceError, audit

Bild, Contrastive = method("bild", "Bild"), method("contrastive", "Contrastive")
Lantern, Relaxed = method("lantern", "Lantern"), method("specdec", "Relaxed")
PROMPT, GREEDY = [1, 2], SamplingParams(temperature=0, max_tokens=150)
TARGET = random_table(12, seed=0, spread=1.5)
DRAFT = random_table(12, seed=1, like=TARGET)


def with_context(table):
    """Greedy decoding would soon go round in a circle, unless the logits also depend on the position."""
    return lambda text: table((*text[:-2], (text[-2] + len(text)) % 12, text[-1])) if len(text) > 1 else table(text)


BIG, LITTLE = with_context(TARGET), with_context(DRAFT)


def with_embeddings(model, table):
    ops = SimpleNamespace(embedding=SimpleNamespace(look_up=lambda ids: table[ids]), to_host=np.float32)
    model.backend.head_ops = lambda *_: ops
    return model


def test_bild_writes_the_text_of_its_paper(table_model):
    text, events = [*PROMPT, int(BIG(PROMPT).argmax())], set()
    while len(text) < 152:
        start = len(text)
        while len(text) < start + 3 and softmax(LITTLE(text)).max() >= 0.35:
            text.append(int(LITTLE(text).argmax()))
        too_far = [at for at in range(start, len(text)) if -log_softmax(BIG(text[:at]))[text[at]] > 2]
        events.add("rollback" if too_far else "fallback" if len(text) < start + 3 else "full run")
        del text[min(too_far, default=len(text)) :]
        text.append(int(BIG(text).argmax()))
    engine = engine_of(table_model(BIG), TableBackend(LITTLE), Bild(fallback=0.35, rollback=2), "chain:3")
    assert engine.generate(PROMPT, GREEDY).token_ids == text[2:152] and len(events) == 3


def test_specdec_writes_the_text_of_its_paper(table_model):
    text, verdicts = [*PROMPT, int(BIG(PROMPT).argmax())], set()
    while len(text) < 152:
        for _ in range(4):
            guess, scores = int(LITTLE(text).argmax()), log_softmax(BIG(text))
            verdicts.add(verdict := (guess in np.argsort(-scores)[:2], scores.max() - scores[guess] <= 1))
            if not all(verdict):
                break
            text.append(guess)
        text.append(int(BIG(text).argmax()))
    engine = engine_of(table_model(BIG), TableBackend(LITTLE), Relaxed(top=2, gap=1), "chain:4")
    assert engine.generate(PROMPT, GREEDY).token_ids == text[2:152] and len(verdicts) == 4


def test_the_contrastive_rule_gives_the_law_of_contrastive_decoding(table_model):
    """That includes the first token and the one after a whole chain, for which nothing was drafted."""
    expert, amateur = random_table(3, seed=2), random_table(3, seed=3)

    def contrast(text):
        is_plausible = softmax(expert(text)) >= 0.3 * softmax(expert(text)).max()
        return softmax(np.where(is_plausible, 1.5 * expert(text) - 0.5 * amateur(text), -np.inf) / 0.7)

    engine = engine_of(table_model(expert), TableBackend(amateur), Contrastive(alpha=0.3, beta=0.5), "chain:1")
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=3)
    law = exact_law(lambda: tuple(engine.generate(PROMPT, params).token_ids))
    expected = {
        output: math.prod(contrast((*PROMPT, *output[:at]))[token] for at, token in enumerate(output))
        for output in itertools.product(range(3), repeat=3)
    }
    assert {output: law.get(output, 0) for output in expected} == pytest.approx(expected, abs=1e-6)
    assert 4 < len(law) < 27


def test_the_contrastive_rule_needs_a_draft_model(table_model):
    with pytest.raises(SpecraceError, match="needs a small language model"):
        engine_of(table_model(TARGET), rule=Contrastive(), lookup=True).generate(PROMPT, GREEDY)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"delta": 0}, [0.6, 0.3, 0.1]),
        # Token 2 takes 0.3 from token 1, but not 0.6 more from token 0. It is kept half the time, or gives way to 0.
        ({"delta": 0.35}, [0.1 + 0.8 * 0.5, 0.1, 0.8 * 0.5]),
        ({"delta": 0.95, "num_neighbours": 1}, [0.5, 0.1, 0.4]),
        ({"delta": 0.95}, [0.1, 0.1, 0.8]),
    ],
)
def test_lantern_gives_the_law_of_its_paper(table_model, options, expected):
    model = with_embeddings(table_model(lambda text: np.log([0.6, 0.3, 0.1])), np.array([[9.0], [2.0], [1.0]]))
    draft = TableBackend(lambda text: np.log([0.1, 0.1, 0.8]))
    engine, params = engine_of(model, draft, Lantern(**options), "chain:1"), SamplingParams(seed=0, max_tokens=2)
    law = exact_law(lambda: engine.generate(PROMPT, dataclasses.replace(params, temperature=1)).token_ids[1])
    assert [law[token] for token in range(3)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "temperature"),
    [(Bild, 0), (Bild, 1), (Relaxed, 0), (Relaxed, 1), (Contrastive, 0), (Contrastive, 1), (Lantern, 1)],
)
def test_a_lossy_rule_says_so_and_fails_an_audit(table_model, rule, temperature):
    model = with_embeddings(table_model(BIG), np.random.default_rng(0).normal(size=(12, 4)))
    engine = engine_of(model, TableBackend(LITTLE), rule(), "chain:4")
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=128)
    result = audit(engine, [PROMPT], params, num_tokens=1024 if temperature else 128)
    assert engine.generate(PROMPT, dataclasses.replace(params, max_tokens=1)).stats.lossy and not result.passed
    assert result.p_value < 1e-4 if temperature else result.forks
