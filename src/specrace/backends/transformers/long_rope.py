"""LongRoPE (Phi-3): once a text passes a certain length, all of it is rotated with other frequencies.

transformers picks them by the largest position in a call, and `generate` reads the text again when it gets there. A
tree may have nodes on both sides of that line, so we run what amounts to two models, each with a cache of its own.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.backends.transformers.forest import Forest
from specrace.backends.transformers.slots import Slots
from specrace.backends.transformers.trees import TreeReader
from specrace.backends.transformers.wrapped import WrappedModel


class _OneSide(TreeReader):
    def __init__(self, model: WrappedModel, start: int, *, is_long: bool) -> None:
        super().__init__(model)
        self._start = start
        self._is_long = is_long

    def _logits(self, forest: Forest, wanted: Sequence[int]) -> torch.Tensor:
        if self._is_long:  # one far row is enough to switch the frequencies
            sizes = {kind: len(sight.columns) + 1 for kind, sight in forest.sights.items()}
            return super()._logits(forest.padded(len(forest.tokens) + 1, sizes, self._start), wanted)
        # Rows beyond the line come out wrong here, but no row on this side of it sees them.
        return super()._logits(forest._replace(positions=np.minimum(forest.positions, self._start - 1)), wanted)


class _TwoCaches(Slots):
    def __init__(self, sides: Sequence[Cache]) -> None:
        super().__init__()
        self.sides = sides  # each has read some of the first slots

    def fork(self) -> Self:
        twin = super().fork()
        twin.sides = [side.fork() for side in self.sides]
        return twin

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        for side in self.sides:
            if read := [slot for slot in branch if slot < len(side)]:
                side.keep(read[-1])
            else:
                side.trim(min(num_slots, len(side)))


class LongRopeReader:
    def __init__(self, model: WrappedModel, start: int) -> None:
        self._model = model
        self._start = start
        self._sides = [_OneSide(model, start, is_long=is_long) for is_long in (False, True)]

    def new_cache(self) -> Cache:
        return _TwoCaches([side.new_cache() for side in self._sides])

    def read(self, feeds: Sequence[ForwardInput]) -> list[torch.Tensor]:
        by_side: list[dict[int, ForwardInput]] = [{}, {}]
        orders = []  # for each feed, its wanted slots in the order in which their logits will come
        for index, (cache, tokens, parents, wanted) in enumerate(feeds):
            assert isinstance(cache, _TwoCaches)
            slots, order = cache.extend(tokens, parents), list[int]()
            for side in (0, 1):
                own = [slots[each] for each in wanted if (cache.positions[slots[each]] >= self._start) == side]
                if own or (not wanted and (cache.positions[-1] >= self._start) == side):
                    by_side[side][index] = self._caught_up(cache, side, slots.start, own)
                order += own
            orders.append(order)
        parts: list[list[torch.Tensor]] = [[] for _ in feeds]
        for reader, own_feeds in zip(self._sides, by_side, strict=True):
            for index, rows in zip(own_feeds, reader.read(list(own_feeds.values())) if own_feeds else [], strict=True):
                parts[index].append(rows)
        return [torch.cat(rows)[np.argsort(order).tolist()] for rows, order in zip(parts, orders, strict=True)]

    def _caught_up(self, cache: _TwoCaches, side: int, first_new: int, wanted: Sequence[int]) -> ForwardInput:
        """The feed for one side, after it has read the earlier slots that it missed."""
        inner = cache.sides[side]
        while (start := len(inner)) < first_new:
            chunk = slice(start, min(start + PREFILL_CHUNK_TOKENS, first_new))
            self._sides[side].read([ForwardInput(inner, cache.tokens[chunk], cache.parents[chunk], [])])
        return ForwardInput(inner, cache.tokens[start:], cache.parents[start:], [slot - start for slot in wanted])
