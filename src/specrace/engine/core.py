"""The engine's core: one scheduler, one cache budget and one decoding loop, shared by all who use the engine.

There is no engine thread. Whoever needs a token runs the next step, and that step advances everybody's requests. Their
outputs are kept until their owners collect them. So threads and open streams share forward passes.
"""

import functools
import gc
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from specrace.backends.model import Model, Progress
from specrace.config import EngineConfig
from specrace.engine.budget import CacheBudget
from specrace.engine.calibration import calibration
from specrace.engine.fingerprint import system_fingerprint
from specrace.engine.loading import load_models, open_disk_cache
from specrace.engine.prompts import Prompt, encode_prompt
from specrace.engine.receipts import ModelIdentity, open_receipt
from specrace.engine.request import Request
from specrace.engine.scheduler import Caller, Scheduler
from specrace.engine.step import StepRunner
from specrace.errors import ContextLengthError, DeviceError, SpecraceError
from specrace.models.spec import MAX_SIZE
from specrace.outputs import Chunk
from specrace.sampling.params import SamplingParams
from specrace.speculation.drafters.registry import parse_draft
from specrace.speculation.speculative_config import LoadedModels, SpeculativeConfig
from specrace.utils.checks import invalid_value

_log = logging.getLogger("specrace")
_GUESSES_BEFORE_WARNING = 24


class RequestOutput(NamedTuple):
    """What a request has produced since its owner last looked."""

    request: Request
    chunks: list[Chunk]
    is_finished: bool  # If so, the request has a `completion` or an `error`.


class EngineCore:
    """Any thread may call any method. Cores that share a model must not run at the same time."""

    def __init__(self, models: LoadedModels, config: EngineConfig, *, as_if_alone: bool = False) -> None:
        """Make a core for models that are loaded already. The options in `config` that concern loading are unused.

        With `as_if_alone`, other engines do not shorten its texts, and its owner must close them to make room.
        """
        self.config = config
        self._models: LoadedModels | None = models  # None once the engine is closed.
        speculative, backend = SpeculativeConfig(config), models.target.backend
        self.identity = ModelIdentity(config, models.target)
        self.verifier = speculative.verifier
        self.takes_predictions = speculative.takes_predictions(models)
        self.budget = budget = CacheBudget(models, config.cache_gb, as_if_alone=as_if_alone)
        self.budget_length = None if config.cache_gb is None else budget.max_length
        self._drafter = speculative.make_drafter(models, budget.max_draft_length)
        self.has_device_failed = False  # The latest step met a GPU's fault, which lasts as a rule.
        models.target.prepare_taps(self._drafter.taps)
        self._runner = StepRunner(backend, self._drafter, self.verifier, speculative.make_planner(models))
        self.scheduler = Scheduler(self.target, self._drafter, config, budget, open_disk_cache(config, self.target))
        size = speculative.size_to_calibrate(models)
        decode = functools.partial(_generate_with_tree, models, config)  # A method would make a reference cycle.
        self._shape_for = calibration(size, self.target, decode) if size else None

        # The step lock is a thread's id under a condition, so that a caller can wait for the lock or for its outputs.
        self._changed = threading.Condition()  # Guards the next three, and is never held during a step.
        self._lock_owner: int | None = None  # Only this thread may use the scheduler, the drafter and the models.
        self._priority_waiters: list[int] = []  # The threads that get the step lock before the next step does.
        self._outputs: dict[Request, RequestOutput] = {}
        self._added: deque[tuple[Request, Caller]] = deque()
        self._aborted: deque[Request] = deque()
        self._logged_errors: set[type[Exception]] = set()
        self._closing_thread: int | None = None  # It called `close` within its own step, as a signal handler may.
        self._release_budget = budget.enter(self)  # This comes last, so that an engine that fails takes no share.

    @classmethod
    def load(cls, config: EngineConfig, progress: Progress | None = None, *, as_if_alone: bool = False) -> "EngineCore":
        config = replace(config, draft=parse_draft(config.draft))
        SpeculativeConfig(config)  # A bad rule or tree is refused before any weights are read.
        (models,) = load_models(config, [config.draft], progress)
        core = cls(models, config, as_if_alone=as_if_alone)
        if config.cache_gb is None and core.max_length < (context := models.target.backend.max_positions) < MAX_SIZE:
            notice = "The default cache budget holds only %d of the context's %d tokens; set --cache-gb for more"
            _log.info(notice, core.max_length, context)
        return core

    @property
    def models(self) -> LoadedModels:
        if (models := self._models) is None:
            raise SpecraceError("this engine is closed; make a new Engine")
        return models

    @property
    def target(self) -> Model:
        return self.models.target

    @property
    def max_length(self) -> int:
        """A prompt and its reply may have this many tokens together."""
        return min(self.target.backend.max_positions, self.budget.max_length)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The first use reads from the model's files, so it should come before they can be replaced."""
        return system_fingerprint(self.models, self.config, is_drafter_invariant=self.verifier.is_drafter_invariant)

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
        if params.receipt and not self.verifier.is_drafter_invariant:
            raise SpecraceError("a receipt needs rule race, under which the text does not depend on the draft")
        encoded = encode_prompt(prompt, params, self.target, template_kwargs)
        if len(encoded.tokens) >= self.max_length:
            why = " within cache_gb" if self.config.cache_gb else " in its share of the free memory"
            raise ContextLengthError.of(f"{len(encoded.tokens)} tokens", self.max_length, why)
        requests = [Request(encoded, params, self.target, self.max_length, choice) for choice in range(count)]
        for choice, request in enumerate(requests if params.receipt else ()):
            request.receipt = open_receipt(self.identity, encoded, request.params, choice)
        if (shape_for := self._shape_for) is not None:

            def set_shapes() -> None:
                for request in requests:
                    request.shape = shape_for(request.params)

            self._with_step_lock(set_shapes)
        return requests

    def add(self, group: Sequence[Request], caller: Caller | None = None) -> None:
        """Queue requests for the next step. If one of the group fails, the others are aborted.

        All the groups of one `caller` share its turns. Without one, the group is a caller of its own.
        """
        for request in group:
            request.group = group
        self._added.extend(zip(group, itertools.repeat(caller or Caller())))

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop requests and their outputs. This never waits, as the garbage collector may call it within a step."""
        self._aborted.extend(requests)
        if threading.get_ident() not in (self._lock_owner, *self._priority_waiters):
            self._with_step_lock(self._take_in_changes, unless=lambda: self._lock_owner or self._priority_waiters)

    def advance(self, own: Container[Request]) -> list[RequestOutput]:
        """Return the new outputs of the caller's requests. If there are none, step once or wait for a step."""

        def ready() -> list[Request]:
            return [request for request in list(self._outputs) if request in own]

        self._with_step_lock(self._step, unless=ready)
        with self._changed:
            return [self._outputs.pop(request) for request in ready()]

    def run(self, groups: Iterable[Sequence[Request]]) -> Generator[list[RequestOutput], None, None]:
        """Yield the outputs of these groups until all have finished. Closing the generator aborts what is left.

        A group is taken from the iterable only when its turn is near.
        """
        unread, own, caller = iter(groups), set[Request](), Caller()
        has_more = True
        try:
            while own or has_more:
                # Every running request may end in one step, so a whole batch waits to take their places.
                for _ in range(2 * self.config.max_batch - len(own) if has_more else 0):
                    if (group := next(unread, None)) is None:
                        has_more = False
                        break
                    own.update(group)
                    self.add(group, caller)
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

        def clear() -> None:
            _ = self.models  # Raises if the engine is closed.
            self.scheduler.prefix_cache.clear()
            if not keep_sources:
                self._drafter.clear()

        self._with_step_lock(clear)

    def trim_cache(self) -> None:
        """Shrink the prefix cache to the budget now, and not only at the next step."""
        self._with_step_lock(lambda: None if self._models is None else self.scheduler.trim_prefix_cache())

    def close(self) -> None:
        """Wait for the current step, abort all requests, and give the memory back. Their owners get an error."""
        if self._lock_owner == threading.get_ident():
            self._closing_thread = self._lock_owner
            return
        self._with_step_lock(self._release_models)
        gc.collect()  # A reference cycle would keep gigabytes until some later time.
        self.budget.device.empty_cache()

    def _release_models(self) -> None:
        if self._models is None:
            return
        self._aborted.extend(self.scheduler.callers.caller_of)
        self._take_in_changes()  # Drafters hear that the requests have ended, and the disk cache gets their texts.
        if (disk := self.scheduler.prefix_cache.disk) is not None:
            disk.flush()
        self._models = self._shape_for = None
        del self.scheduler, self._runner, self._drafter
        self.config = replace(self.config, model=None, draft=None)  # Either may be a loaded PyTorch model.
        self._release_budget()
        with self._changed:
            self._outputs.clear()

    def _step(self) -> None:
        _ = self.models  # Raises if the engine is closed.
        self._take_in_changes()
        self._drafter.max_draft_length = self.budget.max_draft_length
        requests = self.scheduler.schedule()
        try:
            self._runner.run(self.scheduler.make_batch(requests))
            self.has_device_failed &= not requests
        except BaseException as error:
            self.has_device_failed = isinstance(error, DeviceError)
            self.scheduler.recover(requests, error)
            if not isinstance(error, Exception):
                raise
            if all(request.error is not error for request in requests) and type(error) not in self._logged_errors:
                self._logged_errors.add(type(error))  # The message stays out of the log, as it might quote a prompt.
                _log.warning("A shared step raised %s, so each caller's requests retry alone", type(error).__name__)
        finally:
            try:
                self._publish(requests)
            except BaseException:
                self._publish(requests)  # After Ctrl-C, other callers would wait for ever for their last chunks.
                raise

    def _publish(self, requests: list[Request]) -> None:
        """Retire the requests that have ended, and keep all new chunks for their owners. It is safe to repeat."""
        for request in requests:
            if request.is_finished:
                self._retire(request)
        # The owner of a group that has failed hears only from the first request that did.
        failures = {id(request.group): request for request in reversed(requests) if request.error is not None}
        for failed in failures.values():
            for request in failed.group:
                self._retire(request)
        with self._changed:
            for request in requests:
                if failures.get(id(request.group), request) is request and (request.new_chunks or request.is_finished):
                    chunks = self._outputs[request].chunks if request in self._outputs else []
                    output = RequestOutput(request, chunks, request.is_finished)
                    chunks += request.new_chunks  # No call follows until they are reset, so Ctrl-C cannot repeat them.
                    self._outputs[request] = output
                request.new_chunks = []
                if request.completion is not None and request.error is None:
                    request.group = ()  # The reference cycle would keep a finished request in memory.

    def _retire(self, request: Request) -> None:
        stats = request.stats
        self.scheduler.remove(request)
        if not stats.plan:
            stats.plan = self._runner.explain(request)
            if min(stats.target_calls, stats.drafted_tokens) >= _GUESSES_BEFORE_WARNING and not stats.accepted_tokens:
                _log.warning("None of %d guesses was accepted; try another --draft, or none", stats.drafted_tokens)

    def _with_step_lock(self, work: Callable[[], None], unless: Callable[[], object] | None = None) -> None:
        """Wait for the step lock and do the work, or return as soon as `unless()` is true.

        Work without an `unless` goes before the next step. Otherwise a thread that steps in a loop would starve it.
        """
        if self._lock_owner == (thread := threading.get_ident()):
            raise SpecraceError("a drafter or a rule cannot call the engine that runs it; use a second Engine")
        try:
            try:
                if self._acquire(thread, unless):
                    work()
            finally:
                while self._lock_owner == thread:
                    self._take_in_changes()
                    with self._changed:
                        if not self._aborted:  # Whoever aborts while the lock is held leaves the work to its owner.
                            self._release(thread)
        finally:
            self._release(thread)  # Ctrl-C may have cut the block above short, and a lost lock would stop the engine.
            if self._closing_thread == thread:
                self._closing_thread = None
                self.close()

    def _acquire(self, thread: int, unless: Callable[[], object] | None) -> bool:
        with self._changed:
            if unless is None:
                self._priority_waiters.append(thread)
            while unless is None or not unless():
                if self._lock_owner is None and self._priority_waiters[:1] in ([], [thread]):
                    self._lock_owner = thread
                    return True
                self._changed.wait()
        return False

    def _release(self, thread: int) -> None:
        with self._changed:
            if self._lock_owner == thread or thread in self._priority_waiters:
                self._changed.notify_all()
                self._priority_waiters = [waiter for waiter in self._priority_waiters if waiter != thread]
                if self._lock_owner == thread:
                    self._lock_owner = None

    def _take_in_changes(self) -> None:
        if self._models is None:
            self._added.clear()
            self._aborted.clear()
            return
        while self._added or self._aborted:
            if self._added:
                self.scheduler.callers.add(*self._added[0])
                self._added.popleft()  # Removing comes second, so that Ctrl-C cannot lose a request.
            else:
                self._retire(request := self._aborted.popleft())
                with self._changed:
                    self._outputs.pop(request, None)
        self.budget.used_bytes = self.scheduler.used_bytes


def _generate_with_tree(
    models: LoadedModels, config: EngineConfig, tree: str, prompts: list[list[int]], params: SamplingParams
) -> list[Request]:
    config = replace(config, cache_gb=None, cache_dir=None, cache_dir_gb=None)
    core = EngineCore(models, replace(config, tree=tree, max_batch=len(prompts)))
    requests = [core.make_request(prompt, params) for prompt in prompts]
    deque(core.stream(requests), maxlen=0)
    return requests
