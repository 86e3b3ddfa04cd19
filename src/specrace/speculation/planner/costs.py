"""What calls of the target and of the draft models cost, learnt from the calls that are made anyway."""

import itertools
import math
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from specrace.speculation.tree import DraftCall

_KNOTS = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 2**20])  # The slope is constant between these numbers of rows.
_LOG_STARTS, _LOG_LENGTHS = np.log(_KNOTS[:-1]), np.diff(np.log(_KNOTS))
_SLOPES = slice(1, -3)

# The unknowns are the level, the slopes, and the context's effect: alone, with the rows, and with the batch size.
_PRIOR = np.array([0, 0.04, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.85, 0.9, 0.95, 0.15, 0.02, 0.15])
_PRIOR_SPREAD = np.array([30, 0.1, 0.15, *[0.22] * 5, 0.15, 0.1, 0.05, 0.15, 0.05, 0.15])
_DRIFT_PER_CALL = np.array([0, *[0.004] * 10, 0.002, 0.001, 0.002])
_NEIGHBOUR_CORRELATION = 0.7
_LEVEL_DRIFT = 0.12  # The level's variance per call, as a share of the timing noise's.
_LEAST_SLOPE, _MOST_SLOPE = 0.015, 1.1
_THOMPSON_SCALE = 0.3  # The planner gets a curve this many standard deviations from its best estimate.
_USUAL_CALL = DraftCall(coverage=0.75, cost=0.1)  # Shapes that ignore the clock assume such a call.
_FORCED_CALL = DraftCall(coverage=100, cost=0)
_PROBING_SHARE = 0.01  # While the draft models do not pay, trying them again takes this share of the time.
_MEMORY_TOKENS, _FADING_ROUNDS = 30, 200


class CallCosts:
    """Predicts the time of a target call.

    The log of the time is a level, plus a curve over the log of the rows, plus terms for the length of the context. The
    curve's slope is near 0 where memory is the limit and near 1 where arithmetic is. The sum is linear in the unknowns,
    so a Kalman filter can track them. The level may drift quickly, as it does when a neighbour takes memory bandwidth,
    without being mistaken for a cost of the rows that happened to be tried.
    """

    def __init__(self, relative_weight_reads: Callable[[int], float] = lambda _: 1) -> None:
        """In a mixture of experts, more rows read more weights. That makes the curve steep from the first row on."""
        self.most_rows = 0  # No call so far has had more.
        self._saw_slow_call = False
        self._mean = _PRIOR.copy()
        traffic_slopes = np.diff(np.log([relative_weight_reads(rows) for rows in _KNOTS.tolist()])) / _LOG_LENGTHS
        self._mean[_SLOPES] += (1 - _PRIOR[_SLOPES]) * traffic_slopes
        correlation, segments = np.eye(len(_PRIOR)), np.arange(len(_LOG_STARTS))
        correlation[_SLOPES, _SLOPES] = _NEIGHBOUR_CORRELATION ** abs(segments[:, None] - segments)
        self._covariance = correlation * np.outer(_PRIOR_SPREAD, _PRIOR_SPREAD)
        self._drift = correlation * np.outer(_DRIFT_PER_CALL, _DRIFT_PER_CALL)
        self._noise = 0.12**2  # The variance of a log time.
        self._random = np.random.default_rng(0)

    def call_s(self, num_requests: int, num_rows: int, mean_length: float) -> float:
        return math.exp(_features(num_requests, num_rows, mean_length) @ self._mean)

    def observe(self, num_requests: int, num_rows: int, mean_length: float, elapsed_s: float) -> None:
        features = _features(num_requests, num_rows, mean_length)
        surprise = math.log(max(elapsed_s, 1e-9)) - float(features @ self._mean)
        if 0 < 2 * self.most_rows <= num_rows and surprise > math.log(2):
            self._saw_slow_call = not self._saw_slow_call
            if self._saw_slow_call:
                return  # One slow call may have been a stall.
            # Two calls of a new size were far slower than the prior says, so arithmetic is the limit much sooner.
            self._mean[_SLOPES] += surprise / math.log(num_rows / self.most_rows) * (_KNOTS[1:] > self.most_rows)
            self._mean[_SLOPES] = _plausible(self._mean[_SLOPES])
            surprise = math.log(elapsed_s) - float(features @ self._mean)
        if num_rows > self.most_rows:
            self.most_rows, self._saw_slow_call = num_rows, False
        self._covariance += self._drift
        self._covariance[0, 0] += _LEVEL_DRIFT * self._noise
        variance = float(features @ self._covariance @ features) + self._noise
        self._noise = max(self._noise * (1 + (min(surprise**2 / variance, 6) - 1) / 20), 0.02**2)
        if surprise < -4 * variance**0.5:  # Nothing speeds a call up by accident, so the level was wrong.
            self._covariance[0, 0] += surprise**2
            variance += surprise**2
        variance = max(variance, (surprise / 2) ** 2)  # An outlier must not count for much.
        shared = self._covariance @ features
        self._mean += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)

        # Bring the least plausible slope back. The others move with it, so that what is well measured stays so.
        errors = _plausible(self._mean[_SLOPES]) - self._mean[_SLOPES]
        worst = int(abs(errors).argmax())
        column = self._covariance[_SLOPES][worst]
        self._mean += column * (errors[worst] / column[_SLOPES][worst])
        # What is never tried grows uncertain, but not more than it was at first.
        shrinkage = np.minimum(_PRIOR_SPREAD / np.sqrt(self._covariance.diagonal()), 1)
        self._covariance *= np.outer(shrinkage, shrinkage)

    def row_costs_s(self, first_row: int, num_rows: int, mean_length: float) -> list[float]:
        """Return what each further row adds to a call of `first_row` rows.

        The curve is drawn by Thompson sampling. Otherwise a size that once seemed slow would never be tried again.
        """
        spread = np.linalg.cholesky(self._covariance[_SLOPES, _SLOPES])
        slopes = self._mean[_SLOPES] + self._mean[-2] * _context(mean_length)
        slopes = _plausible(slopes + _THOMPSON_SCALE * spread @ self._random.standard_normal(len(slopes)))
        rows = np.minimum(np.maximum(_KNOTS, first_row), first_row + num_rows)
        log_ratios = np.cumsum(slopes * np.diff(np.log(rows)))
        times_s = [1.0, *np.exp(log_ratios).tolist()]
        lengths, first_s = np.diff(rows).tolist(), self.call_s(first_row, first_row, mean_length)
        return [first_s * (times_s[i + 1] - times_s[i]) / n for i, n in enumerate(lengths) for _ in range(n)]


def _plausible(slopes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum(np.maximum(slopes, _LEAST_SLOPE), _MOST_SLOPE)


def _context(mean_length: float) -> float:
    return math.log1p(mean_length / 2000)


def _features(num_requests: int, num_rows: int, mean_length: float) -> NDArray[np.float64]:
    log_rows, context = math.log(num_rows), _context(mean_length)
    covered = np.minimum(np.maximum(log_rows - _LOG_STARTS, 0), _LOG_LENGTHS).tolist()
    return np.array([1, *covered, context, context * log_rows, context * math.log(num_requests)])


def never_falling(costs: list[float]) -> list[float]:
    """Return the isotonic regression of the rows' costs. Cheap rows after costly ones are averaged with them."""
    runs: list[tuple[float, int]] = []
    for own_cost, equal in itertools.groupby(costs):
        cost, length = own_cost, len(list(equal))
        while runs and runs[-1][0] > cost:
            earlier_cost, earlier_length = runs.pop()
            cost = (cost * length + earlier_cost * earlier_length) / (length + earlier_length)
            length += earlier_length
        runs.append((cost, length))
    return [cost for cost, length in runs for _ in range(length)]


class DraftCosts:
    """What a call of the draft models costs and yields, so that a tree can tell whether another is worth making.

    With a `block_size` above 1, a round's first call guesses that many positions, and the later ones cost little.
    """

    def __init__(self, block_size: int = 1) -> None:
        self.pays = True
        self.prefill_token_s = 0.0
        self._block_size = block_size
        self._call_s = self._block_row_s = 0.0
        self._is_within_block = False
        self._coverage = _USUAL_CALL.coverage
        self._num_outcomes = 6  # The usual coverage counts as this many.
        self._last_call_s = 0.0
        self._probe_was_right = False

    def first_call(self, tokens_per_s: float | None, num_requests: int) -> DraftCall:
        """Return the expected gain and the cost of a round's first call, whose time these requests share."""
        self._is_within_block = False
        if tokens_per_s is None:
            return _USUAL_CALL
        num_useful_depths = sum(self._coverage**depth for depth in range(self._block_size))
        call = DraftCall(self._coverage, self._call_s * tokens_per_s / num_requests / num_useful_depths)
        self.pays = call.coverage > call.cost
        return call

    def next_call(self, tokens_per_s: float | None, num_requests: int) -> DraftCall:
        if tokens_per_s is None or self._block_size == 1:
            return self.first_call(tokens_per_s, num_requests)
        self._is_within_block = True
        return DraftCall(self._coverage, self._block_row_s * tokens_per_s / num_requests)

    def probe(self, num_uncomputed: int) -> DraftCall | None:
        """Return a call that no tree refuses, if it is time to check whether calls have become worth making."""
        # Without calls there are no outcomes, so a low coverage must recover by itself.
        self._coverage += max(_USUAL_CALL.coverage - self._coverage, 0) / _FADING_ROUNDS
        cost_s = self._call_s + num_uncomputed * (self.prefill_token_s or self._call_s / 20)
        is_due = self._probe_was_right or (time.perf_counter() - self._last_call_s) * _PROBING_SHARE > cost_s
        return _FORCED_CALL if is_due else None

    def observe_call(self, started_s: float) -> None:
        self._last_call_s = time.perf_counter()
        if self._is_within_block:
            self._block_row_s = _updated(self._block_row_s, self._last_call_s - started_s)
        else:
            self._call_s = _updated(self._call_s, self._last_call_s - started_s)

    def observe_outcome(self, *, was_right: bool) -> None:
        """Note whether the target's token was among the first two candidates of a node."""
        self._num_outcomes = min(self._num_outcomes + 1, _MEMORY_TOKENS)
        self._coverage += (was_right - self._coverage) / self._num_outcomes
        self._probe_was_right = was_right and self._coverage < 0.5

    def explain(self) -> str:
        verdict = "" if self.pays else ", which does not pay, so it is only tried now and then"
        text = f"the draft model takes {self._call_s * 1e3:.3g} ms a call and guesses {self._coverage:.0%}{verdict}"
        return text if self._call_s else ""


def _updated(usual_s: float, elapsed_s: float) -> float:
    if elapsed_s < usual_s / 2 or not usual_s:  # Noise only ever adds time, so a fast call is believed.
        return elapsed_s
    return usual_s + (min(elapsed_s, 2 * usual_s) - usual_s) / 8
