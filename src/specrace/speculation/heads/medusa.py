"""Medusa heads. Each guesses one depth of the tree from the target's last state, whatever the guesses before it."""

from collections.abc import Sequence

from specrace.backends.base import CacheSize, Logits
from specrace.backends.head_kit import Linear, Rows
from specrace.speculation.drafters.source import Frontier, SourceSetup
from specrace.speculation.heads.context import LastFeatureHead
from specrace.speculation.heads.head import Head, HeadWeights
from specrace.speculation.heads.vocabulary import DraftVocabulary


class MedusaSource(LastFeatureHead):
    """Each of `heads` lists its residual blocks, and then its output layer. A head runs once its depth is asked for."""

    def __init__(self, weights: HeadWeights, heads: Sequence[Sequence[Linear]], setup: SourceSetup) -> None:
        super().__init__(weights, setup)
        self._heads = heads
        self._vocabulary = DraftVocabulary(self._kit, setup, None)

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        return list(map(self._logits, frontiers))

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        depths = [frontier.tree.depths[node] for node in frontier.nodes]
        return [row if depth < len(self._heads) else None for row, depth in enumerate(depths)]

    def _logits(self, frontier: Frontier) -> Logits:
        by_depth: dict[int, Rows] = frontier.state.by_node
        if frontier.nodes[0] == 0:
            by_depth.clear()
        panels = self._vocabulary.panels_for([frontier])
        depths = [min(frontier.tree.depths[node], len(self._heads) - 1) for node in frontier.nodes]
        for depth in set(depths) - by_depth.keys():
            hidden, (*blocks, output) = frontier.state.feature, self._heads[depth]
            for block in blocks:
                hidden = hidden + self._kit.silu(block(hidden))
            by_depth[depth] = output(hidden, panels)
        return self._vocabulary.logits(self._kit.join([by_depth[depth] for depth in depths]), panels)


def load_medusa(weights: HeadWeights) -> Head:
    heads = [
        [
            weights.linear(role, is_output="linear" not in role)
            for role in weights.spec.parts
            if role.startswith(f"{n}.")
        ]
        for n in range(weights.spec.block_size)
    ]
    return Head(lambda setup: MedusaSource(weights, heads, setup), weights.kit.weight_bytes, CacheSize(0))
