"""A loaded head, and the access to its weights that all kinds share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import CacheSize
from specrace.backends.head_kit import HeadKit, Linear, Rows
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.tensors import to_floats
from specrace.models.heads.spec import HeadSpec
from specrace.models.shapes import Place, TensorMap
from specrace.speculation.drafters.source import ModelSource, SourceSetup

_COPY_TOLERANCE = 0.03  # A matrix in six bits or more is this close to the one that it was made from.


class Head(NamedTuple):
    """Its weights are loaded once, and each engine that uses them makes a source of its own."""

    make_source: Callable[[SourceSetup], ModelSource]
    weight_bytes: int
    cache_size: CacheSize


class HeadWeights(NamedTuple):
    """Turns a head's tensors into parts that run, by their roles."""

    spec: HeadSpec
    tensors: TensorMap
    token_ids: NDArray[np.intp] | None  # This is the target's token for each output, or the order of the clusters.
    kit: HeadKit

    def has(self, role: str) -> bool:
        return Place(role) in self.tensors

    def tensor(self, role: str) -> StoredTensor:
        return self.tensors[Place(role)][0]

    def linear(self, role: str, *, is_output: bool = False) -> Linear:
        bias = self.tensor(f"{role}.bias") if self.has(f"{role}.bias") else None
        return self.kit.linear(self.tensor(role), bias, is_output=is_output)

    def norm(self, role: str) -> Callable[[Rows], Rows]:
        """A norm that the head lacks does nothing."""
        if not self.has(role):
            return lambda rows: rows
        weights = self.tensor(role).read_floats() + np.float32(self.spec.model.norm_offset)
        return self.kit.norm(weights, self.spec.model.norm_epsilon)

    def embedding(self) -> Linear:
        return self._own_or_shared("embedding", self.kit.embedding)

    def lm_head(self) -> Linear:
        return self._own_or_shared("lm_head", self.kit.output_layer)

    def _own_or_shared(self, role: str, targets: Linear) -> Linear:
        """Many heads store a frozen copy of the target's matrix, which would be most of their memory."""
        if not self.has(role):
            return targets
        own, indices = self.tensor(role), np.linspace(0, targets.num_outputs - 1, 16, dtype=int).tolist()
        sample = self.kit.to_host(targets.look_up(indices))
        if own.shape == (targets.num_outputs, sample.shape[1]) and self.token_ids is None:
            own_sample = np.concatenate([to_floats(own.read_rows(index, index + 1)) for index in indices])
            if np.linalg.norm(own_sample - sample) <= _COPY_TOLERANCE * np.linalg.norm(sample):
                return targets
        return self.linear(role, is_output=True)
