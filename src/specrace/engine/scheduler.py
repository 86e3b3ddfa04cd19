"""Continuous batching: which requests take part in the next step, and with how many tokens.

Requests are admitted in order of arrival, as far as the batch size and the KV-cache budget allow. A reply's length is
unknown, so the running ones may outgrow the budget. The newest is then preempted: it gives up its cache, and is
recomputed later, which changes none of its text. Prompts are prefilled in chunks, in the same steps as decoding.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from specrace.backends.base import Backend
from specrace.backends.native.disk_cache import DiskCache
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, common_prefix_length
from specrace.engine.budget import SPARE_TOKENS, CacheBudget
from specrace.engine.prefix_cache import PrefixCache, SequenceState
from specrace.engine.request import Request
from specrace.speculation.drafters.tree_drafter import TreeDrafter

_SHARED_CHUNK_TOKENS = 72  # This bounds the prefill in a step that others are waiting on for their next token.
_WORTH_WAITING_TOKENS = 16


class Batch(NamedTuple):
    decoding: list[Request]
    prefilling: dict[Request, int]  # This has each one's number of tokens, which is 0 if it must wait a step.


class Scheduler:
    """Only the thread whose turn it is to step the engine may use it."""

    def __init__(
        self,
        target: Backend,
        drafter: TreeDrafter,
        max_batch: int,
        budget: CacheBudget,
        *,
        reuse: bool,
        disk: DiskCache | None,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.prefix_cache = PrefixCache(target, drafter.max_reuse, is_enabled=reuse, disk=disk)
        self._shares_running_prefixes = reuse and target.drafts == "trees"
        self._drafter = drafter
        self._max_batch = max_batch
        self._budget = budget

    def schedule(self) -> list[Request]:
        """Preempt requests that have outgrown the budget, admit those that fit, and return those of the next step."""
        room = self._budget.num_bytes - sum(map(self._size, self.running))
        while room < 0 and len(self.running) > 1:
            room += self._size(self.running[-1])
            self._preempt(self.running[-1])
        while self.waiting and len(self.running) < self._max_batch:
            # A newcomer must leave the others room to grow, or it would soon be preempted.
            if self.running and self._size(self.waiting[0]) + self._budget.page_bytes * len(self.running) > room:
                break
            self.running.append(self.waiting.popleft())
            room -= self._size(self.running[-1])
        self.prefix_cache.evict_to(min(room, self._budget.num_bytes / 2), self._budget.bytes_for)
        suspect = next((each for each in self.running if each.stats.target_calls < each.suspect_until_call), None)
        return [request for request in self.running if suspect is None or request.group is suspect.group]

    def make_batch(self, requests: Sequence[Request]) -> Batch:
        """Share the step's prefill tokens among these running requests, and give those that get some a sequence."""
        decoding = [request for request in requests if request.is_decoding]
        chunks = {request: 0 for request in requests if not request.is_decoding}
        room = _SHARED_CHUNK_TOKENS if decoding else PREFILL_CHUNK_TOKENS
        # Short prompts go first, with up to half of the room, so that they need not wait for the end of a long one.
        short = [request for request in chunks if self._num_uncomputed(request) <= PREFILL_CHUNK_TOKENS]
        long = [request for request in chunks if request not in short]
        for group, reserved in ((short, room // 2 if long else 0), (long, 0)):
            for request in group:
                if room > reserved and (request.sequence or self._start(request, chunks)):
                    chunks[request] = min(room - reserved, self._num_uncomputed(request))
                    room -= chunks[request]
        return Batch(decoding, chunks)

    def recover(self, requests: Sequence[Request], error: BaseException) -> None:
        """A step has raised, so its caches are unsound. Blame its group or, if it had several, try each one alone."""
        is_one_group = all(request.group is requests[0].group for request in requests)
        for request in reversed(requests):
            self._preempt(request)
            if isinstance(error, Exception) and is_one_group:
                request.error = error
            elif isinstance(error, Exception):
                request.suspect_until_call = request.stats.target_calls + 1

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self.waiting.appendleft(request)
        self._free(request)

    def remove(self, request: Request) -> None:
        """Forget a request and free what it holds, whether it finished, failed or was aborted."""
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._free(request)

    def _num_uncomputed(self, request: Request) -> int:
        """A request that was preempted recomputes all but its last token, which is the root of its next round."""
        if request.sequence is None:
            num_cached = self.prefix_cache.longest_match(request.tokens)[0] if request.may_reuse else 0
            return len(request.tokens) - num_cached
        return len(request.tokens) - len(request.sequence.target.committed) - (request.stats.new_tokens > 0)

    def _start(self, request: Request, chunks: dict[Request, int]) -> bool:
        """Give the request a sequence, unless waiting a step would let it reuse much of another's prefill."""
        may_share = self._shares_running_prefixes and request.may_reuse
        for other in (other for other, size in chunks.items() if size and may_share and other.may_reuse):
            assert other.sequence is not None
            num_shared = common_prefix_length(other.tokens, request.tokens)
            if num_shared - len(other.sequence.target.committed) >= _WORTH_WAITING_TOKENS:
                return False
        is_new = not request.stats.new_tokens
        needs_every_row = is_new and request.prompt_logprobs is not None
        started_s = time.perf_counter()
        text = request.tokens[:1] if needs_every_row else request.tokens
        target, earlier_states = self.prefix_cache.fork_for(text) if request.may_reuse else self.prefix_cache.empty()
        if self.prefix_cache.disk is not None:
            request.stats.prefill_s += time.perf_counter() - started_s
        if is_new:
            request.stats.cached_tokens = len(target.committed)
        states = self._drafter.open(request.view(), earlier_states) if request.is_speculative else {}
        request.sequence = SequenceState(target, states)
        if request.may_reuse:
            self.prefix_cache.add(request.sequence)
        return True

    def _free(self, request: Request) -> None:
        if (sequence := request.sequence) is not None:
            self.prefix_cache.finish(sequence)
            request.sequence = None
            try:
                self._drafter.close(request.view(), sequence.sources)
            except Exception as error:  # A user's drafter may raise, and that must not fail the other requests.
                request.error = request.error or error

    def _size(self, request: Request) -> int:
        return self._budget.bytes_for(len(request.tokens) + SPARE_TOKENS)
