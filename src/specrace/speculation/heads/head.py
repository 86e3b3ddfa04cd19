"""A loaded head, and what all kinds share: the access to their weights, and the vocabulary that they score."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import CacheSize, Logits
from specrace.backends.head_ops import PANEL_SIZE, HeadOps, Linear, Rows
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.tensors import to_floats
from specrace.models.spec import Place, TensorMap
from specrace.speculation.drafters.source import Frontier, ModelSource, SourceSetup
from specrace.speculation.drafters.vocabulary_subset import WHOLE_FOR_HEADS, subset_for
from specrace.speculation.heads.spec import HeadSpec

_COPY_TOLERANCE = 0.03  # A matrix in six bits or more is this close to the one that it was made from.


class Head(NamedTuple):
    """A head's weights are loaded once, and each engine that uses them makes a source of its own."""

    make_source: Callable[[SourceSetup], ModelSource]
    weight_bytes: int
    cache_size: CacheSize


class HeadNetwork(ABC):
    """Turns a head's tensors into parts that run, by their roles. Each kind of head has a subclass."""

    def __init__(self, spec: HeadSpec, tensors: TensorMap, token_ids: NDArray[np.intp] | None, ops: HeadOps) -> None:
        """`token_ids` has the target's token for each output, or the order of the tokens in clusters."""
        self.spec, self.tensors, self.token_ids, self.ops = spec, tensors, token_ids, ops
        self.cache_size = CacheSize(0)
        if spec.model.layers:
            self.layers = ops.layers(spec.model, tensors)
            self.cache_size = self.layers.cache_size
        self._load_parts()

    @abstractmethod
    def _load_parts(self) -> None:
        """Load the parts around the layers."""

    @abstractmethod
    def make_source(self, setup: SourceSetup) -> ModelSource: ...

    def has(self, role: str) -> bool:
        return Place(role) in self.tensors

    def tensor(self, role: str) -> StoredTensor:
        return self.tensors[Place(role)][0]

    def linear(self, role: str, *, is_output: bool = False) -> Linear:
        bias = self.tensor(f"{role}.bias") if self.has(f"{role}.bias") else None
        return self.ops.linear(self.tensor(role), bias, is_output=is_output)

    def norm(self, role: str) -> Callable[[Rows], Rows]:
        """A norm that the head lacks does nothing."""
        if not self.has(role):
            return lambda rows: rows
        weights = self.tensor(role).read_floats() + np.float32(self.spec.model.norm_offset)
        return self.ops.norm(weights, self.spec.model.norm_epsilon)

    def own_or_shared(self, role: Literal["embedding", "lm_head"]) -> Linear:
        """Many heads store a frozen copy of the target's matrix, which would be most of their memory."""
        targets = self.ops.embedding if role == "embedding" else self.ops.output_layer
        if not self.has(role):
            return targets
        own, indices = self.tensor(role), np.linspace(0, targets.num_outputs - 1, 16, dtype=int).tolist()
        sample = self.ops.to_host(targets.look_up(indices))
        if own.shape == (targets.num_outputs, sample.shape[1]) and self.token_ids is None:
            own_sample = np.concatenate([to_floats(own.read_rows(index, index + 1)) for index in indices])
            if np.linalg.norm(own_sample - sample) <= _COPY_TOLERANCE * np.linalg.norm(sample):
                return targets
        return self.linear(role, is_output=True)


class DraftVocabulary:
    """Makes a head's logits, over the smaller vocabulary that it was trained with or over a subset of the target's."""

    def __init__(self, network: HeadNetwork, setup: SourceSetup) -> None:
        ops = self._ops = network.ops
        self._token_ids = network.token_ids if network.spec.num_draft_tokens else None
        self._may_mix_requests = setup.may_remember
        self.empty = ops.logits(ops.embedding.look_up([0])[:0, :1], np.zeros(1, np.intp))  # Logits with no rows.
        self._subset = subset_for(setup.target, WHOLE_FOR_HEADS) if self._token_ids is None else None

    def panels_for(self, frontiers: Sequence[Frontier]) -> NDArray[np.int32] | None:
        """Return the panels to score, or None for all."""
        return None if self._subset is None else self._subset.panels_for(frontiers)

    def logits(self, scores: Rows, panels: NDArray[np.int32] | None) -> Logits:
        """Put scores in the places of the target's tokens, so that the race gives each the target's noise."""
        if panels is None:
            return self._ops.logits(scores, self._token_ids)
        token_ids = (panels[:, None] * PANEL_SIZE + np.arange(PANEL_SIZE)).ravel()
        return self._ops.logits(scores, token_ids[: scores.shape[1]])

    def score(self, lm_head: Linear, frontiers: Sequence[Frontier], states: Sequence[list[Rows]]) -> list[Logits]:
        """Return each frontier's logits from its last states. A batch reads the weights once, if it may."""
        if len(frontiers) > 1 and self._subset is not None and not self._may_mix_requests:
            return [self.score(lm_head, [one], [rows])[0] for one, rows in zip(frontiers, states, strict=True)]
        panels = self.panels_for(frontiers)
        if not (rows := [row for own_rows in states for row in own_rows]):
            return [self.empty] * len(frontiers)
        logits = self.logits(lm_head(self._ops.join(rows), panels), panels)
        return [logits.from_row(first) for first in itertools.accumulate(map(len, states[:-1]), initial=0)]
