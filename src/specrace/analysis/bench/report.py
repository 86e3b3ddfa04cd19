"""All that a benchmark found, with what it takes to repeat it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from specrace.analysis.bench.runner import Run
from specrace.analysis.bench.summary import Summary, summarize, summarize_categories
from specrace.analysis.hardware import Machine, peak_memory_bytes, this_machine
from specrace.engine.api import Engine, core_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    target_weight_bytes: int
    draft_weight_bytes: int


@dataclass(frozen=True)
class Report:
    settings: Mapping[str, Any]
    drafter: str  # what the setting `draft` led to
    machine: Machine
    memory: Memory
    expects_identical: bool
    plan: str  # of the last speculative run
    overall: Summary
    categories: dict[str, Summary]
    runs: Sequence[Run]

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        for run in fields["runs"]:
            del run["token_ids"]
        return {"format_version": FORMAT_VERSION, **fields}


def make_report(
    engine: Engine, runs: Sequence[Run], settings: Mapping[str, Any], *, threads: int, expects_identical: bool
) -> Report:
    memory = Memory(
        peak_memory_bytes(),
        _weight_bytes(core_of(engine).target.backend),
        sum(each.weight_bytes for each in core_of(engine).models.draft_models),
    )
    return Report(
        settings=settings,
        drafter=engine.draft,
        machine=this_machine(threads),
        memory=memory,
        expects_identical=expects_identical,
        plan=next(run.stats.plan for run in reversed(runs) if run.mode == "speculative"),
        overall=summarize(runs, memory.target_weight_bytes),
        categories=summarize_categories(runs, memory.target_weight_bytes),
        runs=runs,
    )


def _weight_bytes(model: object) -> int:
    return getattr(model, "weight_bytes", 0)  # a draft may be a Drafter, or None
