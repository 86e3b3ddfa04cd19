"""The back-end contract on top of the stages of runner.py."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.gpu.head_ops import Check, GpuHeadOps
from specrace.backends.gpu.runner import DeviceRows, HostParts, StagedRunner
from specrace.backends.gpu.stack import DeviceStack, Floats, Job
from specrace.backends.head_ops import HeadOps
from specrace.backends.native.calls import reporting_out_of_memory
from specrace.backends.native.native_backend import DecoderRunner
from specrace.backends.native.spec_backend import SpecBackend
from specrace.models.spec import ModelSpec, Place
from specrace.sampling.host_logits import HostLogits


class Stages(NamedTuple):
    """A model's weights, and what they run on. `first_layers` has a model for each side of LongRoPE, or none."""

    host: HostParts
    first_layers: Sequence[_native.Model]
    stacks: Sequence[DeviceStack]
    isa: str
    pool: _native.ThreadPool


class GpuBackend(SpecBackend):
    check_head: Check  # The loader sets this.

    def __init__(self, spec: ModelSpec, stages: Stages, matrix_bytes: Mapping[Place, int]) -> None:
        host, first_layers, stacks, isa, pool = self.stages = stages
        num_first = len(spec.layers) - sum(len(stack.layers) for stack in stacks)
        decoders = [DecoderRunner(_native.Decoder(own, isa, pool, num_first), spec.hidden_size) for own in first_layers]
        sides = [
            StagedRunner(spec, host, decoders[side] if decoders else None, stacks, is_short=is_short)
            for side, is_short in enumerate([True, False] if spec.long_rope_start else [False])
        ]
        super().__init__(spec, sides, matrix_bytes, isa, pool.size)
        for stack in stacks:
            stack.warm_up(Job("logits" if stack.output else "hidden"))

    def head_ops(self, weights: str) -> HeadOps:
        host, _, stacks, isa, pool = self.stages
        return GpuHeadOps(self.spec, host, stacks[-1], isa, pool, weights, self.check_head)

    @reporting_out_of_memory("draft layers:N on the GPU; use another draft")
    def first_layers(self, count: int) -> "GpuBackend":
        own = [stack.before(count) for stack in self.stages.stacks if stack.output or min(stack.layers) < count]
        spec, matrix_bytes = self._shortened(count)
        return GpuBackend(spec, self.stages._replace(stacks=own), matrix_bytes)

    def _logits(self, rows: Floats | DeviceRows, num_columns: int) -> HostLogits:
        if isinstance(rows, DeviceRows):
            return _DeferredLogits(rows, num_columns, self._kernels)
        return super()._logits(rows, num_columns)


class _DeferredLogits(HostLogits):
    def __init__(self, rows: DeviceRows, num_columns: int, kernels: _native.Sampler) -> None:
        super().__init__(rows.values[:, :num_columns], kernels)
        self._on_device = rows

    def row(self, row: int) -> Floats:
        self._on_device.fetch(row)
        return super().row(row)

    def from_row(self, row: int) -> HostLogits:
        return _DeferredLogits(self._on_device[row:], self._rows.shape[1], self._kernels)

    def reindexed(self, sources: NDArray[np.intp]) -> HostLogits:
        for row in range(len(self._rows)):
            self._on_device.fetch(row)
        return super().reindexed(sources)
