"""Lookahead decoding (Fu et al. 2024, arXiv 2402.02057): the target drafts for itself, by Jacobi iteration.

Each call carries a window of rough guesses for the coming positions, and the target's outputs improve them. The last
few iterations of a column spell an n-gram, which goes into a pool. Pooled n-grams that start with the text's last token
are the real guesses. The paper's attention mask is a tree: the window's oldest row is a chain, and the rest of each
column hangs from its token in that row. The text stays the same.

specrace generate "Why is the sky blue?" --draft examples/methods/lookahead.py:Lookahead --tree dynamic:55
specrace generate "Why is the sky blue?" --draft examples/methods/lookahead.py:SmallLookahead --tree dynamic:11

The tree must have room for (width + pool_size) * (ngram - 1) - 1 guesses. With `auto`, the window would be pruned.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from specrace import Budget, Drafter, DraftRequest, TargetOutput, TokenTree


@dataclass
class Window:
    columns: list[list[int]]  # Each holds its last ngram - 1 iterations, the oldest first.
    pool: dict[int, list[list[int]]] = field(default_factory=dict)  # This maps a token to what may follow it.

    def paths(self) -> list[list[int]]:
        """Return the way from the root to the end of each column. The root is the first column's oldest token."""
        oldest = [column[0] for column in self.columns]
        return [oldest[1 : index + 1] + column[1:] for index, column in enumerate(self.columns)]


class Lookahead(Drafter):
    width, ngram, pool_size = 7, 5, 7  # The paper calls these W, N and G.

    def __init__(self) -> None:
        self.windows: dict[int, Window] = {}

    def start(self, request: DraftRequest) -> None:
        filler = itertools.cycle(reversed(request.tokens))  # Jacobi iteration may start from anything.
        self.windows[request.id] = Window([list(itertools.islice(filler, self.ngram - 1)) for _ in range(self.width)])

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> list[TokenTree]:
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            window = self.windows[request.id]
            window.columns[0][0] = request.tokens[-1]
            for rest in window.pool.get(request.tokens[-1], []):
                tree.add_chain(rest, source="pool")
            for path in window.paths():
                tree.add_chain(path, source="window")
        return trees

    def observe_target(self, request: DraftRequest, output: TargetOutput) -> None:
        window = self.windows[request.id]
        for column, path in zip(window.columns, window.paths(), strict=True):
            node = find(output.tree, path)
            if node is not None and (logits := output.logits(node)) is not None:
                first, *rest = *column, int(logits.argmax())
                others = [each for each in window.pool.get(first, []) if each != rest]
                window.pool[first] = [rest, *others][: self.pool_size]
                column[:] = rest

    def finish(self, request: DraftRequest) -> None:
        del self.windows[request.id]


class SmallLookahead(Lookahead):
    """A CPU pays for every row, so this window has 12 in place of 56."""

    width, ngram, pool_size = 3, 3, 3


def find(tree: TokenTree, path: Sequence[int]) -> int | None:
    node: int | None = 0
    for token in path:
        node = None if node is None else tree.children[node].get(token)
    return node
