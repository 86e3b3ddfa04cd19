"""95% confidence intervals. The tokens of one text are far from independent, so the unit of sampling is the text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Totals = NDArray[np.float64]
ENOUGH_TEXTS = 5


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float | None  # Half the interval's width, or None where the sample cannot give one.

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, None if self.margin is None else self.margin * factor)

    def within(self, lowest: float, highest: float = math.inf) -> "Estimate":
        """An interval that reaches beyond what is possible shows that the sample is too small for one, so drop it."""
        value = min(max(self.value, lowest), highest)
        fits = self.margin is not None and self.margin <= min(value - lowest, highest - value) + 1e-9
        return Estimate(value, self.margin if fits else None)

    def shown(self, digits: int = 2) -> str:
        if not math.isfinite(self.value):
            return "infinite"
        return f"{self.value:.{digits}f}" + ("" if self.margin is None else f" ± {self.margin:.{digits}f}")


def jackknife(totals_by_text: ArrayLike, statistic: Callable[[Totals], float], *, debias: bool = False) -> Estimate:
    """Estimate a statistic of the texts' summed totals, with a margin from leaving out one text at a time.

    `debias` also removes its bias. An entropy needs that, because a sample always misses some rare outcomes.
    """
    rows = np.asarray(totals_by_text, np.float64)
    whole = rows.sum(axis=0)
    value = float(statistic(whole))
    if len(rows) < 2 or not math.isfinite(value):
        return Estimate(value, None)
    others = [statistic(whole - row) for row in rows]
    if debias:
        value += (len(rows) - 1) * (value - float(np.mean(others)))
    error = math.sqrt(np.var(others) * (len(rows) - 1))
    if error < 1e-12 and len(rows) < ENOUGH_TEXTS:  # A few texts may agree by chance.
        return Estimate(value, None)
    return Estimate(value, error * float(stats.t.ppf(0.975, len(rows) - 1)))


def ratio(amounts: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimate the ratio of two totals, given each text's part of both."""
    return jackknife(np.transpose([amounts, counts]), lambda totals: totals[0] / totals[1])
