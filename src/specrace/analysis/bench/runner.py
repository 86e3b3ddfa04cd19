"""Times plain decoding and one or more speculative methods, over one loaded target.

A machine's speed drifts, so they all take turns on each prompt, and take turns to go first.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from specrace.analysis import NamedPrompt
from specrace.backends.model import Model
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.errors import ContextLengthError, errors_about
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
    turn: int = 0


class Bench:
    def __init__(
        self,
        target: Model,
        prompts: Sequence[NamedPrompt],
        params: SamplingParams,
        as_prompt: Callable[[str], str | list[dict[str, str]]],
        chat_template_kwargs: Mapping[str, Any],
    ) -> None:
        """`as_prompt` may make a text a chat. Only a chat has later turns."""
        self.params = with_defaults(params, target.generation_config)
        self.plain = EngineCore(LoadedModels(target), EngineConfig())
        self.runs: dict[EngineCore, list[Run]] = {self.plain: []}
        self._prompts, self._as_prompt, self._template_kwargs = prompts, as_prompt, chat_template_kwargs

    def check_prompts(self, core: EngineCore) -> None:
        """Check every prompt, so that a bad one cannot end a long run halfway. Drop the turns that may not fit."""
        for prompt in self._prompts:
            with errors_about(f"prompt {prompt.id}"):
                self._request(core, prompt, self.params)
        self._prompts = [self._with_turns_that_fit(core, prompt) for prompt in self._prompts]

    def add(self, core: EngineCore) -> None:
        """Run a method briefly, since first calls allocate buffers and the planner has yet to measure the target."""
        shortest = min(self._prompts, key=lambda prompt: len(prompt.text))
        params = replace(self.params, max_tokens=_WARM_UP_TOKENS, min_tokens=0, ignore_eos=True)
        deque(core.stream([self._request(core, shortest, params)]), maxlen=0)
        self.runs[core] = []

    def run(self, num_repeats: int) -> Iterator[list[Run]]:
        """Fill `runs`. After each prompt, yield every method's last run, with that of plain decoding first."""
        for repeat in range(num_repeats):
            for index in range(len(self._prompts)):
                order = deque(self.runs)
                order.rotate(repeat + index)
                for core in order:
                    self.runs[core] += self._time(core, index, repeat)
                yield [runs[-1] for runs in self.runs.values()]

    def _time(self, core: EngineCore, index: int, repeat: int) -> Iterator[Run]:
        """As in a chat, each turn follows the method's own replies, and finds them in the prefix cache."""
        # A repeat would otherwise find its prompt cached, and its whole reply in lookup's history. The idle engines'
        # caches would count towards the peak memory.
        for each in self.runs:
            each.clear_cache()
        prompt, replies = self._prompts[index], list[str]()
        mode: Mode = "plain" if core is self.plain else "speculative"
        for turn in range(1 + len(prompt.later_turns)):
            request = self._request(core, prompt, self.params, replies)
            deque(core.stream([request]), maxlen=0)
            assert request.completion is not None
            replies.append(request.completion.content)
            yield Run(index, prompt.id, prompt.category, mode, repeat, request.stats, request.output, turn)

    def _request(
        self, core: EngineCore, prompt: NamedPrompt, params: SamplingParams, replies: Sequence[str] = ()
    ) -> Request:
        chat = self._as_prompt(prompt.text)
        for reply, question in zip(replies, prompt.later_turns, strict=False):
            assert isinstance(chat, list)
            chat = [*chat, {"role": "assistant", "content": reply}, {"role": "user", "content": question}]
        prediction = prompt.prediction if core.takes_predictions and not replies else None
        return core.make_request(chat, replace(params, prediction=prediction), self._template_kwargs)

    def _with_turns_that_fit(self, core: EngineCore, prompt: NamedPrompt) -> NamedPrompt:
        for num_replies in range(1, 1 + len(prompt.later_turns)):
            try:
                with errors_about(f"prompt {prompt.id}"):
                    length = len(self._request(core, prompt, self.params, ["."] * num_replies).tokens)
            except ContextLengthError:
                length = core.max_length
            if length + num_replies * (self.params.max_tokens or core.max_length) >= core.max_length:
                _log.warning("Prompt %s ends after turn %d, as more may not fit the context", prompt.id, num_replies)
                return prompt._replace(later_turns=prompt.later_turns[: num_replies - 1])
        return prompt
