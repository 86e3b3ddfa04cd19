"""The public `Drafter`, which proposes whole trees, and the adapter that makes a draft source of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from specrace.backends.base import Backend
from specrace.errors import SpecraceError
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView, TargetStep, centred_noise
from specrace.speculation.drafters.user_views import DraftRequest, TargetOutput, public_request
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Evidence, Feature, log_odds
from specrace.speculation.tree import TokenTree
from specrace.utils.checks import check_int, invalid_value


@dataclass(frozen=True)
class Budget:
    """The largest tree that a round can use. The engine drops guesses that are too deep, and then the latest added."""

    max_guesses: int
    max_depth: int


class Drafter(ABC):
    """Subclass this to supply guesses of your own. Only `propose` is required. One thread calls it at a time."""

    # `observe_target` gets these hidden states: i is the input of layer i, and -1 is the output of the final norm.
    target_layers: Sequence[int] = ()

    def start(self, request: DraftRequest) -> None:  # noqa: B027
        """A request begins, or begins again after it was preempted."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        """Return a tree for each request, rooted at its last token. The engine copies the trees and never changes them.

        Rounds without a draft may have passed since the last call.
        """

    def observe_target(self, request: DraftRequest, output: TargetOutput) -> None:  # noqa: B027
        """The target has made a forward pass, with or without guesses. The request has the tokens that it gave."""

    def commit(self, request: DraftRequest) -> None:  # noqa: B027
        """The tokens of the round that was just drafted have been added to the request."""

    def finish(self, request: DraftRequest) -> None:  # noqa: B027
        """A request has ended, failed, been abandoned or been preempted."""

    def clear_cache(self) -> None:  # noqa: B027
        """Forget what was kept from finished requests."""


# A guess is judged by the chance that the drafter gives it or, without one, by its place in the tree.
_IS_FIRST, _IS_LATER, _LOG_RANK = Feature(0.7, 0.7, 1), Feature(-0.7, -0.7, 1), Feature(-1, -1, 0.5)
_FOLLOWS_A_GUESS, _NOISE = Feature(0.3, 0.3, 0.7), Feature(0, 0, 0.3)
_HAS_CHANCE, _LOG_ODDS = Feature(0, 0, 1), Feature(1, 0.5, 0.3)


@dataclass
class _State:
    tree: TokenTree  # This is the latest proposal.


class UserDrafterSource(LookupSource):
    """Alone, its trees are verified in the shape that the user gave them. Among other sources, they are looked up."""

    features = _IS_FIRST, _IS_LATER, _LOG_RANK, _FOLLOWS_A_GUESS, _NOISE, _HAS_CHANCE, _LOG_ODDS

    def __init__(self, drafter: Drafter, target: Backend, *, branches: bool) -> None:
        self.name = type(drafter).__name__
        self.taps = _taps(drafter.target_layers, target.num_layers)
        self._drafter = drafter
        self._branches = branches
        self._vocabulary = range(target.vocab_size)
        self._acceptance = AcceptanceModel(self.features)  # This one serves it when it works alone.

    def max_reuse(self, prefix: None, num_shared: int) -> int:
        return 0 if self.taps else num_shared

    def open(self, request: RequestView, prefix: None) -> _State:
        self._drafter.start(public_request(request))
        return _State(TokenTree(request.tokens[-1]))

    def propose(self, states: Sequence[_State], requests: Sequence[RequestView], budgets: Sequence[Budget]) -> None:
        """Get the round's trees from the drafter, and keep them in the states."""
        proposed = self._drafter.propose(list(map(public_request, requests)), budgets)
        is_sound = isinstance(proposed, Sequence) and all(isinstance(tree, TokenTree) for tree in proposed)
        if not is_sound or len(proposed) != len(requests):
            raise SpecraceError("the drafter's propose() must return a list with one TokenTree per request")
        for state, request, budget, tree in zip(states, requests, budgets, proposed, strict=True):
            state.tree = self._within(budget, tree)
            state.tree.tokens[0] = request.tokens[-1]

    def whole_tree(self, state: _State, request: RequestView) -> TokenTree:
        """Return the proposal with the weights that the planner prunes by."""
        tree = state.tree
        tree._weights = [1.0] + [0.0] * (len(tree) - 1)
        for node, children in enumerate(tree.children):
            for token, chance in zip(*self._acceptance.rank(_evidence(request, tree, node)), strict=True):
                tree._weights[children[token]] = tree._weights[node] * chance
        return tree

    def learn(self, state: _State, step: TargetStep) -> None:
        """Note how a `whole_tree` fared."""
        drafted_for = step.request._replace(tokens=step.request.tokens[: step.start + 1])
        for node, token in state.tree._walk(step.request.tokens[step.start + 1 :]):
            self._acceptance.learn(_evidence(drafted_for, state.tree, node), token)

    def suggest(self, state: _State, node: DraftNode, evidence: Evidence) -> None:
        if (own_node := state.tree._find(node.tree.path(node.id))) is not None:
            for token, features in _evidence(node.request, state.tree, own_node).items():
                evidence.setdefault(token, []).extend(features)

    def origin(self, state: _State, node: DraftNode, token: int) -> str:
        return self.source_of(state, [*node.tree.path(node.id), token])

    def source_of(self, state: _State, path: Sequence[int]) -> str:
        return state.tree._sources.get(state.tree._find(path) or 0, self.name)

    def observe(self, state: _State, step: TargetStep) -> None:
        request, output = public_request(step.request), TargetOutput(step)
        try:
            self._drafter.observe_target(request, output)
        finally:
            output._live_step = None
        if step.was_drafted:
            self._drafter.commit(request)

    def close(self, state: _State, request: RequestView) -> None:
        self._drafter.finish(public_request(request))

    def clear(self) -> None:
        self._drafter.clear_cache()

    def _within(self, budget: Budget, tree: TokenTree) -> TokenTree:
        nodes = [node for node in range(1, len(tree)) if tree.depths[node] <= budget.max_depth]
        if not self._branches:
            nodes = [node for node in nodes if node == min(tree.children[tree.parents[node]].values())]
        return tree._subtree([node for node in nodes if tree.tokens[node] in self._vocabulary][: budget.max_guesses])


def _taps(layers: object, num_layers: int) -> list[int]:
    if not isinstance(layers, Sequence):
        raise invalid_value("the drafter's target_layers", layers, "a list of layers, such as [-1]")
    name = "a layer in the drafter's target_layers"
    return [check_int(name, layer, -num_layers - 1, num_layers) % (num_layers + 1) for layer in layers]


def _evidence(request: RequestView, tree: TokenTree, node: int) -> Evidence:
    children, evidence = tree.children[node], Evidence()
    stated = {token: tree._chances[child] for token, child in children.items() if child in tree._chances}
    scores = dict(zip(stated, log_odds(list(stated.values())), strict=True))
    for rank, token in enumerate(children):
        if token in scores:
            evidence[token] = [(_HAS_CHANCE, 1), (_LOG_ODDS, scores[token])]
        else:
            place = _IS_LATER if rank else _IS_FIRST
            evidence[token] = [(place, 1), (_LOG_RANK, rank.bit_length() // 2), (_FOLLOWS_A_GUESS, node > 0)]
    for token, luck in centred_noise(request, tree.depths[node], list(children)).items():
        evidence[token].append((_NOISE, luck))
    return evidence
