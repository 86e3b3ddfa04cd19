"""Makes a transformers model use LongRoPE's short or long frequencies, whatever the positions in a call.

backends/long_rope.py decides which of the two a token needs.
"""

from collections.abc import Sequence

import numpy as np

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.long_rope import LongRope
from specrace.backends.transformers.model_runner import RunnerOutput
from specrace.backends.transformers.trees import PackedBatch, TreeRunner
from specrace.backends.transformers.wrapped_model import WrappedModel


class _OneSide(TreeRunner):
    def __init__(self, model: WrappedModel, threshold: int, *, is_long: bool) -> None:
        super().__init__(model)
        self._threshold = threshold
        self._is_long = is_long

    def _run(self, batch: PackedBatch, rows: Sequence[int], taps: Sequence[int]) -> RunnerOutput:
        if self._is_long:  # One padding row beyond the threshold is enough to switch the frequencies.
            sizes = {layer_type: len(mask.columns) + 1 for layer_type, mask in batch.masks.items()}
            return super()._run(batch.padded(len(batch.tokens) + 1, sizes, self._threshold), rows, taps)
        # Rows beyond the threshold come out wrong here, but no row before it attends to them.
        return super()._run(batch._replace(positions=np.minimum(batch.positions, self._threshold - 1)), rows, taps)


class LongRopeRunner:
    def __init__(self, model: WrappedModel, threshold: int) -> None:
        short, long = (_OneSide(model, threshold, is_long=is_long) for is_long in (False, True))
        self._both = LongRope(short, long, threshold)

    def new_cache(self) -> Cache:
        return self._both.new_cache()

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]:
        return list(map(RunnerOutput._make, self._both.forward(inputs, taps)))
