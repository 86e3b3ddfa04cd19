"""From the evidence for a node's candidates to the chance that each is the target's next token.

This is a multinomial logistic regression with one more outcome, "none of them", whose score is zero. Every token that
the target emits is a labelled example, so it learns as it goes: one Newton step per token, slowly forgetting.
"""

import math
from collections.abc import Sequence

import numpy as np

Clue = tuple[int, float]  # a feature's index, and its value
Evidence = dict[int, list[Clue]]  # by candidate token

_MEMORY_TOKENS = 400
_LEAST_CHANCE = 0.002


class Odds:
    def __init__(self, prior: Sequence[tuple[float, float]]) -> None:
        """`prior` has a weight and its spread for each feature."""
        self.weights = [weight for weight, _ in prior]
        self._least_precision = np.diag([spread**-2 for _, spread in prior])
        self._precision = self._least_precision.copy()

    def rank(self, evidence: Evidence) -> tuple[list[int], list[float]]:
        """The candidates that stand a chance, likeliest first, and their chances."""
        ranked = sorted(zip(self._chances(evidence), evidence, strict=True), reverse=True)
        ranked = [pair for pair in ranked if pair[0] > _LEAST_CHANCE]
        return [token for _, token in ranked], [chance for chance, _ in ranked]

    def learn(self, evidence: Evidence, next_token: int) -> None:
        if not evidence:
            return
        features = np.zeros((len(evidence), len(self.weights)))
        for row, clues in zip(features, evidence.values(), strict=True):
            for index, value in clues:
                row[index] += value
        chances = np.array(self._chances(evidence))
        expected = chances @ features
        seen = features[list(evidence).index(next_token)] if next_token in evidence else 0
        self._precision += (self._least_precision - self._precision) / _MEMORY_TOKENS
        self._precision += (features.T * chances) @ features - np.outer(expected, expected)
        self.weights = (np.linalg.solve(self._precision, seen - expected) + self.weights).tolist()

    def _chances(self, evidence: Evidence) -> list[float]:
        weights, odds = self.weights, []
        for clues in evidence.values():
            score = 0.0
            for index, value in clues:
                score += weights[index] * value
            odds.append(math.exp(min(score, 50)))
        total = 1 + sum(odds)
        return [each / total for each in odds]
