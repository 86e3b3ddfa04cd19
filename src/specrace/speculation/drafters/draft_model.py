"""A small language model as a draft source.

Expanded nodes stay in its KV cache as branches, so those that the target accepts need not be computed again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specrace.backends.base import Backend, ForwardInput, Logits
from specrace.backends.token_cache import TokenCache
from specrace.speculation.drafters.source import Frontier, ModelSource, RequestView, TargetStep


@dataclass
class _State:
    cache: TokenCache
    slots: dict[int, int] = field(default_factory=dict)  # This says where each node of the current tree lies.


class DraftModel(ModelSource):
    def __init__(self, backend: Backend, target_vocab_size: int) -> None:
        super().__init__()
        self.max_positions = backend.max_positions
        self._backend = backend
        self._vocab_size = target_vocab_size

    def open(self, request: RequestView, prefix: _State | None) -> _State:
        return _State(TokenCache(self._backend) if prefix is None else prefix.cache.fork_for(request.tokens))

    def observe(self, state: _State, step: TargetStep) -> None:
        if step.was_drafted:
            state.cache.commit(step.request.tokens)

    def close(self, state: _State, request: RequestView) -> _State:
        return state

    def num_uncomputed(self, state: _State, text: Sequence[int]) -> int:
        return len(text) - len(state.cache.committed)

    def prefill(self, state: _State, text: Sequence[int], num_tokens: int) -> None:
        self._backend.forward([state.cache.prefill_input(text, num_tokens)])
        state.cache.commit(text)

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        return [output.logits for output in self._backend.forward(list(map(_input, frontiers)), self._vocab_size)]


def _input(frontier: Frontier) -> ForwardInput:
    state: _State = frontier.state
    tree, start = frontier.tree, state.cache.next_slot
    tokens = list(frontier.text[start:-1]) if frontier.nodes[0] == 0 else []
    num_uncomputed, parents = len(tokens), list(range(start - 1, start - 1 + len(tokens)))
    for slot, node in enumerate(frontier.nodes, start + num_uncomputed):
        state.slots[node] = slot
        tokens.append(tree.tokens[node])
        parents.append(state.slots[tree.parents[node]] if node else slot - 1)
    return state.cache.input_for(tokens, parents, range(num_uncomputed, len(tokens)))
