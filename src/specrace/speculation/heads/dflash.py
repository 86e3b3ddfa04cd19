"""DFlash and DSpark, which guess a block of positions in one pass over the text's last token and some masks.

Every layer attends to keys and values that are made straight from the target's features. A row's distribution does not
depend on the earlier guesses, so it serves all nodes of one depth, and the tree builder makes DDTree's tree from them.
DSpark adds to it a bias of low rank that depends on the node's token.
"""

from collections.abc import Sequence

from specrace.backends.base import Logits
from specrace.backends.head_kit import Rows
from specrace.speculation.drafters.source import Frontier, SourceSetup
from specrace.speculation.heads.context import CachingHead, Context
from specrace.speculation.heads.head import Head, HeadWeights
from specrace.speculation.heads.vocabulary import DraftVocabulary


class _Network:
    def __init__(self, weights: HeadWeights) -> None:
        self.weights = weights
        self.layers = weights.kit.layers(weights.spec.model, weights.tensors)
        self.fc, self.feature_norm = weights.linear("fc"), weights.norm("feature_norm")
        self.embedding, self.final_norm, self.lm_head = (
            weights.embedding(),
            weights.norm("final_norm"),
            weights.lm_head(),
        )
        roles = ["markov_embedding", "markov_output"] if weights.has("markov_output") else []
        self.markov = [weights.linear(role, is_output=True) for role in roles]


class DFlashSource(CachingHead):
    def __init__(self, network: _Network, setup: SourceSetup) -> None:
        super().__init__(network.weights, setup)
        self._network, self._layers, self._spec = network, network.layers, network.weights.spec
        self._vocabulary = DraftVocabulary(self._kit, setup, network.weights.token_ids)
        self.block_size = self._spec.block_size - self._spec.first_guessing_row

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        if frontiers[0].nodes[0] == 0:
            self._guess_blocks(frontiers)
        return list(map(self._logits, frontiers))

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        depths = [frontier.tree.depths[node] for node in frontier.nodes]
        return [row if depth < self.block_size else None for row, depth in enumerate(depths)]

    def _store(self, state: Context, features: Rows, text: Sequence[int]) -> None:
        self._store_all([state], features, [len(features)])

    def _store_all(self, states: Sequence[Context], features: Rows, counts: Sequence[int]) -> None:
        inputs = [state.chain([0] * count) for state, count in zip(states, counts, strict=True)]
        self._layers.store(inputs, self._network.feature_norm(self._network.fc(features)))

    def _guess_blocks(self, frontiers: Sequence[Frontier]) -> None:
        """Note the scores for each depth in `by_node[0]`."""
        network, spec, states = self._network, self._spec, [frontier.state for frontier in frontiers]
        for frontier in frontiers:
            frontier.state.cut(len(frontier.text) - 1)
        self._store_all(
            states, self._kit.join([each.waiting for each in states]), [len(each.waiting) for each in states]
        )
        masks, rows = [spec.mask_token] * (spec.block_size - 1), range(spec.first_guessing_row, spec.block_size)
        inputs = [frontier.state.chain([frontier.text[-1], *masks], rows) for frontier in frontiers]
        embeddings = network.embedding.look_up([token for each in inputs for token in each.tokens])
        hidden = network.final_norm(self._layers.run(inputs, embeddings * spec.model.embedding_scale))
        for index, frontier in enumerate(frontiers):
            frontier.state.mark_stored()
            block, panels = hidden[index * len(rows) : (index + 1) * len(rows)], self._vocabulary.panels_for([frontier])
            frontier.state.by_node[0] = network.lm_head(block, panels, spec.model.logit_scale, spec.model.logit_cap)

    def _logits(self, frontier: Frontier) -> Logits:
        tree, panels = frontier.tree, self._vocabulary.panels_for([frontier])
        scores = frontier.state.by_node[0][[min(tree.depths[node], self.block_size - 1) for node in frontier.nodes]]
        if self._network.markov:
            embedding, output = self._network.markov
            scores = scores + output(embedding.look_up([tree.tokens[node] for node in frontier.nodes]), panels)
        return self._vocabulary.logits(scores, panels)


def load_dflash(weights: HeadWeights) -> Head:
    network = _Network(weights)
    return Head(lambda setup: DFlashSource(network, setup), weights.kit.weight_bytes, network.layers.cache_size)
