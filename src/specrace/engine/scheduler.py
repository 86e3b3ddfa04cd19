"""Continuous batching: which requests take part in the next step, and with how many tokens.

The places in the batch are dealt anew for each step, in turns among the callers. A request that loses its place is
paused, and keeps its cache. To get a place it must first be admitted, which means that the KV-cache budget has room for
it. A reply's length is unknown, so the admitted ones may outgrow the budget. One is then preempted: it gives up its
cache, and is recomputed later, which changes none of its text. Prompts are prefilled in chunks, in the same steps as
decoding.
"""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from specrace.backends.model import Model
from specrace.backends.native.disk_cache import DiskCache
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, common_prefix_length, whole_pages
from specrace.engine.budget import SPARE_TOKENS, CacheBudget
from specrace.engine.callers import Caller, in_turns
from specrace.engine.prefix_cache import PrefixCache, SequenceState
from specrace.engine.request import Request
from specrace.speculation.drafters.tree_drafter import TreeDrafter

_SHARED_CHUNK_TOKENS = 72  # This bounds the prefill in a step that others are waiting on for their next token.
_WORTH_WAITING_TOKENS = 16


class Batch(NamedTuple):
    decoding: list[Request]
    prefilling: dict[Request, int]  # This has each one's number of tokens, which is 0 if it must wait a step.


class _Reservation(NamedTuple):
    """A request is waiting for memory. Later ones may overtake it only with the memory that it will not need."""

    request: Request
    earlier: frozenset[Request]  # These had been admitted when it began to wait.


class Scheduler:
    """Only the thread whose turn it is to step the engine may use it."""

    def __init__(
        self,
        target: Model,
        drafter: TreeDrafter,
        max_batch: int,
        budget: CacheBudget,
        *,
        reuse: bool,
        disk: DiskCache | None,
    ) -> None:
        self.running: list[Request] = []  # These have a place in the batch.
        backend = target.backend
        self.prefix_cache = PrefixCache(backend, drafter.max_reuse, budget.bytes_for, target.chat_eos_token_ids, disk)
        self._reuse = reuse
        self._shares_running_prefixes = backend.drafts == "trees"
        self._drafter = drafter
        self._max_batch = max_batch
        self._budget = budget
        self._caller_of: dict[Request, Caller] = {}
        self._callers: dict[Caller, None] = {}
        self._admitted: dict[Request, int] = {}  # Each has its size in bytes, and the newest comes last.
        self._reservation: _Reservation | None = None
        self._num_steps = 0

    @property
    def waiting(self) -> list[Request]:
        """These requests have no place in the batch. Any thread may ask for them."""
        running = set(self.running)
        return [request for request in list(self._caller_of) if request not in running]

    def add(self, request: Request, caller: Caller) -> None:
        self._caller_of[request] = caller
        self._callers[caller] = caller.requests[request] = None

    def remove(self, request: Request) -> None:
        """Forget a request and free what it holds, whether it finished, failed or was aborted."""
        self._preempt(request)
        if self._reservation is not None and self._reservation.request is request:
            self._reservation = None
        if (caller := self._caller_of.pop(request, None)) is not None:
            del caller.requests[request]
            if not caller.requests:
                del self._callers[caller]

    def schedule(self) -> list[Request]:
        """Preempt requests that have outgrown the budget, deal the places, and return the requests of the next step."""
        self._num_steps += 1
        self._admitted = {request: self._size(request) for request in self._admitted}
        while sum(self._admitted.values()) > self._budget.num_bytes and len(self._admitted) > 1:
            self._preempt((self._extra_requests() or list(self._admitted))[-1])
        placed = set(itertools.islice(in_turns(self._callers, self._admit), self._max_batch))
        self.running = [request for request in self._admitted if request in placed]
        for request in self.running:
            self._caller_of[request].last_step = self._num_steps
        suspect = next((each for each in self.running if each.stats.target_calls < each.suspect_until_call), None)
        return [request for request in self.running if suspect is None or request.group is suspect.group]

    def make_batch(self, requests: Sequence[Request]) -> Batch:
        """Give these running requests their sequences, and share the step's prefill tokens among them."""
        decoding = [request for request in requests if request.is_decoding]
        chunks = {request: 0 for request in requests if not request.is_decoding}
        num_needed = self._start_all(list(chunks))
        # Eviction comes after the forks, or it might take the very text that a newcomer continues.
        room_bytes = self._budget.num_bytes - sum(self._admitted.values())
        self.prefix_cache.evict_to(min(room_bytes, self._budget.num_bytes / 2), bytes_if_alone=room_bytes)

        # Half of the tokens go to the prompts that are nearest their end. The callers take turns with the rest.
        room = _SHARED_CHUNK_TOKENS if decoding else PREFILL_CHUNK_TOKENS
        shortest_first = sorted(num_needed, key=num_needed.__getitem__)
        in_line = sorted(num_needed, key=lambda request: self._caller_of[request].last_prefill_step)
        for order, reserved in (shortest_first, room // 2), (in_line, 0):
            for request in order:
                share = min(room - reserved, _num_uncomputed(request) - chunks[request])
                chunks[request] += share
                room -= share
        if in_line:
            self._caller_of[in_line[0]].last_prefill_step = self._num_steps
        return Batch(decoding, chunks)

    def recover(self, requests: Sequence[Request], error: BaseException) -> None:
        """A step has raised, so its caches are unsound. Blame its group or, if it had several, try each one alone."""
        is_one_group = all(request.group is requests[0].group for request in requests)
        for request in requests:
            self._preempt(request)
            if isinstance(error, Exception) and is_one_group:
                request.error = error
            elif isinstance(error, Exception):
                request.suspect_until_call = request.stats.target_calls + 1

    def _admit(self, request: Request) -> bool:
        """Find memory for a request if it has none. A caller's first request may take that of others' extra ones."""
        if request in self._admitted:
            return True
        size, reservation = self._size(request), self._reservation
        if reservation is not None and reservation.request is not request:
            overtaking = [each for other, each in self._admitted.items() if other not in reservation.earlier]
            if not self._fits(self._size(reservation.request), beside=[*overtaking, size]):
                return False
        if self._is_first(request) and not self._fits(size, beside=list(self._admitted.values())):
            if not self._fits(size, beside=[each for other, each in self._admitted.items() if self._is_first(other)]):
                self._reservation = reservation or _Reservation(request, frozenset(self._admitted))
                return False
            while not self._fits(size, beside=list(self._admitted.values())):
                self._preempt(self._extra_requests()[-1])
        if not self._fits(size, beside=list(self._admitted.values())):
            return False
        self._admitted[request] = size
        if reservation is not None and reservation.request is request:
            self._reservation = None
        return True

    def _fits(self, size: int, beside: list[int]) -> bool:
        """A newcomer must leave the others room to grow, or it would soon be preempted."""
        return not beside or size + sum(beside) + self._budget.page_bytes * len(beside) <= self._budget.num_bytes

    def _is_first(self, request: Request) -> bool:
        return request is next(iter(self._caller_of[request].requests))

    def _extra_requests(self) -> list[Request]:
        """Return the admitted requests beyond the first of each caller."""
        return [request for request in self._admitted if not self._is_first(request)]

    def _size(self, request: Request) -> int:
        return self._budget.bytes_for(len(request.tokens) + SPARE_TOKENS)

    def _preempt(self, request: Request) -> None:
        self._admitted.pop(request, None)
        if request in self.running:
            self.running.remove(request)
        if (sequence := request.sequence) is not None:
            self.prefix_cache.finish(sequence)
            request.sequence = None
            try:
                self._drafter.close(request.view(), sequence.sources)
            except Exception as error:  # A user's drafter may raise, and that must not fail the other requests.
                request.error = request.error or error

    def _start_all(self, requests: list[Request]) -> dict[Request, int]:
        """Start the requests that have no sequence, unless waiting would let one reuse much of another's prefill.

        Return the requests that can prefill, each with the tokens that it needs until it or a waiting one can go on.
        """
        num_needed = {request: _num_uncomputed(request) for request in requests if request.sequence is not None}
        for request in (request for request in requests if request.sequence is None):
            scope = self._scope_to_read(request) if self._shares_running_prefixes else None
            for other in (other for other in num_needed if scope is not None and other.scope == scope):
                sequence, num_computed = other.running_sequence, len(other.running_sequence.target.committed)
                num_shown = sequence.num_shown(common_prefix_length(other.tokens, request.tokens))
                if num_shown > num_computed and num_shown - whole_pages(num_computed) >= _WORTH_WAITING_TOKENS:
                    self.prefix_cache.expect_fork(sequence.target, sequence.sources, num_shown)
                    num_needed[other] = min(num_needed[other], len(request.tokens) - num_computed)
                    break
            else:
                self._start(request)
                num_needed[request] = _num_uncomputed(request)
        return num_needed

    def _start(self, request: Request) -> None:
        started_s = time.perf_counter()
        target, match = self.prefix_cache.fork_for(request.tokens, self._scope_to_read(request))
        if self.prefix_cache.disk is not None:
            request.stats.prefill_s += time.perf_counter() - started_s
        if not request.stats.new_tokens:
            request.stats.cached_tokens = len(target.committed)
        view = request.view()._replace(max_reused=match.num_shown)
        earlier_states = {} if match.sequence is None else match.sequence.sources
        states = self._drafter.open(view, earlier_states) if request.is_speculative else {}
        request.sequence = SequenceState(target, states, request.scope if self._reuse else None)
        self.prefix_cache.add(request.sequence, request.tokens[: request.stats.prompt_tokens], match)

    def _scope_to_read(self, request: Request) -> str | None:
        needs_every_row = request.prompt_logprobs is not None and not request.stats.new_tokens
        return request.scope if self._reuse and not needs_every_row else None


def _num_uncomputed(request: Request) -> int:
    """A request that was preempted recomputes all but its last token, which is the root of its next round."""
    return len(request.tokens) - len(request.running_sequence.target.committed) - (request.stats.new_tokens > 0)
