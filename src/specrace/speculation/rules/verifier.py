"""A rule as the loop uses it: a way to draw candidates, and the way to verify them that goes with it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.sampling.state import SamplingState
from specrace.speculation.tree import TokenTree


class Candidates(NamedTuple):
    tokens: list[int]  # with repeats, if they were drawn with replacement
    chances: list[float]  # that each will be the output; empty unless asked for
    distribution: NDArray[np.float32] | None = None  # what they were sampled from, if verification needs it


class Verifier(Protocol):
    name: str
    keeps_text: bool  # for a seed, whatever is drafted. If so, trees may be pruned and sized at will.
    chains_only: bool
    with_replacement: bool

    def candidates(
        self, draft: Logits, row: int, draw: SamplingState, node: int, count: int, *, scored: bool
    ) -> Candidates:
        """Up to `count` children for a node, from the draft model's logits there."""

    def verify(self, tree: TokenTree, target: Logits, draw: SamplingState) -> Iterator[tuple[int, int]]:
        """Yield (node, the token that follows it) down the tree. Every token but the last is a child.

        `target` has a row per node, and `draw` is the root's. The caller may stop early.
        """
