"""A token's rank among the draft's candidates, were drafting to go on through the whole vocabulary.

Along a text that the target wrote, the ranks are all that decides how any fixed tree would have fared.
"""

from collections.abc import Sequence

import numpy as np

from specrace.analysis.replay import Step
from specrace.speculation.rules.rule import Weights
from specrace.speculation.trees.fixed import FixedShape, Ranks

MAX_RANK = 256
UNRANKED = MAX_RANK + 1  # later than that, or never


def race_rank(draft: Step, token: int) -> int:
    finishers, _ = draft.logits.gumbel_top_k(draft.row, draft.draw, MAX_RANK)
    return finishers.index(token) + 1 if token in finishers else UNRANKED


def rejection_rank(target: Weights, draft: Weights, token: int, random: np.random.Generator) -> int:
    """A draw of the guess at which rejection would have given this token, given that it did give it.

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
        if totals[-1] == 0:  # the two differ by rounding alone
            return rank
        draft = draft.copy()
        draft[np.searchsorted(totals, random.random() * totals[-1], side="right")] = 0
        if not draft.any():
            break
        target = np.maximum(-excess, 0)
        target, draft = target / target.sum(), draft / draft.sum()
    return UNRANKED


def count_calls(ranks: Sequence[int], shape: FixedShape) -> int:
    """The target calls that it takes to write tokens of these ranks."""
    num_calls = 0
    node: Ranks = ()
    for rank in ranks:
        num_calls += not node
        node = (*node, rank) if rank <= shape.num_children[node] else ()
    return num_calls
