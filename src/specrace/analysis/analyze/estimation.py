"""From recordings and call times to `analyze`'s figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrace.analysis.analyze import channel, theory
from specrace.analysis.analyze.call_times import RULES, Times
from specrace.analysis.analyze.findings import DraftFindings, Limit, Point, RuleFindings, fastest
from specrace.analysis.analyze.probe import Probed
from specrace.analysis.analyze.recording import MAX_RANK, UNRANKED, Recording, count_calls
from specrace.analysis.intervals import Totals, jackknife, ratio
from specrace.speculation.trees.fixed import FixedShape, batch, chain
from specrace.speculation.trees.optimal import optimal


def draft_findings(
    name: str, recordings: Sequence[Recording], times: Times, max_size: int, vocab_size: int
) -> DraftFindings:
    lengths = [len(each) for each in recordings]
    means: dict[str, Any] = {
        key: ratio([each.sums[key] for each in recordings], lengths).within(0, math.inf if "bits" in key else 1)
        for key in recordings[0].sums
    }

    def findings_of(rule: str) -> RuleFindings:
        texts = [each.ranks[rule] for each in recordings]
        return rule_findings(
            rule, texts, lambda shape: [count_calls(ranks, shape) for ranks in texts], times, max_size, vocab_size
        )

    return DraftFindings(
        name=name,
        times_s=times,
        code_bits=8 * len(channel.pack([rank for each in recordings for rank in each.code_ranks])) / sum(lengths),
        rank_entropy_bound_bits=theory.entropy_bound(means["kl_bits"].value),
        rules={rule: findings_of(rule) for rule in RULES},
        **means,
    )


def probed_findings(name: str, texts: Sequence[Probed], times: Times, max_size: int, vocab_size: int) -> DraftFindings:
    def calls(shape: FixedShape) -> list[int]:
        return [text.count_calls(shape) for text in texts]

    found = rule_findings("race", [text.ranks for text in texts], calls, times, max_size, vocab_size)
    if texts[0].nodes is not None:  # Only a tree's size matters to such a drafter.
        points = [replace(point, predicted=None) for point in found.shapes["chain"]]
        found = replace(found, shapes={"dynamic": points}, optimal_tree=[])
    return DraftFindings(name, times, {"race": found})


def rule_findings(
    rule: str,
    texts: Sequence[Sequence[int]],
    calls: Callable[[FixedShape], list[int]],
    times: Times,
    max_size: int,
    vocab_size: int,
) -> RuleFindings:
    """Each of the `texts` is given as the ranks of its tokens. `calls` returns the target calls that each takes."""
    counts = np.array([np.bincount(ranks, minlength=UNRANKED + 1)[1:] for ranks in texts])
    lengths = counts.sum(axis=1)
    whole = _acceptance(counts.sum(axis=0))
    acceptance = whole[: 1 + max(np.flatnonzero(whole), default=0)]
    by_rank = [ratio(counts[:, rank], lengths).within(0, 1) for rank in range(len(acceptance))]

    def point(shape: FixedShape) -> Point:
        most = 1 + max(map(len, shape.nodes), default=0)
        measured = ratio(lengths, calls(shape)).within(1, most)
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
        acceptance_margins=[each.margin for each in by_rank],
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
