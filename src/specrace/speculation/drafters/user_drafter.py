"""The public `Drafter`, what it sees of requests and of the target, and the adapter that makes a draft source of it."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specrace.backends.base import Backend
from specrace.errors import SpecraceError
from specrace.sampling.noise import Noise
from specrace.sampling.state import SamplingSettings
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView, TargetStep, TreeRequest
from specrace.speculation.planner.acceptance_model import Evidence, Feature, log_odds
from specrace.speculation.rules.rule import checked_logits
from specrace.speculation.tree import DraftTree, TokenTree
from specrace.utils.checks import check_int, invalid_value


@dataclass(frozen=True)
class DraftRequest:
    """A snapshot of a request, which the engine makes for each call of a `Drafter`. It stays valid afterwards."""

    id: int  # The id is the same throughout the request.
    tokens: tuple[int, ...]  # The prompt, and the output so far.
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # The output that the user expects, which is often empty.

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


def _public_request(view: RequestView) -> DraftRequest:
    request = DraftRequest(view.id, view.tokens, view.num_prompt_tokens, view.prediction)
    vars(request)["_settings"] = view.sampling_state.settings  # As a field, it would spoil `asdict`'s plain data.
    return request


class TargetOutput:
    """What the target computed for one request in one forward pass. Only the engine makes these.

    It is valid only while `Drafter.observe_target` runs, but whatever it gives out is the drafter's to keep.
    """

    def __init__(self, step: TargetStep) -> None:
        self._live_step: TargetStep | None = step
        self.start = step.start  # The position of the tree's root in the text.

    def __enter__(self) -> "TargetOutput":
        return self

    def __exit__(self, *error: object) -> None:
        self._live_step = None

    @functools.cached_property
    def tree(self) -> TokenTree:
        """The tokens that went in: the text's last and the guesses that were verified, or a chunk of the prompt."""
        step = self._step
        tree, parents = TokenTree(step.tokens[0]), itertools.count() if step.tree is None else step.tree.parents[1:]
        for parent, token in zip(parents, step.tokens[1:], strict=False):
            tree.add(parent, token)
        return tree

    @property
    def kept(self) -> list[int]:
        """The nodes that are now the text from `start` on."""
        return self._step.kept_rows

    @functools.cached_property
    def hidden(self) -> NDArray[np.float32]:
        """The hidden states as [node, layer, hidden_size], for the drafter's `target_layers`."""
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


class UserDrafterSource(LookupSource):
    """Looks guesses up in the trees that a `Drafter` proposes. A request's state is a copy of its latest tree."""

    features = _IS_FIRST, _IS_LATER, _LOG_RANK, _FOLLOWS_A_GUESS, _NOISE, _HAS_CHANCE, _LOG_ODDS

    def __init__(self, drafter: Drafter, target: Backend, *, branches: bool) -> None:
        self.name = type(drafter).__name__
        self.taps = _taps(drafter.target_layers, target.num_layers)
        self._drafter = drafter
        self._branches = branches
        self._vocabulary = range(target.vocab_size)

    def max_reuse(self, prefix: None, num_shared: int) -> int:
        return 0 if self.taps else num_shared

    def open(self, request: RequestView, prefix: None) -> DraftTree:
        self._drafter.start(_public_request(request))
        return DraftTree(request.tokens[-1])

    def start_round(self, wanted: Sequence[TreeRequest]) -> None:
        budgets = [Budget(asked.shape.size, asked.max_depth) for asked in wanted]
        proposed = self._drafter.propose([_public_request(asked.request) for asked in wanted], budgets)
        is_sound = isinstance(proposed, Sequence) and all(isinstance(tree, TokenTree) for tree in proposed)
        if not is_sound or len(proposed) != len(wanted):
            raise SpecraceError("the drafter's propose() must return a list with one TokenTree per request")
        for asked, budget, tree in zip(wanted, budgets, proposed, strict=True):
            asked.states[self] = self._copy_within(budget, tree, root_token=asked.request.tokens[-1])

    def own_tree(self, state: DraftTree) -> DraftTree:
        return state

    def suggest(self, state: DraftTree, node: DraftNode, evidence: Evidence) -> None:
        if (parent := state.find(node.tree.path(node.id))) is None:
            return
        children = state.children[parent]
        stated = {token: state.chances[child] for token, child in children.items() if child in state.chances}
        scores = dict(zip(stated, log_odds(list(stated.values())), strict=True))
        for rank, token in enumerate(children):
            features = evidence.setdefault(token, [])
            if token in scores:
                features += (_HAS_CHANCE, 1), (_LOG_ODDS, scores[token])
            else:
                place = _IS_LATER if rank else _IS_FIRST
                features += (place, 1), (_LOG_RANK, rank.bit_length() // 2), (_FOLLOWS_A_GUESS, parent > 0)
        for token, noise in node.request.centred_noise(state.depths[parent], list(children)).items():
            evidence[token].append((_NOISE, noise))

    def origin(self, state: DraftTree, node: DraftNode, token: int) -> str:
        return state.sources.get(state.find([*node.tree.path(node.id), token]) or 0, self.name)

    def observe(self, state: DraftTree, step: TargetStep) -> None:
        request = _public_request(step.request)
        with TargetOutput(step) as output:
            self._drafter.observe_target(request, output)
        if step.was_drafted:
            self._drafter.commit(request)

    def close(self, state: DraftTree, request: RequestView) -> None:
        self._drafter.finish(_public_request(request))

    def clear(self) -> None:
        self._drafter.clear_cache()

    def _copy_within(self, budget: Budget, tree: TokenTree, root_token: int) -> DraftTree:
        nodes = [node for node in range(1, len(tree)) if tree.depths[node] <= budget.max_depth]
        if not self._branches:
            nodes = [node for node in nodes if node == min(tree.children[tree.parents[node]].values())]
        copy, renumbered = DraftTree(root_token), {0: 0}
        for node in [node for node in nodes if tree.tokens[node] in self._vocabulary][: budget.max_guesses]:
            if (parent := renumbered.get(tree.parents[node])) is not None:
                chance, source = tree.chances.get(node), tree.sources.get(node)
                renumbered[node] = copy.add(parent, tree.tokens[node], chance=chance, source=source)
        return copy


def _taps(layers: object, num_layers: int) -> list[int]:
    if not isinstance(layers, Sequence):
        raise invalid_value("the drafter's target_layers", layers, "a list of layers, such as [-1]")
    name = "a layer in the drafter's target_layers"
    return [check_int(name, layer, -num_layers - 1, num_layers) % (num_layers + 1) for layer in layers]
