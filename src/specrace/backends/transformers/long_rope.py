"""LongRoPE (Phi-3): once a text passes a certain length, all of it is rotated with other frequencies.

transformers picks the frequencies by the largest position in a call, and `generate` computes the text again when it
reaches that length. A tree may have nodes on both sides of the threshold, so we run what amounts to two models, a short
one and a long one, each with a cache of its own. A token's results come from the side on which its own position lies.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.backends.transformers.model_runner import RunnerOutput, SlotTable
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


class _TwoCaches(SlotTable):
    """`sides` are the short cache and the long one. Each holds some of the first slots, and may lag behind."""

    def __init__(self, sides: Sequence[Cache]) -> None:
        super().__init__()
        self.sides = sides

    def fork(self) -> Self:
        clone = super().fork()
        clone.sides = [side.fork() for side in self.sides]
        return clone

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        for side in self.sides:
            if computed := [slot for slot in branch if slot < len(side)]:
                side.keep(computed[-1])
            else:
                side.trim(min(num_slots, len(side)))


class LongRopeRunner:
    def __init__(self, model: WrappedModel, threshold: int) -> None:
        self._threshold = threshold
        self._sides = [_OneSide(model, threshold, is_long=is_long) for is_long in (False, True)]

    def new_cache(self) -> Cache:
        return _TwoCaches([side.new_cache() for side in self._sides])

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]:
        by_side: list[dict[int, ForwardInput]] = [{}, {}]
        is_long: list[torch.Tensor] = []  # For each input, this says which tokens lie beyond the threshold.
        for index, (cache, tokens, parents, logits_indices, _) in enumerate(inputs):
            assert isinstance(cache, _TwoCaches)
            start = cache.extend(tokens, parents).start
            is_long.append(torch.tensor(cache.positions[start:], device="cpu") >= self._threshold)
            for side in set((is_long[-1] if taps else is_long[-1][list(logits_indices) or [-1]]).tolist()):
                by_side[side][index] = inputs[index]._replace(cache=self._catch_up(cache, side, start))
        outputs: dict[int, RunnerOutput] = {}
        for runner, own in zip(self._sides, by_side, strict=True):
            for index, output in zip(own, runner.forward(list(own.values()), taps), strict=True):
                if (kept := outputs.setdefault(index, output)) is not output:  # Both sides ran this input.
                    rows = is_long[index][list(inputs[index].logits_indices)]
                    kept.logits[rows] = output.logits[rows]
                    if kept.hidden is not None and output.hidden is not None:
                        kept.hidden[is_long[index]] = output.hidden[is_long[index]]
        return [outputs[index] for index in range(len(inputs))]

    def _catch_up(self, cache: _TwoCaches, side: int, num_slots: int) -> Cache:
        """Compute those of the first `num_slots` slots that one side has missed, and return that side's cache."""
        inner = cache.sides[side]
        while len(inner) < num_slots:
            chunk = slice(len(inner), min(len(inner) + PREFILL_CHUNK_TOKENS, num_slots))
            self._sides[side].forward([ForwardInput(inner, cache.tokens[chunk], cache.parents[chunk], [])])
        return inner
