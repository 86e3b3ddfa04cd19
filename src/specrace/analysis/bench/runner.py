"""Timing plain against speculative decoding, over one loaded target.

A machine's speed drifts, so the two take turns on each prompt, and take turns to go first.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from specrace.analysis import NamedPrompt
from specrace.config import EngineConfig
from specrace.engine.api import Engine, core_of, engine_over
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.errors import errors_about
from specrace.outputs import Stats
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.speculation.speculative_config import LoadedModels

Mode = Literal["plain", "speculative"]
MODES: tuple[Mode, Mode] = ("plain", "speculative")

_log = logging.getLogger("specrace")
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Run:
    """One timed request."""

    prompt_index: int  # ids need not be unique
    prompt_id: int | str
    category: str
    mode: Mode
    repeat: int
    stats: Stats
    token_ids: list[int]


class _Case(NamedTuple):
    named: NamedPrompt
    prompt: Prompt
    params: dict[Mode, SamplingParams]


class Bench:
    """Making one checks every prompt, so that a bad one cannot end a long run halfway."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[NamedPrompt],
        params: SamplingParams,
        *,
        as_prompt: Callable[[str], Prompt] = str,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`as_prompt` may turn a prompt's text into a chat."""
        target = core_of(engine).target
        plain = engine_over(EngineCore(LoadedModels(target), EngineConfig()))
        self._engines: dict[Mode, Engine] = {"plain": plain, "speculative": engine}
        self._template_kwargs = chat_template_kwargs
        self.params = with_defaults(params, target.generation_config)
        self.expects_same_text = core_of(engine).verifier.keeps_text or self.params.temperature == 0
        self._cases = [self._checked_case(named, as_prompt(named.text)) for named in prompts]
        if not core_of(engine).takes_predictions and any(named.prediction for named in prompts):
            _log.warning("The prompts' predictions go unused, as they need lookup; try --draft lookup")

    def warm_up(self) -> None:
        """First calls allocate buffers, and the planner has yet to measure the target."""
        shortest = min(self._cases, key=lambda case: len(case.named.text))
        for mode, engine in self._engines.items():
            params = replace(shortest.params[mode], max_tokens=_WARM_UP_TOKENS, ignore_eos=True)
            engine.generate(shortest.prompt, params, chat_template_kwargs=self._template_kwargs)

    def pairs(self, num_repeats: int) -> Iterator[tuple[Run, Run]]:
        """The plain and the speculative run of each prompt in turn, and then all of them again."""
        for repeat in range(num_repeats):
            for index in range(len(self._cases)):
                order = MODES if (repeat + index) % 2 == 0 else MODES[::-1]
                runs = {mode: self._time(index, mode, repeat) for mode in order}
                yield runs["plain"], runs["speculative"]

    def _checked_case(self, named: NamedPrompt, prompt: Prompt) -> _Case:
        engine = self._engines["speculative"]
        predicting = replace(self.params, prediction=named.prediction if core_of(engine).takes_predictions else None)
        with errors_about(f"prompt {named.id}"):
            core_of(engine).make_request(prompt, predicting, self._template_kwargs)
        return _Case(named, prompt, {"plain": replace(self.params, prediction=None), "speculative": predicting})

    def _time(self, index: int, mode: Mode, repeat: int) -> Run:
        case = self._cases[index]
        # A repeat would otherwise find its prompt cached, and its whole reply in lookup's history. The idle engine's
        # cache would count towards the peak memory.
        for engine in self._engines.values():
            engine.clear_cache()
        done = self._engines[mode].generate(case.prompt, case.params[mode], chat_template_kwargs=self._template_kwargs)
        return Run(index, case.named.id, case.named.category, mode, repeat, done.stats, done.token_ids)
