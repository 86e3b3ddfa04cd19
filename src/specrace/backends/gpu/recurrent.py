"""The recurrent mixers on a device. Each is a `Mixer`, and has the name of its block in csrc/layers/."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import NO_NORM, Launches, Rows
from specrace.backends.gpu.mixers import Mixer, PassSizes
from specrace.backends.gpu.pages import LayerPages, Slot
from specrace.backends.gpu.programs import DELTA_THREADS, padded
from specrace.backends.gpu.weights import DeviceParts, Norm
from specrace.models.lfm2 import ConvolutionSpec
from specrace.models.qwen3_5 import DeltaSpec
from specrace.models.spec import Activation


class GatedDelta:
    def __init__(self, parts: DeviceParts, spec: DeltaSpec) -> None:
        self.spec, self.lookback = spec, spec.convolution_width - 1
        self._projection = parts.side_by_side("delta_qkv", "delta_beta", "delta_decay", "delta_gate")
        self._output = parts.matrix("delta_output")
        self._norm = Norm(parts.constants("delta_norm"), float(parts.spec.norm_epsilon))
        self._constants = [parts.constants(f"delta_{part}") for part in ("convolution", "rates", "step_biases")]
        self._num_columns = spec.num_value_heads * spec.value_dim
        self._betas_at = padded(2 * spec.num_key_heads * spec.key_dim + self._num_columns)
        self._record_size = self._betas_at + 2 * padded(spec.num_value_heads)

    def slots(self) -> dict[str, Slot]:
        return {
            "states": Slot(4 * padded(self.spec.key_dim) * self._num_columns),
            "records": Slot(4 * self._record_size),
        }

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
        spec, program, key_size = self.spec, programs.delta_rule(self.spec.key_dim), padded(self.spec.key_dim)
        projected = to.project("projected", self._projection, to.prepare(rows, norm, self._projection))
        decays_at = self._betas_at + padded(spec.num_value_heads)
        options = *spec[:6], self._betas_at, decays_at, self._record_size, projected.stride
        step_size = 2 * spec.num_key_heads * key_size + self._num_columns + 2 * spec.num_value_heads
        vectors = to.rows("vectors", step_size, sizes.steps).memory
        groups = sizes.steps, 2 * spec.num_key_heads + spec.num_value_heads
        to.add(program, "convolve", groups, options, projected.memory, pages["records"], *self._constants, vectors)

        scratch = to.words("scratch states", sizes.scratch_states * key_size * self._num_columns)
        results, groups = to.rows("attended", self._num_columns), (to.num_rows, -(-self._num_columns // DELTA_THREADS))
        to.add(program, "advance", groups, options, vectors, pages["states"], scratch, results.memory)
        if total is not None:
            shape = spec.num_value_heads, spec.value_dim
            gated = to.gate_rows(projected, self._record_size, results, 0, shape, self._norm, Activation())
            to.add_product(self._output, to.prepare(gated, NO_NORM, [self._output]), total)


class ShortConvolution:
    def __init__(self, parts: DeviceParts, spec: ConvolutionSpec) -> None:
        self.lookback, self._size = spec.width - 1, parts.spec.hidden_size
        self._projection, self._output = [parts.matrix("short_input")], parts.matrix("short_output")
        self._taps = parts.constants("short_convolution"), spec.width

    def slots(self) -> dict[str, Slot]:
        return {"records": Slot(4 * padded(self._size))}

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
        projected = to.project("projected", self._projection, to.prepare(rows, norm, self._projection))
        results, groups = to.rows("attended", self._size), (sizes.steps, math.ceil(self._size / to.threads))
        arguments = projected.memory, projected.stride, self._size, pages["records"], *self._taps, results.memory
        to.add(programs.short_convolution(to.threads), "gated_convolution", groups, *arguments)
        if total is not None:
            to.add_product(self._output, to.prepare(results, NO_NORM, [self._output]), total)


RECURRENT_MIXERS: Mapping[str, Callable[[DeviceParts, Any], Mixer]] = {
    "GatedDelta": GatedDelta,
    "ShortConvolution": ShortConvolution,
}
