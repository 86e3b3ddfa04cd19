"""What the acceptance distribution R allows any fixed tree of k guesses, if ranks are independent.

A round reads ranks until their string leaves the tree, so a tree is a Tunstall parser and a round is one of its words.
A word's entropy is its mean length times H[R], and cannot exceed the log of the number of words. docs/papers.md says
which of these forms is Kobus & Gündüz's. A bound is infinite where ranks are certain.
"""

import math

import numpy as np

from specrace.analysis.analyze.distances import entropy
from specrace.speculation.rules.rule import Weights


def rank_entropy(acceptance: Weights) -> float:
    """H[R], with all ranks past those in `acceptance` taken as one."""
    return entropy(np.append(acceptance, max(1 - acceptance.sum(), 0)))


def tunstall_bound(size: int, acceptance: Weights) -> float:
    """Merging the ranks above m leaves at most m (k + 1) + 1 words. Every m gives a bound, so take the least."""
    return min(
        _per_bit(math.log2(num_ranks * (size + 1) + 1), acceptance[:num_ranks])
        for num_ranks in range(1, len(acceptance) + 1)
    )


def vocabulary_bound(size: int, acceptance: Weights, vocab_size: int) -> float:
    """The paper's form, which is looser."""
    return _per_bit(math.log2(vocab_size * (size + 1)), acceptance)


def asymptote(size: int, acceptance: Weights) -> float:
    """The optimal tree's tokens per call grow like this: doubling k buys 1 / H[R] tokens."""
    return _per_bit(math.log2(size + 1), acceptance)


def entropy_bound(kl_bits: float) -> float:
    """The most that a race's H[R] can be."""
    return kl_bits + math.log2(kl_bits + 2) + 2


def _per_bit(bits: float, acceptance: Weights) -> float:
    rank_bits = rank_entropy(acceptance)
    return bits / rank_bits if rank_bits > 1e-9 else math.inf
