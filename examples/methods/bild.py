"""BiLD, the Big Little Decoder (Kim et al. 2023, arXiv 2302.07863): the small model writes, and the large one steps in.

The small model falls back on the large one where it is unsure. The large one also rolls back to the first token that it
finds too unlikely, and writes its own there. All other tokens stay, so the rule is lossy. A rule cannot stop the
drafting, so the guesses after a fallback are made and then dropped.

specrace generate "Why is the sky blue?" --rule examples/methods/bild.py:Bild --tree chain:10 --temperature 0
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from specrace import Node, Rule


class Bild(Rule):
    lossy = chains_only = True

    def __init__(self, fallback: float = 0.5, rollback: float = 3.0) -> None:
        """`fallback` is the small model's least top probability, and `rollback` the large one's most surprise."""
        self.fallback, self.rollback = fallback, rollback

    def verify(self, root: Node) -> Iterator[int]:
        node = root
        while node.guesses and self.keeps(node, guess := node.guesses[0]) and (child := node.child(guess)):
            yield guess
            node = child
        yield node.choose(node.target)

    def keeps(self, node: Node, guess: int) -> bool:
        small = node.draft_logits  # Lookup has none, and counts as sure.
        is_sure = small is None or np.exp(log_softmax(small).max()) >= self.fallback
        return bool(is_sure and -log_softmax(node.target_logits)[guess] <= self.rollback)


def log_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))
