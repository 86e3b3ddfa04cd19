"""The library's front door. Its three ways to generate all drive the step in `loop`."""

import math
import os
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specrace.backends.base import Backend
from specrace.backends.model import Progress
from specrace.engine.loading import Pair, load_pairs
from specrace.engine.prompts import Prompt, encode_prompt
from specrace.engine.request import Request
from specrace.engine.scheduler import SPARE_TOKENS, Scheduler
from specrace.errors import ContextLengthError, SpecraceError, errors_about
from specrace.outputs import Chunk, Completion
from specrace.sampling.params import SamplingParams
from specrace.speculation.drafters.drafter import Drafter
from specrace.speculation.rules.rule import Rule
from specrace.speculation.speculative_config import Strategy
from specrace.utils.checks import check_float, check_int, invalid_value

if TYPE_CHECKING:
    from torch import device as Device
    from torch import dtype as DType
    from torch.nn import Module

_MAX_BATCH = 16
_BYTES_IF_UNKNOWN = 8 * 10**9


class Engine:
    """A target model and its drafter. Threads may share an engine; their steps take turns.

    A prompt is a string (raw text), a list of messages (a chat) or a list of token ids.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Module",
        draft: "str | os.PathLike[str] | Module | Drafter | None" = "auto",
        *,
        rule: str | Rule = "race",
        tree: str | Sequence[Sequence[int]] = "auto",
        acceptance: str | os.PathLike[str] | Sequence[float] | None = None,
        weights: str = "stored",
        draft_weights: str = "q8",
        backend: str = "auto",
        draft_backend: str | None = None,
        device: "str | Device | None" = None,
        draft_device: "str | Device | None" = None,
        dtype: "str | DType | None" = None,
        device_map: str | Mapping[str, Any] | None = None,
        compile: bool = False,
        tensor_parallel: bool = False,
        tokenizer: object = None,
        max_batch: int = _MAX_BATCH,
        cache_gb: float | None = None,
        reuse: bool = True,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`progress` is called with a model's name and the share of it that is loaded."""
        strategy = Strategy(rule, tree, acceptance, reuse=reuse)
        max_batch = check_int("max_batch", max_batch, 1, 256)
        cache_gb = None if cache_gb is None else check_float("cache_gb", cache_gb, 0, 1e6, above=True)
        (pair,) = load_pairs(
            model,
            [draft],
            weights=weights,
            draft_weights=draft_weights,
            backend=backend,
            draft_backend=draft_backend,
            device=device,
            draft_device=draft_device,
            dtype=dtype,
            device_map=device_map,
            compile=compile,
            tensor_parallel=tensor_parallel,
            tokenizer=tokenizer,
            threads=threads,
            progress=progress,
        )
        self._assemble(pair, strategy, max_batch, cache_gb)

    @classmethod
    def _from_pair(cls, pair: Pair, strategy: Strategy) -> "Engine":
        """An engine over models that are loaded already. Engines that share a model must take turns."""
        engine = cls.__new__(cls)
        engine._assemble(pair, strategy)
        return engine

    def _assemble(
        self, pair: Pair, strategy: Strategy, max_batch: int = _MAX_BATCH, cache_gb: float | None = None
    ) -> None:
        self._pair = pair
        self._max_batch = max_batch
        self._max_cached_tokens = _max_cached_tokens(pair, cache_gb)
        # A lone request may overrun a budget that nobody asked for, or its text would depend on the free memory.
        self._max_length = None if cache_gb is None else _max_length(pair.target.backend, cache_gb)
        # A text that outgrows what both models' caches can hold goes on without the draft model.
        max_draft_length = math.inf if cache_gb is None else self._max_cached_tokens - SPARE_TOKENS
        self._verifier = strategy.verifier
        self._loop = strategy.loop(pair, max_draft_length)
        self._calibration = strategy.calibration(pair)
        self._takes_predictions = strategy.takes_predictions(pair)
        # Reentrant, because the garbage collector may close an abandoned stream in the middle of a step.
        self._lock = threading.RLock()

    @property
    def draft(self) -> str:
        """The name of the drafter in use, or "none"."""
        return self._pair.draft_name

    def follow(self) -> bool:
        """Under tensor parallelism, all ranks but the first work here until that one ends, and then get True."""
        if (follow := self._pair.target.follow) is not None:
            follow()
        return follow is not None

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        *_, last = self.stream(prompt, params, chat_template_kwargs=chat_template_kwargs)
        assert last.completion is not None
        return last.completion

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """A chunk per token. Bad input raises at once, and the stream may be dropped at any point."""
        return self._run([self._request(prompt, params, chat_template_kwargs)])

    def generate_many(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Decode prompts together. Each gets the text that it would get alone."""
        requests = self._requests(prompts, params, chat_template_kwargs)
        deque(self._run(requests), maxlen=0)
        return [request.completion for request in requests if request.completion is not None]

    def clear_cache(self) -> None:
        """Forget what earlier requests left behind. This costs time, and changes no text."""
        with self._lock:
            self._loop.clear_cache()

    def _requests(self, prompts: object, params: object, template_kwargs: Mapping[str, Any] | None) -> list[Request]:
        if not isinstance(prompts, list | tuple):
            raise invalid_value("prompts", prompts, "a list of prompts")
        each_params = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each_params) != len(prompts):
            raise SpecraceError(
                f"there are {len(prompts)} prompts and {len(each_params)} params; pass one, or one each"
            )
        requests = []
        for index, (prompt, own_params) in enumerate(zip(prompts, each_params, strict=True)):
            with errors_about(f"prompts[{index}]"):
                requests.append(self._request(prompt, own_params, template_kwargs))
        return requests

    def _request(self, prompt: Prompt, params: object, template_kwargs: Mapping[str, Any] | None) -> Request:
        return self._choices(prompt, params, template_kwargs, 1)[0]

    def _choices(
        self, prompt: Prompt, params: object, template_kwargs: Mapping[str, Any] | None, count: int
    ) -> list[Request]:
        """Return requests for several independent replies to one prompt, which is encoded only once."""
        if not isinstance(params, SamplingParams | None):
            raise invalid_value("params", params, "a SamplingParams")
        if params is not None and params.prediction and not self._takes_predictions:
            raise SpecraceError("a prediction needs lookup; use draft lookup, or draft auto with rule race")
        model, params = self._pair.target, params or SamplingParams()
        encoded = encode_prompt(prompt, params, model, template_kwargs)
        if self._max_length is not None and len(encoded.tokens) >= self._max_length:
            raise ContextLengthError.of(f"{len(encoded.tokens)} tokens", self._max_length, " within cache_gb")
        requests = [Request(encoded, params, model, choice) for choice in range(count)]
        for request in requests:
            if self._max_length is not None:
                request.limit_length(self._max_length)
            if self._calibration is not None:
                with self._lock:
                    request.shape = self._calibration.shape_for(request.params)
        return requests

    def _scheduler(self, *, isolates: bool) -> Scheduler:
        """Hold the lock while using it."""
        return Scheduler(self._loop, self._max_batch, self._max_cached_tokens, isolates=isolates)

    def _run(self, requests: Sequence[Request]) -> Generator[Chunk, None, None]:
        scheduler = self._scheduler(isolates=False)
        for request in requests:
            scheduler.add(request)
        try:
            while scheduler:
                with self._lock:
                    stepped = scheduler.step()
                for request in stepped:
                    while request.chunks:
                        yield request.chunks.popleft()
                    if request.error is not None:
                        raise request.error
        finally:
            with self._lock:
                scheduler.clear()


def _max_cached_tokens(pair: Pair, cache_gb: float | None) -> int:
    """Return how many tokens the budget holds in the caches of both models."""
    num_bytes = (pair.target.free_bytes() or _BYTES_IF_UNKNOWN) / 2 if cache_gb is None else cache_gb * 1e9
    return int(num_bytes / sum(backend.cache_bytes_per_token for backend in pair.backends))


def _max_length(target: Backend, cache_gb: float) -> int:
    """Return the longest text that the budget holds. It counts the target alone, so that no drafter changes a text."""
    if cache_gb * 1e9 < (least := (SPARE_TOKENS + 2) * target.cache_bytes_per_token):
        raise invalid_value("cache_gb", cache_gb, f"at least {least / 1e9:.2g}, or no request could run")
    return int(cache_gb * 1e9 / target.cache_bytes_per_token) - SPARE_TOKENS
