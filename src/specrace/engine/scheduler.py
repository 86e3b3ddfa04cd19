"""Continuous batching: which requests take part in the next step, and with how many tokens.

The places in the batch are dealt anew for each step, in turns among the callers. A request that loses its place is
paused, and keeps its cache. To get a place it must first be admitted, which means that the KV-cache budget has room for
it. When memory is short, a request of lower rank is preempted: it gives up its cache, and is recomputed later, which
changes none of its text. Prompts are prefilled in chunks, in the same steps as decoding.
"""

import itertools
import math
import time
import traceback
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specrace.backends.model import Model
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, DiskCache, common_prefix_length, whole_pages
from specrace.config import EngineConfig
from specrace.engine.budget import SPARE_TOKENS, CacheBudget
from specrace.engine.prefix_cache import PrefixCache, SequenceState
from specrace.engine.request import Request
from specrace.engine.scoring import PromptScores
from specrace.errors import OutOfMemoryError
from specrace.speculation.drafters.tree_drafter import TreeDrafter

_SHARED_CHUNK_TOKENS = 72  # The most prefill in a step that others are waiting on for their next token.
_WORTH_WAITING_TOKENS = 16
_BRIEF_TOKENS = 32
_LOWEST_RANK = math.inf, math.inf  # A caller's second and later requests have this rank.


@dataclass(eq=False)
class Caller:
    """One call of the library, or one request to the server, however many replies it asks for.

    The callers of one account, such as an API key, share what that account gets.
    """

    account: str = ""
    requests: dict[Request, None] = field(default_factory=dict)  # The unfinished ones are in order of arrival.


class Callers:
    """Callers and accounts wait in line for places. A newcomer goes to the back, and so does whoever is served."""

    def __init__(self) -> None:
        self.caller_of: dict[Request, Caller] = {}
        self._lines = OrderedDict[str, OrderedDict[Caller, None]]()  # Each account has a line of its own.
        self._by_seniority: dict[Caller, None] = {}  # The caller that has gone longest without a result comes first.

    def add(self, request: Request, caller: Caller) -> None:
        self.caller_of[request] = caller
        caller.requests[request] = self._by_seniority[caller] = None
        self._lines.setdefault(caller.account, OrderedDict())[caller] = None

    def remove(self, request: Request) -> None:
        if (caller := self.caller_of.pop(request, None)) is None:
            return
        del caller.requests[request], self._by_seniority[caller]
        if caller.requests:
            self._by_seniority[caller] = None
            return
        del self._lines[caller.account][caller]
        if not self._lines[caller.account]:
            del self._lines[caller.account]

    def in_turns(self, may_run: Callable[[Request], bool]) -> Iterator[Request]:
        """Yield a request of each caller in line, then a second of each, and so on.

        `may_run` is asked about a request only when its turn has come. If it says no, that caller has no more turns.
        """
        accounts = ((itertools.takewhile(may_run, caller.requests) for caller in line) for line in self._lines.values())
        return _round_robin(map(_round_robin, accounts))

    def mark_served(self, request: Request) -> None:
        caller = self.caller_of[request]
        self._lines[caller.account].move_to_end(caller)
        self._lines.move_to_end(caller.account)

    def memory_ranks(self) -> dict[Request, tuple[int, int]]:
        """Rank the first request of each caller, by seniority within its account and then among the accounts."""
        ranks, num_senior = {}, Counter[str]()
        for seniority, caller in enumerate(self._by_seniority):
            ranks[next(iter(caller.requests))] = num_senior[caller.account], seniority
            num_senior[caller.account] += 1
        return ranks


def _round_robin(queues: Iterable[Iterator[Request]]) -> Iterator[Request]:
    remaining = deque(queues)
    while remaining:
        if (request := next(queue := remaining.popleft(), None)) is not None:
            yield request
            remaining.append(queue)


class Batch(NamedTuple):
    decoding: list[Request]
    prefilling: dict[Request, int]  # Each request's number of tokens, which is 0 if it must wait a step.


class Scheduler:
    """Only the thread that holds the engine's step lock may use it."""

    def __init__(
        self, target: Model, drafter: TreeDrafter, config: EngineConfig, budget: CacheBudget, disk: DiskCache | None
    ) -> None:
        self.running: list[Request] = []  # The requests with a place in the batch.
        self.callers = Callers()
        self.prefix_cache = PrefixCache(target, drafter, budget, disk)
        self._target = target
        self._reuse = config.reuse
        self._shares_running_prefixes = target.backend.draft_support == "trees"
        self._drafter = drafter
        self._max_batch = config.max_batch
        self._budget = budget
        self._admitted: dict[Request, int] = {}  # Each has its size in bytes, and the newest comes last.
        self._ranks: dict[Request, tuple[int, int]] = {}
        # After a failed step, a request's group runs alone until the request has made more than this many calls.
        self._retried_alone: dict[Request, int] = {}
        self._prefill_turns = itertools.count(1)
        self._last_prefill: dict[str, int] = {}  # Each account's latest turn as the first to prefill.

    @property
    def waiting(self) -> list[Request]:
        """The requests without a place in the batch. Any thread may ask for them."""
        running = set(self.running)
        return [request for request in list(self.callers.caller_of) if request not in running]

    @property
    def used_bytes(self) -> int:
        return sum(self._admitted.values()) + self.prefix_cache.num_bytes

    def remove(self, request: Request) -> None:
        """Forget a request and free what it holds, whether it finished, failed or was aborted."""
        self._preempt(request)
        self.callers.remove(request)
        self._retried_alone.pop(request, None)

    def schedule(self) -> list[Request]:
        """Preempt requests that have outgrown the budget, deal the places, and return the requests of the next step."""
        self._ranks = self.callers.memory_ranks()
        self._admitted = {request: self._size(request) for request in self._admitted}
        while len(self._admitted) > 1 and sum(self._admitted.values()) > self._budget.num_bytes:
            self._preempt(max(reversed(self._admitted), key=self._rank))
        is_crowded = len(self._ranks.keys() - self._admitted) > self._max_batch
        in_turns = self.callers.in_turns(lambda request: self._admit(request, is_crowded=is_crowded))
        dealt, placed = list(itertools.islice(in_turns, self._max_batch)), set()
        for request in dealt:
            self.callers.mark_served(request)
            leader = self._leader_of(request, self._admitted)  # A request that waits for a paused one lends its place.
            placed.add(request if leader is None or leader in dealt else leader)
        self.running = [request for request in self._admitted if request in placed]
        for request in self.running:
            if request.stats.target_calls <= self._retried_alone.get(request, -1):
                return [member for member in self.running if member.group is request.group]
        return list(self.running)

    def make_batch(self, requests: Sequence[Request]) -> Batch:
        """Give these running requests their sequences, and share the step's prefill tokens among them."""
        decoding = [request for request in requests if request.is_decoding]
        chunks = {request: 0 for request in requests if not request.is_decoding}
        num_needed = self._start_all(list(chunks))
        self.trim_prefix_cache()  # Before the forks, this might take the very text that a newcomer continues.

        # Half of the tokens go to the prompts nearest their end, and the rest to each account's oldest prompt in turn.
        room = _SHARED_CHUNK_TOKENS if decoding else PREFILL_CHUNK_TOKENS
        shortest_first = sorted(num_needed, key=num_needed.__getitem__)
        accounts = {request: self.callers.caller_of[request].account for request in chunks if request in num_needed}
        in_line = sorted(accounts, key=lambda request: self._last_prefill.get(accounts[request], 0))
        for order, reserved in (shortest_first, room // 2), (in_line, 0):
            for request in order:
                share = min(room - reserved, _num_uncomputed(request) - chunks[request])
                chunks[request] += share
                room -= share
        if in_line:
            self._last_prefill[accounts[in_line[0]]] = next(self._prefill_turns)
        return Batch(decoding, chunks)

    def trim_prefix_cache(self) -> None:
        budget_bytes = self._budget.num_bytes
        room_bytes = budget_bytes - sum(self._admitted.values())
        self.prefix_cache.evict_to(min(room_bytes, budget_bytes / 2), bytes_if_alone=room_bytes)

    def recover(self, requests: Sequence[Request], error: BaseException) -> None:
        """A step has raised, so its caches are unsound. Blame its group or, if it had several, try each one alone.

        If memory ran out before the budget did, the prefix cache is emptied, which may earn a group one more try.
        """
        is_to_blame = all(request.group is requests[0].group for request in requests)
        if isinstance(error, OutOfMemoryError) and self.prefix_cache.finished:
            is_to_blame &= any(request in self._retried_alone for request in requests)
        for request in requests:
            self._preempt(request)
            if isinstance(error, Exception) and is_to_blame:
                request.error = error
            elif isinstance(error, Exception):
                self._retried_alone[request] = request.stats.target_calls
        if isinstance(error, OutOfMemoryError):
            self.prefix_cache.evict_to(-1, bytes_if_alone=-1)
            error.__context__ = None  # The frames hold the caches, for as long as anybody keeps the error.
            traceback.clear_frames(error.__traceback__)

    def _admit(self, request: Request, *, is_crowded: bool) -> bool:
        """Find memory for a request that has none, if need be by preempting those of lower rank."""
        if request in self._admitted:
            return True
        size, rank, limit = self._size(request), self._rank(request), self._budget.num_bytes
        if is_crowded and request in self._ranks and self._ranks[request][0] >= self._max_batch:
            limit /= 2  # A crowd could only be paused, so it does not get the prefix cache's half.

        def fits_beside(others: Collection[Request]) -> bool:
            """A newcomer must leave the others room to grow, or it would soon be preempted."""
            room = limit - sum(map(self._admitted.__getitem__, others)) - self._budget.page_bytes * len(others)
            return not others or size <= room

        if not fits_beside(self._admitted):
            if not fits_beside([other for other in self._admitted if self._rank(other) <= rank]):
                return False
            while not fits_beside(self._admitted):
                self._preempt(max(reversed(self._admitted), key=self._rank))
        self._admitted[request] = size
        return True

    def _rank(self, request: Request) -> tuple[float, float]:
        """A request that will soon give its memory back goes before the callers that are too many for a batch."""
        num_senior, seniority = self._ranks.get(request, _LOWEST_RANK)
        is_brief = request in self._ranks and request.num_tokens_left <= _BRIEF_TOKENS
        return min(num_senior, self._max_batch - 1) if is_brief else num_senior, seniority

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
            if (leader := self._leader_of(request, num_needed)) is None:
                self._start(request)
                num_needed[request] = _num_uncomputed(request)
            else:
                num_left = len(request.tokens) - len(leader.running_sequence.target.computed)
                num_needed[leader] = min(num_needed[leader], num_left)
        return num_needed

    def _leader_of(self, request: Request, others: Iterable[Request]) -> Request | None:
        """Return a request whose prefill an unstarted one should wait for. It keeps a snapshot where they part."""
        if request.sequence is not None or self._scope_of(request) is None or not self._shares_running_prefixes:
            return None
        scores = self._scores_for(request)
        for other in others:
            if (sequence := other.sequence) is None or sequence.scope != request.scope or other.is_decoding:
                continue
            num_computed, next_token = len(sequence.target.computed), other.tokens[len(sequence.target.computed)]
            if request.tokens[num_computed : num_computed + 1] == [next_token] and sequence.can_serve(scores):
                num_shown = sequence.num_shown(common_prefix_length(other.tokens, request.tokens))
                if min(num_shown - (scores is not None), len(request.tokens) - 1) <= other.stats.cached_tokens:
                    continue  # What the other found in the cache, this one finds there too.
                least = 0 if other.group is request.group else _WORTH_WAITING_TOKENS
                if num_shown > num_computed and num_shown - whole_pages(num_computed) >= least:
                    self.prefix_cache.expect_fork(sequence.target, num_shown, scores)
                    return other
        return None

    def _start(self, request: Request) -> None:
        started_s = time.perf_counter()
        scope, scores = self._scope_of(request), self._scores_for(request)
        target, match = self.prefix_cache.fork_for(request.tokens, scope, scores)
        if self.prefix_cache.disk is not None:
            request.stats.prefill_s += time.perf_counter() - started_s
        if not request.stats.new_tokens:
            request.stats.cached_tokens = len(target.computed)
        view = request.view()._replace(max_reused=match.num_shown)
        earlier_states = {} if match.sequence is None else match.sequence.sources
        states = self._drafter.open(view, earlier_states) if request.is_speculative else {}
        request.sequence = SequenceState(target, states, scope, scores=scores)
        self.prefix_cache.add(request.sequence, request.tokens[: request.stats.prompt_tokens], match)

    def _scope_of(self, request: Request) -> str | None:
        return request.scope if self._reuse else None

    def _scores_for(self, request: Request) -> PromptScores | None:
        """Return empty scores if the request's prompt has yet to be scored."""
        is_scoring = request.prompt_logprobs is not None and not request.stats.new_tokens
        return PromptScores(self._target, request.params.logprobs or 0) if is_scoring else None


def _num_uncomputed(request: Request) -> int:
    """A request that was preempted recomputes all but its last token, which is the root of its next round."""
    return len(request.tokens) - len(request.running_sequence.target.computed) - (request.stats.new_tokens > 0)
