"""The public `Drafter`, what it sees of requests and of the target, and the adapter that makes a draft source of it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specrace.backends.base import Backend
from specrace.errors import SpecraceError
from specrace.sampling.noise import Noise
from specrace.sampling.state import SamplingSettings
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView, TargetStep, centred_noise
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Evidence, Feature, log_odds
from specrace.speculation.rules.rule import checked_logits
from specrace.speculation.tree import TokenTree
from specrace.utils.checks import check_int, invalid_value


@dataclass(frozen=True)
class DraftRequest:
    """A snapshot of a request, which the engine makes for each call of a `Drafter`. It stays valid afterwards."""

    id: int  # It is the same throughout the request.
    tokens: tuple[int, ...]  # This is the prompt, and the output so far.
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # The user expects this output. It is often empty.

    def race(self, logits: ArrayLike, path: Sequence[int] = (), count: int = 1) -> dict[int, float]:
        """Run the race for the token after `tokens` and `path`, with the noise and settings that the target will use.

        Return up to `count` tokens in the order in which they finish, each with its chance of winning the target's
        race too. A grammar is not applied. Any thread may call this.
        """
        settings: SamplingSettings | None = vars(self).get("_settings")
        if settings is None:
            raise SpecraceError("this DraftRequest has no noise; call race() on one that the engine made")
        row = checked_logits(logits, "race()")
        count = min(check_int("count", count, 1), len(row.row(0)))
        state = settings.state_after(self.tokens[self.num_prompt_tokens :])
        state = state.after([check_int("a token of path", token, 0) for token in path])
        state = state._replace(noise=Noise(state.noise.key))  # The engine's thread owns the request's cache of noise.
        tokens, chances = row.gumbel_top_k(0, state, count, inverse_temperature=1)
        return {token: min(chance, 1.0) for token, chance in zip(tokens, chances, strict=True)}


def public_request(view: RequestView) -> DraftRequest:
    request = DraftRequest(view.id, view.tokens, view.num_prompt_tokens, view.prediction)
    vars(request)["_settings"] = view.sampling_state.settings  # It is no field, so that `asdict` gives plain data.
    return request


class TargetOutput:
    """What the target computed for one request in one forward pass. Only the engine makes these.

    It is valid only while `Drafter.observe_target` runs, but whatever it gives out is the drafter's to keep.
    """

    def __init__(self, step: TargetStep) -> None:
        self._live_step: TargetStep | None = step
        self.start = step.start  # This is the position of the tree's root in the text.

    @functools.cached_property
    def tree(self) -> TokenTree:
        """These tokens went in: the text's last token and the guesses that were verified, or a chunk of the prompt."""
        step = self._step
        if step.tree is not None:
            return step.tree.subtree(range(1, len(step.tree)))
        tree = TokenTree(step.tokens[0])
        tree.add_chain(step.tokens[1:])
        return tree

    @property
    def kept(self) -> list[int]:
        """These nodes are now the text from `start` on."""
        return self._step.kept_rows

    @functools.cached_property
    def hidden(self) -> NDArray[np.float32]:
        """This is [node, layer, hidden_size], for the drafter's `target_layers`."""
        if (states := self._step.output.hidden) is None:
            raise SpecraceError("the drafter read hidden states, but asked for none; set its target_layers")
        return np.asarray(states if isinstance(states, np.ndarray) else states.float().cpu(), np.float32)

    def logits(self, node: int) -> NDArray[np.float32] | None:
        """Return the raw logits for the token after a node, accepted or not. A chunk of the prompt has none."""
        step = self._step
        node = check_int("node", node, 0, len(step.tokens) - 1)
        return None if step.tree is None else step.output.logits.row(node).copy()

    @property
    def _step(self) -> TargetStep:
        if self._live_step is None:
            raise SpecraceError("a TargetOutput was read after observe_target() returned; keep its arrays instead")
        return self._live_step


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
        tree.weights = [1.0] + [0.0] * (len(tree) - 1)
        for node, children in enumerate(tree.children):
            for token, chance in zip(*self._acceptance.rank(_evidence(request, tree, node)), strict=True):
                tree.weights[children[token]] = tree.weights[node] * chance
        return tree

    def learn(self, state: _State, step: TargetStep) -> None:
        """Note how a `whole_tree` fared."""
        drafted_for = step.request._replace(tokens=step.request.tokens[: step.start + 1])
        for node, token in state.tree.walk(step.request.tokens[step.start + 1 :]):
            self._acceptance.learn(_evidence(drafted_for, state.tree, node), token)

    def suggest(self, state: _State, node: DraftNode, evidence: Evidence) -> None:
        if (own_node := state.tree.find(node.tree.path(node.id))) is not None:
            for token, features in _evidence(node.request, state.tree, own_node).items():
                evidence.setdefault(token, []).extend(features)

    def origin(self, state: _State, node: DraftNode, token: int) -> str:
        return self.source_of(state, [*node.tree.path(node.id), token])

    def source_of(self, state: _State, path: Sequence[int]) -> str:
        return state.tree.sources.get(state.tree.find(path) or 0, self.name)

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
        return tree.subtree([node for node in nodes if tree.tokens[node] in self._vocabulary][: budget.max_guesses])


def _taps(layers: object, num_layers: int) -> list[int]:
    if not isinstance(layers, Sequence):
        raise invalid_value("the drafter's target_layers", layers, "a list of layers, such as [-1]")
    name = "a layer in the drafter's target_layers"
    return [check_int(name, layer, -num_layers - 1, num_layers) % (num_layers + 1) for layer in layers]


def _evidence(request: RequestView, tree: TokenTree, node: int) -> Evidence:
    children, evidence = tree.children[node], Evidence()
    stated = {token: tree.chances[child] for token, child in children.items() if child in tree.chances}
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
