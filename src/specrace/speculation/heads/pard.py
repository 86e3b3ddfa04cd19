"""PARD (An et al. 2025): an ordinary small model that was trained to guess several positions from mask tokens."""

from collections.abc import Sequence

from specrace.backends.base import Backend, Logits
from specrace.speculation.drafters.draft_model import DraftModel
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.head import Head

_BLOCK_SIZE = 8  # The published models were trained with this many.


class PardSource(DraftModel):
    """One call yields a row for each depth, which serves all the nodes there."""

    name = "pard"
    block_size = _BLOCK_SIZE

    def __init__(self, backend: Backend, target_vocab_size: int, mask_token: int) -> None:
        super().__init__(backend, target_vocab_size)
        self.max_positions -= _BLOCK_SIZE
        self._masks = [mask_token] * (_BLOCK_SIZE - 1)
        self._blocks: dict[int, Logits] = {}  # These are this round's logits, by the identity of a request's state.

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        if frontiers[0].nodes[0] == 0:
            inputs = []
            for frontier in frontiers:
                start = frontier.state.cache.next_slot
                tokens = [*frontier.text[start:], *self._masks]
                parents, rows = range(start - 1, start - 1 + len(tokens)), range(len(tokens))[-_BLOCK_SIZE:]
                inputs.append(frontier.state.cache.input_for(tokens, parents, rows))
            outputs = self._backend.forward(inputs, self._vocab_size)
            self._blocks = {id(each.state): output.logits for each, output in zip(frontiers, outputs, strict=True)}
        return [self._blocks[id(frontier.state)] for frontier in frontiers]

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        depths = [frontier.tree.depths[node] for node in frontier.nodes]
        return [depth if depth < _BLOCK_SIZE else None for depth in depths]


def load_pard(backend: Backend, mask_token: int) -> Head:
    return Head(
        lambda setup: PardSource(backend, setup.target.backend.vocab_size, mask_token),
        backend.weight_bytes,
        backend.cache_size,
    )
