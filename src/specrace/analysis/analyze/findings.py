"""From recordings and call times to `analyze`'s figures. These classes are the analysis file's format."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from specrace.analysis.analyze import channel, theory
from specrace.analysis.analyze.call_times import RULES, Times
from specrace.analysis.analyze.recording import MAX_RANK, UNRANKED, Recording, count_calls
from specrace.analysis.hardware import Machine
from specrace.analysis.intervals import Estimate, Totals, jackknife, ratio
from specrace.speculation.trees.acceptance_files import ANALYSIS_FORMAT, ANALYSIS_VERSION
from specrace.speculation.trees.fixed import FixedShape, Ranks, batch, chain
from specrace.speculation.trees.optimal import optimal

_LEAST_WORTHWHILE_SPEED_UP = 1.05


@dataclass(frozen=True)
class Point:
    """The figures of one shape with k guesses."""

    k: int
    measured: Estimate  # This is the tokens per target call, along the recorded texts.
    predicted: Estimate  # This is the same if ranks were independent samples from R.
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
    name: str
    times_s: Times
    target_entropy_bits: Estimate
    kl_bits: Estimate
    total_variation: Estimate
    harmonic_mean_bound: Estimate
    race_formula: Estimate
    code_bits: float  # This is per token, with the ranks of all texts packed together.
    rank_entropy_bound_bits: float
    rules: dict[str, RuleFindings]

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

    def as_dict(self) -> dict[str, Any]:
        head = {"format": ANALYSIS_FORMAT, "format_version": ANALYSIS_VERSION}
        return {**head, **_as_json(self), "best": _as_json(self.best), "recommendation": self.recommendation}


def fastest(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.speed_up.value)


def draft_findings(
    name: str, recordings: Sequence[Recording], times: Times, max_size: int, vocab_size: int
) -> DraftFindings:
    lengths = [len(each) for each in recordings]
    means = {key: ratio([each.sums[key] for each in recordings], lengths) for key in recordings[0].sums}

    return DraftFindings(
        name=name,
        times_s=times,
        code_bits=8 * len(channel.pack([rank for each in recordings for rank in each.code_ranks])) / sum(lengths),
        rank_entropy_bound_bits=theory.entropy_bound(means["kl_bits"].value),
        rules={
            rule: rule_findings(rule, [each.ranks[rule] for each in recordings], times, max_size, vocab_size)
            for rule in RULES
        },
        **means,
    )


def rule_findings(
    rule: str, texts: Sequence[Sequence[int]], times: Times, max_size: int, vocab_size: int
) -> RuleFindings:
    """Each of the `texts` is given as the ranks of its tokens."""
    counts = np.array([np.bincount(ranks, minlength=UNRANKED + 1)[1:] for ranks in texts])
    lengths = counts.sum(axis=1)
    whole = _acceptance(counts.sum(axis=0))
    acceptance = whole[: 1 + max(np.flatnonzero(whole), default=0)]
    by_rank = [ratio(counts[:, rank], lengths) for rank in range(len(acceptance))]

    def point(shape: FixedShape) -> Point:
        measured = ratio(lengths, [count_calls(ranks, shape) for ranks in texts])
        uses = np.array([np.bincount(node, minlength=UNRANKED)[1:] for node in shape.nodes])  # [node, rank]
        used = uses.any(axis=0)
        predicted = jackknife(counts, lambda totals: 1 + (_acceptance(totals)[used] ** uses[:, used]).prod(1).sum())
        speed_up = measured.scaled(times.speed_up(shape, rule, measured.value) / measured.value)
        return Point(shape.size, measured, predicted, speed_up)

    sizes = range(1, max_size + 1)
    trees = [optimal(size, acceptance.tolist()) for size in sizes]
    shapes = {"chain": map(chain, sizes), "batch": map(batch, sizes), "optimal": iter(trees)}
    points = {kind: [point(shape) for shape in own] for kind, own in shapes.items()}
    return RuleFindings(
        acceptance=acceptance.tolist(),
        acceptance_margins=[each.margin for each in by_rank],
        first_guess=by_rank[0],
        rank_entropy_bits=jackknife(counts, lambda totals: theory.rank_entropy(_acceptance(totals)), debias=True),
        shapes=points,
        limits=[
            Limit(
                size,
                theory.tunstall_bound(size, acceptance),
                theory.vocabulary_bound(size, acceptance, vocab_size),
                theory.asymptote(size, acceptance),
            )
            for size in sizes
        ],
        optimal_tree=sorted(trees[fastest(points["optimal"]).k - 1].nodes),
    )


def _acceptance(counts: Totals) -> Totals:
    shares: Totals = counts[:MAX_RANK] / counts.sum()
    return shares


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
