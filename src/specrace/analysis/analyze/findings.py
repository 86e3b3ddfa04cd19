"""What `analyze` finds. These classes are the analysis file's format."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from specrace.analysis.analyze.call_times import Times
from specrace.analysis.hardware import Machine
from specrace.analysis.intervals import ENOUGH_TEXTS, Estimate
from specrace.speculation.trees.acceptance_files import ANALYSIS_FORMAT
from specrace.speculation.trees.fixed import Ranks

FORMAT_VERSION = 2
_LEAST_WORTHWHILE_SPEED_UP = 1.05
_ENOUGH_TOKENS = 500


@dataclass(frozen=True)
class Point:
    """The figures of one shape with k guesses."""

    k: int
    measured: Estimate  # This is the tokens per target call, along the recorded texts.
    predicted: Estimate | None  # This is the same if ranks were independent samples from R, and the shape is fixed.
    speed_up: Estimate  # It comes from `measured` and the call times, whose noise its margin leaves out.


@dataclass(frozen=True)
class Limit:
    k: int
    tunstall_bound: float
    vocabulary_bound: float
    asymptote: float


@dataclass(frozen=True)
class RuleFindings:
    acceptance: list[float]  # This is R, up to the last rank that occurred or MAX_RANK.
    acceptance_margins: list[float | None]
    first_guess: Estimate  # This is R(1).
    rank_entropy_bits: Estimate
    shapes: dict[str, list[Point]]
    limits: list[Limit]
    optimal_tree: list[Ranks]  # It has the size with the best speed-up.


@dataclass(frozen=True)
class DraftFindings:
    """The optional figures, and those of rejection, need the one distribution per token that a draft model has."""

    name: str
    times_s: Times
    rules: dict[str, RuleFindings]
    target_entropy_bits: Estimate | None = None
    kl_bits: Estimate | None = None
    total_variation: Estimate | None = None
    harmonic_mean_bound: Estimate | None = None
    race_formula: Estimate | None = None
    code_bits: float | None = None  # This is per token, with the ranks of all texts packed together.
    rank_entropy_bound_bits: float | None = None

    def choices(self) -> Iterator["Choice"]:
        for rule, found in self.rules.items():
            for shape, points in found.shapes.items():
                best = fastest(points)
                yield Choice(self.name, rule, f"{shape}:{best.k}", best.measured, best.speed_up)


@dataclass(frozen=True)
class Choice:
    draft: str
    rule: str
    tree: str
    tokens_per_call: Estimate
    speed_up: Estimate


@dataclass(frozen=True)
class Analysis:
    model: str
    settings: Mapping[str, Any]
    machine: Machine
    num_texts: int
    num_tokens: int
    drafts: list[DraftFindings]

    @property
    def best(self) -> Choice:
        """This is the fastest choice. A race within its margin is preferred, since it also keeps a seed's text."""
        choices = [choice for draft in self.drafts for choice in draft.choices()]
        top = max(choices, key=lambda choice: choice.speed_up.value)
        race = max((choice for choice in choices if choice.rule == "race"), key=lambda choice: choice.speed_up.value)
        return race if race.speed_up.value + (race.speed_up.margin or 0) >= top.speed_up.value else top

    @property
    def recommendation(self) -> str:
        best = self.best
        figure = f"{best.speed_up.value:.2f} times plain decoding's speed"
        if best.speed_up.value < _LEAST_WORTHWHILE_SPEED_UP:
            return f"No draft here is worth it: the best fixed tree should give {figure}. Use --draft lookup."
        draft, fixed = f"--draft {shlex.quote(best.draft)}", f"--rule {best.rule} --tree {best.tree}"
        for name, default in ("weights", "stored"), ("draft_weights", "q8"):
            if self.settings.get(name, default) != default:
                draft += f" --{name.replace('_', '-')} {self.settings[name]}"
        if best.tree.startswith("optimal"):
            fixed += f" --acceptance {shlex.quote(self.settings.get('output') or 'FILE')}"
        return (
            f"Use {draft}. The best fixed choice, {fixed}, should give {figure}. The default, --rule race --tree auto, "
            "can do better, as it follows the draft's confidence."
        )

    @property
    def warning(self) -> str | None:
        if self.num_texts >= ENOUGH_TEXTS and self.num_tokens >= _ENOUGH_TOKENS:
            return None
        return (
            "The sample is small, so the figures are rough and some have no margin; "
            f"use at least {ENOUGH_TEXTS} prompts and {_ENOUGH_TOKENS} tokens in all."
        )

    def as_dict(self) -> dict[str, Any]:
        verdict = {"best": _as_json(self.best), "recommendation": self.recommendation, "warning": self.warning}
        return {"format": ANALYSIS_FORMAT, "format_version": FORMAT_VERSION, **_as_json(self), **verdict}


def fastest(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.speed_up.value)


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types. JSON has no infinity, so that becomes None."""
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
