"""Sampling from logits that lie in main memory.

NumPy does only additions, multiplications and divisions here, which round alike on every machine. Anything with an
exponential, a logarithm or a ranking goes to our own kernels.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.state import SamplingSettings, SamplingState

Row = NDArray[np.float32]
_NO_NOISE = np.empty(0, np.float32)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _needs_finite_logits(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except _native.NonFiniteLogits:
            raise NonFiniteLogitsError from None

    return checked


class HostLogits:
    """The `Logits` of the back-end contract, over an array of shape [row, token]."""

    def __init__(self, rows: NDArray[np.float32], kernels: _native.Sampler) -> None:
        self._rows = rows
        self._kernels = kernels

    def row(self, row: int) -> Row:
        logits: Row = self._rows[row]
        return logits

    def reindexed(self, sources: NDArray[np.intp]) -> "HostLogits":
        removed = np.full((len(self._rows), 1), -np.inf, np.float32)
        return HostLogits(np.hstack([self._rows, removed]).take(sources, axis=1), self._kernels)

    def from_row(self, row: int) -> "HostLogits":
        return HostLogits(self._rows[row:], self._kernels)

    def race(self, row: int, state: SamplingState) -> int:
        return self.gumbel_top_k(row, state, 1)[0][0]

    @_needs_finite_logits
    def gumbel_top_k(
        self, row: int, state: SamplingState, count: int, inverse_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        settings = state.settings
        # The race can apply min-p by itself, and that is all that most guesses need.
        only_min_p = settings.truncates and not (settings.top_k or settings.top_p < 1 or any(settings.rules.cutoffs))
        logits = self._processed(row, state, truncate=not only_min_p)
        noise = _NO_NOISE if settings.greedy else state.noise.gumbel(state.position, len(logits), self._kernels)
        return self._kernels.race(
            logits, noise, settings.scale, count, inverse_temperature, settings.min_p if only_min_p else 0
        )

    @_needs_finite_logits
    def probabilities(self, row: int, state: SamplingState) -> Row:
        result = np.zeros(self._rows.shape[1], np.float32)
        if state.settings.greedy:
            result[self.race(row, state)] = 1
        else:
            self._kernels.softmax(self._processed(row, state), state.settings.scale, result)
        return result

    @_needs_finite_logits
    def logprobs(self, row: int, token: int, num_top: int) -> list[tuple[int, float]]:
        logits = self.row(row)
        top = self._kernels.race(logits, _NO_NOISE, 1.0, min(num_top, len(logits)), 0.0)[0] if num_top else []
        total = self._kernels.log_sum_exp(logits)
        return [(listed, float(logits[listed]) - total) for listed in [token, *top]]

    @_needs_finite_logits
    def top_k(self, row: int, count: int) -> tuple[list[int], list[float]]:
        return self._kernels.race(self.row(row), _NO_NOISE, 1.0, count, 1.0)

    def _processed(self, row: int, state: SamplingState, *, truncate: bool = True) -> Row:
        settings, logits = state.settings, self.row(row)
        if settings.adjusts_logits:
            logits = _adjusted(logits, state)
        if (allowed := state.allowed(len(logits))) is not None:
            logits = _masked(logits, allowed)
        if not (truncate and settings.truncates):
            return logits
        if allowed is None and not settings.adjusts_logits:
            logits = logits.copy()
        return truncated(logits, settings, self._kernels)


@_needs_finite_logits
@np.errstate(all="ignore")
def truncated(logits: Row, settings: SamplingSettings, kernels: _native.Sampler) -> Row:
    """Return the logits with -inf for the tokens that any truncation removes. The argument may be overwritten."""

    def scaled() -> Row:
        result: Row = (logits - logits.max()) * np.float32(settings.scale)
        return result

    cutoffs = settings.rules.cutoffs
    if cutoffs.top_h:
        logits = _masked(logits, cutoffs.before_top_k(scaled()))
    kernels.truncate(logits, settings.scale, min(settings.top_k, len(logits)), settings.top_p, settings.min_p)
    return _masked(logits, cutoffs.after_min_p(scaled())) if any(cutoffs) else logits


def _masked(logits: Row, kept: NDArray[np.bool_]) -> Row:
    return np.where(kept, logits, np.float32(-np.inf))


@np.errstate(all="ignore")  # The kernels report any value that is not finite.
def _adjusted(logits: Row, state: SamplingState) -> Row:
    tokens, (bias, divisor, deduction, growth) = state.adjustments(len(logits))
    values, logits = logits[tokens] + bias, logits.copy()
    values = np.where(values > 0, values / divisor, values * divisor) - deduction
    logits[tokens] = np.where(np.isfinite(values), values + np.abs(values) * growth, values)
    return logits
