"""Speculative contrastive decoding (Yuan et al. 2023, arXiv 2311.08981): the draft is also the amateur to differ from.

Among the tokens that the target finds plausible, it favours those that the target likes more than the draft does. It
then applies Chen et al.'s rule to that distribution. So it is exact for contrastive decoding, and lossy for the target.

specrace generate "Why is the sky blue?" --rule examples/methods/contrastive.py:Contrastive --tree chain:3
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from specrace import Node, Rule, SpecraceError


class Contrastive(Rule):
    lossy = chains_only = True

    def __init__(self, alpha: float = 0.1, beta: float = 0.5) -> None:
        """A plausible token has `alpha` times the likeliest one's probability. `beta` is the contrast's strength."""
        self.alpha, self.beta = alpha, beta

    def verify(self, root: Node) -> Iterator[int]:
        node: Node | None = root
        while node is not None:
            token = self.next_token(node)
            yield token
            node = node.child(token)

    def next_token(self, node: Node) -> int:
        wanted = self.contrast(node)
        if node.guesses:
            guess, draft = node.guesses[0], node.draft(0)
            if node.flip(wanted[guess] / draft[guess]):
                return guess
            rest = np.maximum(wanted - draft, 0)
            wanted = rest if rest.any() else wanted
        return node.choose(wanted)

    def contrast(self, node: Node) -> NDArray[np.float64]:
        expert, amateur = node.target_logits, node.draft_logits
        if amateur is None:
            raise SpecraceError("contrastive decoding needs a small language model as the draft; name one in --draft")
        amateur = np.maximum(amateur, amateur.max() - 100)  # A token that the draft lacks must not score infinity.
        is_plausible = expert >= expert.max() + np.log(self.alpha)
        # The other tokens get a finite score, in case a grammar allows no plausible one.
        return node.probabilities(np.where(is_plausible, (1 + self.beta) * expert - self.beta * amateur, expert - 1e4))
