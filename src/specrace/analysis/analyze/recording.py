"""What `analyze` measures at each token of the target's text.

A token's *rank* is its place among the draft's candidates, if drafting went on through the whole vocabulary. The ranks
along a text are all that decides how any fixed tree would have fared on it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specrace.analysis.analyze import channel, theory
from specrace.analysis.replay import Step
from specrace.speculation.rules.rule import Weights
from specrace.speculation.trees.fixed import FixedShape, Ranks

_DISTANCES = {
    "kl_bits": theory.kl_divergence,
    "total_variation": theory.total_variation,
    "harmonic_mean_bound": theory.harmonic_mean_bound,
    "race_formula": theory.race_acceptance,
}
MAX_RANK = 256
UNRANKED = MAX_RANK + 1  # UNRANKED stands for any later rank, and for a token that the draft never gives.


@dataclass
class RankedText:
    """One drafter's guesses along one text. The lists have an entry for each token but the first."""

    paths: list[Ranks]  # If a round began at this token, it and those after it had these ranks.
    nodes: list[tuple[int, ...]] | None  # If the drafter shapes its own trees, they were these of its guesses.

    @classmethod
    def of(cls, ranks: Sequence[int], max_depth: int) -> "RankedText":
        """A single draft model gives a token the same rank, however deep in a tree that token lies."""
        return cls([tuple(ranks[start : start + max_depth]) for start in range(len(ranks))], None)

    @property
    def ranks(self) -> list[int]:
        return [path[0] if path else UNRANKED for path in self.paths]

    def count_calls(self, shape: FixedShape) -> int:
        """A drafter that shapes its own trees takes only the shape's size, and keeps that many guesses."""
        num_calls = position = 0
        while position < len(self.paths):
            if self.nodes is not None:
                depth = sum(node <= shape.size for node in self.nodes[position])
            else:
                path, depth = self.paths[position], 0
                while depth < len(path) and path[depth] <= shape.num_children[path[:depth]]:
                    depth += 1
            num_calls, position = num_calls + 1, position + depth + 1
        return num_calls


@dataclass
class Recording:
    """One draft's figures along one text. The first token is left out, since it is never guessed."""

    ranks: dict[str, list[int]] = field(default_factory=lambda: {"race": [], "rejection": []})
    code_ranks: list[int] = field(default_factory=list)
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __len__(self) -> int:
        return len(self.code_ranks)

    def add(self, target: Weights, step: Step, token: int, random: np.random.Generator) -> None:
        draft, rank = step.probabilities(len(target)), race_rank(step, token)
        self.ranks["race"].append(rank)
        is_greedy = step.state.settings.greedy  # If so, both rules draft the best tokens in order.
        self.ranks["rejection"].append(rank if is_greedy else rejection_rank(target, draft, token, random))
        self.code_ranks.append(channel.code_rank(step, token, len(target)))
        either = (target > 0) | (draft > 0)
        for name, distance in _DISTANCES.items():
            self.sums[name] += distance(target[either], draft[either])
        self.sums["target_entropy_bits"] += theory.entropy(target)


def race_rank(draft: Step, token: int) -> int:
    ranking, _ = draft.logits.gumbel_top_k(draft.row, draft.state, MAX_RANK)
    return ranking.index(token) + 1 if token in ranking else UNRANKED


def rejection_rank(target: Weights, draft: Weights, token: int, random: np.random.Generator) -> int:
    """Sample the rank of the guess at which rejection would have emitted this token, given that it did emit it.

    At each stage the output follows the current residual, so the token comes from this stage's guess with probability
    min(1, draft / residual). If it does not, that guess was a rejected one, and those follow the draft's excess over
    the residual whatever the output is. So the text of any exact sampler can stand in for rejection's.
    """
    for rank in range(1, UNRANKED):
        if draft[token] == 0:
            break
        if random.random() * target[token] < draft[token]:
            return rank
        excess = draft - target
        totals = np.cumsum(np.maximum(excess, 0))
        if totals[-1] == 0:  # The two differ only by rounding.
            return rank
        draft = draft.copy()
        draft[np.searchsorted(totals, random.random() * totals[-1], side="right")] = 0
        if not draft.any():
            break
        target = np.maximum(-excess, 0)
        target, draft = target / target.sum(), draft / draft.sum()
    return UNRANKED
