"""What the native and the GPU back end share: each runs a `ModelSpec` with the arithmetic of docs/arithmetic.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, DraftSupport, ForwardInput, ForwardOutput, RunnerOutput
from specrace.backends.head_ops import PANEL_SIZE
from specrace.backends.long_rope import LongRope, with_both_sides
from specrace.backends.native.disk_cache import NativeDiskCache, StorableRunner
from specrace.models.spec import ModelSpec, Place, share_read
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import sampler_kernels

USUAL_RECORDS = 52  # Beside its state, a recurrent cache has a record for each of its last few slots.


class SpecRunner(StorableRunner, Protocol):
    """A `ModelRunner`. The logits that it returns may lie in a buffer that its next call overwrites."""

    cache_size: CacheSize

    def new_cache(self) -> Cache: ...

    def forward(
        self, inputs: Sequence[ForwardInput], taps: Sequence[int] = (), panels: NDArray[np.int32] | None = None
    ) -> list[RunnerOutput]: ...


class SpecBackend:
    """Most of a `Backend` with all the optional protocols. Hidden states are fp32 arrays, and batch-invariant too."""

    draft_support: DraftSupport = "trees"
    logit_tolerance = 0.0
    arithmetic_version: int | None = _native.ARITHMETIC_VERSION
    identity: str | None = None  # A hash of all that decides the bytes of a cache, if the loader is sure of that.

    def __init__(
        self,
        spec: ModelSpec,
        sides: Sequence[SpecRunner],
        matrix_bytes: Mapping[Place, int],
        isa: str,
        num_threads: int,
    ) -> None:
        """There is one runner, or under LongRoPE one for short texts and one for long ones."""
        self.spec, self._sides, self._matrix_bytes = spec, sides, matrix_bytes
        self.vocab_size = spec.vocab_size
        self.num_layers = len(spec.layers)
        self.hidden_size = spec.hidden_size
        self.max_positions = spec.max_positions
        self.num_threads = num_threads
        self.weight_bytes = sum(matrix_bytes.values())
        self.cache_size = sides[0].cache_size
        self._kernels = sampler_kernels(isa)
        self._runner: SpecRunner | LongRope = sides[0]
        if spec.long_rope_start:
            self._runner = LongRope(sides[0], sides[1], spec.long_rope_start)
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
        return NativeDiskCache(self, self._sides, self.identity, folder, max_bytes, self.num_threads)

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        return self._with_sampler(self._runner.forward(inputs, taps), vocab_size)

    def forward_panels(
        self, inputs: Sequence[ForwardInput], vocab_size: int, panels: NDArray[np.int32]
    ) -> Sequence[ForwardOutput]:
        own_panels = panels[panels * PANEL_SIZE < self.vocab_size]
        return self._with_sampler(self._runner.forward(inputs, panels=own_panels), vocab_size)

    def _shortened(self, num_layers: int) -> tuple[ModelSpec, Mapping[Place, int]]:
        """Return the spec and the matrices' sizes of a model that exits early."""
        read = {place: size for place, size in self._matrix_bytes.items() if (place.layer or 0) < num_layers}
        return self.spec._replace(layers=self.spec.layers[:num_layers]), read

    def _with_sampler(self, outputs: list[RunnerOutput], vocab_size: int | None) -> list[ForwardOutput]:
        num_columns = min(vocab_size or self.vocab_size, self.vocab_size)
        return [ForwardOutput(self._logits(logits, num_columns), hidden) for logits, hidden in outputs]

    def _logits(self, rows: NDArray[np.float32], num_columns: int) -> HostLogits:
        return HostLogits(rows[:, :num_columns], self._kernels)


def split_among(
    inputs: Sequence[ForwardInput], logits: NDArray[np.float32], hidden: NDArray[np.float32] | None
) -> list[RunnerOutput]:
    """Give each input its own rows of a call's logits and hidden states."""
    outputs, row, token = [], 0, 0
    for given in inputs:
        own = logits[row : row + len(given.logits_indices)]
        outputs.append(RunnerOutput(own, None if hidden is None else hidden[token : token + len(given.tokens)]))
        row, token = row + len(given.logits_indices), token + len(given.tokens)
    return outputs
