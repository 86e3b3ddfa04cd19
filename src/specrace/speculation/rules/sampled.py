"""Runs a `Rule` in the loop: samples its guesses from the draft model, and checks that its output fits the tree."""

from collections.abc import Iterable, Iterator

from specrace.backends.base import Logits
from specrace.errors import SpecraceError
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.rule import Node, Rule
from specrace.speculation.rules.verifier import Candidates
from specrace.speculation.tree import TokenTree
from specrace.utils.checks import check_int, invalid_value


class SampledVerifier:
    keeps_text = False

    def __init__(self, rule: Rule, name: str) -> None:
        self.name = name
        self.chains_only = rule.chains_only
        self.with_replacement = rule.with_replacement
        self._rule = rule

    def candidates(
        self, draft: Logits, row: int, draw: SamplingState, node: int, count: int, *, scored: bool
    ) -> Candidates:
        if draw.sampling.greedy:
            return Candidates(*draft.gumbel_top_k(row, draw, count))
        weights, noise = draft.probabilities(row, draw), draw.noise.stream("draft", draw.round_position, node)
        if self.with_replacement:
            return Candidates([noise.choose(weights, "guess", index) for index in range(count)], [], weights)
        # The order of finishing in a race of their own is a sample without replacement. A race knows no underflow, so
        # it also ranks tokens whose probability has rounded to zero.
        finishers, _ = draft.gumbel_top_k(row, draw._replace(noise=noise), count)
        return Candidates([token for token in finishers if weights[token]], [], weights)

    def verify(self, tree: TokenTree, target: Logits, draw: SamplingState) -> Iterator[tuple[int, int]]:
        tokens = self._rule.verify(Node(tree, 0, target, draw, with_replacement=self.with_replacement))
        if not isinstance(tokens, Iterable):
            raise invalid_value(f"the result of rule {self.name}", tokens, "a list or a generator of tokens")
        node: int | None = 0
        for given in tokens:
            if node is None:
                raise SpecraceError(f"rule {self.name} went on after a token that was not guessed; it must stop there")
            token = check_int(f"a token from rule {self.name}", given, 0, len(target.row(0)) - 1)
            yield node, token
            node = tree.children[node].get(token)
        if node == 0:
            raise SpecraceError(f"rule {self.name} gave no token; every round must give at least one")
