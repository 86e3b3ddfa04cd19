"""The planner maximises expected tokens per second.

Each cost in seconds is multiplied by the current token rate, which makes it comparable with a gain in tokens. A guess
is verified when its chance of acceptance exceeds the cost of its row, and a draft call is made when its expected gain
exceeds its cost. Choosing so in every round gives the highest rate in the long run.

A `SpeculationGate` decides whether to draft at all. Its unit is the time of a plain round, so now and then one is made
just to be timed, and more often after a plain round was faster than predicted.
"""

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specrace.speculation.planner.costs import CallCosts, never_falling
from specrace.speculation.tree import DraftTree, Shape
from specrace.speculation.trees.dynamic import DynamicShape

_MAX_GUESSES = 63  # Beyond this many in a call, time grows in step with the rows on any CPU.
_PROBE_GUESSES, _PROBE_COST = 7, 0.25  # A probe is limited both in guesses and in its cost in tokens.
_MAX_CHECK_INTERVAL = 512
_FIRST_GAIN, _MAX_GAIN, _EXPLORATION_BUDGET = 3.0, 6.0, 0.012
_LEAST_TRIAL_COST = 1.5  # However small the measured gain is, a round's guesses may cost this much.
_CLEAR_WIN = 1.1
_MEMORY_ROUNDS = 40
_NOISE_MARGIN = 1.03  # A smaller gain than this cannot be told from noise.


class Round(NamedTuple):
    """What a step did for the requests that were decoding."""

    num_rows: int  # The trees' rows, without those of any prompts in the same call.
    num_tokens: int
    draft_s: float
    target_s: float  # The time of everything that is not drafting.


class Planner:
    """Plans the same shape for every round, whatever the rounds have cost."""

    def __init__(self, shape: Shape | None, reason: str) -> None:
        self._shape = shape
        self._reason = reason

    def may_draft(self, num_requests: int) -> bool:
        """Return whether it is worth getting the drafter ready for a batch of this size."""
        return True

    def plan(self, lengths: Sequence[int], num_prompt_rows: int, is_copying: Callable[[], bool]) -> Shape | None:
        """Return the shape for each request, given the lengths of their texts. None makes it a plain round.

        `is_copying` says whether lookup has a long match for some request.
        """
        return self._shape

    def prune(self, trees: Sequence[DraftTree]) -> Sequence[DraftTree]:
        """Return the parts of the drafted trees that are worth verifying."""
        return trees

    def observe(self, done: Round) -> None:
        """Learn from the round that was just planned."""

    def explain(self) -> str:
        """Return the reason for its current choice, in words for the user."""
        return self._reason


@dataclass
class SpeculationGate:
    """Decides whether drafting pays at all. Each batch-size bucket has a gate, as what pays for one may not for eight.

    The measured gain is the tokens that drafting has given less the time that it has taken, both counted in plain
    rounds. While the gain is not positive, rounds are plain, and each adds a small exploration budget to it. So
    drafting that does not pay is tried again now and then, and costs little more than that budget.

    Lookup gains the most where the text copies an earlier passage, and that is cheap to notice. The gain of such rounds
    is measured apart, so that losses on weaker guesses do not keep the gate closed through a long copy.
    """

    measured_gain: float
    exploration_budget: float
    gain_on_copies: float
    gained: float = 6.0  # `gained` and `spent` are decaying sums, per request.
    spent: float = 4.0
    was_closed: bool = True  # The gate counts as closed until drafting has been tried.
    is_winning: bool = False  # If the last round clearly paid, keep drafting although it lost earlier.

    @classmethod
    def for_batch(cls, num_requests: int) -> "SpeculationGate":
        """The fuller a call already is, the less a guess can gain, and so the less is spent on finding out."""
        gain = _FIRST_GAIN / num_requests**1.5
        return cls(gain, _EXPLORATION_BUDGET / num_requests**0.5, 2 * gain)

    @property
    def is_open(self) -> bool:
        return self.measured_gain > 0 or self.is_winning

    @property
    def max_trial_cost(self) -> float:
        """The next round's guesses may cost this much, so that one wrong tree cannot close the gate for long."""
        return math.inf if self.is_winning else max(self.measured_gain / 3, _LEAST_TRIAL_COST)

    @property
    def speed_up(self) -> float:
        return max(self.gained / self.spent, 1.0)

    def observe_plain_round(self) -> None:
        if not self.is_open:
            self.measured_gain, self.was_closed = self.measured_gain + self.exploration_budget, True
            self.gain_on_copies += self.exploration_budget * (self.gain_on_copies <= 0)

    def observe_copy(self, gained: float, spent: float) -> None:
        """Count a round that was drafted only because lookup had a long match."""
        self.gain_on_copies = min(self.gain_on_copies + gained - spent, _MAX_GAIN)
        self.is_winning = gained > _CLEAR_WIN * spent

    def observe_drafted_round(self, gained: float, spent: float, spent_once: float, *, has_guesses: bool) -> None:
        """A round that found no guess worth a row is a plain call, so only its drafting counts as a loss."""
        loss = spent * (_NOISE_MARGIN if has_guesses else 1) - gained
        if self.is_winning and self.speed_up > _CLEAR_WIN:
            # A winning streak's trees have no limit, and its gains are capped. So the wrong tree that ends it counts
            # only as a trial, or it would close the gate on a good drafter for hundreds of rounds.
            loss = min(loss, _LEAST_TRIAL_COST)
        self.measured_gain = min(self.measured_gain - loss - spent_once, _MAX_GAIN)
        self.was_closed, self.is_winning = False, gained > _CLEAR_WIN * spent
        self.gained += gained - self.gained / _MEMORY_ROUNDS
        self.spent += spent - self.spent / _MEMORY_ROUNDS


class MeasuringPlanner(Planner):
    """The choices depend on the clock, so this planner suits only drafter-invariant rules."""

    def __init__(self, costs: CallCosts | None = None, *, branches: bool = True) -> None:
        super().__init__(None, "the first round measures the target")
        self._branches = branches
        self._costs = costs or CallCosts()
        self._gates = dict[int, SpeculationGate]()
        self._gained = self._spent = 0.0  # Decaying sums over all batch sizes, for `explain`.
        self._last_draft_s = math.inf
        self._num_requests, self._num_prompt_rows, self._mean_length = 1, 0, 0.0
        self._plain_s = 0.0
        self._row_costs: list[float] = []  # The cost of each further row, in tokens.
        self._drafting = self._probing = self._only_for_copy = False
        self._rounds_to_check, self._check_interval = 0, 1  # The very first round times a plain call.
        # The batch sizes of the last rounds, each with its time if it was plain.
        self._recent: deque[tuple[int, float | None]] = deque(maxlen=12)

    def may_draft(self, num_requests: int) -> bool:
        return self._gate(num_requests).is_open

    def plan(self, lengths: Sequence[int], num_prompt_rows: int, is_copying: Callable[[], bool]) -> Shape | None:
        count = self._num_requests = len(lengths)
        self._num_prompt_rows, self._mean_length = num_prompt_rows, sum(lengths) / count
        gate = self._gate(count)
        self._only_for_copy = not gate.is_open and gate.gain_on_copies > 0 and is_copying()
        self._probing = gate.was_closed and not self._only_for_copy
        self._drafting = self._rounds_to_check > 0 and (gate.is_open or self._only_for_copy)
        if not self._drafting:
            return None
        self._plain_s = self._costs.call_s(count, count, self._mean_length)
        tokens_per_s = gate.speed_up * count / self._plain_s
        # Calls grow gradually, because one far larger than any so far might be very slow.
        most_rows = max(self._costs.most_rows, count)
        max_guesses = min(max(_MAX_GUESSES, 4 * count), max(most_rows + 2, 2 * (most_rows - count)))
        row_costs_s = self._costs.row_costs_s(count + num_prompt_rows, max_guesses, self._mean_length)
        max_cost_s = gate.max_trial_cost * self._plain_s
        del row_costs_s[max(1, bisect.bisect(list(itertools.accumulate(row_costs_s)), max_cost_s)) :]
        self._row_costs = [cost_s * tokens_per_s for cost_s in row_costs_s]
        # Each request may grow twice its even share of the rows. `prune` then lets them compete.
        return DynamicShape(never_falling(self._row_costs)[:: (count + 1) // 2], tokens_per_s, self._branches)

    def prune(self, trees: Sequence[DraftTree]) -> Sequence[DraftTree]:
        guesses = [(-tree.weights[n], index, n) for index, tree in enumerate(trees) for n in range(1, len(tree))]
        guesses.sort()
        # Where the first rows cost the most, as with experts, a guess may pay only together with later ones.
        gains = [-minus_weight - cost for (minus_weight, *_), cost in zip(guesses, self._row_costs, strict=False)]
        totals = [0.0, *itertools.accumulate(gains)]
        count = totals.index(max(totals))
        if self._probing:  # After the gate was closed, the estimates are stale, so a few cheap guesses are tried.
            costs = list(itertools.accumulate(self._row_costs[:_PROBE_GUESSES]))
            count = max(count, bisect.bisect(costs, _PROBE_COST))
        kept: list[list[int]] = [[] for _ in trees]
        for _, index, node in guesses[:count]:
            kept[index].append(node)
        return [tree.subtree(sorted(nodes)) for tree, nodes in zip(trees, kept, strict=True)]

    def observe(self, done: Round) -> None:
        count, gate = self._num_requests, self._gate(self._num_requests)
        num_rows = done.num_rows + self._num_prompt_rows
        self._recent.append((count, done.target_s if num_rows == count else None))
        self._rounds_to_check -= gate.speed_up < 2  # No error in the curve could explain a larger gain.
        if done.num_rows == count:
            is_as_expected = done.target_s > 0.8 * self._costs.call_s(count, num_rows, self._mean_length)
            self._check_interval = min(8 * self._check_interval, _MAX_CHECK_INTERVAL) if is_as_expected else 2
            self._rounds_to_check = self._check_interval
        self._costs.observe(count, num_rows, self._mean_length, done.target_s)
        if not self._drafting:
            gate.observe_plain_round()
            return
        gained, (spent, spent_once) = done.num_tokens / count, self._spent_on(done)
        if self._only_for_copy:
            gate.observe_copy(gained, spent)
        else:
            gate.observe_drafted_round(gained, spent, spent_once, has_guesses=done.num_rows > count)
        self._gained += gained - self._gained / _MEMORY_ROUNDS
        self._spent += spent - self._spent / _MEMORY_ROUNDS

    def explain(self) -> str:
        if not self._spent:
            return super().explain()
        if not self.may_draft(self._num_requests):
            return "drafts cost more time than they saved, so it decodes plainly and tries them now and then"
        wide_s = self._costs.call_s(self._num_requests, self._num_requests + 11, self._mean_length)
        return (
            f"a target call takes {self._plain_s * 1e3:.3g} ms, and {wide_s * 1e3:.3g} ms with 11 guesses; "
            f"drafting has lately given {self._gained / self._spent:.1f} times the speed"
        )

    def _gate(self, num_requests: int) -> SpeculationGate:
        return self._gates.setdefault(num_requests.bit_length(), SpeculationGate.for_batch(num_requests))

    def _spent_on(self, done: Round) -> tuple[float, float]:
        """Return the round's recurring cost and the draft models' one-off catch-up, both in plain rounds.

        The clock's readings are capped, so that one stall cannot close the gate.
        """
        count = self._num_requests
        plain_s, target_s = (self._costs.call_s(count, rows, self._mean_length) for rows in (count, done.num_rows))
        timed_s = [time_s for size, time_s in self._recent if size == count and time_s]
        if self._num_prompt_rows:
            # The prompts needed their prefill anyway, so drafting is charged only for the time that its rows added.
            without_s, with_s = (
                self._costs.call_s(count, rows + self._num_prompt_rows, self._mean_length)
                for rows in (count, done.num_rows)
            )
            target_s = plain_s + with_s - without_s
        # Where drafting barely pays, the smooth curve of costs is too coarse. Plain calls are common there.
        elif done.num_rows > count and timed_s:
            plain_s, target_s = min(statistics.median(timed_s), 1.1 * plain_s), min(done.target_s, 1.3 * target_s)
        draft_s = self._last_draft_s = min(done.draft_s, 3 * self._last_draft_s + 0.02 * plain_s)
        catching_up_s = min(done.draft_s - draft_s, 3 * plain_s) if self._probing or count > 1 else 0
        return (draft_s + target_s) / plain_s, catching_up_s / plain_s
