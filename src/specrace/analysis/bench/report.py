"""From a benchmark's runs to its figures. These classes are the format of `specrace bench --json`.

Every rate is a total over a total, since a mean of rates would let short replies count as much as long ones. A figure
is None where there was nothing to measure, as when every reply is a single token.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from specrace.analysis.bench.runner import Bench, Run
from specrace.analysis.hardware import Machine, peak_memory_bytes, this_machine
from specrace.engine.core import EngineCore

_Key = TypeVar("_Key")
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Speeds:
    """The figures of one mode. Times are means, and the three shares divide a round's time."""

    tokens_per_s: float | None  # This counts decoding only.
    tokens_per_s_spread: tuple[float, float] | None  # These are the slowest repeat and the fastest.
    tokens_per_s_with_prompt: float | None
    prompt_tokens_per_s: float | None
    first_token_s: float | None
    tokens_per_call: float | None
    round_s: float | None
    draft_share: float | None
    target_share: float | None
    rest_share: float | None
    weight_bytes_per_s: float | None  # This is during the target's calls, each of which reads its weights once.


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
    drafter: str  # This is what the setting `draft` resolved to.
    machine: Machine
    memory: Memory
    lossy: bool  # The rule says that it changes the distribution.
    expects_identical: bool
    plan: str  # This is the last speculative run's.
    overall: Summary
    categories: dict[str, Summary]
    runs: Sequence[Run]
    format_version: int = 1  # A report has a version of its own, apart from that of the object around it.


@dataclass(frozen=True)
class Comparison:
    """The methods by name. Each has a whole report, and all of these hold the same runs of plain decoding."""

    methods: Mapping[str, Report]
    skipped: Mapping[str, str]  # This says why.

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        for report in fields["methods"].values():
            for run in report["runs"]:
                del run["token_ids"]
        return {"format_version": FORMAT_VERSION, **fields}


def make_report(bench: Bench, core: EngineCore, settings: Mapping[str, Any], threads: int) -> Report:
    runs = [run for pair in zip(bench.runs[bench.plain], bench.runs[core], strict=True) for run in pair]
    lossy = core.verifier.lossy
    target_bytes = core.target.backend.weight_bytes
    draft_bytes = [each.weight_bytes for parts in (core.models.draft_models, core.models.heads) for each in parts]
    return Report(
        settings=settings,
        drafter=core.models.draft_name,
        machine=this_machine(threads),
        memory=Memory(peak_memory_bytes(), target_bytes, sum(draft_bytes)),
        lossy=lossy,
        expects_identical=core.verifier.keeps_text or (bench.params.temperature == 0 and not lossy),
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
    stats = [run.stats for run in runs]
    new_tokens, num_calls = sum(each.new_tokens for each in stats), sum(each.target_calls for each in stats)
    prefill_s, decode_s = sum(each.prefill_s for each in stats), sum(each.decode_s for each in stats)
    draft_s, target_s = sum(each.draft_s for each in stats), sum(each.target_s for each in stats)
    rates = [rate for own in _grouped(runs, lambda run: run.repeat).values() if (rate := _decode_rate(own))]
    return Speeds(
        tokens_per_s=_decode_rate(runs),
        tokens_per_s_spread=(min(rates), max(rates)) if len(rates) > 1 else None,
        tokens_per_s_with_prompt=_ratio(new_tokens, prefill_s + decode_s),
        prompt_tokens_per_s=_ratio(sum(each.prompt_tokens - each.cached_tokens for each in stats), prefill_s),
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
