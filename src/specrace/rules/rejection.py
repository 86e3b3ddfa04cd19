"""Speculative sampling (Chen et al. 2023, Algorithm 2), and its form for several candidates per node.

A guess is kept with probability min(1, target / draft). If it is not, the target gives way to its residual, the part
that the draft does not cover, and the next sibling is judged against that. With no sibling left, the output is drawn
from the residual. This is exact only if the siblings are samples from the draft, in order and unpruned.

The text for a seed depends on the drafter and the shape. Every random number is keyed by the round and the node, so it
depends on nothing else. A round is named by its position, which no other round shares.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from specrace.backends.contract import Logits
from specrace.rules.race import Race
from specrace.rules.rule import Candidates
from specrace.sampling.draw import Draw
from specrace.trees.tree import TokenTree

Weights = NDArray[np.float64]


class Rejection:
    keeps_text = False

    def candidates(self, draft: Logits, row: int, draw: Draw, node: int, count: int, *, scored: bool) -> Candidates:
        # The order of finishing in a race of their own is a sample without replacement.
        private = draw._replace(noise=draw.noise.stream("draft", draw.round_position, node))
        tokens, _ = draft.finishers(row, private, count)
        return Candidates(tokens, [], None if draw.sampling.greedy else draft.probabilities(row, draw))

    def verify(self, tree: TokenTree, target: Logits, draw: Draw) -> Iterator[tuple[int, int]]:
        if draw.sampling.greedy:  # both rules then keep a guess exactly when it is the target's best token
            yield from Race().verify(tree, target, draw)
            return
        node: int | None = 0
        while node is not None:
            token = self._next_token(tree, node, _normalized(target.probabilities(node, draw)), draw)
            yield node, token
            node, draw = tree.children[node].get(token), draw.after([token])

    def _next_token(self, tree: TokenTree, node: int, target: Weights, draw: Draw) -> int:
        sampled_from = tree._distributions.get(node)
        unused = np.zeros_like(target)  # the draft's weights, less the siblings already judged
        if sampled_from is not None:
            unused[: len(sampled_from)] = sampled_from
        for token, child in tree.children[node].items():
            if unused[token] == 0:  # a fixed guess: a sample from a point mass
                draft = np.zeros_like(target)
                draft[token] = 1
            else:
                draft = _normalized(unused)
            if draw.noise.uniform("accept", draw.round_position, child) * draft[token] < target[token]:
                return token
            residual = np.maximum(target - draft, 0)
            if residual.any():  # only rounding can leave nothing
                target = _normalized(residual)
            unused[token] = 0
        totals = np.cumsum(target)
        return int(np.searchsorted(totals, draw.noise.uniform("residual", draw.round_position) * totals[-1]))


def _normalized(weights: NDArray[np.floating]) -> Weights:
    # cumsum adds in order. The order of sum is NumPy's own affair, and might change a seed's text between versions.
    result: Weights = weights / np.cumsum(weights, dtype=np.float64)[-1:]
    return result
