"""What a call of the draft models costs and yields, so that a tree can tell whether another is worth making."""

import time

from specrace.speculation.trees.builder import DraftCall

_USUAL_CALL = DraftCall(coverage=0.75, cost=0.1)  # This is for shapes that ignore the clock.
_IRRESISTIBLE_CALL = DraftCall(coverage=100, cost=0)
_PROBING_SHARE = 0.01  # While the draft models do not pay, trying them again takes this share of the time.
_MEMORY_TOKENS = 30


class DraftCosts:
    def __init__(self) -> None:
        self.pays = True
        self.prefill_token_s = 0.0
        self._call_s = 0.0
        self._coverage = _USUAL_CALL.coverage
        self._num_outcomes = 2
        self._last_call_s = 0.0
        self._probe_was_right = False

    def next_call(self, tokens_per_s: float | None, num_requests: int) -> DraftCall:
        """Return the expected gain and the cost of one more call, whose time these requests share."""
        if tokens_per_s is None:
            return _USUAL_CALL
        call = DraftCall(self._coverage, self._call_s * tokens_per_s / num_requests)
        self.pays = call.coverage > call.cost
        return call

    def probe(self, num_uncomputed: int) -> DraftCall | None:
        """Return a call that no tree refuses, if it is time to check whether calls have become worth making."""
        cost_s = self._call_s + num_uncomputed * (self.prefill_token_s or self._call_s / 20)
        is_due = self._probe_was_right or (time.perf_counter() - self._last_call_s) * _PROBING_SHARE > cost_s
        return _IRRESISTIBLE_CALL if is_due else None

    def observe_call(self, started_s: float) -> None:
        self._last_call_s = time.perf_counter()
        elapsed_s = self._last_call_s - started_s
        if elapsed_s < self._call_s / 2 or not self._call_s:  # Noise only ever adds time, so a fast call is believed.
            self._call_s = elapsed_s
        self._call_s += (min(elapsed_s, 2 * self._call_s) - self._call_s) / 8

    def observe_outcome(self, *, was_right: bool) -> None:
        """Note whether the target's token was among the first two candidates of a node."""
        self._num_outcomes = min(self._num_outcomes + 1, _MEMORY_TOKENS)
        self._coverage += (was_right - self._coverage) / self._num_outcomes
        self._probe_was_right = was_right and self._coverage < 0.5

    def explain(self) -> str:
        verdict = "" if self.pays else ", which does not pay, so it is only tried now and then"
        text = f"the draft model takes {self._call_s * 1e3:.3g} ms a call and guesses {self._coverage:.0%}{verdict}"
        return text if self._call_s else ""
