"""The sampling kernels against float64 NumPy."""

import numpy as np
import pytest
from support.native import ISAS, assert_same_bits

from specrace import _native

NO_NOISE = np.empty(0, np.float32)
SCALES = [1e-30, 0.05, 1.0, 1.25, 40.0, 1e30]


def make_rows():
    normal = np.random.default_rng(0).normal
    rows = {f"{size} tokens": normal(0, 3, size) for size in [1, 2, 31, 33, 65, 1025, 151_936]}
    rows["flat"] = np.full(997, 2.5)
    rows["nearly flat"] = normal(0, 1e-3, 5000)
    rows["ties"] = normal(0, 2, 3001).round()
    rows["peaked"] = np.where(np.arange(5000) == 4321, 60, normal(0, 1, 5000))
    rows["rising"] = np.linspace(-20, 5, 2000)
    rows["far from zero"] = normal(-30_000, 3, 500)
    rows["mostly banned"] = np.where(normal(size=2000) < 2, -np.inf, normal(0, 2, 2000))
    rows["one left"] = np.where(np.arange(100) == 99, -7, -np.inf)
    return {name: row.astype(np.float32) for name, row in rows.items()}


ROWS = make_rows()


@pytest.fixture(params=ROWS)
def row(request):
    return ROWS[request.param]


@pytest.fixture
def sampler():
    """The fastest kernels. The last test here shows that the others give the same bits."""
    return _native.Sampler(ISAS[0])


def ranked(values):
    """Best first and then lowest id first, without the banned."""
    return np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]


def scaled(row, scale):
    return (row.astype(np.float64) - row.max()) * float(np.float32(scale))


def softmax(row, scale):
    weights = np.exp(scaled(row, scale))
    return weights / weights.sum()


def num_kept(sampler, row, order, scale=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """It also checks that the survivors are the best in `order`, and are unchanged."""
    found = row.copy()
    sampler.truncate(found, scale, top_k, top_p, min_p)
    count = np.isfinite(found).sum()
    expected = np.full_like(row, -np.inf)
    expected[order[:count]] = row[order[:count]]
    assert np.array_equal(found, expected)
    return count


def test_top_k_keeps_the_best_and_breaks_ties_by_lowest_id(sampler, row):
    order = ranked(row)
    assert num_kept(sampler, row, order) == len(order)
    for top_k in [1, 2, 40, 500, max(1, len(row) - 1), len(row), 2**31 - 1]:
        assert num_kept(sampler, row, order, top_k=top_k) == min(top_k, len(order))


@pytest.mark.parametrize("scale", SCALES)
def test_top_p_keeps_the_fewest_tokens_that_hold_the_mass(sampler, row, scale):
    order = ranked(row)
    mass = np.concatenate([[0], softmax(row, scale)[order].cumsum()])
    for top_p in [1e-300, 0.01, 0.5, 0.9, 0.999, 1 - 1e-5]:
        count = num_kept(sampler, row, order, scale, top_p=top_p)
        assert count > 0
        assert mass[count - 1] - 1e-6 < top_p <= mass[count] + 1e-6  # within the rounding of float32 terms


def test_top_p_stops_at_a_token_that_reaches_it_exactly(sampler):
    row = np.zeros(8, np.float32)
    assert [num_kept(sampler, row, ranked(row), top_p=top_p) for top_p in [0.5, 0.500001]] == [4, 5]


@pytest.mark.parametrize("scale", SCALES)
def test_min_p_keeps_tokens_that_are_likely_enough_beside_the_best(sampler, row, scale):
    order = ranked(row)
    logs = scaled(row, scale)[order]
    for min_p in [1e-20, 0.05, 0.5, 1.0]:
        least, most = ((logs >= np.log(min_p) * slack).sum() for slack in [1 - 1e-6, 1 + 1e-6])
        assert least <= num_kept(sampler, row, order, scale, min_p=min_p) <= most


@pytest.mark.parametrize("scale", SCALES)
def test_a_race_applies_min_p_just_as_truncation_does(sampler, row, scale):
    noise = np.random.default_rng(0).gumbel(size=len(row)).astype(np.float32)
    for min_p in [1e-20, 0.05, 1.0]:
        truncated = row.copy()
        sampler.truncate(truncated, scale, 0, 1.0, min_p)
        assert sampler.race(row, noise, scale, 9, 1.0, min_p) == sampler.race(truncated, noise, scale, 9, 1.0)


def test_top_p_counts_only_the_mass_that_top_k_left_and_min_p_comes_last(sampler):
    row = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))
    assert num_kept(sampler, row, ranked(row), top_p=0.75) == 3
    assert num_kept(sampler, row, ranked(row), top_k=3, top_p=0.75) == 2
    assert num_kept(sampler, row, ranked(row), top_p=0.5, min_p=0.6) == 2  # min-p first would leave 1


@pytest.mark.parametrize("scale", SCALES)
def test_softmax_is_accurate_even_for_unlikely_tokens(sampler, row, scale):
    found = np.empty_like(row)
    sampler.softmax(row, scale, found)
    np.testing.assert_allclose(found, softmax(row, scale), rtol=2e-5, atol=1e-37)
    assert found.sum(dtype=np.float64) == pytest.approx(1, abs=1e-6)
    assert not found[row == -np.inf].any()


def test_log_sum_exp_is_accurate(sampler, row):
    expected = float(row.max()) + np.log(np.exp(scaled(row, 1)).sum())
    assert sampler.log_sum_exp(row) == pytest.approx(expected, abs=2e-6, rel=0)


def test_a_greedy_race_finishes_in_order_of_logit_and_then_of_id(sampler, row):
    for count in [1, 3, 100, 2**31 - 1]:
        assert sampler.race(row, NO_NOISE, 1.0, count, 0.0) == (ranked(row)[:count].tolist(), [])


@pytest.mark.parametrize("scale", SCALES)
def test_a_race_finishes_in_order_of_noisy_score_with_softmax_chances(sampler, row, scale):
    noise = np.random.default_rng(1).gumbel(size=len(row) + 3).astype(np.float32)
    scores = scaled(row, scale) + noise[: len(row)]
    tokens, chances = sampler.race(row, noise, scale, 5, 0.85)
    assert tokens[0] == scores.argmax()
    # Noise vanishes in the rounding of a huge score, so runners-up are compared by score and not by id.
    np.testing.assert_allclose(scores[tokens], scores[ranked(scores)[:5]], rtol=1e-6)
    assert len(set(tokens)) == len(tokens)
    np.testing.assert_allclose(chances, softmax(scores, 0.85)[tokens], rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("size", [1, 17, 70])
def test_a_row_with_nan_or_infinity_anywhere_or_nothing_finite_is_refused(isa, size):
    sampler, zeros = _native.Sampler(isa), np.zeros(size, np.float32)
    rows = [np.where(np.arange(size) == at, np.float32(bad), zeros) for at in range(size) for bad in [np.nan, np.inf]]
    for row in [*rows, zeros - np.inf]:
        for call, arguments in [
            (sampler.truncate, (1.0, 1, 0.5, 0.1)),
            (sampler.race, (NO_NOISE, 1.0, 1, 0.0)),
            (sampler.race, (zeros, 1.0, 1, 0.0)),
            (sampler.softmax, (1.0, zeros.copy())),
            (sampler.log_sum_exp, ()),
        ]:
            with pytest.raises(_native.NonFiniteLogits):
                call(row, *arguments)


def test_every_instruction_set_gives_the_same_bits(row):
    def results(isa, scale):
        sampler, (truncated, noise, chances) = _native.Sampler(isa), np.tile(row, (3, 1))
        sampler.gumbel(2**64 - 1, 7, noise)
        sampler.softmax(row, scale, chances)
        sampler.truncate(truncated, scale, 3000, 0.9, 1e-4)
        races = [sampler.race(row, each, scale, 9, 0.85) for each in (noise, NO_NOISE)]
        return np.array([truncated, noise, chances]), races, sampler.log_sum_exp(row)

    for scale in [1e-30, 1.25, 40.0]:
        expected_arrays, *expected = results("portable", scale)
        for isa in ISAS[:-1]:
            arrays, *found = results(isa, scale)
            assert_same_bits(arrays, expected_arrays)
            assert found == expected
