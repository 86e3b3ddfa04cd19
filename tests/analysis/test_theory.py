"""The formulas and bounds, against known values and against simulation."""

import itertools
import math

import numpy as np
import pytest
from support.enumeration import expected_tokens

from specrace.analysis.analyze import theory
from specrace.analysis.analyze.recording import UNRANKED, RankedText, race_rank, rejection_rank
from specrace.analysis.intervals import Estimate, jackknife, ratio
from specrace.analysis.replay import Step
from specrace.sampling.host_logits import HostLogits
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings
from specrace.speculation.trees.fixed import batch, chain
from specrace.speculation.trees.optimal import optimal
from specrace.utils.isa import chosen_isa, sampler_kernels

TARGET, DRAFT = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.2, 0.2, 0.3, 0.3])
ACCEPTANCE = np.array([0.6, 0.2, 0.1, 0.05, 0.03, 0.02])
TOY_RANKS = {"rejection": [0.6, 0.214286, 0.091429, 0.094286], "race": [0.562834, 0.264077, 0.138046, 0.035043]}


def count_calls(ranks, shape):
    return RankedText.of(ranks, shape.size).count_calls(shape)


def random_distributions(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((2, 7)) ** 3 * (rng.random((2, 7)) < 0.75) + np.eye(2, 7, seed % 5) * 0.01
    return weights / weights.sum(axis=1, keepdims=True)


def test_distances_have_their_known_values():
    assert theory.total_variation(TARGET, DRAFT) == pytest.approx(0.4)
    assert theory.harmonic_mean_bound(TARGET, DRAFT) == pytest.approx(0.405714, abs=1e-6)
    assert theory.race_acceptance(TARGET, DRAFT) == pytest.approx(0.562834, abs=1e-6)
    assert theory.kl_divergence(np.array([0.01, 0.99]), np.array([0.99, 0.01])) == pytest.approx(6.50, abs=0.005)
    assert theory.kl_divergence(np.array([0.5, 0.5]), np.array([1.0, 0.0])) == math.inf
    assert (theory.harmonic_mean_bound(DRAFT, DRAFT), theory.race_acceptance(DRAFT, DRAFT)) == pytest.approx((0.5, 1))


@pytest.mark.parametrize("seed", range(60))
def test_a_races_acceptance_is_its_formula_and_lies_within_its_bounds(seed):
    target, draft = random_distributions(seed)
    found, variation = theory.race_acceptance(target, draft), theory.total_variation(target, draft)
    terms = [1 / np.maximum(target / target[i], draft / draft[i]).sum() for i in np.flatnonzero(target * draft)]
    assert found == pytest.approx(sum(terms))
    lower = max(theory.harmonic_mean_bound(target, draft), (1 - variation) / (1 + variation))
    assert lower - 1e-12 <= found <= 1 - variation + 1e-12


def sampled_ranks(rule, target, draft, count):
    kernels, rng = sampler_kernels(chosen_isa()), np.random.default_rng(0)
    with np.errstate(divide="ignore"):
        logits = HostLogits(np.log([target, draft], dtype=np.float32), kernels)
    for seed in range(count):
        state = SamplingSettings(SamplingParams(temperature=1, seed=seed), [0]).state_after([])
        token = logits.race(0, state)
        yield race_rank(Step(logits, 1, state), token) if rule == "race" else rejection_rank(target, draft, token, rng)


@pytest.mark.parametrize(("rule", "bits"), [("rejection", 1.5552), ("race", 1.5378)])
def test_ranks_follow_their_known_distribution(rule, bits):
    count, exact = 20_000, np.array(TOY_RANKS[rule])
    shares = np.bincount(list(sampled_ranks(rule, TARGET, DRAFT, count)))[1:] / count
    assert (abs(shares - exact) < 4 * np.sqrt(exact * (1 - exact) / count)).all()
    assert theory.rank_entropy(exact) == pytest.approx(bits, abs=1e-4)
    assert theory.rank_entropy(exact) <= theory.entropy_bound(theory.kl_divergence(TARGET, DRAFT))


@pytest.mark.parametrize("rule", TOY_RANKS)
def test_a_token_that_the_draft_cannot_give_has_no_rank(rule):
    assert set(sampled_ranks(rule, np.array([0, 0.5, 0.5]), np.array([1.0, 0, 0]), 20)) == {UNRANKED}
    assert set(sampled_ranks(rule, DRAFT, DRAFT, 20)) == {1}


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1, (1.6324, 2.0849, 0.58)),
        (4, (2.5234, 2.8537, 1.35)),
        (16, (3.6287, 3.8804, 2.38)),
        (64, (4.8044, 5.0057, 3.50)),
        (1024, (7.1670, 7.3198, 5.82)),
    ],
)
def test_bounds_have_their_known_values(size, expected):
    found = theory.tunstall_bound(size, ACCEPTANCE), theory.vocabulary_bound(size, ACCEPTANCE, 6)
    assert found == pytest.approx(expected[:2], abs=5e-5)
    assert theory.asymptote(size, ACCEPTANCE) == pytest.approx(expected[2], abs=5e-3)


def test_certain_ranks_have_no_bound():
    assert theory.tunstall_bound(4, np.array([1.0])) == math.inf


@pytest.mark.parametrize("seed", range(8))
def test_independent_ranks_give_the_prediction_and_stay_under_the_bound(seed):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet([3, 1, 1, 0.5, 0.5, 1])
    acceptance, ranks = chances[:-1], rng.choice([1, 2, 3, 4, 5, UNRANKED], 30_000, p=chances).tolist()
    for size in (1, 4, 16, 64):
        bound = theory.tunstall_bound(size, acceptance)
        for shape in chain(size), batch(min(size, 5)), optimal(size, acceptance.tolist()):
            simulated, predicted = len(ranks) / count_calls(ranks, shape), expected_tokens(shape, acceptance)
            assert simulated == pytest.approx(predicted, rel=0.025)
            assert predicted <= bound and simulated <= bound * 1.025


@pytest.mark.parametrize("size", [1, 4, 16, 64, 256])
def test_the_optimal_tree_keeps_up_with_the_asymptote(size):
    tokens = expected_tokens(optimal(size, ACCEPTANCE.tolist()), ACCEPTANCE)
    assert tokens + math.log2(tokens) / theory.rank_entropy(ACCEPTANCE) >= theory.asymptote(size, ACCEPTANCE)


def test_calls_are_counted_as_the_loop_makes_them():
    assert [count_calls([1, 1, 1, 2, 1, 3, 1], shape) for shape in (chain(0), chain(2), batch(2))] == [7, 4, 4]
    assert count_calls(list(itertools.repeat(1, 10)), chain(4)) == 2


def test_an_entropy_is_not_underestimated_for_the_ranks_that_a_sample_misses():
    chances, rng = 1 / np.arange(1, 257) ** 2, np.random.default_rng(0)
    chances /= chances.sum()

    def mean_error(**options):
        samples = rng.multinomial(127, chances, (200, 14))
        found = [jackknife(counts, lambda sums: theory.entropy(sums / sums.sum()), **options) for counts in samples]
        return np.mean([each.value for each in found]) - theory.entropy(chances)

    assert mean_error() < -0.03 and abs(mean_error(debias=True)) < 0.025


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        lengths = rng.integers(30, 128, 8)
        found = ratio(rng.binomial(lengths, rng.beta(14, 6, 8)), lengths)  # texts differ among themselves
        covered += abs(found.value - 0.7) <= found.margin
    assert 925 <= covered <= 975
    assert ratio([3], [4]) == Estimate(0.75, None)
