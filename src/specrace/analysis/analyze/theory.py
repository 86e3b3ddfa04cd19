"""The formulas behind `analyze`. Logarithms are base 2, and docs/papers.md says which forms are Kobus & Gündüz's.

The first functions say how far a draft's distribution is from the target's, and what that allows a single guess.

The others say what the acceptance distribution R allows any fixed tree of k guesses, if ranks are independent. A round
consumes ranks until their string leaves the tree, so a tree is a Tunstall parser and a round is one of its words. A
word's entropy is its mean length times H[R], and cannot exceed the log of the number of words. A bound is infinite
where ranks are certain.
"""

import math

import numpy as np
from scipy import special

from specrace.speculation.rules.rule import Weights


def entropy(distribution: Weights) -> float:
    return abs(float(special.entr(distribution).sum())) / math.log(2)


def kl_divergence(target: Weights, draft: Weights) -> float:
    """It is infinite if the target allows a token that the draft does not."""
    return float(special.rel_entr(target, draft).sum()) / math.log(2)


def total_variation(target: Weights, draft: Weights) -> float:
    """One minus this is rejection's acceptance, and the most that any rule can reach."""
    return float(abs(target - draft).sum() / 2)


def harmonic_mean_bound(target: Weights, draft: Weights) -> float:
    """Return D_HM, below which a race's acceptance cannot fall (Kobus & Gündüz 2025, Lemma 3.1)."""
    either = target + draft
    return float((target * draft)[either > 0] @ (1 / either[either > 0]))


def race_acceptance(target: Weights, draft: Weights) -> float:
    """Return the exact chance that both races have the same winner.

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


def rank_entropy(acceptance: Weights) -> float:
    """Return H[R], with all ranks past those in `acceptance` taken as one."""
    return entropy(np.append(acceptance, max(1 - acceptance.sum(), 0)))


def tunstall_bound(size: int, acceptance: Weights) -> float:
    """Merging the ranks above m leaves at most m (k + 1) + 1 words. Every m gives a bound, so take the least."""
    return min(
        _per_bit(math.log2(num_ranks * (size + 1) + 1), acceptance[:num_ranks])
        for num_ranks in range(1, len(acceptance) + 1)
    )


def vocabulary_bound(size: int, acceptance: Weights, vocab_size: int) -> float:
    """Return the paper's form of the Tunstall bound, which is looser."""
    return _per_bit(math.log2(vocab_size * (size + 1)), acceptance)


def asymptote(size: int, acceptance: Weights) -> float:
    """The optimal tree's tokens per call grow like this: doubling k buys 1 / H[R] tokens."""
    return _per_bit(math.log2(size + 1), acceptance)


def entropy_bound(kl_bits: float) -> float:
    """Return the most that a race's H[R] can be."""
    return kl_bits + math.log2(kl_bits + 2) + 2


def _per_bit(bits: float, acceptance: Weights) -> float:
    rank_bits = rank_entropy(acceptance)
    return bits / rank_bits if rank_bits > 1e-9 else math.inf
