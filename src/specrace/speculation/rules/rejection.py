"""Rejection sampling and its two refinements, which are the built-in rules that work on probabilities."""

from collections.abc import Iterator

import numpy as np

from specrace.speculation.rules.rule import Node, Rule, Weights, residual, total

_BISECTIONS = 24


class Rejection(Rule):
    """Speculative sampling (Chen et al. 2023, Algorithm 2), and its form for several guesses per node.

    A guess is kept with probability min(1, target / draft). If it is not, the target gives way to its residual, the
    part that the draft does not cover, and the next sibling is judged against that. With no sibling left, the output is
    drawn from the residual. Kobus & Gündüz call this GSD.
    """

    def verify(self, root: Node) -> Iterator[int]:
        node: Node | None = root
        while node is not None:
            token = self.next_token(node)
            yield token
            node = node.child(token)

    def next_token(self, node: Node) -> int:
        target = node.target
        for index, token in enumerate(node.guesses):
            draft = node.draft(index)
            if node.flip(target[token] / draft[token]):
                return token
            target = residual(target, draft)
        return node.choose(target)


class Block(Rule):
    """Block verification (Sun et al. 2024): a chain is judged as a whole, not token by token.

    Rejection stops at the first guess that fails. Here a prefix carries a weight, its chance of being kept, and a later
    guess that the target likes can make up for an earlier one that it did not. Each prefix gets a coin, and the longest
    that wins is kept. On average that is at least as many guesses as rejection keeps.
    """

    chains_only = True

    def verify(self, root: Node) -> list[int]:
        node, path, weight = root, list[int](), 1.0
        longest = 0, root.target  # The longest winning prefix's length, and the next token's weights.
        while node.guesses:
            token, draft = node.guesses[0], node.draft(0)
            rest = np.maximum(weight * node.target - draft, 0)
            if (mass := total(rest)) > 0 and node.flip(mass / (mass + (1 - weight))):
                longest = len(path), rest
            weight = min(1.0, weight * node.target[token] / draft[token])
            child = node.child(token)
            if weight == 0 or child is None:  # No longer prefix can win, so its rows must not be used.
                break
            node, path = child, [*path, token]
        else:
            if node.flip(weight):
                longest = len(path), node.target
        length, weights = longest
        return [*path[:length], root.choose(weights)]


class SpecTr(Rejection):
    """SpecTr's k-SEQ (Sun et al. 2023) keeps each of k independent guesses with chance min(1, target / (rho * draft)).

    Dividing by rho leaves room for the other guesses, so that together they never give a token more than the target
    does. The residual supplies the rest. Guesses that agree share a node, and pool their children there.
    """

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
