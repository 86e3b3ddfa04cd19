"""The `HeadOps` of the GPU back end. A head's matrices and layers lie beside the target's last layer, if they fit.

Its rows are NumPy arrays, as on the CPU. They are a few kilobytes, so moving them costs less than a launch for each
small operation would.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, ForwardInput
from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import NO_NORM, Launches, Workspace, bucket
from specrace.backends.gpu.layers import Layer
from specrace.backends.gpu.miniature import Miniature, head_as_model, usual_miniature
from specrace.backends.gpu.mixers import Attention
from specrace.backends.gpu.placement import room_for_weights
from specrace.backends.gpu.programs import is_quantized
from specrace.backends.gpu.recording import Gpu, Recording
from specrace.backends.gpu.runner import HostParts, StagedCache, logits_rows, padded_rows
from specrace.backends.gpu.stack import MAX_ROWS, DeviceStack, Floats, Job
from specrace.backends.gpu.variants import Tuning
from specrace.backends.gpu.weights import DeviceMatrix, DeviceParts, upload_matrices
from specrace.backends.head_ops import PANEL_SIZE, HeadLayers, Linear, Sublayer, outputs_of
from specrace.backends.native.assembly import Parts, caches_floats
from specrace.backends.native.calls import reporting_out_of_memory, whole_inputs_in_calls
from specrace.backends.native.head_ops import A_HEAD, NativeHeadOps, kv_sources
from specrace.backends.native.weights import Formats
from specrace.checkpoints.tensors import bytes_of
from specrace.errors import SpecraceError
from specrace.models.spec import AttentionSpec, ModelSpec, TensorMap

Check = Callable[[ModelSpec, Formats], Tuning]  # Returns kernels that have passed the check at load for this model.
_A_STEP = "a head's step on the GPU; use another draft"


class GpuHeadOps(NativeHeadOps):
    def __init__(
        self,
        spec: ModelSpec,
        host: HostParts,
        stack: DeviceStack,
        isa: str,
        pool: _native.ThreadPool,
        weights: str,
        check: Check,
    ) -> None:
        super().__init__(spec, host.embedding, host.embedding, None, isa, pool, weights)
        self._gpu, self._target, self._check = stack.gpu, stack, check
        if stack.output:
            self.output_layer = DeviceLinear(stack.gpu, stack.output.matrix, spec.vocab_size, spec.hidden_size)
        elif host.output:
            self.output_layer = host.output[1]

    @reporting_out_of_memory(A_HEAD)
    def layers(self, spec: ModelSpec, tensors: TensorMap) -> HeadLayers:
        formats, sources = self._formats(tensors), kv_sources(spec)
        sizes = [
            sum(bytes_of(math.prod(tensor.shape), format) for tensor in tensors[place])
            for place, format in formats.items()
        ]
        if not sources and not self._fits(sizes):
            return super().layers(spec, tensors)
        if not sources <= self._target.layers.keys():
            raise SpecraceError("it reads the caches of layers that are not all on the target's last device")
        floats = caches_floats(spec, formats)
        if sources:
            floats = cast(Attention, self._target.layers[min(sources)].mixer).caches_floats
        gpu, layers = self._checked(head_as_model(spec, formats, caches_floats=floats)), {}
        for index, layer in enumerate(spec.layers):
            parts = DeviceParts(gpu, Parts(spec, tensors, formats, index), self._fill)
            source = self._target.layers[cast(int, cast(AttentionSpec, layer.mixer).kv_source)] if sources else None
            layers[index] = Layer(parts, keeps_pages=True, caches_floats=floats, source=source)
        return _Layers(DeviceStack(gpu, spec, layers, source=self._target if sources else None))

    def _linear(self, matrix: _native.Matrix) -> Linear:
        if not self._fits([matrix.num_bytes]):
            return super()._linear(matrix)
        gpu = self._checked(usual_miniature(matrix.format))
        return DeviceLinear(gpu, upload_matrices(gpu, [matrix]), matrix.num_outputs, matrix.num_inputs)

    def _checked(self, miniature: Miniature) -> Gpu:
        """Return the target's device and lock, with the kernels that it is trusted with for a part of the head."""
        gpu = copy.copy(self._gpu)
        gpu.tuning = self._check(*miniature)
        return gpu

    def _fits(self, sizes: Sequence[int]) -> bool:
        runtime = self._gpu.runtime
        return sum(sizes) <= room_for_weights(runtime) and max(sizes) <= runtime.info.max_buffer_bytes


class DeviceLinear:
    def __init__(self, gpu: Gpu, matrix: DeviceMatrix, num_outputs: int, num_inputs: int) -> None:
        self.num_outputs, self._num_inputs = num_outputs, num_inputs
        self._matrix, self._workspace, self._runtime = matrix, Workspace(gpu), gpu.runtime
        self._recordings: dict[tuple[object, ...], Recording] = {}
        for variant in {gpu.tuning.variant(2**power, is_quantized=is_quantized(matrix.format)) for power in range(10)}:
            gpu.runtime.compile(programs.products(variant, matrix.format, matrix.format))  # No request should wait.

    @reporting_out_of_memory(_A_STEP)
    def __call__(
        self, rows: Floats, panels: NDArray[np.int32] | None = None, scale: float = 1, cap: float = 0
    ) -> Floats:
        results = np.empty(
            (len(rows), PANEL_SIZE * (self._matrix.num_panels if panels is None else len(panels))), np.float32
        )
        for first in range(0, len(rows), MAX_ROWS):
            part = padded_rows(rows[first : first + MAX_ROWS])
            key = bucket(len(part)), scale, cap, panels is not None
            if key not in self._recordings:
                to = Launches(self._workspace, key[0])
                inputs = to.prepare(to.rows("rows", self._num_inputs), NO_NORM, [self._matrix])
                to.logits(self._matrix, inputs, scale, cap, has_panels=panels is not None)
                self._recordings[key] = Recording(self._runtime, to.steps)
            uploads: dict[str, NDArray[np.generic]] = {"batch": np.full(2, len(part), np.int32), "rows": part}
            if panels is not None:
                uploads["panels"] = np.insert(panels, 0, len(panels))
            self._run(self._recordings[key], uploads, results[first : first + MAX_ROWS])
        return results[:, : self.num_outputs if panels is None else len(outputs_of(panels, self.num_outputs))]

    @reporting_out_of_memory(_A_STEP)
    def look_up(self, indices: Sequence[int]) -> Floats:
        if not all(0 <= index < self.num_outputs for index in indices):
            raise ValueError("a token id is out of range")
        matrix, key = self._matrix, (bucket(len(indices)),)
        if key not in self._recordings:
            to = Launches(self._workspace, key[0])
            program, rows = programs.look_up(to.threads, matrix.format), to.rows("logits", self._num_inputs)
            to.add(program, "look_up", key, matrix.weights, matrix.num_blocks, rows.memory)
            self._recordings[key] = Recording(self._runtime, to.steps)
        results = np.empty((len(indices), 32 * matrix.num_blocks), np.float32)
        self._run(self._recordings[key], {"batch": np.array([len(indices), *indices], np.int32)}, results)
        return results[:, : self._num_inputs]

    def _run(self, recording: Recording, uploads: dict[str, NDArray[np.generic]], results: Floats) -> None:
        for name, values in uploads.items():
            self._workspace[name].write(values)
        recording.replay()
        self._runtime.read(self._workspace["logits"].buffer, results)
        self._runtime.wait()


class _Layers:
    def __init__(self, stack: DeviceStack) -> None:
        self._stack, self.cache_size = stack, stack.cache_size
        stack.warm_up(Job("hidden"))

    def new_cache(self) -> Cache:
        return self._stack.new_cache()

    @reporting_out_of_memory(_A_STEP)
    def run(self, inputs: Sequence[ForwardInput], hidden: Floats, attention_inputs: Floats | None = None) -> Floats:
        results, job = [], Job("hidden", has_attention_inputs=attention_inputs is not None)
        for call, part in whole_inputs_in_calls(list(map(_of_last_stage, inputs)), MAX_ROWS):
            uploads = {"hidden": padded_rows(hidden[part])}
            if attention_inputs is not None:
                uploads["attention inputs"] = padded_rows(attention_inputs[part])
            results.append(self._stack.run(call, uploads, job).hidden[logits_rows(call), : hidden.shape[1]])
        return np.concatenate(results)

    @reporting_out_of_memory(_A_STEP)
    def run_sublayer(self, inputs: Sequence[ForwardInput], sublayer: Sublayer, rows: Floats) -> Floats:
        results, job = [], Job("hidden", sublayer=sublayer)
        for call, part in whole_inputs_in_calls(inputs, MAX_ROWS):
            results.append(self._stack.run(call, {"sublayer inputs": padded_rows(rows[part])}, job).hidden)
        return np.concatenate(results)[:, : rows.shape[1]]

    @reporting_out_of_memory(_A_STEP)
    def store(self, inputs: Sequence[ForwardInput], rows: Floats) -> None:
        for call, part in whole_inputs_in_calls(inputs, MAX_ROWS):
            self._stack.run(call, {"hidden": padded_rows(rows[part])}, Job("nothing"))


def _of_last_stage(given: ForwardInput) -> ForwardInput:
    """Layers that read the target's cache are given that of all its stages."""
    return given._replace(cache=given.cache.stages[-1]) if isinstance(given.cache, StagedCache) else given
