"""LongRoPE (Phi-3): once a text passes a certain length, all of it is rotated with other frequencies.

transformers picks the frequencies by the largest position in a call, and `generate` computes the text again when it
reaches that length. A tree may have nodes on both sides of the threshold, so both back ends run what amounts to two
models, a short one and a long one, each with a cache of its own. A token's logits come from the side on which its own
position lies.

A side computes only when it is needed, and is emptied when it is not. The tokens are kept, so either can catch up.
"""

from collections.abc import Sequence
from typing import Any, Self

from specrace.backends.base import Cache, CacheSize, ForwardInput, ModelRunner, RunnerOutput
from specrace.backends.slot_table import SlotTable
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS

SHORT, LONG = 0, 1
# As a reply nears the threshold, the long side catches up by this many tokens for each new one. Computing the whole
# text in one step would hold up every other request.
_CATCH_UP_RATE = 64


class LongRopeCache(SlotTable):
    """`sides` are the short cache and the long one. Each holds some of the first slots, and may lag behind."""

    def __init__(self, sides: Sequence[Cache], threshold: int) -> None:
        super().__init__()
        self.sides = sides
        self.expects_long_text = False  # The next forward pass resets this.
        self._threshold = threshold

    def side_for(self, text_length: int) -> int:
        return LONG if text_length > self._threshold else SHORT

    def expect_length(self, text_length: int, /) -> None:
        self.expects_long_text = self.side_for(text_length) == LONG

    def num_ready(self, text_length: int, /) -> int:
        return len(self.sides[self.side_for(text_length)])

    def holding(self, text: Sequence[int], side: int, computed: Cache) -> Self:
        """Fill this empty cache with a text that one side has computed, and return it."""
        self.extend(text, range(-1, len(text) - 1))
        self.sides = [computed if index == side else empty for index, empty in enumerate(self.sides)]
        return self

    def fork(self) -> Self:
        clone = super().fork()
        clone.sides = [side.fork() for side in self.sides]
        return clone

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        for side in self.sides:
            if computed := [slot for slot in branch if slot < len(side)]:
                side.keep(computed[-1])
            else:
                side.trim(min(num_slots, len(side)))
        super()._retain(num_slots, branch)
        if len(self) > self._threshold and self.positions[-1] == len(self) - 1:
            self.sides[SHORT].trim(0)


class LongRope:
    """Runs both sides as one model. `threshold` is the first position that takes the long frequencies."""

    def __init__(self, short: ModelRunner, long: ModelRunner, threshold: int) -> None:
        self._sides = short, long
        self._threshold = threshold

    def new_cache(self) -> LongRopeCache:
        return LongRopeCache([side.new_cache() for side in self._sides], self._threshold)

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = (), **options: Any) -> list[RunnerOutput]:
        """`options` go to the sides as they are. A failure leaves the caches with the slots that they had."""
        starts = [len(given.cache) for given in inputs]
        try:
            divided = [self._divide(given, has_taps=bool(taps)) for given in inputs]
            results = []
            for side, runner in enumerate(self._sides):
                own = [parts[side] for parts, _ in divided if side in parts]
                results.append(iter(runner.forward(own, taps, **options) if own else ()))
        except BaseException:
            for given, start in zip(inputs, starts, strict=True):
                given.cache.trim(start)
            raise
        outputs = []
        for given, (parts, short_indices) in zip(inputs, divided, strict=True):
            (logits, hidden), *both = [next(results[side]) for side in (LONG, SHORT) if side in parts]
            for short_logits, short_hidden in both:
                rows = [row for row, index in enumerate(given.logits_indices) if index in short_indices]
                logits[rows] = short_logits[rows]
                if taps:
                    hidden[sorted(short_indices)] = short_hidden[sorted(short_indices)]
            outputs.append(RunnerOutput(logits, hidden))
        return outputs

    def _divide(self, given: ForwardInput, *, has_taps: bool) -> tuple[dict[int, ForwardInput], set[int]]:
        """Return an input for each side that is needed, and the indices of the tokens whose results are the short's."""
        cache = given.cache
        assert isinstance(cache, LongRopeCache)
        is_long_text, cache.expects_long_text = cache.expects_long_text, False
        start = cache.extend(given.tokens, given.parents).start
        positions = cache.positions[start:]
        # Hidden states only feed drafters. So for a text that is known to be long, the long side's will do.
        wanted = range(len(positions)) if has_taps and not is_long_text else given.logits_indices
        wanted = wanted if wanted or is_long_text else [len(positions) - 1]
        short_indices = {index for index in wanted if positions[index] < self._threshold}

        parts = {}
        if is_long_text or len(short_indices) < len(wanted):
            parts[LONG] = ForwardInput(self._caught_up(cache, LONG, start), *given[1:4])
        elif (due := start - (self._threshold - 1 - max(positions)) * _CATCH_UP_RATE) > 0:
            self._caught_up(cache, LONG, min(due, start, len(cache.sides[LONG]) + PREFILL_CHUNK_TOKENS))
        elif len(cache) < _catch_up_start(self._threshold):
            cache.sides[LONG].trim(0)
        if short_indices:
            end = max(short_indices) + 1
            inner, rows = self._caught_up(cache, SHORT, start), [row for row in given.logits_indices if row < end]
            parts[SHORT] = ForwardInput(inner, given.tokens[:end], given.parents[:end], rows)
        elif is_long_text:
            cache.sides[SHORT].trim(0)
        return parts, short_indices

    def _caught_up(self, cache: LongRopeCache, side: int, num_slots: int) -> Cache:
        """Compute those of the first `num_slots` slots that one side has missed, and return that side's cache."""
        inner = cache.sides[side]
        while len(inner) < num_slots:
            chunk = slice(len(inner), min(len(inner) + PREFILL_CHUNK_TOKENS, num_slots))
            self._sides[side].forward([ForwardInput(inner, cache.tokens[chunk], cache.parents[chunk], [])], ())
        return inner


def with_both_sides(size: CacheSize, threshold: int) -> CacheSize:
    """Return the size of a `LongRopeCache`, given that of one side."""
    return size._replace(held_twice=range(_catch_up_start(threshold), threshold + PREFILL_CHUNK_TOKENS))


def _catch_up_start(threshold: int) -> int:
    return threshold - 1 - threshold // _CATCH_UP_RATE
