"""What `analyze` finds in its recordings and call times. The dataclasses are the analysis file's format."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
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
_CLEAR_GAIN = 1.05  # A smaller ratio of speeds is within the noise of the timed calls.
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
    calls_by_text: list[int]  # The target calls that the fastest shape takes.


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

    def choice(self, rule: str = "race") -> "Choice":
        """Return the fastest fixed tree under a rule."""
        shape, best = _fastest_shape(self.rules[rule].shapes)
        return Choice(self.name, rule, f"{shape}:{best.k}", best.measured, best.speed_up)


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
    def ranking(self) -> list[DraftFindings]:
        """Return the drafters from the fastest to the slowest, under the default rule."""
        return sorted(self.drafts, key=lambda draft: -draft.choice().speed_up.value)

    @property
    def best(self) -> Choice:
        """Return the fastest choice. A race within its margin is preferred, since it also keeps a seed's text."""
        choices = [draft.choice(rule) for draft in self.drafts for rule in draft.rules]
        top, race = max(choices, key=lambda choice: choice.speed_up.value), self.ranking[0].choice()
        return race if race.speed_up.value + (race.speed_up.margin or 0) >= top.speed_up.value else top

    @property
    def recommendation(self) -> str:
        first, *others = self.ranking
        speed_up = first.choice().speed_up.value
        figure = f"about {speed_up:.2f} times the speed of plain decoding"
        if speed_up < _CLEAR_GAIN:
            advice = "none" if any(draft.name == "lookup" for draft in self.drafts) else "none, or try --draft lookup"
            return f"Use --draft {advice}. No drafter here is worth it, as the best should give {figure}."
        if ties := [other for other in others if not _clearly_beats(first, other)]:
            either = " or ".join(map(self._flags, [first, *ties]))
            return f"Use {either}. This sample cannot tell them apart, but the first is ahead, at {figure}."
        return f"Use {self._flags(first)}. It should give {figure}."

    def _flags(self, draft: DraftFindings) -> str:
        words = ["--draft", draft.name]
        for name, default in ("weights", "stored"), ("draft_weights", "q8"):
            if self.settings.get(name, default) != default:
                words += [f"--{name.replace('_', '-')}", self.settings[name]]
        return shlex.join(words)

    @property
    def warning(self) -> str | None:
        if self.num_texts >= ENOUGH_TEXTS and self.num_tokens >= _ENOUGH_TOKENS:
            return None
        return f"The sample is small. It should have at least {ENOUGH_TEXTS} prompts and {_ENOUGH_TOKENS} tokens."

    def as_dict(self) -> dict[str, Any]:
        verdict = {"best": asdict(self.best), "recommendation": self.recommendation, "warning": self.warning}
        return {"format": ANALYSIS_FORMAT, "format_version": FORMAT_VERSION, **asdict(self), **verdict}


def _clearly_beats(first: DraftFindings, other: DraftFindings) -> bool:
    """Compare text by text, since a text that is easy for one drafter tends to be easy for all."""
    calls = ratio(other.rules["race"].calls_by_text, first.rules["race"].calls_by_text)
    lead = calls.scaled(first.choice().speed_up.value / other.choice().speed_up.value / calls.value)
    return lead.margin is not None and lead.value >= max(1 + lead.margin, _CLEAR_GAIN)


def _fastest(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.speed_up.value)


def _fastest_shape(shapes: Mapping[str, Sequence[Point]]) -> tuple[str, Point]:
    return max(((kind, _fastest(own)) for kind, own in shapes.items()), key=lambda pair: pair[1].speed_up.value)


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
        rules={rule: rule_findings(rule, texts, times, max_size, vocab_size) for rule, texts in ranked.items()},
        **means,
    )


def rule_findings(rule: str, texts: Sequence[RankedText], times: Times, max_size: int, vocab_size: int) -> RuleFindings:
    counts = np.array([np.bincount(text.ranks, minlength=UNRANKED + 1)[1:] for text in texts])
    lengths = counts.sum(axis=1)
    whole = _acceptance(counts.sum(axis=0))
    acceptance = whole[: 1 + max(np.flatnonzero(whole), default=0)]
    by_rank = [ratio(counts[:, rank], lengths).within(0, 1) for rank in range(len(acceptance))]
    is_dynamic = texts[0].nodes is not None  # Only a tree's size matters to a drafter that shapes its own.

    def point(shape: FixedShape) -> Point:
        most = 1 + max(map(len, shape.nodes), default=0)
        measured = ratio(lengths, [text.count_calls(shape) for text in texts]).within(1, most)
        uses = np.array([np.bincount(node, minlength=UNRANKED)[1:] for node in shape.nodes])  # [node, rank]
        used = uses.any(axis=0)
        predicted = jackknife(counts, lambda totals: 1 + (_acceptance(totals)[used] ** uses[:, used]).prod(1).sum())
        speed_up = measured.scaled(times.speed_up(shape, rule, measured.value) / measured.value)
        return Point(shape.size, measured, None if is_dynamic else predicted.within(1, most), speed_up)

    entropy = jackknife(counts, lambda totals: theory.rank_entropy(_acceptance(totals)), debias=True)
    sizes = range(1, max_size + 1)
    kinds = {"chain": chain, "batch": batch, "optimal": lambda size: optimal(size, acceptance.tolist())}
    trees = {kind: list(map(build, sizes)) for kind, build in ({"dynamic": chain} if is_dynamic else kinds).items()}
    points = {kind: list(map(point, own)) for kind, own in trees.items()}
    kind, best = _fastest_shape(points)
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
        optimal_tree=[] if is_dynamic else sorted(trees["optimal"][_fastest(points["optimal"]).k - 1].nodes),
        calls_by_text=[text.count_calls(trees[kind][best.k - 1]) for text in texts],
    )


def _acceptance(counts: Totals) -> Totals:
    shares: Totals = counts[:MAX_RANK] / counts.sum()
    return shares
