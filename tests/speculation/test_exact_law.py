"""Every rule gives the target's joint law, by enumeration of the real engine's random choices."""

import itertools
import math

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of
from support.enumeration import exact_law
from support.tables import TableBackend

from specrace import SamplingParams
from specrace.speculation.rules.rejection import Rejection, least_rho

PROMPT, LENGTH = [1, 2], 3
PARAMS = SamplingParams(temperature=1, seed=0, max_tokens=1 + LENGTH)
FLOAT32_ROUNDING = 1e-6


def table(seed, allowed=lambda text: [1, 1, 1]):
    def probabilities(text):
        weights = np.random.default_rng([seed, *text]).uniform(0.1, 1, 3) ** 2 * allowed(text)
        return weights / weights.sum()

    return probabilities


def without(shift):
    return lambda text: np.arange(3) != (sum(text) + shift) % 3


PAIRS = {
    "dense": (table(1), table(2)),
    "zeros": (table(1, without(0)), table(2, without(1))),
    "zeros in the target": (table(1, without(0)), table(2)),
    "zeros in the draft": (table(1), table(2, without(0))),
    "disjoint": (table(1, without(0)), table(2, lambda text: ~without(0)(text))),
    "equal": (table(1), table(1)),
}


def as_logits(probabilities):
    def logits_after(text):
        # The first token comes with the prompt, undrafted, so it would only multiply the work.
        chances = probabilities(text) if len(text) > len(PROMPT) else np.eye(len(probabilities(text)))[0]
        with np.errstate(divide="ignore"):
            return np.log(chances)

    return logits_after


def largest_error(engine, target):
    law = exact_law(lambda: tuple(engine.generate(PROMPT, PARAMS).token_ids[1:]))
    return max(
        abs(law.get(text, 0) - math.prod(target((*PROMPT, 0, *text[:at]))[token] for at, token in enumerate(text)))
        for text in itertools.product(range(3), repeat=LENGTH)
    )


class WithReplacement(Rejection):
    with_replacement = True


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(
    ("rule", "tree"),
    [
        ("race", "fanout:2x1"),
        ("rejection", "chain:2"),
        ("rejection", [(1,), (2,), (1, 1)]),
        ("block", "chain:2"),
        ("spectr", "batch:2"),
    ],
    ids=str,
)
def test_the_joint_law_is_the_targets(table_model, rule, tree, pair):
    target, draft = PAIRS[pair]
    engine = engine_of(table_model(as_logits(target), max_positions=6), TableBackend(as_logits(draft)), rule, tree)
    assert largest_error(engine, target) < FLOAT32_ROUNDING


@pytest.mark.parametrize(("rule", "tree"), [("spectr", "fanout:2x1"), (WithReplacement(), "fanout:2x1")])
def test_guesses_that_agree_may_pool_their_children(table_model, rule, tree):
    target, draft = table(1), table(2, without(0))
    engine = engine_of(table_model(as_logits(target), max_positions=6), TableBackend(as_logits(draft)), rule, tree)
    assert largest_error(engine, target) < FLOAT32_ROUNDING


@pytest.mark.parametrize("rule", ["race", "rejection", "block", "spectr"])
def test_fixed_guesses_keep_the_law(table_model, rule):
    engine = engine_of(table_model(as_logits(table(1))), Oracle([0, 2, 1, 1, 0, 2]), rule, "chain:3")
    assert largest_error(engine, table(1)) < FLOAT32_ROUNDING


def test_a_slight_bias_shows(table_model):
    class Lenient(Rejection):
        def next_token(self, node):
            return node.guesses[0] if node.guesses and node.flip(0.001) else super().next_token(node)

    target, draft = PAIRS["dense"]
    engine = engine_of(table_model(as_logits(target)), TableBackend(as_logits(draft)), Lenient(), "chain:1")
    assert largest_error(engine, target) > 10 * FLOAT32_ROUNDING


def guesses_kept(table_model, target, draft, rule, tree, depth):
    """In the first round, on average. The context ends where that round must."""
    model = table_model(as_logits(lambda text: target), max_positions=len(PROMPT) + depth + 2)
    engine = engine_of(model, TableBackend(as_logits(lambda text: draft)), rule, tree)

    def first_round():
        chunks = engine.stream([0, 1], SamplingParams(temperature=1, seed=0))
        return sum(1 for _ in itertools.takewhile(lambda chunk: chunk.drafted, itertools.islice(chunks, 1, None)))

    return sum(count * chance for count, chance in exact_law(first_round).items())


@pytest.mark.parametrize(("rule", "expected"), [("rejection", 10 / 9), ("block", 11 / 9)])
def test_block_verification_keeps_more_than_rejection(table_model, rule, expected):
    assert guesses_kept(table_model, [1 / 3, 2 / 3], [2 / 3, 1 / 3], rule, "chain:2", 2) == pytest.approx(expected)


TOY_TARGET, TOY_DRAFT = [0.5, 0.3, 0.15, 0.05], [0.2, 0.2, 0.3, 0.3]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(WithReplacement(), [0.6, 0.76, 0.828]), ("spectr", [0.6, 0.785330, 0.858519])],
    ids=["with replacement", "spectr"],
)
def test_independent_guesses_are_kept_as_often_as_they_should_be(table_model, rule, expected):
    kept = [guesses_kept(table_model, TOY_TARGET, TOY_DRAFT, rule, f"batch:{count}", 1) for count in (1, 2, 3)]
    assert kept == pytest.approx(expected, abs=2e-6)


def test_rho_has_its_known_values():
    found = [least_rho(np.array(TOY_TARGET), np.array(TOY_DRAFT), count) for count in (1, 2, 3, 4)]
    assert found == pytest.approx([1, 1.463325, 1.792593, 2.030036], abs=1e-6)
