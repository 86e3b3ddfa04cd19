"""What a target call costs, learnt from the calls that are made anyway.

The time is a base, plus a cost per row that differs from one stretch of rows to the next, plus attention's reading and
arithmetic. It is linear in those unknowns, so a Kalman filter can track them. The base may drift quickly, as it does
when a neighbour takes memory bandwidth, without being mistaken for a cost of the rows that happened to be tried.
"""

import numpy as np
from numpy.typing import NDArray

_STARTS = np.array([1, 4, 8, 12, 16, 24, 32, 48])  # of the stretches
_LENGTHS = np.diff(_STARTS, append=10**6)
_NUM_STRETCHES = len(_STARTS)

# In units of the first call: [base, per row in each stretch, per 1000 cached positions, per 1000 scored pairs].
_PRIOR = np.array([1, 0.01, 0.015, 0.02, 0.03, 0.035, 0.04, 0.045, 0.05, 0.05, 0.003])
_PRIOR_SPREAD = np.array([0.5, *[0.05] * _NUM_STRETCHES, 0.05, 0.005])
_DRIFT_PER_CALL = np.array([0.03, *[0.0004] * _NUM_STRETCHES, 0.001, 0.00005])
_NEIGHBOUR_CORRELATION = 0.85
_TIMING_NOISE = 0.08
_LEAST_ROW_COST = 0.004


class CallCosts:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._unit_s = 0.0
        self._mean = _PRIOR.copy()
        correlation = np.eye(len(_PRIOR))
        stretches = np.arange(_NUM_STRETCHES)
        correlation[1:-2, 1:-2] = _NEIGHBOUR_CORRELATION ** abs(stretches[:, None] - stretches)
        self._covariance = correlation * np.outer(_PRIOR_SPREAD, _PRIOR_SPREAD)
        self._drift = correlation * np.outer(_DRIFT_PER_CALL, _DRIFT_PER_CALL)

    @property
    def measured(self) -> bool:
        return self._unit_s > 0

    def call_s(self, num_requests: int, num_rows: int, mean_length: float) -> float:
        features = _features(num_requests, num_rows, mean_length)
        return self._unit_s * max(float(features @ self._mean), 0.01)

    def observe(self, num_requests: int, num_rows: int, mean_length: float, elapsed_s: float) -> None:
        if elapsed_s < self.call_s(num_requests, 1, 0) / 3:
            self._forget()  # what was learnt came from a stall, or from a far busier machine
        features = _features(num_requests, num_rows, mean_length)
        expected = max(float(features @ self._mean), 0.01)
        if not self.measured:
            self._unit_s = max(elapsed_s, 1e-9) / expected
        self._covariance += self._drift * self._mean[0] ** 2
        shared = self._covariance @ features
        variance = float(features @ shared) + (_TIMING_NOISE * expected) ** 2
        surprise = min(elapsed_s / self._unit_s - expected, 2.5 * variance**0.5)  # a stall says little
        self._mean += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)

    def row_costs_s(self, first_row: int, num_rows: int, mean_length: float) -> list[float]:
        """What each further row adds to a call of `first_row` rows. The costs never fall.

        They lean to the cheap side where little is known, or a size that once seemed dear would never be tried again.
        """
        hopeful = self._mean[1:-2] - 0.5 * np.sqrt(self._covariance.diagonal()[1:-2])
        attention = self._mean[-1] * mean_length / 1000
        least = _LEAST_ROW_COST * max(self._mean[0], 0.01)
        lengths = _rows_by_stretch(first_row + num_rows) - _rows_by_stretch(first_row)
        costs = np.maximum(hopeful + attention, least) * self._unit_s
        return _rising(costs.tolist(), lengths.tolist())


def _rows_by_stretch(num_rows: int) -> NDArray[np.int_]:
    rows: NDArray[np.int_] = np.minimum(np.maximum(num_rows - _STARTS, 0), _LENGTHS)
    return rows


def _features(num_requests: int, num_rows: int, mean_length: float) -> NDArray[np.float64]:
    thousands = mean_length / 1000
    return np.array([1, *_rows_by_stretch(num_rows).tolist(), num_requests * thousands, num_rows * thousands])


def _rising(costs: list[float], lengths: list[int]) -> list[float]:
    """A cost per row. A cheap stretch lies behind a dear one, so the two are averaged."""
    runs: list[tuple[float, int]] = []
    for cost, length in zip(costs, lengths, strict=True):
        while length and runs and runs[-1][0] > cost:
            earlier_cost, earlier_length = runs.pop()
            cost = (cost * length + earlier_cost * earlier_length) / (length + earlier_length)
            length += earlier_length
        if length:
            runs.append((cost, length))
    return [cost for cost, length in runs for _ in range(length)]
