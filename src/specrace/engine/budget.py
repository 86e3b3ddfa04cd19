"""The memory that all requests' caches may take together, and the longest text that fits in it."""

import bisect
import functools
import logging
from collections.abc import Callable

from specrace.backends.base import CacheSize
from specrace.backends.resources import RESOURCES, Reservation, free_bytes
from specrace.backends.token_cache import PAGE_TOKENS, cache_bytes
from specrace.errors import SpecraceError
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import invalid_value

SPARE_TOKENS = 64 + PAGE_TOKENS  # Beside its text, a request holds a round's guesses and a part of a page.
_BYTES_IF_UNKNOWN = 8 * 10**9
_log = logging.getLogger("specrace")


class CacheBudget(Reservation):
    """A budget is a limit, so it promises nothing in the account of memory, where only its `used_bytes` count.

    `cache_gb` never changes. The engines without it have equal shares of half the free memory that the others' limits
    leave, or of a tenth of the free memory if that is more. It is measured when a model or an engine comes or goes.

    `max_length` counts the target alone, so that no drafter changes where `cache_gb` ends a text. A text that outgrows
    `max_draft_length` goes on without the draft models.
    """

    def __init__(self, models: LoadedModels, cache_gb: float | None, *, as_if_alone: bool = False) -> None:
        super().__init__(models.target.device)
        self.name, self.context = models.target.name, models.target.backend.max_positions
        self.target_id = id(models.target.backend)  # Cores that share a target never run together, so count as one.
        self.sizes = (*(model.cache_size for model in models.backends), *(head.cache_size for head in models.heads))
        self.page_bytes = PAGE_TOKENS * sum(size.per_token + size.per_window_token for size in self.sizes)
        self._least_bytes = cache_bytes(self.sizes[0], SPARE_TOKENS + 2)
        self.limit_bytes = self.share_bytes = (cache_gb or 0) * 1e9
        self._measured_beside: list[Reservation] | None = None
        self.longest_text = 0  # A server notes here the longest of the texts that are being written.
        self.bytes_if_alone = 0.0
        if as_if_alone and cache_gb is None:
            held = (other for other in RESOURCES.reservations(self.device) if not isinstance(other, CacheBudget))
            own = sum(part.weight_bytes for parts in (models.backends, models.heads) for part in parts)
            self.bytes_if_alone = (self._free_bytes() + max(sum(other.used_bytes for other in held) - own, 0)) / 2
        if cache_gb is None and self._free_bytes() / 2 < self._least_bytes:
            raise SpecraceError("the model leaves no memory for its KV cache; free some, or use a smaller model")
        if self.num_bytes < self._least_bytes:
            raise invalid_value(
                "cache_gb", cache_gb, f"at least {self._least_bytes / 1e9:.2g}, or no request could run"
            )

    def enter(self, owner: object) -> Callable[[], object]:
        """Count this budget until its owner is collected or the result is called, and say whose texts that shortens."""
        shared = (other for other in self._budgets() if not other.bytes_if_alone)
        lengths = {other: _longest_text(other.sizes[:1], other.share_bytes) for other in shared}
        release = RESOURCES.reserve(self, owner)
        for other, before in lengths.items():
            if other.max_length < min(before, other.context):
                notice = "Another engine leaves %s a cache for only %d tokens; close one, or set cache_gb for more"
                _log.warning(notice, other.name, other.max_length)
        return release

    @property
    def num_bytes(self) -> float:
        if self.limit_bytes:
            return self.limit_bytes
        own_id = self.target_id
        beside = [other for other in RESOURCES.reservations(self.device) if getattr(other, "target_id", 0) != own_id]
        if beside != self._measured_beside:
            others = sorted(self._budgets(), key=lambda other: other.limit_bytes)  # A target's largest limit counts.
            limits = list(({other.target_id: other.limit_bytes for other in others} | {own_id: 0}).values())
            free = self._free_bytes()
            self.share_bytes = max(max((free - sum(limits)) / 2, free / 10) / limits.count(0), self._least_bytes)
            self._measured_beside = beside
        return self.share_bytes

    @property
    def max_length(self) -> int:
        return _longest_text(self.sizes[:1], self.bytes_if_alone or self.num_bytes)

    @property
    def share_length(self) -> int:
        return _longest_text(self.sizes[:1], self.num_bytes)

    @property
    def max_draft_length(self) -> int:
        return _longest_text(self.sizes, self.num_bytes)

    def bytes_for(self, num_tokens: int) -> int:
        """Return what one sequence of this length takes in all the models' caches."""
        return _total_bytes(self.sizes, num_tokens)

    def _budgets(self) -> list["CacheBudget"]:
        return [other for other in RESOURCES.reservations(self.device) if isinstance(other, CacheBudget)]

    def _free_bytes(self) -> float:
        """Return the memory that would be free if all caches were empty."""
        room = free_bytes(self.device)
        return _BYTES_IF_UNKNOWN if room is None else room + sum(budget.used_bytes for budget in self._budgets())


def _total_bytes(sizes: tuple[CacheSize, ...], num_tokens: int) -> int:
    return sum(cache_bytes(size, num_tokens) for size in sizes)


@functools.lru_cache
def _longest_text(sizes: tuple[CacheSize, ...], num_bytes: float) -> int:
    return bisect.bisect_right(range(1, 2**60), num_bytes, key=functools.partial(_total_bytes, sizes)) - SPARE_TOKENS
