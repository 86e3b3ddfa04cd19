"""Reads a layer's weights as the native back end does, and copies them to a device in the same layout."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from specrace import _native
from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.recording import Gpu
from specrace.backends.gpu.runtime import Buffer
from specrace.backends.native.assembly import Parts
from specrace.backends.native.weights import WeightLoader

Fill = Callable[[WeightLoader], None]  # Reads the matrices that a loader has been asked for.


class DeviceMatrix(NamedTuple):
    """Matrices of one format, whose panels lie end to end. If they are experts, `num_panels` is that of one."""

    weights: Buffer
    bias: Buffer
    format: _native.Format
    num_panels: int
    num_blocks: int


class Norm(NamedTuple):
    weights: Buffer  # A norm that the model lacks has None.
    epsilon: float


def upload_matrices(gpu: Gpu, matrices: Sequence[_native.Matrix]) -> DeviceMatrix:
    arrays = [matrix.bytes.array for matrix in matrices]
    weights = gpu.upload(np.concatenate(arrays) if arrays[1:] else arrays[0])
    gpu.runtime.wait()
    biases = [matrix.bias or [0.0] * padded(matrix.num_outputs) for matrix in matrices]
    bias = gpu.upload(np.concatenate(biases, dtype=np.float32)) if any(matrix.bias for matrix in matrices) else None
    num_panels = sum(map(len, biases)) // 32
    return DeviceMatrix(weights, bias, matrices[0].format, num_panels, padded(matrices[0].num_inputs) // 32)


class DeviceParts:
    """The parts of one layer, or of none, by their roles. Main memory holds each matrix only until it is uploaded."""

    def __init__(self, gpu: Gpu, parts: Parts, fill: Fill) -> None:
        self.gpu, self.host, self.spec, self._fill = gpu, parts, parts.spec, fill

    def side_by_side(self, *roles: str) -> list[DeviceMatrix]:
        """Return those of these matrices that exist. Neighbours with one format become one, and so take one launch."""
        matrices = self._read([(role, 0) for role in roles if self.host.has(role)])
        by_format = itertools.groupby(matrices, lambda matrix: matrix.format)
        return [upload_matrices(self.gpu, list(same)) for _, same in by_format]

    def matrix(self, role: str, num_experts: int = 1) -> DeviceMatrix:
        matrix = upload_matrices(self.gpu, self._read([(role, expert) for expert in range(num_experts)]))
        return matrix._replace(num_panels=matrix.num_panels // num_experts)

    def vector(self, role: str) -> Buffer:
        return self.gpu.upload(self.host.floats(role))

    def constants(self, role: str) -> Buffer:
        return self.gpu.upload(self.host.constants(role))

    def norm(self, role: str) -> Norm:
        return Norm(self.gpu.upload(self.host.norm_weights(role)), float(self.spec.norm_epsilon))

    def _read(self, places: list[tuple[str, int]]) -> list[_native.Matrix]:
        loader = WeightLoader(slices_per_task=8)  # All threads share even a single matrix.
        matrices = [self.host.reserve(loader, role, expert) for role, expert in places]
        self._fill(loader)
        return matrices
