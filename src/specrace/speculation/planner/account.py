"""Whether to draft at all is a matter of credit.

Drafting earns the tokens that it gains over plain decoding, and pays for the time that it takes. In debt, rounds are
plain, and each brings a small allowance. Drafting that does not pay can therefore cost little more than that allowance,
and is tried again whenever the debt is cleared.
"""

from dataclasses import dataclass

_FIRST_CREDIT, _MAX_CREDIT, _ALLOWANCE = 3.0, 6.0, 0.012  # in plain rounds
MEMORY_ROUNDS = 40
_DOUBT = 1.03  # a gain smaller than this cannot be told from noise


@dataclass
class Account:
    """Drafting's books for batches of about one size, in plain rounds. What pays for one request may not for eight."""

    credit: float
    allowance: float
    earned: float = 6.0  # tokens per request, lately
    spent: float = 4.0
    was_in_debt: bool = True  # or has no record yet
    is_winning: bool = False  # the last round clearly paid, so a debt is best worked off by going on

    @classmethod
    def for_batch(cls, num_requests: int) -> "Account":
        """The fuller a call is already, the less a guess can gain, and so the less is staked on finding out."""
        return cls(_FIRST_CREDIT / num_requests**1.5, _ALLOWANCE / num_requests**0.5)

    @property
    def may_draft(self) -> bool:
        return self.credit > 0 or self.is_winning

    @property
    def speed_up(self) -> float:
        return max(self.earned / self.spent, 1.0)

    def rest(self) -> None:
        if not self.may_draft:
            self.credit, self.was_in_debt = self.credit + self.allowance, True

    def book(self, earned: float, spent: float, spent_once: float) -> None:
        self.credit = min(self.credit + earned - spent * _DOUBT - spent_once, _MAX_CREDIT)
        self.was_in_debt, self.is_winning = False, earned > 1.1 * spent
        self.earned += earned - self.earned / MEMORY_ROUNDS
        self.spent += spent - self.spent / MEMORY_ROUNDS
