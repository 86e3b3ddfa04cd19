"""The rows of one `generate` call, as requests to the engine.

transformers' processors and criteria may keep state, so they see exactly what they would without us: one call for each
token that is emitted, in order. Only the accepted path reaches them. The drafter makes do with the config's
temperature, truncation and penalty.
"""

import copy
from dataclasses import replace
from typing import Any, Literal

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from specrace.backends.base import Logits
from specrace.backends.transformers.torch_backend import TransformersBackend, row_tensor
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.errors import SpecraceError, errors_about, first_line
from specrace.outputs import Stats
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.speculation.rules.race import Race

_OFF: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class ProcessedRace(Race):
    """The race, over logits that have been through a row's processors."""

    def __init__(self) -> None:
        self.rows: dict[SamplingSettings, _Row] = {}

    def winner(self, target: Logits, row: int, state: SamplingState) -> int:
        return self.rows[state.settings].next_token(row_tensor(target, row), state)


class Batch:
    def __init__(
        self, model: Any, input_ids: torch.Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.input_ids = input_ids
        self.config = config
        self._hooks = [list(processors), list(criteria)]
        self._model = model
        self._streamer = streamer
        self._rows: list[_Row] = []
        self._num_streamed = 0

    def run(self, core: EngineCore, prompts: list[list[int]]) -> list[Stats]:
        race, backend = core.verifier, core.target.backend
        assert isinstance(race, ProcessedRace) and isinstance(backend, TransformersBackend)
        for index, prompt in enumerate(prompts):
            with errors_about(f"row {index}"):
                request = core.make_request(prompt, self._params(), None)
            self._rows.append(_Row(self, index, request, backend, *self._hooks_for(index)))
        own = {row.request.sampling_state().settings: row for row in self._rows}
        race.rows |= own
        try:
            for _ in core.stream([row.request for row in self._rows]):
                self._stream()
        finally:
            for sampling in own:
                del race.rows[sampling]
        if not all(row.is_stopped for row in self._rows):
            raise SpecraceError(f"a row reached the model's limit of {backend.max_positions} tokens; ask for fewer")
        return [row.request.stats for row in self._rows]

    def output(self) -> Any:
        length = max(len(row.request.output) for row in self._rows)
        new = torch.stack([self._column(step) for step in range(length)], dim=1).to(self.input_ids)
        sequences = torch.cat([self.input_ids, new], dim=1)
        if not self.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences, self._steps("scores", length), self._steps("logits", length))  # type: ignore[arg-type]

    def _params(self) -> SamplingParams:
        config, params = self.config, SamplingParams(temperature=0, seed=0, ignore_eos=True, **_OFF)
        if config.do_sample:
            settings = {name: value for name in ("temperature", *_OFF) if (value := getattr(config, name))}
            seed = int(torch.randint(2**62, ()))  # so that torch.manual_seed repeats a text
            params = replace(params, **{"temperature": 1.0, **settings, "seed": seed})
        max_tokens = config.max_length - self.input_ids.shape[1]
        return replace(params, repetition_penalty=config.repetition_penalty or 1.0, max_tokens=max_tokens)

    def _hooks_for(self, index: int) -> list[list[Any]]:
        """Rows advance at their own pace, so they cannot share any state."""
        try:
            return copy.deepcopy(self._hooks, {id(self._model): self._model}) if index else self._hooks
        except Exception as error:
            raise SpecraceError(
                f"each row of a batch needs a copy of the processors and criteria, which failed ({first_line(error)}); "
                "generate one row at a time"
            ) from error

    def _column(self, step: int) -> torch.Tensor:
        outputs, padding = (row.request.tokens for row in self._rows), self.config._pad_token_tensor
        indexes = (row.request.stats.prompt_tokens + step for row in self._rows)
        pad = 0 if padding is None else int(padding)
        return torch.tensor([text[at] if at < len(text) else pad for text, at in zip(outputs, indexes, strict=True)])

    def _stream(self) -> None:
        """A streamer takes a token of every row at once."""
        if self._streamer is not None:
            requests = [row.request for row in self._rows]
            running = [request.stats.new_tokens for request in requests if request.completion is None]
            for step in range(self._num_streamed, min(running, default=max(r.stats.new_tokens for r in requests))):
                self._streamer.put(self._column(step))
                self._num_streamed += 1

    def _steps(self, kind: Literal["scores", "logits"], length: int) -> tuple[torch.Tensor, ...] | None:
        kept = [getattr(row, kind) for row in self._rows]
        if not kept[0]:
            return None
        blank = torch.zeros_like(kept[0][0])  # for a row that has ended
        return tuple(torch.stack([own[step] if step < len(own) else blank for own in kept]) for step in range(length))


class _Row:
    """A processor may treat each row of a batch in its own way, so it gets this row in every place of the batch."""

    def __init__(
        self,
        batch: Batch,
        index: int,
        request: Request,
        backend: TransformersBackend,
        processors: list[Any],
        criteria: list[Any],
    ) -> None:
        self.request = request
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self.is_stopped = False
        self._index, self._size = index, len(batch.input_ids)
        self._ids = batch.input_ids[index]  # with its padding, which processors count
        self._config = batch.config
        self._logits_of = backend.logits_of
        self._processors = processors
        self._criteria = criteria
        # The processors have applied the settings. The seed and the prompt give the drafter's noise again.
        unprocessed = replace(request.params, temperature=float(bool(batch.config.do_sample)), **_OFF)
        self._as_given = SamplingSettings(unprocessed, request.tokens)

    def next_token(self, logits: torch.Tensor, draw: SamplingState) -> int:
        scores = logits.to(self._ids.device, torch.float32, copy=True)
        if self._config.return_dict_in_generate and self._config.output_logits:
            self.logits.append(scores.clone())
        for processor in self._processors:
            # transformers' warpers treat all rows alike, and some of them sort.
            is_warper = type(processor).__module__.startswith("transformers.") and "Warper" in type(processor).__name__
            size, index = (1, 0) if is_warper else (self._size, self._index)
            scores = processor(self._ids.repeat(size, 1), scores.repeat(size, 1))[index]
        if self._config.return_dict_in_generate and self._config.output_scores:
            self.scores.append(scores.clone())

        token = self._logits_of(scores[None]).race(0, draw._replace(settings=self._as_given))
        self._ids = torch.cat([self._ids, self._ids.new_tensor([token])])
        history = tuple(each.expand(self._size, -1) for each in self.scores) or None
        for criterion in self._criteria:
            verdict = torch.as_tensor(criterion(self._ids.repeat(self._size, 1), history))
            self.is_stopped |= bool(verdict.expand(self._size)[self._index])
        if self.is_stopped:
            self.request.stop_tokens.add(token)
        return token
