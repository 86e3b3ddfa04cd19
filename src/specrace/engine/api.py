"""The library's entry point, which is a thin facade over `EngineCore`."""

import os
import traceback
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from specrace.backends.model import Progress
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.engine.request import Request
from specrace.engine.verification import Receipt, verify
from specrace.errors import SpecraceError, errors_about
from specrace.outputs import Chunk, Completion, Verification
from specrace.sampling.params import SamplingParams
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.rules.rule import Rule
from specrace.utils.checks import invalid_value

if TYPE_CHECKING:
    from torch import device as Device
    from torch import dtype as DType
    from torch.nn import Module

    Draft = str | os.PathLike[str] | Module | Drafter


class Engine:
    """A target model and its drafter.

    Threads and open streams may share an engine, and then share its forward passes.

    A prompt is a string (raw text), a list of messages (a chat) or a list of token ids.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Module",
        draft: "Draft | Sequence[Draft] | None" = "auto",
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
        chat_template: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        max_batch: int = 16,
        cache_gb: float | None = None,
        reuse: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_gb: float | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Load the models. `progress` is called with a model's name and the share of it that is loaded."""
        options = {name: value for name, value in locals().items() if name not in ("self", "progress")}
        try:
            self._core = EngineCore.load(EngineConfig(**options), progress)
        except BaseException as error:
            _clear_own_frames(error)
            raise

    @property
    def draft(self) -> str:
        """The name of the drafter in use, or "none"."""
        return self._core.models.draft_name

    def follow(self) -> bool:
        """Under tensor parallelism, all ranks but the first work here until that one ends, and then get True."""
        if (follow := self._core.target.follow) is not None:
            follow()
        return follow is not None

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Return the whole reply to one prompt. The arguments are not changed, and the result is the caller's."""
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
        """Yield a chunk for each token. Bad input raises at once, and the stream may be dropped at any point.

        Work begins with the first `next`. From then on, other callers' steps also advance it, and its chunks wait.
        """
        return self._core.stream([self._core.make_request(prompt, params, chat_template_kwargs)])

    def generate_many(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Decode prompts together. Each gets the text that it would get alone."""
        requests = make_requests(self._core, prompts, params, chat_template_kwargs)
        deque(self._core.stream(requests), maxlen=0)
        return [request.completion for request in requests if request.completion is not None]

    def verify(self, receipt: Mapping[str, Any]) -> Verification:
        """Check that this model gives a receipt's reply. A malformed receipt raises SpecraceError."""
        ((_, result),) = verify(self._core, [(None, Receipt.read(receipt))])
        return result

    def clear_cache(self) -> None:
        """Forget what earlier requests left in memory. This costs time, and changes no text."""
        self._core.clear_cache()

    def close(self) -> None:
        """Free the weights and caches. Open streams and later calls raise SpecraceError. Closing again does nothing."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _clear_own_frames(error)
        self.close()


def _clear_own_frames(error: BaseException | None) -> None:
    """Drop the variables of specrace's frames, which would keep the weights as long as a traceback lives."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("specrace."):
                with suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
        error = error.__context__


def core_of(engine: Engine) -> EngineCore:
    return engine._core  # noqa: SLF001


def engine_over(core: EngineCore) -> Engine:
    """Return the public interface for a core, as when several engines are made from one loaded target."""
    engine = Engine.__new__(Engine)
    engine._core = core  # noqa: SLF001
    return engine


def make_requests(
    core: EngineCore, prompts: object, params: object, template_kwargs: Mapping[str, Any] | None
) -> list[Request]:
    """`params` holds for all prompts, or is a list with an entry for each."""
    if not isinstance(prompts, list | tuple):
        raise invalid_value("prompts", prompts, "a list of prompts")
    each_params = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each_params) != len(prompts):
        raise SpecraceError(f"there are {len(prompts)} prompts and {len(each_params)} params; pass one, or one each")
    requests = []
    for index, (prompt, own_params) in enumerate(zip(prompts, each_params, strict=True)):
        with errors_about(f"prompts[{index}]"):
            requests.append(core.make_request(prompt, own_params, template_kwargs))
    return requests
