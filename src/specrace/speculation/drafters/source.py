"""The contract of a draft source, which is anything that has a view on the next token.

A source only suggests. Stops, limits and the output belong to the engine, so a bad guess costs speed and nothing else.
`TreeDrafter` runs a list of sources, and the acceptance model weighs their features against each other in one tree.

A `LookupSource` is so cheap that it is asked about every node. A `ModelSource` is called for batches of nodes, and only
when the call is expected to pay. docs/extending.md shows how to add one.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specrace.backends.base import Cache, ForwardOutput, Logits
from specrace.backends.model import Model
from specrace.sampling.state import SamplingState
from specrace.speculation.planner.acceptance_model import Evidence, Feature
from specrace.speculation.tree import DraftTree, Shape
from specrace.utils.isa import chosen_isa, sampler_kernels

SUFFIX_TOKENS = 24
_kernels = functools.cache(lambda: sampler_kernels(chosen_isa()))  # All instruction sets give the same noise.


class SourceSetup(NamedTuple):
    """What a source in the registry is made from."""

    target: Model
    may_remember: bool  # If False, one request's guesses must not depend on another request.


class RequestView(NamedTuple):
    """A request as it stands at one moment."""

    id: int
    tokens: tuple[int, ...]  # The prompt, and the output so far.
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # The output that the user expects, which is often empty.
    sampling_state: SamplingState  # The settings, the noise and the grammar for the next token.
    scope: str | None = ""  # A source's memory of one request may help only those of the same scope. None has none.
    # `open` may use only this many tokens of its `prefix`, or a client could find the others by timing its requests.
    max_reused: int | None = None

    def centred_noise(self, depth: int, tokens: Sequence[int]) -> dict[int, float]:
        """Return each token's Gumbel noise less its mean, in the race after a node of this depth, or none if greedy.

        A race's score is a logit plus noise. As a feature of its own, the noise can get another weight than the logit,
        and so the acceptance model corrects a source whose probabilities are too sharp or too flat.
        """
        settings = self.sampling_state.settings
        if settings.greedy or not tokens:
            return {}
        noise = _kernels().gumbel_of(settings.noise.key, len(self.tokens) + depth, tokens)
        return {token: value - np.euler_gamma for token, value in zip(tokens, noise, strict=True)}


class TargetStep(NamedTuple):
    """One request's part in a forward pass of the target. `output` is valid only while `observe` runs."""

    request: RequestView  # The request already has the tokens that this step emitted.
    start: int  # The position of the first input token.
    tokens: Sequence[int]  # What went in: a chunk of the prompt, or the nodes of `tree`.
    tree: DraftTree | None  # The tree is None in prefill. Otherwise `output.logits` has a row for each node.
    was_drafted: bool  # False during prefill and in plain rounds.
    output: ForwardOutput  # `hidden` is [input token, tap, hidden_size] for this source's `taps`, or None.
    cache: Cache  # The target's cache, which by now holds only the text, and must not be changed.

    @property
    def kept_rows(self) -> list[int]:
        """The input tokens that became part of the text, from position `start` on. The text has a token after each."""
        following = self.request.tokens[self.start + 1 :]
        if self.tree is None:
            return list(range(min(len(self.tokens), len(following))))
        return [node for node, _ in self.tree.walk(following)]


class DraftNode(NamedTuple):
    """A node whose children are being guessed. Its parent has been asked about before it, in the same round."""

    request: RequestView
    tree: DraftTree
    id: int  # The node's index in the tree. The root is 0, and is the last token of the text.
    suffix: tuple[int, ...]  # The last SUFFIX_TOKENS tokens of the text up to and including this node.


class DraftSource:
    """A source keeps what it knows about a request in a state of any type, which lives beside the target's cache."""

    name = "lookup"  # The tokens that it guesses are attributed to this.
    features: Sequence[Feature] = ()  # All the features that its evidence may name.
    taps: Sequence[int] = ()  # The target's hidden states that the source gets. See `Backend.forward`.

    def max_reuse(self, prefix: Any, num_shared: int) -> int:
        """Return how many of the tokens that a request shares with a cached text need not go through the target again.

        `prefix` is as in `open`. A source that has no record of their hidden states can get them only in this way.
        """
        return num_shared

    def open(self, request: RequestView, prefix: Any) -> Any:
        """Return the state for a request that starts, or restarts after preemption. None leaves the request out.

        `prefix` is None, or this source's state for the cached text that shares the longest prefix with the request.
        The two texts may share no token at all. The state is what `close` returned, or the live one if its request is
        still running. It may be forked, and must not be changed.
        """
        return request

    def observe(self, state: Any, step: TargetStep) -> None:
        """Update the state after any forward pass of the target, also in prefill and in plain rounds."""

    def close(self, state: Any, request: RequestView) -> Any:
        """The request has ended or is preempted. Return what the prefix cache should keep for `open`, if anything."""

    def clear(self) -> None:
        """Forget whatever was remembered from earlier requests."""


SourceStates = dict[DraftSource, Any]


class TreeRequest(NamedTuple):
    """What the engine asks the drafter for."""

    request: RequestView
    states: SourceStates
    shape: Shape
    max_depth: int


class LookupSource(DraftSource):
    def __init__(self, setup: SourceSetup) -> None:
        self.setup = setup

    def start_round(self, wanted: Sequence[TreeRequest]) -> None:
        """Do any work for a whole batch, before `suggest` is asked about its trees."""

    def own_tree(self, state: Any) -> DraftTree | None:
        """Return a tree of all that it will suggest in this round, if that should be the shape when it works alone."""
        return None

    def suggest(self, state: Any, node: DraftNode, evidence: Evidence) -> None:
        """Add this source's features to `evidence`, for the tokens that it expects after the node."""

    def origin(self, state: Any, node: DraftNode, token: int) -> str:
        """Return what a token that this source suggested after the node is attributed to, once it is accepted.

        Anything but `name` is a citation, which goes before all other sources that suggested the token.
        """
        return self.name

    def is_private(self, state: Any, node: DraftNode, features: Mapping[Feature, float]) -> bool:
        """Say whether its guess after the node, with these features, may come from another client or from a file."""
        return True

    def has_long_match(self, state: Any, request: RequestView) -> bool:
        """Say whether drafting is very likely to pay now. It is asked in plain rounds, so it must be quick."""
        return False

    def restrict(self, state: Any, node: DraftNode, evidence: Evidence) -> Evidence:
        """Return the evidence without any tokens that cannot follow the node. All sources have suggested by then."""
        return evidence


class Frontier(NamedTuple):
    """The nodes of one request's tree that a model is to expand. Their ancestors have been expanded, or come first."""

    state: Any
    text: tuple[int, ...]
    tree: DraftTree
    nodes: Sequence[int]


class ModelSource(DraftSource, ABC):
    """The rule draws candidates from its logits, with the request's own noise."""

    name = "model"
    max_positions: int
    block_size = 1  # If it is larger, expanding a root guesses that many positions, and later calls cost little.

    def __init__(self) -> None:
        self.features = Feature(0, 0.1, 0.7), Feature(0, 0.85, 0.2), Feature(0, 0, 0.3)
        self.proposes, self.log_odds, self.noise = self.features

    def num_uncomputed(self, state: Any, text: Sequence[int]) -> int:
        """Return how many tokens of the text it has yet to compute. A source that keeps up in `observe` says 1."""
        return 1

    def prefill(self, state: Any, text: Sequence[int], num_tokens: int) -> None:
        """Compute that many more tokens of the text, which never include its last."""

    @abstractmethod
    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        """Return logits over the target's vocabulary for each frontier. They are valid until the next call.

        Expanding a root starts a round, and also computes any tokens of the text that `prefill` has left.
        """

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        """Return each node's row in the logits from `expand`, or None if it lies too deep for this source."""
        return range(len(frontier.nodes))
