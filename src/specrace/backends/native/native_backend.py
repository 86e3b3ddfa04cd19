"""The back-end contract on top of the compiled decoder: one call into C++ per forward pass."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, Drafts, ForwardInput, ForwardOutput
from specrace.backends.head_kit import PANEL_SIZE, HeadKit
from specrace.backends.native.calls import reporting_out_of_memory, split_into_calls
from specrace.backends.native.native_kit import NativeKit, Runtime
from specrace.models.shapes import Place, share_read
from specrace.models.spec import ModelSpec
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import sampler_kernels

_USUAL_RECORDS = 52  # Beside its state, a recurrent cache has a record for each of its last few slots.


class NativeBackend:
    """It follows `PanelBackend`. Hidden states are fp32 NumPy arrays, and are batch-invariant like the logits."""

    drafts: Drafts = "trees"
    rounding = 0.0
    identity: str | None = None  # It stands for all that decides the bits of a cache, if the loader is sure of that.

    def __init__(self, spec: ModelSpec, runtime: Runtime, matrix_bytes: Mapping[Place, int]) -> None:
        """It runs only as many of the model's layers as `spec` has."""
        self.spec, self._runtime, self._matrix_bytes = spec, runtime, matrix_bytes
        self.vocab_size = spec.vocab_size
        self.num_layers = len(spec.layers)
        self.hidden_size = spec.hidden_size
        self.max_positions = spec.max_positions
        self.num_threads = runtime.pool.size
        self.weight_bytes = sum(matrix_bytes.values())
        self._decoder = _native.Decoder(runtime.model, runtime.isa, runtime.pool, self.num_layers)
        layout = self._decoder.cache_layout
        fixed = layout.state_bytes + _USUAL_RECORDS * layout.record_bytes
        self.cache_size = CacheSize(layout.full_bytes, layout.sliding_bytes, layout.window, fixed)
        self._kernels = sampler_kernels(runtime.isa)
        self._logits = np.empty((0, self._decoder.logits_stride), np.float32)

    def relative_traffic(self, num_rows: int) -> float:
        def bytes_read(rows: int) -> float:
            return sum(size * share_read(self.spec, place, rows) for place, size in self._matrix_bytes.items())

        return bytes_read(num_rows) / bytes_read(1) if any(layer.moe for layer in self.spec.layers) else 1

    def new_cache(self) -> Cache:
        return self._decoder.new_cache()

    def blank_cache(self, num_slots: int) -> _native.Cache:
        return self._decoder.blank_cache(num_slots)

    def head_kit(self, weights: str) -> HeadKit:
        return NativeKit(self._runtime, self._decoder, weights)

    def first_layers(self, count: int) -> "NativeBackend":
        """Return a model that exits after `count` layers. It shares all weights, and has caches of its own."""
        read = {place: size for place, size in self._matrix_bytes.items() if (place.layer or 0) < count}
        return NativeBackend(self.spec._replace(layers=self.spec.layers[:count]), self._runtime, read)

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        return self._forward(inputs, vocab_size, taps, None)

    def forward_panels(
        self, inputs: Sequence[ForwardInput], vocab_size: int, panels: NDArray[np.int32]
    ) -> Sequence[ForwardOutput]:
        return self._forward(inputs, vocab_size, (), panels[panels * PANEL_SIZE < self.vocab_size])

    def _forward(
        self,
        inputs: Sequence[ForwardInput],
        vocab_size: int | None,
        taps: Sequence[int],
        panels: NDArray[np.int32] | None,
    ) -> Sequence[ForwardOutput]:
        num_rows = sum(len(each.logits_indices) for each in inputs)
        num_tokens = sum(len(each.tokens) for each in inputs) if taps else 0
        with reporting_out_of_memory():
            if num_rows > len(self._logits):
                self._logits = np.empty((num_rows, self._decoder.logits_stride), np.float32)
            hidden = np.empty((num_tokens, len(taps), self.hidden_size), np.float32) if taps else None
            row = token = 0
            for call in split_into_calls(inputs):
                call_hidden = None if hidden is None else hidden[token:].reshape(-1)
                self._decoder.forward(call, self._logits[row:].reshape(-1), taps, call_hidden, panels)
                for each in call:
                    row, token = row + len(each.logits_indices), token + len(each.tokens)
        num_columns = min(vocab_size or self.vocab_size, self.vocab_size)
        outputs, row, token = [], 0, 0
        for each in inputs:
            logits = HostLogits(self._logits[row : row + len(each.logits_indices), :num_columns], self._kernels)
            outputs.append(ForwardOutput(logits, None if hidden is None else hidden[token : token + len(each.tokens)]))
            row, token = row + len(each.logits_indices), token + len(each.tokens)
        return outputs
