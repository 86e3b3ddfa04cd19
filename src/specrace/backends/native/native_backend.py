"""The back-end contract on top of the compiled decoder: one call into C++ per forward pass."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, DraftSupport, ForwardInput, ForwardOutput, RunnerOutput
from specrace.backends.head_ops import PANEL_SIZE, HeadOps
from specrace.backends.long_rope import LongRope, with_both_sides
from specrace.backends.native.assembly import Runtime
from specrace.backends.native.calls import reporting_out_of_memory, split_into_calls
from specrace.backends.native.disk_cache import NativeDiskCache
from specrace.backends.native.head_ops import NativeHeadOps
from specrace.models.spec import ModelSpec, Place, share_read
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import sampler_kernels

_USUAL_RECORDS = 52  # Beside its state, a recurrent cache has a record for each of its last few slots.


class NativeBackend:
    """A `Backend` with all the optional protocols. Hidden states are fp32 arrays, and batch-invariant like logits."""

    draft_support: DraftSupport = "trees"
    logit_tolerance = 0.0
    arithmetic_version: int | None = _native.ARITHMETIC_VERSION
    identity: str | None = None  # A hash of all that decides the bits of a cache, if the loader is sure of that.

    def __init__(self, spec: ModelSpec, runtime: Runtime, matrix_bytes: Mapping[Place, int]) -> None:
        """Only as many of the model's layers run as `spec` has."""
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
        self._runner: _DecoderRunner | LongRope = _DecoderRunner(self._decoder, spec.hidden_size)
        self._decoders = [self._decoder]
        if runtime.short_model is not None:
            short = _native.Decoder(runtime.short_model, runtime.isa, runtime.pool, self.num_layers)
            self._runner = LongRope(_DecoderRunner(short, spec.hidden_size), self._runner, spec.long_rope_start)
            self._decoders = [short, self._decoder]
            self.cache_size = with_both_sides(self.cache_size, spec.long_rope_start)

    def relative_weight_reads(self, num_rows: int) -> float:
        def bytes_read(rows: int) -> float:
            return sum(size * share_read(self.spec, place, rows) for place, size in self._matrix_bytes.items())

        return bytes_read(num_rows) / bytes_read(1) if any(layer.moe for layer in self.spec.layers) else 1

    def new_cache(self) -> Cache:
        return self._runner.new_cache()

    def open_disk_cache(self, folder: Path, max_bytes: float) -> NativeDiskCache | None:
        if self.identity is None:
            return None
        return NativeDiskCache(self, self._decoders, self.identity, folder, max_bytes, self.num_threads)

    def head_ops(self, weights: str) -> HeadOps:
        return NativeHeadOps(self.spec, self._runtime, self._decoder, weights)

    def first_layers(self, count: int) -> "NativeBackend":
        read = {place: size for place, size in self._matrix_bytes.items() if (place.layer or 0) < count}
        return NativeBackend(self.spec._replace(layers=self.spec.layers[:count]), self._runtime, read)

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        return self._with_sampler(self._runner.forward(inputs, taps), vocab_size)

    def forward_panels(
        self, inputs: Sequence[ForwardInput], vocab_size: int, panels: NDArray[np.int32]
    ) -> Sequence[ForwardOutput]:
        own_panels = panels[panels * PANEL_SIZE < self.vocab_size]
        return self._with_sampler(self._runner.forward(inputs, panels=own_panels), vocab_size)

    def _with_sampler(self, outputs: list[RunnerOutput], vocab_size: int | None) -> list[ForwardOutput]:
        num_columns = min(vocab_size or self.vocab_size, self.vocab_size)
        return [ForwardOutput(HostLogits(logits[:, :num_columns], self._kernels), hidden) for logits, hidden in outputs]


class _DecoderRunner:
    """Calls a compiled decoder. The logits that it returns lie in a buffer that its next call overwrites."""

    def __init__(self, decoder: _native.Decoder, hidden_size: int) -> None:
        self._decoder, self._hidden_size = decoder, hidden_size
        self._logits = np.empty((0, decoder.logits_stride), np.float32)

    def new_cache(self) -> Cache:
        return self._decoder.new_cache()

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
        outputs, row, token = [], 0, 0
        for given in inputs:
            logits = self._logits[row : row + len(given.logits_indices)]
            outputs.append(RunnerOutput(logits, None if hidden is None else hidden[token : token + len(given.tokens)]))
            row, token = row + len(given.logits_indices), token + len(given.tokens)
        return outputs
