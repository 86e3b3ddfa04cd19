"""LANTERN (Jang et al. 2024, arXiv 2410.03355): a guess is credited with the probability of tokens that are like it.

The target's probability moves from the guess's nearest neighbours to the guess, up to a limit on the total variation.
Chen et al.'s rule then runs on that altered distribution, so the rule is lossy. The paper is about image tokens and
their codebook. Here the neighbours are those in the target's embeddings. Greedy decoding has nothing to move.

specrace generate "Why is the sky blue?" --rule examples/methods/lantern.py:Lantern --tree chain:4 --temperature 1
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from specrace import Node, Rule


class Lantern(Rule):
    """An instance serves one target, because it keeps a float32 copy of its embeddings."""

    lossy = chains_only = True

    def __init__(self, num_neighbours: int = 1000, delta: float = 0.2) -> None:
        """At most `delta` of the probability is moved."""
        self.num_neighbours, self.delta = num_neighbours, delta
        self.table = self.squared_lengths = np.empty(0, np.float32)
        self.nearest: dict[int, NDArray[np.intp]] = {}

    def verify(self, root: Node) -> Iterator[int]:
        node: Node | None = root
        while node is not None:
            token = self.next_token(node)
            yield token
            node = node.child(token)

    def next_token(self, node: Node) -> int:
        if not node.guesses:
            return node.choose(node.target)
        guess, draft, altered = node.guesses[0], node.draft(0), node.target.copy()
        if altered[guess] >= draft[guess]:  # It is kept whatever its neighbours are, and finding them is slow.
            return guess
        neighbours = self.neighbours(node, guess)
        moved = neighbours[np.cumsum(altered[neighbours]) <= self.delta]
        altered[guess] += altered[moved].sum()
        altered[moved] = 0
        if node.flip(altered[guess] / draft[guess]):
            return guess
        rest = np.maximum(altered - draft, 0)
        return node.choose(rest if rest.any() else altered)

    def neighbours(self, node: Node, token: int) -> NDArray[np.intp]:
        """Return the other tokens that are nearest by Euclidean distance, in order."""
        if not len(self.table):
            self.table = node.embeddings(range(len(node.target)))
            self.squared_lengths = np.einsum("ij,ij->i", self.table, self.table)
        if token not in self.nearest:
            order = np.argsort(self.squared_lengths - 2 * (self.table @ self.table[token]), kind="stable")
            self.nearest[token] = order[order != token][: self.num_neighbours].copy()
        return self.nearest[token]
