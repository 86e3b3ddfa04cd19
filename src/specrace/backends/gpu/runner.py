"""Runs a model in stages: the embedding and any first layers on the CPU, and the others on one GPU after another.

The stages pass the residual stream on as it is, and all compute the same bits, so a split changes only the speed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, ForwardInput, RunnerOutput
from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.stack import MAX_ROWS, DeviceStack, Floats, Job
from specrace.backends.head_ops import Linear, outputs_of
from specrace.backends.native.calls import reporting_out_of_memory, split_into_calls
from specrace.backends.native.disk_cache import CacheBuffers
from specrace.backends.native.head_ops import scattered
from specrace.backends.native.native_backend import DecoderRunner
from specrace.backends.native.spec_backend import split_among
from specrace.models.spec import ModelSpec

_MAX_SCORES = 2**23  # This bounds the rows times their context, as a driver may kill a launch that takes seconds.
_EAGER_BYTES = 2**20  # Copying this much takes about as long as one more wait.


class HostParts(NamedTuple):
    """What stays in main memory. `output` is the final norm and the output layer, if no GPU has room for them."""

    operations: _native.RowOperations
    embedding: _native.Matrix
    per_layer_embedding: _native.Matrix | None
    output: tuple[Callable[[Floats], Floats], Linear] | None


class StagedCache:
    """A cache for each stage. They all hold the same slots."""

    def __init__(self, stages: Sequence[Cache]) -> None:
        self.stages = stages

    def __len__(self) -> int:
        return len(self.stages[-1])

    @property
    def min_slots(self) -> int:
        return max(stage.min_slots for stage in self.stages)

    @reporting_out_of_memory("the cache on the GPU; use a shorter text, or a smaller model")
    def keep(self, slot: int, /) -> None:
        for stage in self._strictest_first():
            stage.keep(slot)

    def trim(self, num_slots: int, /) -> None:
        for stage in self._strictest_first():
            stage.trim(num_slots)

    def fork(self) -> "StagedCache":
        return StagedCache([stage.fork() for stage in self.stages])

    def _strictest_first(self) -> list[Cache]:
        """If any stage refuses to go back so far, it does so before another has changed."""
        return sorted(self.stages, key=lambda stage: -stage.min_slots)


class DeviceRows:
    """Rows of logits that are copied from the device when they are first used, as most of a tree's never are."""

    def __init__(self, values: Floats, fetch: Callable[[int], None], first: int = 0) -> None:
        self.values, self._fetch, self._first = values, fetch, first

    def __getitem__(self, rows: slice) -> "DeviceRows":
        return DeviceRows(self.values[rows], self._fetch, self._first + rows.start)

    def fetch(self, row: int) -> None:
        self._fetch(self._first + range(len(self.values))[row])


class StagedRunner:
    """A `SpecRunner`. `first_stage` has the layers before those of the stacks, if any. It has no final norm."""

    def __init__(
        self,
        spec: ModelSpec,
        host: HostParts,
        first_stage: DecoderRunner | None,
        stacks: Sequence[DeviceStack],
        *,
        is_short: bool = False,
    ) -> None:
        self._spec, self._host, self._first_stage, self._stacks = spec, host, first_stage, stacks
        self._is_short = is_short
        self._stages: list[DecoderRunner | DeviceStack] = [*filter(None, [first_stage]), *stacks]
        full, sliding, windows, fixed, _ = zip(*(stage.cache_size for stage in self._stages), strict=True)
        self.cache_size = CacheSize(sum(full), sum(sliding), max(windows), sum(fixed))
        self._logits = np.empty((0, padded(spec.vocab_size)), np.float32)

    def new_cache(self) -> Cache:
        return StagedCache([stage.new_cache() for stage in self._stages])

    def blank_cache(self, num_slots: int) -> Cache:
        return StagedCache([stage.blank_cache(num_slots) for stage in self._stages])

    def buffers(self, cache: Cache) -> list[CacheBuffers]:
        stages = zip(self._stages, cast(StagedCache, cache).stages, strict=True)
        return [buffers for stage, own in stages for buffers in stage.buffers(own)]

    def forward(
        self, inputs: Sequence[ForwardInput], taps: Sequence[int] = (), panels: NDArray[np.int32] | None = None
    ) -> list[RunnerOutput]:
        if not all(0 <= tap <= len(self._spec.layers) for tap in taps):
            raise ValueError("a tap must be from 0 to the number of layers")
        length = max((len(given.cache) for given in inputs), default=0)
        calls = list(split_into_calls(inputs, min(MAX_ROWS, 1 + _MAX_SCORES // (1 + length))))
        names = " or ".join(stack.gpu.runtime.info.name for stack in self._stacks)
        with reporting_out_of_memory(f"the cache on {names}; use a shorter text, or a smaller model"):
            if len(calls) == 1 and not self._spec.long_rope_start:
                return split_among(inputs, *self._run(inputs, taps, panels, may_defer=True))
            results = [(logits.copy(), hidden) for logits, hidden in (self._run(call, taps, panels) for call in calls)]
            logits, hidden = zip(*results, strict=True)
            return split_among(inputs, np.concatenate(logits), np.concatenate(hidden) if taps else None)

    def _run(
        self,
        inputs: Sequence[ForwardInput],
        taps: Sequence[int],
        panels: NDArray[np.int32] | None,
        may_defer: bool = False,
    ) -> tuple[Floats, Floats | None]:
        """Return the logits, and the hidden states of the taps."""
        spec, host = self._spec, self._host
        tokens = [token for given in inputs for token in given.tokens]
        by_stage = [
            [given._replace(cache=cast(StagedCache, given.cache).stages[index]) for given in inputs]
            for index in range(len(self._stages))
        ]
        uploads: dict[str, NDArray[np.generic]] = {}
        if host.per_layer_embedding or not self._first_stage:
            hidden = self._look_up(host.embedding, tokens, spec.embedding_scale)
        if host.per_layer_embedding:
            uploads = {"embedded": hidden, "looked up": self._look_up(host.per_layer_embedding, tokens, 1)}
        tapped: dict[int, Floats] = {}
        if self._first_stage:
            end = len(spec.layers) - sum(len(stack.layers) for stack in self._stacks)
            own = [*(tap for tap in taps if tap < end), end]
            outputs = self._first_stage.forward([given._replace(logits_indices=()) for given in by_stage.pop(0)], own)
            tapped = dict(zip(own, np.concatenate([states for _, states in outputs]).swapaxes(0, 1), strict=True))
            hidden = padded_rows(tapped[end])
        for stack, own_inputs in zip(self._stacks, by_stage, strict=True):
            own = sorted({tap for tap in taps if tap in stack.layers or (stack.output and tap == len(spec.layers))})
            job = Job("hidden", tuple(own), is_short=self._is_short)
            if stack.output:
                logits, states = self._run_last(
                    stack, own_inputs, {**uploads, "hidden": hidden}, job, panels, may_defer
                )
            else:
                hidden, states = stack.run(own_inputs, {**uploads, "hidden": hidden}, job)
            tapped |= dict(zip(own, states.swapaxes(0, 1), strict=True))
        if host.output:
            norm, output_layer = host.output
            normed = tapped[len(spec.layers)] = norm(np.ascontiguousarray(hidden[:, : spec.hidden_size]))
            scores = output_layer(normed[logits_rows(inputs)], panels, spec.logit_scale, spec.logit_cap)
            logits = self._in_place(scores, panels)
        return logits, np.stack([tapped[tap] for tap in taps], 1) if taps else None

    def _run_last(
        self,
        stack: DeviceStack,
        inputs: Sequence[ForwardInput],
        uploads: dict[str, NDArray[np.generic]],
        job: Job,
        panels: NDArray[np.int32] | None,
        may_defer: bool,
    ) -> tuple[Floats, Floats]:
        """Return the logits and the taps. Of many rows of logits, only the first of each input is copied at once."""
        counts = [len(given.logits_indices) for given in inputs]
        if panels is not None:
            scores = np.empty((sum(counts), 32 * len(panels)), np.float32)
            uploads["panels"] = np.insert(panels, 0, len(panels))
            states = stack.run(inputs, uploads, job._replace(result="panels"), [(scores, 0)]).taps
            return self._in_place(scores, panels), states
        width = self._logits.shape[1]
        if sum(counts) > len(self._logits):
            self._logits = stack.gpu.runtime.host_array(sum(counts) * width * 4).view(np.float32).reshape(-1, width)
        logits, job = self._logits[: sum(counts)], job._replace(result="logits")
        if not may_defer or logits.nbytes <= _EAGER_BYTES:
            return logits, stack.run(inputs, uploads, job, [(logits, 0)]).taps
        fetched = {int(end) - count for end, count in zip(np.cumsum(counts), counts, strict=True) if count}
        states = stack.run(inputs, uploads, job, [(logits[row], row * width * 4) for row in fetched]).taps
        return cast(Floats, DeviceRows(logits, functools.partial(_fetch, stack, logits, fetched))), states

    def _in_place(self, scores: Floats, panels: NDArray[np.int32] | None) -> Floats:
        """Return logits for the whole vocabulary, given those of some panels side by side."""
        if panels is None:
            return scores
        tokens = outputs_of(panels, self._spec.vocab_size)
        return scattered(scores[:, : len(tokens)], tokens, self._spec.vocab_size)

    def _look_up(self, table: _native.Matrix, tokens: Sequence[int], scale: float) -> Floats:
        self._host.operations.look_up(
            table, tokens, scale, rows := np.empty((len(tokens), padded(table.num_inputs)), np.float32)
        )
        return rows


def logits_rows(inputs: Sequence[ForwardInput]) -> list[int]:
    """Return the rows of a call that its inputs' `logits_indices` stand for."""
    rows, first = list[int](), 0
    for given in inputs:
        rows += (first + index for index in given.logits_indices)
        first += len(given.tokens)
    return rows


def padded_rows(rows: Floats) -> Floats:
    padding = -rows.shape[1] % 32
    return np.pad(rows, [(0, 0), (0, padding)]) if padding else np.ascontiguousarray(rows)


def _fetch(stack: DeviceStack, logits: Floats, fetched: set[int], row: int) -> None:
    if row not in fetched:
        stack.gpu.runtime.read(stack.workspace["logits"].buffer, logits[row], row * logits.strides[0])
        stack.gpu.runtime.wait()
        fetched.add(row)
