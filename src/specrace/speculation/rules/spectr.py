"""SpecTr's k-SEQ (Sun et al. 2023): k independent guesses, each kept with probability min(1, target / (rho * draft)).

Dividing by rho leaves room for the other guesses, so that together they never give a token more than the target does.
The residual supplies the rest. Guesses that agree share a node, and pool their children there.
"""

import numpy as np

from specrace.speculation.rules.rejection import Rejection
from specrace.speculation.rules.rule import Node, Weights, residual, total

_BISECTIONS = 24


class SpecTr(Rejection):
    with_replacement = True

    def next_token(self, node: Node) -> int:
        # Rejection is k-SEQ for one guess, and is optimal for fixed ones.
        if not node.sampled or len(node.guesses) < 2:
            return super().next_token(node)
        target, draft, count = node.target, node.draft(0), len(node.guesses)
        rho = least_rho(target, draft, count)
        for token in node.guesses:
            if node.flip(target[token] / (rho * draft[token])):
                return token
        kept_by_one = np.minimum(draft, target / rho)
        return node.choose(residual(target, kept_by_one * _expected_tries(total(kept_by_one), count)))


def least_rho(target: Weights, draft: Weights, count: int) -> float:
    """The divisor is valid once it is as large as the number of guesses that are tried on average."""
    shared = (target > 0) & (draft > 0)
    if not shared.any():
        return float(count)
    target, draft = target[shared], draft[shared]
    low, high = 1.0, float(count)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if _expected_tries(total(np.minimum(draft, target / middle)), count) <= middle:
            high = middle
        else:
            low = middle
    return high


def _expected_tries(acceptance: float, count: int) -> float:
    """Compute (1 - (1 - acceptance) ** count) / acceptance as a sum, which holds at 0 and rounds alike everywhere."""
    tries = 0.0
    for _ in range(count):
        tries = 1 + (1 - acceptance) * tries
    return tries
