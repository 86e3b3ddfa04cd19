"""What a call of the draft models costs and yields, so that a tree can tell whether another is worth making."""

import time

from specrace.speculation.trees.builder import DraftCall

_USUAL_CALL = DraftCall(coverage=0.75, cost=0.1)  # This is for shapes that ignore the clock.
_IRRESISTIBLE_CALL = DraftCall(coverage=100, cost=0)
_PROBING_SHARE = 0.01  # While the draft models do not pay, trying them again takes this share of the time.
_MEMORY_TOKENS, _FADING_ROUNDS = 30, 200


class DraftCosts:
    """With a `block_size` above 1, a round's first call guesses that many positions, and the later ones cost little."""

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
        # Without calls there are no outcomes, so a run of bad luck must fade by itself.
        self._coverage += max(_USUAL_CALL.coverage - self._coverage, 0) / _FADING_ROUNDS
        cost_s = self._call_s + num_uncomputed * (self.prefill_token_s or self._call_s / 20)
        is_due = self._probe_was_right or (time.perf_counter() - self._last_call_s) * _PROBING_SHARE > cost_s
        return _IRRESISTIBLE_CALL if is_due else None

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
