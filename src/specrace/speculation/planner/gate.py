"""Decides whether drafting pays at all, from the tokens that it gains and the time that it takes.

Both are counted in plain rounds, and their difference is the gate's credit. Without credit, rounds are plain, and each
adds a small allowance. So drafting that does not pay costs little more than that allowance, and it is tried again
whenever the credit has recovered.

Lookup gains the most where the text copies an earlier passage, and that is cheap to notice. Such rounds have a credit
of their own to fall back on, so that losses on weaker guesses do not keep the gate closed through a long copy.
"""

import math
from dataclasses import dataclass

_FIRST_CREDIT, _MAX_CREDIT, _ALLOWANCE = 3.0, 6.0, 0.012
_LEAST_STAKE = 1.5
_CLEAR_WIN = 1.1
MEMORY_ROUNDS = 40
_NOISE_MARGIN = 1.03  # A smaller gain than this cannot be told from noise.


@dataclass
class SpeculationGate:
    """There is one for each batch-size bucket, since what pays for one request may not pay for eight."""

    credit: float
    allowance: float
    copy_credit: float
    gained: float = 6.0  # This and `spent` are decaying sums, per request.
    spent: float = 4.0
    was_closed: bool = True  # It counts as closed until drafting has been tried.
    is_winning: bool = False  # The last round clearly paid, so the fastest way back into credit is to go on.

    @classmethod
    def for_batch(cls, num_requests: int) -> "SpeculationGate":
        """The fuller a call already is, the less a guess can gain, and so the less is spent on finding out."""
        credit = _FIRST_CREDIT / num_requests**1.5
        return cls(credit, _ALLOWANCE / num_requests**0.5, 2 * credit)

    @property
    def is_open(self) -> bool:
        return self.credit > 0 or self.is_winning

    @property
    def stake(self) -> float:
        """The next round's guesses may cost this much, so that one wrong tree cannot close the gate for long."""
        return math.inf if self.is_winning else max(self.credit / 3, _LEAST_STAKE)

    @property
    def speed_up(self) -> float:
        return max(self.gained / self.spent, 1.0)

    def observe_plain_round(self) -> None:
        if not self.is_open:
            self.credit, self.was_closed = self.credit + self.allowance, True
            self.copy_credit += self.allowance * (self.copy_credit <= 0)

    def observe_copy(self, gained: float, spent: float) -> None:
        """Count a round that was drafted on the credit for copies."""
        self.copy_credit = min(self.copy_credit + gained - spent, _MAX_CREDIT)
        self.is_winning = gained > _CLEAR_WIN * spent

    def observe_drafted_round(self, gained: float, spent: float, spent_once: float, *, has_guesses: bool) -> None:
        """A round that found no guess worth a row is a plain call, so only its drafting counts against the credit."""
        margin = _NOISE_MARGIN if has_guesses else 1
        self.credit = min(self.credit + gained - spent * margin - spent_once, _MAX_CREDIT)
        self.was_closed, self.is_winning = False, gained > _CLEAR_WIN * spent
        self.gained += gained - self.gained / MEMORY_ROUNDS
        self.spent += spent - self.spent / MEMORY_ROUNDS
