"""`analyze` from start to end: record the target's texts, time the models, and work out the figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from specrace.analysis.analyze import call_times
from specrace.analysis.analyze.findings import Analysis, draft_findings
from specrace.analysis.analyze.recording import Recording, record
from specrace.analysis.hardware import this_machine
from specrace.analysis.replay import check_replayable
from specrace.backends.base import Backend
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.engine.request import Request
from specrace.errors import SpecraceError, errors_about
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.speculation.speculative_config import LoadedModels


class Analyzer:
    """Making one checks every prompt. The n-th text gets the seed plus n, so that equal prompts differ."""

    def __init__(
        self,
        pairs: Sequence[LoadedModels],
        prompts: Sequence[tuple[int | str, Prompt]],
        params: SamplingParams,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_replayable(params, "analyze")
        self._target = pairs[0].target
        self._drafts = {pair.draft_name: _draft_model(pair) for pair in pairs}
        self._core = EngineCore(pairs[0], EngineConfig())
        self._params = with_defaults(params, self._target.generation_config)
        self._requests = [self._request(index, *named, chat_template_kwargs) for index, named in enumerate(prompts)]

    def run(self, max_size: int, threads: int, settings: Mapping[str, Any], tell: Callable[[str], None]) -> Analysis:
        """`tell` hears of each text, and then of the timing."""
        texts: list[dict[str, Recording]] = []
        for request in self._requests:
            recordings = record(self._core, self._drafts, request)
            tell(f"recorded {request.stats.new_tokens} tokens")
            if request.stats.new_tokens > 1:
                texts.append(recordings)
        if not texts:
            raise SpecraceError("every reply ended at its first token, so nothing was guessed; try --ignore-eos")

        target, typical = self._target.backend, call_times.typical([request.tokens for request in self._requests])
        times = call_times.measure(target, self._drafts, typical, self._params, max_size)
        tell("timed the models")
        return Analysis(
            model=self._target.name,
            settings={**settings, "sampling": asdict(self._params)},
            machine=this_machine(threads),
            num_texts=len(texts),
            num_tokens=sum(request.stats.new_tokens - 1 for request in self._requests),
            drafts=[
                draft_findings(name, [text[name] for text in texts], times[name], max_size, target.vocab_size)
                for name in self._drafts
            ],
        )

    def _request(
        self, index: int, prompt_id: int | str, prompt: Prompt, variables: Mapping[str, Any] | None
    ) -> Request:
        params = replace(self._params, seed=((self._params.seed or 0) + index) % 2**64)
        with errors_about(f"prompt {prompt_id}"):
            request = self._core.make_request(prompt, params, variables)
        length = len(request.tokens) + request.num_tokens_left
        for name, draft in self._drafts.items():
            if length > draft.max_positions:
                raise SpecraceError(
                    f"prompt {prompt_id} and its reply may take {length} tokens, and {name} holds "
                    f"{draft.max_positions}; shorten it, or lower --max-tokens"
                )
        return request


def _draft_model(pair: LoadedModels) -> Backend:
    if len(pair.draft_models) != 1:
        raise SpecraceError(f"no draft model for {pair.target.name} is known; name one in --draft")
    return pair.draft_models[0]
