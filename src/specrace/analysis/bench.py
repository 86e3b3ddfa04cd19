"""Times plain decoding and one or more speculative methods over one loaded target, and sums up the runs.

A machine's speed drifts, so they all take turns on each prompt, and take turns to go first. Every rate is a total over
a total, since a mean of rates would let short replies count as much as long ones. A figure is None where there was
nothing to measure, as when every reply is a single token. The dataclasses are the format of `specrace bench --json`.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from specrace.analysis import NamedPrompt
from specrace.analysis.hardware import Machine, peak_memory_bytes, this_machine
from specrace.backends.model import Model
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.errors import ContextLengthError, errors_about
from specrace.outputs import Stats
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.speculation.speculative_config import LoadedModels

Mode = Literal["plain", "speculative"]

_log = logging.getLogger("specrace")
_WARM_UP_TOKENS = 16
_Key = TypeVar("_Key")
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Run:
    """One timed request."""

    prompt_index: int  # The index tells prompts apart, since their ids need not be unique.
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
        for engine in self.runs:
            engine.clear_cache()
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


@dataclass(frozen=True)
class Speeds:
    """The figures of one mode. Times are means, and the three shares divide a round's time."""

    tokens_per_s: float | None  # Only decoding counts.
    tokens_per_s_spread: tuple[float, float] | None  # The slowest repeat and the fastest.
    tokens_per_s_with_prompt: float | None
    prompt_tokens_per_s: float | None
    first_token_s: float | None
    tokens_per_call: float | None
    round_s: float | None
    draft_share: float | None
    target_share: float | None
    rest_share: float | None
    weight_bytes_per_s: float | None  # Each of the target's calls reads its weights once.


@dataclass(frozen=True)
class Summary:
    num_prompts: int
    plain: Speeds
    speculative: Speeds
    speed_up: float | None
    speed_up_with_prompt: float | None
    identical: bool
    differing_prompt_ids: list[int | str]  # The runs of these prompts did not all give the same tokens.


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    target_weight_bytes: int
    draft_weight_bytes: int


@dataclass(frozen=True)
class Report:
    settings: Mapping[str, Any]
    drafter: str  # What the setting `draft` resolved to.
    machine: Machine
    memory: Memory
    lossy: bool  # The rule says that it changes the distribution.
    expects_identical: bool
    plan: str  # The plan of the last speculative run.
    overall: Summary
    categories: dict[str, Summary]
    runs: Sequence[Run]
    format_version: int = 1  # A report has a version of its own, apart from that of the object around it.


@dataclass(frozen=True)
class Comparison:
    """The methods by name. Each has a whole report, and all of these hold the same runs of plain decoding."""

    methods: Mapping[str, Report]
    skipped: Mapping[str, str]  # The reason for each method.

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        for report in fields["methods"].values():
            for run in report["runs"]:
                del run["token_ids"]
        return {"format_version": FORMAT_VERSION, **fields}


def make_report(bench: Bench, core: EngineCore, settings: Mapping[str, Any], threads: int | None) -> Report:
    runs = [run for pair in zip(bench.runs[bench.plain], bench.runs[core], strict=True) for run in pair]
    lossy = core.verifier.lossy
    target_bytes = core.target.backend.weight_bytes
    draft_bytes = [part.weight_bytes for parts in (core.models.draft_models, core.models.heads) for part in parts]
    return Report(
        settings=settings,
        drafter=core.models.draft_name,
        machine=this_machine(threads, core.target.gpus),
        memory=Memory(peak_memory_bytes(), target_bytes, sum(draft_bytes)),
        lossy=lossy,
        expects_identical=core.verifier.is_drafter_invariant or (bench.params.temperature == 0 and not lossy),
        plan=next(run.stats.plan for run in reversed(runs) if run.mode == "speculative"),
        overall=summarize(runs, target_bytes),
        categories=summarize_categories(runs, target_bytes),
        runs=runs,
    )


def summarize(runs: Sequence[Run], weight_bytes: int) -> Summary:
    plain = _speeds([run for run in runs if run.mode == "plain"], weight_bytes)
    speculative = _speeds([run for run in runs if run.mode == "speculative"], weight_bytes)
    by_prompt = _grouped(runs, lambda run: run.prompt_index).values()
    differing = [own[0].prompt_id for own in by_prompt if _texts_differ(own)]
    return Summary(
        num_prompts=len(by_prompt),
        plain=plain,
        speculative=speculative,
        speed_up=_ratio(speculative.tokens_per_s, plain.tokens_per_s),
        speed_up_with_prompt=_ratio(speculative.tokens_per_s_with_prompt, plain.tokens_per_s_with_prompt),
        identical=not differing,
        differing_prompt_ids=differing,
    )


def summarize_categories(runs: Sequence[Run], weight_bytes: int) -> dict[str, Summary]:
    return {name: summarize(own, weight_bytes) for name, own in _grouped(runs, lambda run: run.category).items()}


def _texts_differ(runs: Sequence[Run]) -> bool:
    by_turn = _grouped(runs, lambda run: run.turn).values()
    return any(run.token_ids != first.token_ids for first, *rest in by_turn for run in rest)


def _speeds(runs: Sequence[Run], weight_bytes: int) -> Speeds:
    def total(name: str) -> Any:
        return sum(getattr(run.stats, name) for run in runs)

    new_tokens, num_calls = total("new_tokens"), total("target_calls")
    prefill_s, decode_s, draft_s, target_s = map(total, ["prefill_s", "decode_s", "draft_s", "target_s"])
    rates = [rate for own in _grouped(runs, lambda run: run.repeat).values() if (rate := _decode_rate(own))]
    return Speeds(
        tokens_per_s=_decode_rate(runs),
        tokens_per_s_spread=(min(rates), max(rates)) if len(rates) > 1 else None,
        tokens_per_s_with_prompt=_ratio(new_tokens, prefill_s + decode_s),
        prompt_tokens_per_s=_ratio(total("prompt_tokens") - total("cached_tokens"), prefill_s),
        first_token_s=_ratio(prefill_s, len(runs)),
        tokens_per_call=_ratio(_num_decoded(runs), num_calls),
        round_s=_ratio(decode_s, num_calls),
        draft_share=_ratio(draft_s, decode_s),
        target_share=_ratio(target_s, decode_s),
        rest_share=_ratio(decode_s - draft_s - target_s, decode_s),
        weight_bytes_per_s=_ratio(weight_bytes * num_calls, target_s),
    )


def _decode_rate(runs: Sequence[Run]) -> float | None:
    return _ratio(_num_decoded(runs), sum(run.stats.decode_s for run in runs))


def _num_decoded(runs: Sequence[Run]) -> int:
    return sum(run.stats.new_tokens - 1 for run in runs)  # The first token comes from the prefill.


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None


def _grouped(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
