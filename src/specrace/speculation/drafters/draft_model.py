"""A small language model as a draft source.

Expanded nodes stay in its KV cache as branches, so those that the target accepts need not be computed again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specrace.backends.base import Backend, ForwardInput, Logits, PanelBackend
from specrace.backends.token_cache import TokenCache
from specrace.speculation.drafters.source import Frontier, ModelSource, RequestView, TargetStep
from specrace.speculation.drafters.vocabulary_subset import VocabularySubset

_MAX_PREFILL, _OPENING, _ENDING = 1024, 32, 512


@dataclass
class _State:
    cache: TokenCache
    num_skipped: int = 0  # The model does not see this many tokens after the text's opening.
    slots: dict[int, int] = field(default_factory=dict)  # The slot of each node of the current tree.

    def seen(self, text: Sequence[int]) -> Sequence[int]:
        return [*text[:_OPENING], *text[_OPENING + self.num_skipped :]] if self.num_skipped else text


class DraftModel(ModelSource):
    def __init__(
        self,
        backend: Backend,
        target_vocab_size: int,
        *,
        may_skip: bool = False,
        subset: VocabularySubset | None = None,
    ) -> None:
        """If it `may_skip`, it reads only the opening and the end of a long prompt, and leaves the rest to lookup."""
        super().__init__()
        self.max_positions = backend.max_positions
        self._backend = backend
        self._vocab_size = target_vocab_size
        self._may_skip = may_skip
        self._subset = subset
        self._panel_backend = backend if isinstance(backend, PanelBackend) else None

    def open(self, request: RequestView, prefix: _State | None) -> _State:
        text, state = request.tokens, _State(TokenCache(self._backend))
        if prefix is not None:
            reusable = text if request.max_reused is None else text[: request.max_reused + 1]
            fork = prefix.cache.fork_for(prefix.seen(reusable))
            if not prefix.num_skipped or len(fork.computed) > _OPENING + _ENDING // 2:
                state = _State(fork, prefix.num_skipped)
        if self._may_skip and self.num_uncomputed(state, text) > _MAX_PREFILL:
            return _State(TokenCache(self._backend), len(text) - _OPENING - _ENDING)
        return state

    def observe(self, state: _State, step: TargetStep) -> None:
        if step.was_drafted:
            state.cache.commit(state.seen(step.request.tokens))

    def close(self, state: _State, request: RequestView) -> _State:
        return state

    def num_uncomputed(self, state: _State, text: Sequence[int]) -> int:
        return len(state.seen(text)) - len(state.cache.computed)

    def prefill(self, state: _State, text: Sequence[int], num_tokens: int) -> None:
        self._backend.forward([state.cache.prefill_input(state.seen(text), num_tokens)])
        state.cache.commit(state.seen(text))

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        inputs = list(map(_input, frontiers))
        if self._subset is None or self._panel_backend is None:
            outputs = self._backend.forward(inputs, self._vocab_size)
        else:
            outputs = self._panel_backend.forward_panels(inputs, self._vocab_size, self._subset.panels_for(frontiers))
        return [output.logits for output in outputs]


def _input(frontier: Frontier) -> ForwardInput:
    state: _State = frontier.state
    tree, start = frontier.tree, state.cache.next_slot
    tokens = list(state.seen(frontier.text)[start:-1]) if frontier.nodes[0] == 0 else []
    num_uncomputed, parents = len(tokens), list(range(start - 1, start - 1 + len(tokens)))
    for slot, node in enumerate(frontier.nodes, start + num_uncomputed):
        state.slots[node] = slot
        tokens.append(tree.tokens[node])
        parents.append(state.slots[tree.parents[node]] if node else slot - 1)
    return state.cache.input_for(tokens, parents, range(num_uncomputed, len(tokens)))
