"""What `analyze` finds in its recordings and call times. The dataclasses are the analysis file's format."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from specrace.analysis.analyze import channel, theory
from specrace.analysis.analyze.call_times import RULES, Times
from specrace.analysis.analyze.recording import MAX_RANK, UNRANKED, RankedText, Recording
from specrace.analysis.hardware import Machine
from specrace.analysis.intervals import ENOUGH_TEXTS, Estimate, Totals, jackknife, ratio
from specrace.speculation.trees.fixed import FixedShape, Ranks, batch, chain
from specrace.speculation.trees.optimal import ANALYSIS_FORMAT, optimal

FORMAT_VERSION = 2
_LEAST_WORTHWHILE_SPEED_UP = 1.05
_ENOUGH_TOKENS = 500


@dataclass(frozen=True)
class Point:
    """The figures of one shape with k guesses."""

    k: int
    measured: Estimate  # The tokens per target call, along the recorded texts.
    predicted: Estimate | None  # The same for a fixed shape, if ranks were independent samples from R.
    speed_up: Estimate  # From `measured` and the call times. The margin leaves out the noise of those times.


@dataclass(frozen=True)
class Limit:
    k: int
    tunstall_bound: float
    vocabulary_bound: float
    asymptote: float


@dataclass(frozen=True)
class RuleFindings:
    acceptance: list[float]  # R, up to the last rank that occurred or MAX_RANK.
    acceptance_margins: list[float | None]
    first_guess: Estimate  # R(1).
    rank_entropy_bits: Estimate
    shapes: dict[str, list[Point]]
    limits: list[Limit]
    optimal_tree: list[Ranks]  # The tree has the size with the best speed-up.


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
    code_bits: float | None = None  # Per token, with the ranks of all texts packed together.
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
        """Return the fastest choice. A race within its margin is preferred, since it also keeps a seed's text."""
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
        verdict = {"best": asdict(self.best), "recommendation": self.recommendation, "warning": self.warning}
        return {"format": ANALYSIS_FORMAT, "format_version": FORMAT_VERSION, **asdict(self), **verdict}


def fastest(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.speed_up.value)


def draft_findings(
    name: str, recordings: Sequence[Recording], times: Times, max_size: int, vocab_size: int
) -> DraftFindings:
    lengths = [len(text) for text in recordings]
    means: dict[str, Any] = {
        key: ratio([text.sums[key] for text in recordings], lengths).within(0, math.inf if "bits" in key else 1)
        for key in recordings[0].sums
    }
    ranked = {rule: [RankedText.of(text.ranks[rule], max_size) for text in recordings] for rule in RULES}
    return DraftFindings(
        name=name,
        times_s=times,
        code_bits=8 * len(channel.pack([rank for text in recordings for rank in text.code_ranks])) / sum(lengths),
        rank_entropy_bound_bits=theory.entropy_bound(means["kl_bits"].value),
        rules={rule: _rule_findings(rule, texts, times, max_size, vocab_size) for rule, texts in ranked.items()},
        **means,
    )


def probed_findings(
    name: str, texts: Sequence[RankedText], times: Times, max_size: int, vocab_size: int
) -> DraftFindings:
    found = _rule_findings("race", texts, times, max_size, vocab_size)
    if texts[0].nodes is not None:  # Only a tree's size matters to such a drafter.
        points = [replace(point, predicted=None) for point in found.shapes["chain"]]
        found = replace(found, shapes={"dynamic": points}, optimal_tree=[])
    return DraftFindings(name, times, {"race": found})


def _rule_findings(
    rule: str, texts: Sequence[RankedText], times: Times, max_size: int, vocab_size: int
) -> RuleFindings:
    counts = np.array([np.bincount(text.ranks, minlength=UNRANKED + 1)[1:] for text in texts])
    lengths = counts.sum(axis=1)
    whole = _acceptance(counts.sum(axis=0))
    acceptance = whole[: 1 + max(np.flatnonzero(whole), default=0)]
    by_rank = [ratio(counts[:, rank], lengths).within(0, 1) for rank in range(len(acceptance))]

    def point(shape: FixedShape) -> Point:
        most = 1 + max(map(len, shape.nodes), default=0)
        measured = ratio(lengths, [text.count_calls(shape) for text in texts]).within(1, most)
        uses = np.array([np.bincount(node, minlength=UNRANKED)[1:] for node in shape.nodes])  # [node, rank]
        used = uses.any(axis=0)
        predicted = jackknife(counts, lambda totals: 1 + (_acceptance(totals)[used] ** uses[:, used]).prod(1).sum())
        speed_up = measured.scaled(times.speed_up(shape, rule, measured.value) / measured.value)
        return Point(shape.size, measured, predicted.within(1, most), speed_up)

    entropy = jackknife(counts, lambda totals: theory.rank_entropy(_acceptance(totals)), debias=True)
    sizes = range(1, max_size + 1)
    trees = [optimal(size, acceptance.tolist()) for size in sizes]
    shapes = {"chain": map(chain, sizes), "batch": map(batch, sizes), "optimal": iter(trees)}
    points = {kind: [point(shape) for shape in own] for kind, own in shapes.items()}
    return RuleFindings(
        acceptance=acceptance.tolist(),
        acceptance_margins=[estimate.margin for estimate in by_rank],
        first_guess=by_rank[0],
        rank_entropy_bits=entropy.within(0),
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
