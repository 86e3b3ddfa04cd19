"""The back-end contract on top of the compiled decoder: one call into C++ per forward pass."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, ForwardInput, RunnerOutput
from specrace.backends.head_ops import HeadOps
from specrace.backends.native.assembly import Runtime
from specrace.backends.native.calls import reporting_out_of_memory, split_into_calls
from specrace.backends.native.disk_cache import CacheBuffers, HostBuffer
from specrace.backends.native.head_ops import NativeHeadOps
from specrace.backends.native.spec_backend import USUAL_RECORDS, SpecBackend, split_among
from specrace.models.spec import ModelSpec, Place


class NativeBackend(SpecBackend):
    def __init__(self, spec: ModelSpec, runtime: Runtime, matrix_bytes: Mapping[Place, int]) -> None:
        """Only as many of the model's layers run as `spec` has."""
        model, isa, pool, short_model = self._runtime = runtime
        decoders = [_native.Decoder(side, isa, pool, len(spec.layers)) for side in (short_model, model) if side]
        super().__init__(spec, [DecoderRunner(own, spec.hidden_size) for own in decoders], matrix_bytes, isa, pool.size)
        self._decoder = decoders[-1]

    def head_ops(self, weights: str) -> HeadOps:
        model, isa, pool, _ = self._runtime
        return NativeHeadOps(self.spec, model.embedding, model.lm_head, self._decoder, isa, pool, weights)

    def first_layers(self, count: int) -> "NativeBackend":
        spec, matrix_bytes = self._shortened(count)
        return NativeBackend(spec, self._runtime, matrix_bytes)


class DecoderRunner:
    """The `SpecRunner` that calls a compiled decoder."""

    def __init__(self, decoder: _native.Decoder, hidden_size: int) -> None:
        self._decoder, self._hidden_size = decoder, hidden_size
        self._logits = np.empty((0, decoder.logits_stride), np.float32)
        layout = decoder.cache_layout
        fixed = layout.state_bytes + USUAL_RECORDS * layout.record_bytes
        self.cache_size = CacheSize(layout.full_bytes, layout.sliding_bytes, layout.window, fixed)

    def new_cache(self) -> Cache:
        return self._decoder.new_cache()

    def blank_cache(self, num_slots: int) -> Cache:
        return self._decoder.blank_cache(num_slots)

    def buffers(self, cache: Cache) -> list[CacheBuffers]:
        full, sliding, state = (list(map(HostBuffer, own)) for own in cast(_native.Cache, cache).buffers())
        return [(full, sliding, state)]

    def forward(
        self, inputs: Sequence[ForwardInput], taps: Sequence[int] = (), panels: NDArray[np.int32] | None = None
    ) -> list[RunnerOutput]:
        num_rows = sum(len(given.logits_indices) for given in inputs)
        num_tokens = sum(len(given.tokens) for given in inputs) if taps else 0
        with reporting_out_of_memory():
            if num_rows > len(self._logits):
                self._logits = np.empty((num_rows, self._decoder.logits_stride), np.float32)
            hidden = np.empty((num_tokens, len(taps), self._hidden_size), np.float32) if taps else None
            row = token = 0
            for call in split_into_calls(inputs):
                call_hidden = None if hidden is None else hidden[token:].reshape(-1)
                self._decoder.forward(call, self._logits[row:].reshape(-1), taps, call_hidden, panels)
                for given in call:
                    row, token = row + len(given.logits_indices), token + len(given.tokens)
        return split_among(inputs, self._logits, hidden)
