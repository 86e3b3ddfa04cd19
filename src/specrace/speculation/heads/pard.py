"""PARD (An et al. 2025): an ordinary small model that was trained to guess several positions from mask tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from specrace.backends.base import Backend, Logits
from specrace.backends.model import Model
from specrace.errors import SpecraceError
from specrace.speculation.drafters.draft_model import DraftModel
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.head import Head
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import check_int

_BLOCK_SIZE = 8  # The published models were trained with this many.


class PardSource(DraftModel):
    """One call yields a row for each depth, which serves all the nodes there."""

    name = "pard"
    block_size = _BLOCK_SIZE

    def __init__(self, backend: Backend, target_vocab_size: int, mask_token: int) -> None:
        super().__init__(backend, target_vocab_size)
        self.max_positions -= _BLOCK_SIZE
        self._masks = [mask_token] * (_BLOCK_SIZE - 1)
        self._blocks: dict[int, Logits] = {}  # The round's logits, by the identity of a request's state.

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        if frontiers[0].nodes[0] == 0:
            inputs = []
            for frontier in frontiers:
                start = frontier.state.cache.next_slot
                tokens = [*frontier.text[start:], *self._masks]
                parents, rows = range(start - 1, start - 1 + len(tokens)), range(len(tokens))[-_BLOCK_SIZE:]
                inputs.append(frontier.state.cache.input_for(tokens, parents, rows))
            outputs = self._backend.forward(inputs, self._vocab_size)
            self._blocks = {id(asked.state): output.logits for asked, output in zip(frontiers, outputs, strict=True)}
        return [self._blocks[id(frontier.state)] for frontier in frontiers]

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        depths = [frontier.tree.depths[node] for node in frontier.nodes]
        return [depth if depth < _BLOCK_SIZE else None for depth in depths]


def is_pard(config: Mapping[str, Any]) -> bool:
    return "pard_token" in config


def check_tokenizer(target_name: str, target: Tokenizer, draft_name: str, draft: Tokenizer) -> None:
    """Mask tokens cannot be translated, as an ordinary draft model's guesses can."""
    if mismatch := target.mismatch(draft):
        raise SpecraceError(f"{draft_name} cannot draft for {target_name}, whose tokenizer differs: {mismatch}")


def load_pard(target: Model, draft: Model, config: Mapping[str, Any]) -> Head:
    check_tokenizer(target.name, target.tokenizer, draft.name, draft.tokenizer)
    if (backend := draft.backend).draft_support != "trees":
        raise SpecraceError(f"{draft.name} cannot draft, as it cannot take back its mask tokens")
    mask_token = check_int(f"pard_token of {draft.name}", config["pard_token"], 0, backend.vocab_size - 1)
    vocab_size = target.backend.vocab_size
    return Head(lambda setup: PardSource(backend, vocab_size, mask_token), backend.weight_bytes, backend.cache_size)
