"""Rules that work on probabilities, ours and users' alike. They keep the target's distribution, not a seed's text.

Such a rule is exact only if the guesses are samples from the draft, in order and unpruned. Every random number is keyed
by the round and the node, so a seed's text depends on the drafter and the shape but on nothing else.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specrace.backends.base import Logits
from specrace.errors import SpecraceError
from specrace.sampling.state import SamplingState
from specrace.speculation.tree import TokenTree

Weights = NDArray[np.float64]


class Rule(ABC):
    """Subclass this to verify guesses in a way of your own."""

    with_replacement = False  # If True, the draft model draws a node's guesses independently.
    chains_only = False  # If True, trees with branches are refused.
    lossy = False  # Set it if the rule changes the target's distribution, and results will say so.

    @abstractmethod
    def verify(self, root: "Node") -> Iterable[int]:
        """Return the round's output: a path of guesses from the root, which may be empty, and then one token more."""


class Node:
    """A point in a round's tree, with the two models' views of the next token. Only the engine makes these.

    A node is valid only while `Rule.verify` runs. Its distributions are float64 arrays of shape [vocabulary].
    """

    def __init__(
        self, tree: TokenTree, index: int, logits: Logits, state: SamplingState, *, with_replacement: bool
    ) -> None:
        self._tree = tree
        self._index = index
        self._logits = logits
        self._state = state
        self._with_replacement = with_replacement
        self._sample = tree._samples.get(index)
        self._children: dict[int, Node] = {}
        self._uses = itertools.count()

        self.sampled = self._sample is not None  # If False, the guesses are fixed, as lookup's are.
        self.guesses = tuple(tree.children[index] if self._sample is None else self._sample.tokens)

    @functools.cached_property
    def target(self) -> Weights:
        """This holds the target's probabilities, after temperature and truncation. Do not write to it."""
        return normalized(self._logits.probabilities(self._index, self._state))

    def draft(self, index: int) -> Weights:
        """Return the distribution that `guesses[index]` was drawn from. A fixed guess comes from a point mass."""
        weights = np.zeros_like(self.target)
        if self._sample is None:
            weights[self.guesses[index]] = 1
        else:
            weights[: len(self._sample.distribution)] = self._sample.distribution
            if not self._with_replacement:
                weights[list(self.guesses[:index])] = 0
        return normalized(weights)

    def child(self, token: int) -> "Node | None":
        """Return the node after this token, or None if the token was not guessed."""
        if token not in self._children and (index := self._tree.children[self._index].get(token)) is not None:
            state = self._state.after([int(token)])
            self._children[token] = Node(
                self._tree, index, self._logits, state, with_replacement=self._with_replacement
            )
        return self._children.get(token)

    def flip(self, chance: float) -> bool:
        """Return True with this probability, independently of all else."""
        return self._state.noise.flip(chance, "verify", *self._fresh_key())

    def choose(self, weights: ArrayLike) -> int:
        """Return an index drawn in proportion to the weights, independently of all else."""
        values = np.asarray(weights, np.float64)
        if values.ndim != 1 or not 0 < values.sum() < np.inf or values.min() < 0:
            raise SpecraceError("a rule called choose() with weights that are negative, not finite or all zero")
        return self._state.noise.choose(values, "verify", *self._fresh_key())

    def _fresh_key(self) -> tuple[int, int, int]:
        return self._state.round_position, self._index, next(self._uses)  # No other round has this position.


def total(weights: NDArray[np.floating]) -> float:
    # cumsum adds in order. np.sum promises no order, so a new NumPy might change a seed's text.
    return float(np.cumsum(weights, dtype=np.float64)[-1])


def normalized(weights: NDArray[np.floating]) -> Weights:
    return np.asarray(weights, np.float64) / total(weights)


def residual(target: Weights, covered: Weights) -> Weights:
    """Return the distribution of the part of the target that is not covered."""
    rest = np.maximum(target - covered, 0)
    return normalized(rest) if rest.any() else target  # Only rounding can leave nothing.
