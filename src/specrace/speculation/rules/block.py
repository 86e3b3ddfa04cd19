"""Block verification (Sun et al. 2024): a chain is judged as a whole, not token by token.

Rejection stops at the first guess that fails. Here a prefix carries a weight, its chance of being kept, and a later
guess that the target likes can make up for an earlier one that it did not. Each prefix gets a coin, and the longest
that wins is kept. On average that is at least as many guesses as rejection keeps.
"""

import numpy as np

from specrace.speculation.rules.rule import Node, Rule, total


class Block(Rule):
    chains_only = True

    def verify(self, root: Node) -> list[int]:
        node, path, weight = root, list[int](), 1.0
        longest = 0, root.target  # This is the longest winning prefix's length, and the next token's weights.
        while node.guesses:
            token, draft = node.guesses[0], node.draft(0)
            rest = np.maximum(weight * node.target - draft, 0)
            if (mass := total(rest)) > 0 and node.flip(mass / (mass + (1 - weight))):
                longest = len(path), rest
            weight = min(1.0, weight * node.target[token] / draft[token])
            child = node.child(token)
            if weight == 0 or child is None:  # No longer prefix can win, so its rows must not be used.
                break
            node, path = child, [*path, token]
        else:
            if node.flip(weight):
                longest = len(path), node.target
        length, weights = longest
        return [*path[:length], root.choose(weights)]
