"""A goodness-of-fit test for tokens that each come from a distribution of their own.

Lay a position's tokens along [0, 1] in some order, each as wide as its true probability, and pick a uniform point
within the token that was emitted. If sampling is exact, those points are independent and uniform, whatever the model
and the order. So the number of points below any cut is binomial, and the false-alarm rate needs no approximation.

A fault shows best in an order that puts the tokens it favours at one end. So each test is made for one fault, which
is that some share of the tokens come from a *rival* distribution, and orders the tokens to show it.
"""

from dataclasses import dataclass

import numpy as np

from specrace.speculation.rules.rule import Weights

POWER = 0.9
_TAILS = np.array([0.0005, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35])
_CUTS = np.array([*_TAILS, 0.5, *(1 - _TAILS[::-1])])


@dataclass(frozen=True)
class Fit:
    """The result of one test.

    A fault that took `detectable_share` of the tokens from the rival would fail it with 90% probability. That is None
    if no share would.
    """

    rival: str
    p_value: float
    detectable_share: float | None


class GoodnessOfFitTest:
    def __init__(self, rival: str, random: np.random.Generator) -> None:
        self._rival = rival
        self._random = random
        self._num_tokens = 0
        self._below = np.zeros(len(_CUTS), int)
        self._rival_below = np.zeros(len(_CUTS))  # These are the expected counts if the rival gave every token.

    def add(self, token: int, target: Weights, rival: Weights, keys: Weights) -> None:
        """Count a token. Tokens lie in ascending `keys`, which must not depend on `token` or on its noise."""
        possible = np.flatnonzero(target)
        order = possible[np.argsort(keys[possible])]
        edges = np.append(0, np.cumsum(target[order]))
        # A token that cannot occur fails the audit by itself. Here it lies at the very start.
        point = edges[np.argmax(order == token)] + self._random.random() * target[token]
        self._num_tokens += 1
        self._below += point < _CUTS
        self._rival_below += np.interp(_CUTS, edges, np.append(0, np.cumsum(rival[order])) + 1 - rival[order].sum())

    def result(self, false_alarm_rate: float) -> Fit:
        from scipy import stats  # It is optional, and `specrace.audit` must be importable without it.

        count, num_tests = self._num_tokens, 2 * len(_CUTS)
        tails = stats.binom.cdf(self._below, count, _CUTS), stats.binom.sf(self._below - 1, count, _CUTS)

        # This finds the power of the best single cut, which the whole test can only exceed.
        most_allowed = stats.binom.isf(false_alarm_rate / num_tests, count, _CUTS)
        shares = np.geomspace(1e-4, 1, 200)[:, None]
        rates = np.clip(_CUTS + shares * (self._rival_below / count - _CUTS), 0, 1)
        detectable = shares[stats.binom.sf(most_allowed, count, rates).max(axis=1) >= POWER, 0]
        p_value = min(1.0, float(np.min(tails)) * num_tests)
        return Fit(self._rival, p_value, float(detectable[0]) if len(detectable) else None)
