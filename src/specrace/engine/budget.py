"""The memory that all requests' caches may take together, and the longest text that fits in it."""

import bisect
import functools
from dataclasses import dataclass

from specrace.backends.base import CacheSize
from specrace.backends.resources import RESOURCES, Reservation, room_beside
from specrace.backends.token_cache import PAGE_TOKENS, cache_bytes
from specrace.errors import SpecraceError
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import invalid_value

SPARE_TOKENS = 64 + PAGE_TOKENS  # Beside its text, a request holds a round's guesses and a part of a page.
_BYTES_IF_UNKNOWN = 8 * 10**9


@dataclass(eq=False, kw_only=True)
class _CacheReservation(Reservation):
    """A default budget promises no bytes, since it shrinks when another engine arrives."""

    target_id: int  # Cores that share a target never run at the same time, so they count as one engine.
    half_of_room: float


class CacheBudget:
    """The engines without `cache_gb` have equal shares of half the memory that was free once the newest was loaded.

    `max_length` counts the target alone, so that no drafter changes where `cache_gb` ends a text. A text that outgrows
    `max_draft_length` goes on without the draft models.
    """

    def __init__(self, models: LoadedModels, cache_gb: float | None) -> None:
        device, target_id = models.target.device, id(models.target.backend)
        self._sizes = (*(model.cache_size for model in models.backends), *(head.cache_size for head in models.heads))
        self.page_bytes = PAGE_TOKENS * sum(size.per_token + size.per_window_token for size in self._sizes)
        others = [other for other in RESOURCES.reservations(device) if getattr(other, "target_id", 0) != target_id]
        room = room_beside(others, device)
        half = (_BYTES_IF_UNKNOWN if room is None else room) / 2
        self._least_bytes = cache_bytes(self._sizes[0], SPARE_TOKENS + 2)
        if cache_gb is None and half < self._least_bytes:
            raise SpecraceError("the model leaves no memory for its KV cache; free some, or use a smaller model")
        if cache_gb is not None and cache_gb * 1e9 < self._least_bytes:
            raise invalid_value(
                "cache_gb", cache_gb, f"at least {self._least_bytes / 1e9:.2g}, or no request could run"
            )
        self.reservation = _CacheReservation(device, (cache_gb or 0) * 1e9, target_id=target_id, half_of_room=half)
        self.release = RESOURCES.reserve(self.reservation, self)

    @property
    def num_bytes(self) -> float:
        if self.reservation.num_bytes:
            return self.reservation.num_bytes
        entered = [self.reservation, *RESOURCES.reservations(self.reservation.device)]
        caches = [cache for cache in entered if isinstance(cache, _CacheReservation)]
        num_sharing = len({cache.target_id for cache in caches if not cache.num_bytes})
        return max(caches[-1].half_of_room / num_sharing, self._least_bytes)

    @property
    def max_length(self) -> int:
        return _longest_text(self._sizes[:1], self.num_bytes)

    @property
    def max_draft_length(self) -> int:
        return _longest_text(self._sizes, self.num_bytes)

    def bytes_for(self, num_tokens: int) -> int:
        """Return what one sequence of this length takes in all the models' caches."""
        return _total_bytes(self._sizes, num_tokens)


def _total_bytes(sizes: tuple[CacheSize, ...], num_tokens: int) -> int:
    return sum(cache_bytes(size, num_tokens) for size in sizes)


@functools.lru_cache
def _longest_text(sizes: tuple[CacheSize, ...], num_bytes: float) -> int:
    return bisect.bisect_right(range(1, 2**60), num_bytes, key=functools.partial(_total_bytes, sizes)) - SPARE_TOKENS
