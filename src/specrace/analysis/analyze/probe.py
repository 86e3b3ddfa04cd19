"""Replays a text for any drafter, by having the engine decode it again.

Under races the text does not depend on the drafter, so it is known beforehand. But lookup, a head or a user's drafter
may guess differently deep in a tree than at its root, so one rank per token is not enough. Here the engine takes one
token a round. Every position is then a root once, and the drafter is asked about the true text from there on.
"""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from specrace.analysis.analyze.call_times import DraftingTimes
from specrace.analysis.analyze.recording import RankedText
from specrace.backends.base import Logits
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.outputs import TracedRound
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.verifier import Race
from specrace.speculation.speculative_config import LoadedModels
from specrace.speculation.tree import DraftCall, DraftTree, Peek, Shape, TreeBuilder

_DEPTHS_PER_CALL = 8
_TIMED_TOKENS = 16


class Prober:
    """Records one drafter's guesses, for trees of up to `max_size`."""

    def __init__(self, models: LoadedModels, max_size: int) -> None:
        self.texts: list[RankedText] = []
        self._max_size = max_size
        self._dictation = _Dictation()
        self._core = EngineCore(models, EngineConfig(rule=self._dictation, tree=f"dynamic:{max_size}"))

    def record(self, written: Request) -> None:
        """Add a finished request's text. As in `bench`, the drafter forgets the other texts, but not what to trust."""
        self._core.clear_cache()
        text = self._dictation.text = written.output
        request = _again(self._core, written, len(text) + 1)  # A reply's last token is never guessed.
        request.shape = shape = _AlongText(request, text, self._max_size)
        deque(self._core.stream([request]), maxlen=0)
        if shape.paths:
            self.texts.append(RankedText([tuple(shape.paths.get(index, ())) for index in range(1, len(text))], None))
        else:
            rounds = zip(range(1, len(text)), request.trace or [], strict=False)
            walks = [list(_walk(traced, text[index:])) for index, traced in rounds]
            ranks, nodes = ([tuple(step[part] for step in walk) for walk in walks] for part in (0, 1))
            self.texts.append(RankedText(ranks, nodes))

    def time_drafting(self, written: Request) -> DraftingTimes:
        """Time real rounds of a few shapes, or of the largest size if the drafter shapes its own trees."""

        def round_s(tree: str) -> float:
            with closing(EngineCore(self._core.models, EngineConfig(tree=tree))) as core:
                deque(core.stream([request := _again(core, written, _TIMED_TOKENS)]), maxlen=0)
            return statistics.median([traced.draft_s for traced in request.trace or []] or [0.0])

        if self.texts[0].nodes is not None:
            return DraftingTimes({1: 0.0}, round_s(f"dynamic:{self._max_size}"))
        shallow_s, deep_s, wide_s = map(round_s, ["chain:1", "chain:4", "fanout:8x1"])
        depth_s = max(deep_s - shallow_s, 0) / 3
        return DraftingTimes({1: depth_s, 8: max(wide_s - shallow_s, depth_s)}, max(shallow_s - depth_s, 0))


def _again(core: EngineCore, written: Request, num_tokens: int) -> Request:
    params: SamplingParams = replace(written.params, ignore_eos=True, stop=(), stop_token_ids=(), trace=True)
    return core.make_request(written.tokens[: written.stats.prompt_tokens], replace(params, max_tokens=num_tokens))


def _walk(traced: TracedRound, following: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the rank and the node of each token, for as long as the round's tree has them."""
    node = 0
    for token in following:
        children = [child for child, parent in enumerate(traced.parents) if parent == node and child]
        guesses = [traced.tokens[child] for child in children]
        if token not in guesses:
            return
        node = children[guesses.index(token)]
        yield guesses.index(token) + 1, node


class _Dictation(Race):
    """Emits the known text, one token a round. It samples nothing, so no rounding can lead it elsewhere."""

    text: Sequence[int] = ()

    def verify(self, tree: DraftTree, target: Logits, state: SamplingState) -> Iterator[tuple[int, int]]:
        yield 0, self.text[min(len(state.output), len(self.text) - 1)]


class _AlongText(Shape, TreeBuilder):
    """A shape, and its builder, whose tree is the true text. It notes the ranks, and gives nothing to verify."""

    def __init__(self, request: Request, text: Sequence[int], size: int) -> None:
        self.size = size
        self.paths: dict[int, list[int]] = {}
        self._request, self._text = request, text

    def builder(self, root_token: int, max_depth: int, peek: Peek | None = None) -> "_AlongText":
        start = self._request.stats.new_tokens
        self.tree, self._following = DraftTree(root_token), self._text[start : start + min(max_depth, self.size)]
        self._ranks = self.paths[start] = []
        self._num_asked = 0
        return self

    def frontier(self, call: DraftCall) -> Sequence[tuple[int, int]]:
        """A tree needs as many guesses to hold a path as its ranks add up to, so the others need not be followed."""
        if len(self._ranks) < self._num_asked or sum(self._ranks) >= self.size:
            return []
        nodes = range(self._num_asked, min(self._num_asked + _DEPTHS_PER_CALL, len(self._following)))
        self.tree.add_chain(self._following[: max(nodes.stop - 1, 0)])
        self._num_asked = nodes.stop
        return [(node, self.size) for node in nodes]

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        if node == len(self._ranks) and self._following[node] in tokens:
            self._ranks.append(tokens.index(self._following[node]) + 1)

    def result(self) -> DraftTree:
        return DraftTree(self.tree.tokens[0])
