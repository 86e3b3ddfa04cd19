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
from specrace.sampling.host_logits import HostLogits
from specrace.sampling.state import SamplingState
from specrace.speculation.tree import DraftTree
from specrace.utils.checks import invalid_value
from specrace.utils.isa import chosen_isa, sampler_kernels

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
        self, tree: DraftTree, index: int, logits: Logits, state: SamplingState, *, with_replacement: bool
    ) -> None:
        self._tree = tree
        self._index = index
        self._logits = logits
        self._state = state
        self._with_replacement = with_replacement
        self._sample = tree.samples.get(index)
        self._children: dict[int, Node] = {}
        self._uses = itertools.count()

        self.sampled = self._sample is not None  # If False, the guesses are fixed, as lookup's are.
        self.guesses = tuple(tree.children[index] if self._sample is None else self._sample.tokens)

    @functools.cached_property
    def target(self) -> Weights:
        """The target's probabilities, after temperature and truncation. Do not write to them."""
        return normalized(self._logits.probabilities(self._index, self._state))

    @functools.cached_property
    def target_logits(self) -> Weights:
        """The target's raw logits, which no setting has touched."""
        return np.array(self._logits.row(self._index), np.float64)

    @functools.cached_property
    def draft_logits(self) -> Weights | None:
        """The draft model's raw logits, with -inf for tokens that it lacks. Without a model, it is None.

        At a node without guesses they cost a call of the draft model, which a head on the target's states cannot make.
        """
        models = self._tree.models
        if models is None or (row := models.draft_logits(self._tree.path(self._index))) is None:
            return None
        return np.pad(row.astype(np.float64), (0, len(self.target_logits) - len(row)), constant_values=-np.inf)

    def probabilities(self, logits: ArrayLike) -> Weights:
        """Apply the request's settings and grammar to any logits, in the way that makes `target` of `target_logits`."""
        row = checked_logits(logits, "probabilities()")
        if (size := len(row.row(0))) != len(self.target_logits):
            raise SpecraceError(f"a rule gave probabilities() {size} logits; it takes {len(self.target_logits)}")
        return normalized(row.probabilities(0, self._state))

    def embeddings(self, token_ids: ArrayLike) -> NDArray[np.float32]:
        """Return a copy of these rows of the target's input embedding, without any scale that the model applies."""
        ids, size = np.asarray(token_ids), len(self.target_logits)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or ids.min() < 0 or ids.max() >= size:
            raise invalid_value("the argument of embeddings()", token_ids, f"a list of token ids from 0 to {size - 1}")
        assert self._tree.models is not None
        return self._tree.models.embeddings(ids.tolist())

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


def checked_logits(values: ArrayLike, where: str) -> HostLogits:
    """Check a row of logits that a user's rule or drafter has made, and wrap it for the engine's own sampler."""
    try:
        row = np.ascontiguousarray(values, np.float32)
    except (TypeError, ValueError):
        row = np.empty(0, np.float32)
    if row.ndim != 1 or not len(row) or not np.isfinite(row.max()):
        raise invalid_value(f"the argument of {where}", values, "a row of logits, finite or -inf but not all -inf")
    return HostLogits(row[None], sampler_kernels(chosen_isa()))
