"""Speculative sampling (Chen et al. 2023, Algorithm 2), and its form for several guesses per node.

A guess is kept with probability min(1, target / draft). If it is not, the target gives way to its residual, the part
that the draft does not cover, and the next sibling is judged against that. With no sibling left, the output is drawn
from the residual. Kobus & Gündüz call this GSD.
"""

from collections.abc import Iterator

from specrace.speculation.rules.rule import Node, Rule, residual


class Rejection(Rule):
    def verify(self, root: Node) -> Iterator[int]:
        node: Node | None = root
        while node is not None:
            token = self.next_token(node)
            yield token
            node = node.child(token)

    def next_token(self, node: Node) -> int:
        target = node.target
        for index, token in enumerate(node.guesses):
            draft = node.draft(index)
            if node.flip(target[token] / draft[token]):
                return token
            target = residual(target, draft)
        return node.choose(target)
