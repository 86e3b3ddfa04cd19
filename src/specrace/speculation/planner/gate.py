"""Decides whether drafting pays at all, from the tokens that it gains and the time that it takes.

Both are counted in plain rounds, and their difference is the gate's credit. Without credit, rounds are plain, and each
adds a small allowance. So drafting that does not pay costs little more than that allowance, and it is tried again
whenever the credit has recovered.
"""

from dataclasses import dataclass

_FIRST_CREDIT, _MAX_CREDIT, _ALLOWANCE = 3.0, 6.0, 0.012
MEMORY_ROUNDS = 40
_NOISE_MARGIN = 1.03  # A smaller gain than this cannot be told from noise.


@dataclass
class SpeculationGate:
    """There is one for each batch-size bucket, since what pays for one request may not pay for eight."""

    credit: float
    allowance: float
    gained: float = 6.0  # This and `spent` are decaying sums, per request.
    spent: float = 4.0
    was_closed: bool = True  # It counts as closed until drafting has been tried.
    is_winning: bool = False  # The last round clearly paid, so the fastest way back into credit is to go on.

    @classmethod
    def for_batch(cls, num_requests: int) -> "SpeculationGate":
        """The fuller a call already is, the less a guess can gain, and so the less is spent on finding out."""
        return cls(_FIRST_CREDIT / num_requests**1.5, _ALLOWANCE / num_requests**0.5)

    @property
    def is_open(self) -> bool:
        return self.credit > 0 or self.is_winning

    @property
    def speed_up(self) -> float:
        return max(self.gained / self.spent, 1.0)

    def observe_plain_round(self) -> None:
        if not self.is_open:
            self.credit, self.was_closed = self.credit + self.allowance, True

    def observe_drafted_round(self, gained: float, spent: float, spent_once: float, *, has_guesses: bool) -> None:
        """A round that found no guess worth a row is a plain call, so only its drafting counts against the credit."""
        margin = _NOISE_MARGIN if has_guesses else 1
        self.credit = min(self.credit + gained - spent * margin - spent_once, _MAX_CREDIT)
        self.was_closed, self.is_winning = False, gained > 1.1 * spent
        self.gained += gained - self.gained / MEMORY_ROUNDS
        self.spent += spent - self.spent / MEMORY_ROUNDS
