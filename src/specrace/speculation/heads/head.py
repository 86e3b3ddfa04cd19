"""What all kinds of head share: the access to their weights, and the vocabulary that they score."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import CacheSize, Logits
from specrace.backends.head_ops import HeadOps, Linear, Rows, outputs_of
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.tensors import to_floats
from specrace.models.spec import Place, TensorMap
from specrace.speculation.drafters.source import Frontier, ModelSource, SourceSetup
from specrace.speculation.drafters.vocabulary_subset import WHOLE_FOR_HEADS, subset_for
from specrace.speculation.heads.spec import HeadSpec

MAX_STEPS = 8  # Heads are trained for about this many steps, and a longer copy is better left to lookup.
_COPY_TOLERANCE = 0.03  # A matrix in six bits or more is this close to the one that it was made from.


class Head(NamedTuple):
    """A head's weights are loaded once, and each engine that uses them makes a source of its own."""

    make_source: Callable[[SourceSetup], ModelSource]
    weight_bytes: int
    cache_size: CacheSize


class HeadSource(ModelSource):
    """A head's network, as a draft source. Each kind of head has a subclass, which loads its parts by their roles."""

    def __init__(self, spec: HeadSpec, tensors: TensorMap, token_ids: NDArray[np.intp] | None, ops: HeadOps) -> None:
        """`token_ids` has the target's token for each output, or the order of the tokens in clusters."""
        super().__init__()
        self.name, self.taps = spec.method, spec.taps
        self.spec, self.tensors, self.token_ids, self.ops = spec, tensors, token_ids, ops
        self.cache_size = CacheSize(0)
        if spec.model.layers:
            self._layers = ops.layers(spec.model, tensors)
            self.cache_size = self._layers.cache_size
        self._max_depth = spec.num_depths or MAX_STEPS
        self._no_logits = ops.logits(ops.embedding.look_up([0])[:0, :1], np.zeros(1, np.intp))  # They have no rows.
        self._load_parts()

    def for_engine(self, setup: SourceSetup) -> Self:
        """Return a copy that shares the weights, and has one engine's settings."""
        source = copy.copy(self)
        source._set_up(setup)  # noqa: SLF001
        return source

    def _set_up(self, setup: SourceSetup) -> None:
        self.max_positions, self._may_remember = setup.target.backend.max_positions, setup.may_remember
        self._subset = None if self.spec.num_draft_tokens else subset_for(setup.target, WHOLE_FOR_HEADS)

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        rows = itertools.count()
        return [next(rows) if frontier.tree.depths[node] < self._max_depth else None for node in frontier.nodes]

    def _nodes_with_rows(self, frontier: Frontier) -> list[int]:
        return [node for node in frontier.nodes if frontier.tree.depths[node] < self._max_depth]

    @abstractmethod
    def _load_parts(self) -> None:
        """Load the parts around the layers."""

    def tensor(self, role: str) -> StoredTensor:
        return self.tensors[Place(role)][0]

    def linear(self, role: str, *, is_output: bool = False) -> Linear:
        biases = self.tensors.get(Place(f"{role}.bias"), [])
        return self.ops.linear(self.tensor(role), *biases, is_output=is_output)

    def norm(self, role: str, layer: int | None = None) -> Callable[[Rows], Rows]:
        """A norm that the head lacks does nothing."""
        if (stored := self.tensors.get(Place(role, layer))) is None:
            return lambda rows: rows
        weights = stored[0].read_floats() + np.float32(self.spec.model.norm_offset)
        return self.ops.norm(weights, self.spec.model.norm_epsilon)

    def own_or_shared(self, role: Literal["embedding", "lm_head"]) -> Linear:
        """Many heads store a frozen copy of the target's matrix, which would be most of their memory."""
        targets = self.ops.embedding if role == "embedding" else self.ops.output_layer
        if Place(role) not in self.tensors:
            return targets
        own, indices = self.tensor(role), np.linspace(0, targets.num_outputs - 1, 16, dtype=int).tolist()
        sample = self.ops.to_host(targets.look_up(indices))
        if own.shape == (targets.num_outputs, sample.shape[1]) and self.token_ids is None:
            own_sample = np.concatenate([to_floats(own.read_rows(index, index + 1)) for index in indices])
            if np.linalg.norm(own_sample - sample) <= _COPY_TOLERANCE * np.linalg.norm(sample):
                return targets
        return self.linear(role, is_output=True)

    def _panels_for(self, frontiers: Sequence[Frontier]) -> NDArray[np.int32] | None:
        """Return the panels to score, or None for all, as for a head that was trained with a smaller vocabulary."""
        return None if self._subset is None else self._subset.panels_for(frontiers)

    def _as_logits(self, scores: Rows, panels: NDArray[np.int32] | None) -> Logits:
        """Put scores in the places of the target's tokens, so that the race gives each the target's noise."""
        if panels is None:
            return self.ops.logits(scores, self.token_ids)
        return self.ops.logits(scores, outputs_of(panels, self.ops.output_layer.num_outputs))

    def _score(self, lm_head: Linear, frontiers: Sequence[Frontier], states: Sequence[list[Rows]]) -> list[Logits]:
        """Return each frontier's logits from its last states. A batch reads the weights once, if it may."""
        if len(frontiers) > 1 and self._subset is not None and not self._may_remember:
            return [self._score(lm_head, [one], [rows])[0] for one, rows in zip(frontiers, states, strict=True)]
        panels = self._panels_for(frontiers)
        if not (rows := [row for own_rows in states for row in own_rows]):
            return [self._no_logits] * len(frontiers)
        logits = self._as_logits(lm_head(self.ops.join(rows), panels), panels)
        return [logits.from_row(first) for first in itertools.accumulate(map(len, states[:-1]), initial=0)]
