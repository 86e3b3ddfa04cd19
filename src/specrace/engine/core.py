"""The engine's core: one scheduler, one cache budget and one decoding loop, shared by all who use the engine.

There is no engine thread. Whoever needs a token runs the next step, and that step advances everybody's requests. Their
outputs are kept until their owners collect them. So threads and open streams share forward passes.
"""

import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from specrace.backends.model import Progress
from specrace.config import EngineConfig
from specrace.engine.calibration import Calibration
from specrace.engine.loading import load_models
from specrace.engine.prompts import Prompt, encode_prompt
from specrace.engine.request import Request
from specrace.engine.scheduler import SPARE_TOKENS, Scheduler
from specrace.engine.step import StepRunner
from specrace.errors import ContextLengthError, SpecraceError
from specrace.outputs import Chunk
from specrace.sampling.params import SamplingParams
from specrace.speculation.speculative_config import LoadedModels, SpeculativeConfig
from specrace.utils.checks import invalid_value

_log = logging.getLogger("specrace")
_BYTES_IF_UNKNOWN = 8 * 10**9
_GUESSES_BEFORE_WARNING = 24


class RequestOutput(NamedTuple):
    """What a request has produced since its owner last looked."""

    request: Request
    chunks: list[Chunk]
    is_finished: bool  # If so, the request has a `completion` or an `error`.


class EngineCore:
    """Any thread may call any method. Cores that share a model must not run at the same time."""

    def __init__(self, models: LoadedModels, config: EngineConfig) -> None:
        """Make a core for models that are loaded already. The options in `config` that concern loading are unused."""
        self.config, self.models, self.target = config, models, models.target
        speculative, backend = SpeculativeConfig(config), models.target.backend
        self.verifier = speculative.verifier
        self.takes_predictions = speculative.takes_predictions(models)
        self.budget_length, max_cached_tokens = _budget(models, config.cache_gb)
        # A text that outgrows what all the models' caches can hold goes on without the draft models.
        max_draft_length = math.inf if config.cache_gb is None else max_cached_tokens - SPARE_TOKENS
        self._drafter = speculative.make_drafter(models, max_draft_length)
        self._runner = StepRunner(backend, self._drafter, self.verifier, speculative.make_planner(models))
        self.scheduler = Scheduler(backend, self._drafter, config.max_batch, max_cached_tokens, reuse=config.reuse)
        size = speculative.size_to_calibrate(models)
        self._calibration = Calibration(size, self.target, self._generate_with_tree) if size else None

        self._turn = threading.Condition()  # It guards the next two.
        self._is_busy = False
        self._outputs: dict[Request, RequestOutput] = {}
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()
        self._suspects: list[Sequence[Request]] = []  # These groups were in a step that failed.

    @classmethod
    def load(cls, config: EngineConfig, progress: Progress | None = None) -> "EngineCore":
        SpeculativeConfig(config)  # A bad rule or tree is refused before any weights are read.
        (models,) = load_models(config, [config.draft], progress)
        return cls(models, config)

    @property
    def max_length(self) -> int:
        """A prompt and its reply may have this many tokens together."""
        return min(self.target.backend.max_positions, self.budget_length or 2**63)

    def make_request(self, prompt: Prompt, params: object, template_kwargs: Mapping[str, Any] | None = None) -> Request:
        """Check and encode a prompt. The request does not run until it is added."""
        return self.make_choices(prompt, params, template_kwargs, 1)[0]

    def make_choices(
        self, prompt: Prompt, params: object, template_kwargs: Mapping[str, Any] | None, count: int
    ) -> list[Request]:
        """Return requests for several independent replies to one prompt, which is encoded only once."""
        if not isinstance(params, SamplingParams | None):
            raise invalid_value("params", params, "a SamplingParams")
        params = params or SamplingParams()
        if params.prediction and not self.takes_predictions:
            raise SpecraceError("a prediction needs lookup; use draft lookup, or draft auto with rule race")
        encoded = encode_prompt(prompt, params, self.target, template_kwargs)
        if len(encoded.tokens) >= self.max_length:
            raise ContextLengthError.of(f"{len(encoded.tokens)} tokens", self.max_length, " within cache_gb")
        requests = [Request(encoded, params, self.target, self.max_length, choice) for choice in range(count)]
        if self._calibration is not None:
            with self._exclusively():
                for request in requests:
                    request.shape = self._calibration.shape_for(request.params)
        return requests

    def add(self, group: Sequence[Request]) -> None:
        """Queue requests for the next step. If one of the group fails, the others are aborted."""
        for request in group:
            request.group = group
        self._added.extend(group)

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop requests and their outputs. This never waits, as the garbage collector may call it within a step."""
        self._aborted.extend(requests)
        with self._exclusively(wait=False):
            pass

    def advance(self, own: Container[Request]) -> list[RequestOutput]:
        """Return the new outputs of the caller's requests. If there are none, step once or wait for a step."""
        with self._turn:
            self._turn.wait_for(lambda: not self._is_busy or any(request in own for request in self._outputs))
            needs_step = not any(request in own for request in self._outputs)
        with self._exclusively(wait=False, is_needed=needs_step) as has_turn:
            if has_turn:
                self._publish(self._step())
        with self._turn:
            return [self._outputs.pop(request) for request in list(self._outputs) if request in own]

    def run(self, groups: Iterable[Sequence[Request]]) -> Generator[list[RequestOutput], None, None]:
        """Yield the outputs of these groups until all have finished. Closing the generator aborts what is left.

        A group is taken from the iterable only when its turn is near.
        """
        unread, own = iter(groups), set[Request]()
        has_more = True
        try:
            while own or has_more:
                # Every running request may end in one step, so a whole batch waits to take their places.
                for _ in range(2 * self.config.max_batch - len(own) if has_more else 0):
                    if has_more := (group := next(unread, None)) is not None:
                        own.update(group or ())
                        self.add(group or ())
                outputs = self.advance(own) if own else []
                for request, _, is_finished in outputs:
                    if is_finished:
                        own.difference_update(request.group if request.error else [request])
                yield outputs
        finally:
            self.abort(own)

    def stream(self, requests: Sequence[Request]) -> Generator[Chunk, None, None]:
        """Yield the chunks of one group as they come, and raise its first error."""
        with closing(self.run([requests])) as steps:
            for request, chunks, is_finished in itertools.chain.from_iterable(steps):
                yield from chunks
                if is_finished and request.error is not None:
                    raise request.error

    def clear_cache(self, *, keep_sources: bool = False) -> None:
        """Empty the prefix cache and, unless `keep_sources`, what the draft sources remember of earlier requests."""
        with self._exclusively():
            self.scheduler.prefix_cache.clear()
            if not keep_sources:
                self._drafter.clear()

    def _step(self) -> list[Request]:
        """Schedule a batch and run it. Return the requests that may have new output."""
        scheduler = self.scheduler
        scheduler.admit()
        # After a step has failed, each group that was in it must get through a round alone, to find the cause.
        suspect = next((each.group for each in scheduler.running if each.group in self._suspects), None)
        requests = [each for each in scheduler.running if suspect is None or each.group is suspect]
        try:
            batch = scheduler.make_batch(requests)
            self._runner.run(batch)
        except BaseException as error:
            for request in reversed(requests):
                scheduler.preempt(request)
            if not isinstance(error, Exception):
                raise
            if any(request.group is not requests[0].group for request in requests):
                self._suspects = [request.group for request in requests]
            else:
                requests[0].error = error
        else:
            if batch.decoding:
                self._suspects = [group for group in self._suspects if group is not suspect]
        return requests

    def _publish(self, requests: list[Request]) -> None:
        """Retire the requests that have ended, and hand all new chunks to their owners."""
        for request in requests:
            if request.completion is not None or request.error is not None:
                self._retire(request)
        failed = {id(request.group): request for request in reversed(requests) if request.error is not None}
        for sibling in (each for request in failed.values() for each in request.group):
            self._retire(sibling)
        with self._turn:
            for request in requests:
                is_finished = request.completion is not None or request.error is not None
                if failed.get(id(request.group), request) is request and (request.new_chunks or is_finished):
                    earlier = self._outputs[request].chunks if request in self._outputs else []
                    earlier += request.new_chunks
                    self._outputs[request] = RequestOutput(request, earlier, is_finished)
                request.new_chunks = []

    def _retire(self, request: Request) -> None:
        stats = request.stats
        self.scheduler.remove(request)
        if not stats.plan:
            stats.plan = self._runner.explain(stats)
            if min(stats.target_calls, stats.drafted_tokens) >= _GUESSES_BEFORE_WARNING and not stats.accepted_tokens:
                _log.warning("None of %d guesses was accepted; try another --draft, or none", stats.drafted_tokens)

    @contextmanager
    def _exclusively(self, *, wait: bool = True, is_needed: bool = True) -> Iterator[bool]:
        """Take the turn to use the scheduler and the models. Without `wait`, yield False if another has it."""
        with self._turn:
            if has_turn := is_needed and (
                self._turn.wait_for(lambda: not self._is_busy) if wait else not self._is_busy
            ):
                self._is_busy = True
        if not has_turn:
            yield False
            return
        try:
            self._take_in_changes()
            yield True
            self._take_in_changes()
        finally:
            with self._turn:
                self._is_busy = False
                self._turn.notify_all()

    def _take_in_changes(self) -> None:
        while self._added or self._aborted:
            if self._added:
                self.scheduler.waiting.append(self._added.popleft())
            else:
                self._retire(request := self._aborted.popleft())
                with self._turn:
                    self._outputs.pop(request, None)

    def _generate_with_tree(self, tree: str, prompts: list[list[int]], params: SamplingParams) -> list[Request]:
        core = EngineCore(self.models, replace(self.config, tree=tree, max_batch=len(prompts), cache_gb=None))
        requests = [core.make_request(prompt, params) for prompt in prompts]
        deque(core.stream(requests), maxlen=0)
        return requests


def _budget(models: LoadedModels, cache_gb: float | None) -> tuple[int | None, int]:
    """Return the longest text that the budget allows, and how many tokens it holds in all the models' caches.

    The first counts the target alone, so that no drafter changes where a text ends. Without `cache_gb` it is None, or
    a text would depend on the free memory.
    """
    target = models.target
    num_bytes = (target.free_bytes() or _BYTES_IF_UNKNOWN) / 2 if cache_gb is None else cache_gb * 1e9
    max_cached_tokens = int(num_bytes / sum(backend.cache_bytes_per_token for backend in models.backends))
    if cache_gb is None:
        return None, max_cached_tokens
    if num_bytes < (least := (SPARE_TOKENS + 2) * target.backend.cache_bytes_per_token):
        raise invalid_value("cache_gb", cache_gb, f"at least {least / 1e9:.2g}, or no request could run")
    return int(num_bytes / target.backend.cache_bytes_per_token) - SPARE_TOKENS, max_cached_tokens
