"""The memory that all requests' caches may take together, and the longest text that fits in it."""

import bisect
from collections.abc import Sequence

from specrace.backends.base import CacheSize
from specrace.backends.token_cache import PAGE_TOKENS, cache_bytes
from specrace.errors import SpecraceError
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import invalid_value
from specrace.utils.machine import sees_own_memory

SPARE_TOKENS = 64 + PAGE_TOKENS  # Beside its text, a request holds a round's guesses and a part of a page.
_BYTES_IF_UNKNOWN = 8 * 10**9


class CacheBudget:
    """Without `cache_gb`, it is half of the memory that is free once the models are loaded.

    `max_length` counts the target alone, so that no drafter changes where `cache_gb` ends a text. A text that outgrows
    `max_draft_length` goes on without the draft models.
    """

    def __init__(self, models: LoadedModels, cache_gb: float | None) -> None:
        target_size = models.target.backend.cache_size
        self._sizes = [each.cache_size for each in models.backends] + [each.cache_size for each in models.heads]
        self.page_bytes = PAGE_TOKENS * sum(size.per_token + size.per_window_token for size in self._sizes)
        self.num_bytes = _free_bytes(models) / 2 if cache_gb is None else cache_gb * 1e9
        if self.num_bytes < (least := cache_bytes(target_size, SPARE_TOKENS + 2)):
            if cache_gb is None:
                raise SpecraceError("the model leaves no memory for its KV cache; free some, or use a smaller model")
            raise invalid_value("cache_gb", cache_gb, f"at least {least / 1e9:.2g}, or no request could run")
        self.max_length = self._longest([target_size])
        self.max_draft_length = self._longest(self._sizes)

    def bytes_for(self, num_tokens: int) -> int:
        """Return what one sequence of this length takes in all the models' caches."""
        return sum(cache_bytes(size, num_tokens) for size in self._sizes)

    def _longest(self, sizes: Sequence[CacheSize]) -> int:
        def num_bytes(length: int) -> int:
            return sum(cache_bytes(size, length) for size in sizes)

        return bisect.bisect_right(range(1, 2**60), self.num_bytes, key=num_bytes) - SPARE_TOKENS


def _free_bytes(models: LoadedModels) -> int:
    if (free := models.target.free_bytes()) is None:
        return _BYTES_IF_UNKNOWN
    weights = sum(each.weight_bytes for each in models.backends) + sum(each.weight_bytes for each in models.heads)
    return free if sees_own_memory() else free - weights
