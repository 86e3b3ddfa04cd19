"""From the features of a node's candidates to the chance that each is the target's next token.

The model is a multinomial logistic regression with one more outcome, "none of them", whose score is zero. Every token
that the target emits is a labelled example, so it learns online: one Newton step per token, with slow forgetting.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specrace.errors import SpecraceError

_MEMORY_TOKENS = 400
_MIN_CHANCE = 0.002


@dataclass(frozen=True, eq=False)
class Feature:
    """A kind of evidence for a candidate, with the normal prior of its weight. The built-in priors were learnt with
    SmolLM2-1.7B and its 135M draft."""

    weight: float  # The mean at nodes that no draft model has expanded.
    weight_beside_model: float  # Other evidence counts for less where a draft model has spoken.
    deviation: float


Evidence = dict[int, list[tuple[Feature, float]]]  # For each candidate token, this lists features with their values.


def log_odds(chances: Sequence[float]) -> list[float]:
    """Return the log of each chance over that of all other tokens. With a weight of 1, they give the chances back."""
    rest = max(1 - sum(chances), 1e-4)
    return [math.log(max(chance, 1e-7) / rest) for chance in chances]


class AcceptanceModel:
    def __init__(self, features: Sequence[Feature], *, beside_model: bool = False) -> None:
        self._weights = {kind: kind.weight_beside_model if beside_model else kind.weight for kind in features}
        self._indexes = {feature: index for index, feature in enumerate(self._weights)}
        self._prior_precision = np.diag([feature.deviation**-2 for feature in self._weights])
        self._precision = self._prior_precision.copy()

    def rank(self, evidence: Evidence) -> tuple[list[int], list[float]]:
        """Return the candidates that stand a chance, the likeliest first, and their chances."""
        ranked = sorted(zip(self._chances(evidence), evidence, strict=True), reverse=True)
        ranked = [pair for pair in ranked if pair[0] > _MIN_CHANCE]
        return [token for _, token in ranked], [chance for chance, _ in ranked]

    def score(self, features: Sequence[tuple[Feature, float]]) -> float:
        """Return what these features add to a candidate's log-odds."""
        return sum(self._weights[feature] * value for feature, value in features)

    def learn(self, evidence: Evidence, next_token: int) -> None:
        if not evidence:
            return
        values = np.zeros((len(evidence), len(self._weights)))
        for row, features in zip(values, evidence.values(), strict=True):
            for feature, value in features:
                row[self._indexes[feature]] += value
        chances = np.array(self._chances(evidence))
        expected = chances @ values
        seen = values[list(evidence).index(next_token)] if next_token in evidence else 0
        self._precision += (self._prior_precision - self._precision) / _MEMORY_TOKENS
        self._precision += (values.T * chances) @ values - np.outer(expected, expected)
        weights = np.linalg.solve(self._precision, seen - expected) + list(self._weights.values())
        self._weights = dict(zip(self._weights, weights.tolist(), strict=True))

    def _chances(self, evidence: Evidence) -> list[float]:
        weights, odds = self._weights, []
        for features in evidence.values():
            score = 0.0
            try:
                for feature, value in features:
                    score += weights[feature] * value
            except KeyError as error:
                raise SpecraceError(f"a draft source used {error}; add it to the source's `features`") from None
            odds.append(math.exp(min(score, 50)))
        total = 1 + sum(odds)
        return [own_odds / total for own_odds in odds]
