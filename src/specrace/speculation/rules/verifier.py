"""A rule as the engine uses it: a way to draw candidates from a draft model, and the matching way to verify them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.errors import SpecraceError
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.rejection import Block, Rejection, SpecTr
from specrace.speculation.rules.rule import Node, Rule
from specrace.speculation.tree import DraftTree
from specrace.utils.checks import check_int, invalid_value

_RULES: dict[str, Rule] = {"rejection": Rejection(), "block": Block(), "spectr": SpecTr()}


class Candidates(NamedTuple):
    tokens: list[int]  # They may repeat if they were drawn with replacement.
    chances: list[float]  # Each token becomes the output with this chance. The list is empty unless it was asked for.
    distribution: NDArray[np.float32] | None = None  # They were sampled from this, if verification needs to know.


class Verifier(Protocol):
    name: str
    is_drafter_invariant: bool  # A seed gives one text whatever is drafted, so trees may be merged and pruned at will.
    chains_only: bool
    with_replacement: bool
    lossy: bool
    reads_draft_logits: bool  # If so, drafting keeps a copy of each row. On a GPU that is a transfer.

    def candidates(
        self, draft: Logits, row: int, state: SamplingState, node: int, count: int, *, with_chances: bool
    ) -> Candidates:
        """Return up to `count` children for a node, from the draft model's logits there."""

    def verify(self, tree: DraftTree, target: Logits, state: SamplingState) -> Iterator[tuple[int, int]]:
        """Yield each node on the accepted path with the token that follows it. Every token but the last is a child.

        `target` has a row for each node, and `state` is that of the root. The caller may stop early.
        """


class Race:
    """Exponential races (Kobus & Gündüz 2025; the Gumbel coupling of Daliri, Musco & Suresh 2024), the default rule.

    Every token has an exponential clock, and runs at the speed of its probability. The first to finish is a sample, by
    the Gumbel-max trick. The drafter runs the same race with its own probabilities, and guesses the first few to
    finish. The output is the target's winner whatever was guessed; a right guess only means that the next race's logits
    are there.
    """

    name = "race"
    is_drafter_invariant = True
    chains_only = with_replacement = lossy = reads_draft_logits = False

    def candidates(
        self, draft: Logits, row: int, state: SamplingState, node: int, count: int, *, with_chances: bool
    ) -> Candidates:
        if not with_chances:
            return Candidates(*draft.gumbel_top_k(row, state, count))
        # A wide lead in the draft's race is likely to survive in the target's, so the chances come from the scores.
        state = state._replace(settings=state.settings.for_drafting)
        return Candidates(*draft.gumbel_top_k(row, state, count, inverse_temperature=1))

    def verify(self, tree: DraftTree, target: Logits, state: SamplingState) -> Iterator[tuple[int, int]]:
        node: int | None = 0
        while node is not None:
            winner = self.winner(target, node, state)
            yield node, winner
            node, state = tree.children[node].get(winner), state.after([winner])

    def winner(self, target: Logits, row: int, state: SamplingState) -> int:
        return target.race(row, state)


class RuleVerifier:
    """Runs a `Rule`: it samples the guesses from the draft model, and checks that the rule's output fits the tree."""

    is_drafter_invariant = False

    def __init__(self, rule: Rule, name: str, *, reads_draft_logits: bool = False) -> None:
        self.name = name
        self.chains_only = rule.chains_only
        self.with_replacement = rule.with_replacement
        self.lossy = bool(rule.lossy)
        self.reads_draft_logits = reads_draft_logits
        self._rule = rule

    def candidates(
        self, draft: Logits, row: int, state: SamplingState, node: int, count: int, *, with_chances: bool
    ) -> Candidates:
        if state.settings.greedy:
            return Candidates(*draft.gumbel_top_k(row, state, count))
        weights, noise = draft.probabilities(row, state), state.noise.stream("draft", state.round_position, node)
        if self.with_replacement:
            return Candidates([noise.choose(weights, "guess", index) for index in range(count)], [], weights)
        # Gumbel top-k with fresh noise is a sample without replacement. It works on logits, so it also ranks tokens
        # whose probability has rounded to zero.
        tokens, _ = draft.gumbel_top_k(row, state._replace(noise=noise), count)
        return Candidates([token for token in tokens if weights[token]], [], weights)

    def verify(self, tree: DraftTree, target: Logits, state: SamplingState) -> Iterator[tuple[int, int]]:
        tokens = self._rule.verify(Node(tree, 0, target, state, with_replacement=self.with_replacement))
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


def verifier_for(rule: object) -> Verifier:
    if isinstance(rule, Race | RuleVerifier):  # Inside transformers' generate, a subclass applies the processors.
        return rule
    if isinstance(rule, Rule):
        return RuleVerifier(rule, type(rule).__name__, reads_draft_logits=True)
    if not isinstance(rule, str) or rule not in (Race.name, *_RULES):
        raise invalid_value("rule", rule, f"one of {Race.name}, {', '.join(_RULES)}, or an instance of Rule")
    return RuleVerifier(_RULES[rule], rule) if rule in _RULES else Race()
