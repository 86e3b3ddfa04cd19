"""Times plain against speculative decoding, over one loaded target.

A machine's speed drifts, so the two take turns on each prompt, and take turns to go first.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from specrace.analysis import NamedPrompt
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.engine.request import Request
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

    prompt_index: int  # This tells prompts apart, since their ids need not be unique.
    prompt_id: int | str
    category: str
    mode: Mode
    repeat: int
    stats: Stats
    token_ids: list[int]


class Bench:
    def __init__(
        self,
        core: EngineCore,
        prompts: Sequence[NamedPrompt],
        params: SamplingParams,
        *,
        as_prompt: Callable[[str], Prompt] = str,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Check every prompt, so that a bad one cannot end a long run halfway. `as_prompt` may make a text a chat."""
        self.params = with_defaults(params, core.target.generation_config)
        self.cores = {"plain": EngineCore(LoadedModels(core.target), EngineConfig()), "speculative": core}
        self._prompts, self._as_prompt, self._template_kwargs = prompts, as_prompt, chat_template_kwargs
        for prompt in prompts:
            with errors_about(f"prompt {prompt.id}"):
                self._request("speculative", prompt, self.params)
        if not core.takes_predictions and any(prompt.prediction for prompt in prompts):
            _log.warning("The prompts' predictions go unused, as they need lookup; try --draft lookup")

    def warm_up(self) -> None:
        """Run both modes briefly, since first calls allocate buffers and the planner has yet to measure the target."""
        shortest = min(self._prompts, key=lambda prompt: len(prompt.text))
        params = replace(self.params, max_tokens=_WARM_UP_TOKENS, min_tokens=0, ignore_eos=True)
        for mode in MODES:
            self._generate(mode, shortest, params)

    def run(self, num_repeats: int) -> Iterator[tuple[Run, Run]]:
        """Yield the plain and the speculative run of each prompt in turn, and then repeat them all."""
        for repeat in range(num_repeats):
            for index in range(len(self._prompts)):
                order = MODES if (repeat + index) % 2 == 0 else MODES[::-1]
                runs = {mode: self._time(index, mode, repeat) for mode in order}
                yield runs["plain"], runs["speculative"]

    def _time(self, index: int, mode: Mode, repeat: int) -> Run:
        # A repeat would otherwise find its prompt cached, and its whole reply in lookup's history. The idle engine's
        # cache would count towards the peak memory.
        for core in self.cores.values():
            core.clear_cache()
        prompt = self._prompts[index]
        request = self._generate(mode, prompt, self.params)
        return Run(index, prompt.id, prompt.category, mode, repeat, request.stats, request.output)

    def _generate(self, mode: Mode, prompt: NamedPrompt, params: SamplingParams) -> Request:
        request = self._request(mode, prompt, params)
        deque(self.cores[mode].stream([request]), maxlen=0)
        return request

    def _request(self, mode: Mode, prompt: NamedPrompt, params: SamplingParams) -> Request:
        core = self.cores[mode]
        params = replace(params, prediction=prompt.prediction if core.takes_predictions else None)
        return core.make_request(self._as_prompt(prompt.text), params, self._template_kwargs)
