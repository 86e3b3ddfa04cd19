"""The rows of one `generate` call, as requests to the engine.

transformers' processors and criteria may keep state, so they see exactly what they would without us: one call for each
token that is emitted, in order. Only the accepted path reaches them. The drafter applies only the config's
temperature, truncation and repetition penalty.
"""

import copy
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from specrace.backends.base import Logits
from specrace.backends.transformers.internals import pad_token_id
from specrace.backends.transformers.torch_backend import TransformersBackend, row_tensor
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.errors import SpecraceError, errors_about, first_line
from specrace.outputs import Stats
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.speculation.rules.verifier import Race

_OFF: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NO_PENALTIES: dict[str, Any] = {"presence_penalty": 0.0, "frequency_penalty": 0.0}  # `generate` has neither.


class ProcessedRace(Race):
    """The race, over logits that have been through a row's processors. A request's settings identify its row."""

    def __init__(self) -> None:
        self.rows: dict[SamplingSettings, _Row] = {}

    def winner(self, target: Logits, row: int, state: SamplingState) -> int:
        return self.rows[state.settings].next_token(row_tensor(target, row), state)


class GenerateCall:
    """Runs each row of `input_ids` as a request, and puts the results into the form that `generate` returns."""

    def __init__(self, core: EngineCore, input_ids: torch.Tensor, config: Any, streamer: Any) -> None:
        assert isinstance(core.verifier, ProcessedRace) and isinstance(core.target.backend, TransformersBackend)
        self._core, self._race, self.backend = core, core.verifier, core.target.backend
        self.input_ids = input_ids
        self.config = config
        self._streamer = streamer
        self._rows: list[_Row] = []

    def run(self, prompts: list[list[int]], model: Any, processors: Any, criteria: Any) -> list[Stats]:
        """Generate all rows, whose prompts are given without padding. Return the statistics of each."""
        hooks = [list(processors), list(criteria)]
        for index, prompt in enumerate(prompts):
            with errors_about(f"row {index}"):
                request = self._core.make_request(prompt, self._params())
            self._rows.append(_Row(self, index, request, *(_copied(hooks, model) if index else hooks)))
        requests, num_streamed = [row.request for row in self._rows], 0
        own = {row.request.sampling_state().settings: row for row in self._rows}
        self._race.rows |= own
        try:
            for _ in self._core.stream(requests):
                # A streamer takes a token of every row at once, so it has to wait for the slowest row.
                running = [request.stats.new_tokens for request in requests if request.completion is None]
                num_ready = min(running, default=max(request.stats.new_tokens for request in requests))
                while self._streamer is not None and num_streamed < num_ready:
                    self._streamer.put(self._tokens_at(num_streamed))
                    num_streamed += 1
        finally:
            for settings in own:
                del self._race.rows[settings]
        if not all(row.is_stopped for row in self._rows):
            raise SpecraceError(f"a row hit the model's limit of {self.backend.max_positions} tokens; ask for fewer")
        return [request.stats for request in requests]

    def output(self) -> Any:
        length = max(len(row.request.output) for row in self._rows)
        new = torch.stack([self._tokens_at(step) for step in range(length)], dim=1).to(self.input_ids)
        sequences: Any = torch.cat([self.input_ids, new], dim=1)
        if not self.config.return_dict_in_generate:
            return sequences
        scores, logits = [row.scores for row in self._rows], [row.logits for row in self._rows]
        return GenerateDecoderOnlyOutput(sequences, _by_step(scores), _by_step(logits))

    def _params(self) -> SamplingParams:
        config, params = self.config, SamplingParams(temperature=0, seed=0, ignore_eos=True, **_OFF, **_NO_PENALTIES)
        if config.do_sample:
            settings = {name: value for name in ("temperature", *_OFF) if (value := getattr(config, name))}
            seed = int(torch.randint(2**62, ()))  # A seed from torch lets torch.manual_seed repeat a text.
            params = replace(params, **{"temperature": 1.0, **settings, "seed": seed})
        max_tokens = config.max_length - self.input_ids.shape[1]
        return replace(params, repetition_penalty=config.repetition_penalty or 1.0, max_tokens=max_tokens)

    def _tokens_at(self, step: int) -> torch.Tensor:
        """Return each row's new token of this step, or padding for a row that has ended."""
        pad = pad_token_id(self.config)
        places = ((row.request.tokens, row.request.stats.prompt_tokens + step) for row in self._rows)
        return torch.tensor([text[at] if at < len(text) else pad for text, at in places])


def _copied(hooks: list[list[Any]], model: Any) -> list[list[Any]]:
    """Copy the processors and criteria, but not the model. Rows advance at their own pace, and can share no state."""
    try:
        return copy.deepcopy(hooks, {id(model): model})
    except Exception as error:
        raise SpecraceError(
            f"each row of a batch needs a copy of the processors and criteria, which failed ({first_line(error)}); "
            "generate one row at a time"
        ) from error


def _by_step(rows: list[list[torch.Tensor]]) -> Any:
    """Return a tensor of [row, token] for each step, or None if nothing was kept. A row that has ended gets zeros."""
    return tuple(map(torch.stack, zip_longest(*rows, fillvalue=torch.zeros_like(rows[0][0])))) if rows[0] else None


class _Row:
    """One row of the batch. A processor may treat each row in its own way, so it gets a whole batch of this one."""

    def __init__(self, call: GenerateCall, index: int, request: Request, processors: Any, criteria: Any) -> None:
        self.request = request
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self.is_stopped = False
        self._index, self._batch_size = index, len(call.input_ids)
        self._ids = call.input_ids[index]  # The ids include the padding, which processors count.
        self._config, self._logits_of = call.config, call.backend.logits_of
        self._processors, self._criteria = processors, criteria
        # The processors apply the settings, so ours are off. The same seed and prompt give the drafter's noise again.
        unprocessed = replace(request.params, temperature=float(bool(call.config.do_sample)), **_OFF)
        self._settings = SamplingSettings(unprocessed, request.tokens)

    def next_token(self, logits: torch.Tensor, state: SamplingState) -> int:
        """Process the logits, run the race, and ask the criteria whether the row ends with its winner."""
        scores = logits.to(self._ids.device, torch.float32, copy=True)
        if self._config.return_dict_in_generate and self._config.output_logits:
            self.logits.append(scores.clone())
        for processor in self._processors:
            # transformers' warpers treat all rows alike, and some of them sort, so they get this row only once.
            is_warper = type(processor).__module__.startswith("transformers.") and "Warper" in type(processor).__name__
            size, index = (1, 0) if is_warper else (self._batch_size, self._index)
            scores = processor(self._ids.repeat(size, 1), scores.repeat(size, 1))[index]
        if self._config.return_dict_in_generate and self._config.output_scores:
            self.scores.append(scores.clone())

        token = self._logits_of(scores[None]).race(0, state._replace(settings=self._settings))
        self._ids = torch.cat([self._ids, self._ids.new_tensor([token])])
        history = tuple(earlier.expand(self._batch_size, -1) for earlier in self.scores) or None
        for criterion in self._criteria:
            verdict = torch.as_tensor(criterion(self._ids.repeat(self._batch_size, 1), history))
            self.is_stopped |= bool(verdict.expand(self._batch_size)[self._index])
        if self.is_stopped:
            self.request.stop_tokens.add(token)
        return token
