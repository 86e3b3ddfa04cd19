"""Runs `analyze` from start to end: the target writes each text once, every drafter replays it, and calls are timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from specrace.analysis.analyze import call_times
from specrace.analysis.analyze.findings import Analysis, DraftFindings, draft_findings, rule_findings
from specrace.analysis.analyze.probe import Prober
from specrace.analysis.analyze.recording import Recording
from specrace.analysis.hardware import this_machine
from specrace.analysis.replay import check_replayable, replay
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.engine.request import Request
from specrace.errors import SpecraceError, errors_about
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.speculation.speculative_config import LoadedModels


class Analyzer:
    def __init__(
        self,
        loaded: Sequence[LoadedModels],
        prompts: Sequence[tuple[int | str, Prompt]],
        params: SamplingParams,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Check every prompt. `loaded` has an entry for each drafter, all with the same target."""
        check_replayable(params, "analyze")
        self._target = loaded[0].target
        if not all(models.has_drafter for models in loaded):
            raise SpecraceError(f"{self._target.name} can only be decoded plainly, so there is nothing to analyze")
        self._names = list(dict.fromkeys(models.draft_name for models in loaded))
        single = [models for models in loaded if _is_single_model(models)]
        self._drafts = {models.draft_name: models.draft_models[0] for models in single}
        self._others = {models.draft_name: models for models in loaded if not _is_single_model(models)}
        writer = single[0] if single else LoadedModels(self._target, source_names=("lookup",))
        self._core = EngineCore(writer, EngineConfig())  # Its rule is the race, whose noise the replays share.
        self._params = with_defaults(params, self._target.generation_config)
        self._requests = [self._request(index, *named, chat_template_kwargs) for index, named in enumerate(prompts)]

    def run(
        self, max_size: int, threads: int | None, settings: Mapping[str, Any], progress: Callable[[str], None]
    ) -> Analysis:
        """Analyze trees of up to `max_size` guesses. `progress` is called after each text, and after the timing."""
        texts: list[dict[str, Recording]] = []
        probers = {name: Prober(models, max_size) for name, models in self._others.items()}
        for request in self._requests:
            recordings = self._record(request)
            if request.stats.new_tokens > 1:
                texts.append(recordings)
                for prober in probers.values():
                    prober.record(request)
            progress(f"recorded {request.stats.new_tokens} tokens")
        if not texts:
            raise SpecraceError("every reply ended at its first token, so nothing was guessed; try --ignore-eos")

        target, by_length = self._target.backend, sorted(self._requests, key=lambda request: len(request.tokens))
        typical = by_length[(len(by_length) - 1) // 2]
        others = {name: prober.time_drafting(typical) for name, prober in probers.items()}
        times = call_times.measure(target, self._drafts, others, typical.tokens, self._params, max_size)
        progress("timed the models")

        def findings(name: str) -> DraftFindings:
            common = times[name], max_size, target.vocab_size
            if name in probers:
                return DraftFindings(name, times[name], {"race": rule_findings("race", probers[name].texts, *common)})
            return draft_findings(name, [text[name] for text in texts], *common)

        return Analysis(
            model=self._target.name,
            settings={**settings, "sampling": asdict(self._params)},
            machine=this_machine(threads, self._target.gpus),
            num_texts=len(texts),
            num_tokens=sum(request.stats.new_tokens - 1 for request in self._requests),
            drafts=list(map(findings, self._names)),
        )

    def _request(self, index: int, name: int | str, prompt: Prompt, variables: Mapping[str, Any] | None) -> Request:
        """The n-th text gets the seed plus n, so that equal prompts give different texts."""
        params = replace(self._params, seed=((self._params.seed or 0) + index) % 2**64)
        with errors_about(f"prompt {name}"):
            request = self._core.make_request(prompt, params, variables)
        length = len(request.tokens) + request.num_tokens_left
        for draft_name, draft in self._drafts.items():
            if length > draft.max_positions:
                raise SpecraceError(
                    f"prompt {name} and its reply may take {length} tokens, but the maximum context length of "
                    f"{draft_name} is {draft.max_positions}; shorten the prompt, or lower --max-tokens"
                )
        return request

    def _record(self, request: Request) -> dict[str, Recording]:
        """Write the request's text, and return each single draft model's recording along it."""
        prompt, params, target = list(request.tokens), request.params, self._target.backend
        output = [chunk.token_id for chunk in self._core.stream([request])]
        if not self._drafts:
            return {}
        rules, prefix_cache = request.sampling_state().settings.rules, self._core.scheduler.prefix_cache
        replays = [
            replay(model, prompt, output[:-1], params, target.vocab_size, cache, rules)
            for model, cache in [(target, prefix_cache), *((draft, None) for draft in self._drafts.values())]
        ]
        recordings = {name: Recording() for name in self._drafts}
        random = np.random.default_rng([(params.seed or 0) % 2**64, *prompt])
        for index, (token, target_step, *draft_steps) in enumerate(zip(output, *replays, strict=True)):
            if index:
                weights = target_step.probabilities(target.vocab_size)
                for recording, step in zip(recordings.values(), draft_steps, strict=True):
                    recording.add(weights, step, token, random)
        return recordings


def _is_single_model(models: LoadedModels) -> bool:
    """Only such a drafter has one distribution for a token, however deep in a tree that lies."""
    return models == LoadedModels(models.target, models.draft_name, models.draft_models[:1])
