"""SpecDec's relaxed acceptance (Xia et al. 2022, arXiv 2203.16487): a guess need only be nearly the target's best.

It is kept if it is among the target's top few tokens, and its log-probability is close to the best one's. So the rule
is lossy. The paper drafts with a model that fills a whole block at once, and here any drafter will do.

specrace generate "Why is the sky blue?" --rule examples/methods/specdec.py:Relaxed --tree chain:5 --temperature 0
"""

from collections.abc import Iterator

import numpy as np

from specrace import Node, Rule


class Relaxed(Rule):
    lossy = chains_only = True

    def __init__(self, top: int = 3, gap: float = 1.0) -> None:
        """The paper calls these beta and tau."""
        self.top, self.gap = top, gap

    def verify(self, root: Node) -> Iterator[int]:
        node = root
        while node.guesses and self.keeps(node, guess := node.guesses[0]) and (child := node.child(guess)):
            yield guess
            node = child
        yield node.choose(node.target)

    def keeps(self, node: Node, guess: int) -> bool:
        logits = node.target_logits  # Logits differ by as much as log-probabilities do.
        return bool(np.count_nonzero(logits > logits[guess]) < self.top and logits.max() - logits[guess] <= self.gap)
