"""How far a draft's distribution is from the target's, and what that allows a single guess. Logarithms are base 2."""

import numpy as np

from specrace.speculation.rules.rule import Weights


def entropy(distribution: Weights) -> float:
    possible = distribution[distribution > 0]
    return abs(float(possible @ np.log2(possible)))


def kl_divergence(target: Weights, draft: Weights) -> float:
    """Infinite if the target allows a token that the draft does not."""
    possible = target > 0
    with np.errstate(divide="ignore"):
        return float(target[possible] @ np.log2(target[possible] / draft[possible]))


def total_variation(target: Weights, draft: Weights) -> float:
    """One minus this is rejection's acceptance, and the most that any rule can reach."""
    return float(abs(target - draft).sum() / 2)


def harmonic_mean_bound(target: Weights, draft: Weights) -> float:
    """D_HM, below which a race's acceptance cannot fall (Kobus & Gündüz 2025, Lemma 3.1)."""
    either = target + draft
    return float((target * draft)[either > 0] @ (1 / either[either > 0]))


def race_acceptance(target: Weights, draft: Weights) -> float:
    """The exact chance that both races have the same winner.

    Token i wins both with probability 1 / sum over j of max(target[j] / target[i], draft[j] / draft[i]). Sorting by
    target / draft puts all j for which the first is the larger after i, so running sums give every term.
    """
    shared = (target > 0) & (draft > 0)
    target_alone, draft_alone = target[~shared].sum(), draft[~shared].sum()
    order = np.argsort(target[shared] / draft[shared])
    target, draft = target[shared][order], draft[shared][order]
    target_after = target_alone + np.cumsum(target[::-1])[::-1] - target
    draft_through = draft_alone + np.cumsum(draft)
    return float((target / (target_after + target / draft * draft_through)).sum())
