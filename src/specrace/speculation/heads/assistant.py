"""Gemma 4's assistant. Each step attends to the target's cache, so guesses see each other only through their states."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import ForwardInput, Logits
from specrace.backends.head_kit import PANEL_SIZE, Rows
from specrace.checkpoints.views import shuffled_rows
from specrace.speculation.drafters.source import Frontier, SourceSetup
from specrace.speculation.heads.context import LastFeatureHead
from specrace.speculation.heads.head import Head, HeadWeights
from specrace.speculation.heads.stepwise import Level, last_states, rows_within_depth
from specrace.speculation.heads.vocabulary import DraftVocabulary


class _Network:
    def __init__(self, weights: HeadWeights) -> None:
        self.weights = weights
        self.layers = weights.kit.layers(weights.spec.model, weights.tensors)
        self.pre_projection, self.post_projection = weights.linear("fc"), weights.linear("post_projection")
        self.final_norm = weights.norm("final_norm")
        self.output = weights.lm_head() if weights.token_ids is None else _Clusters(weights, weights.token_ids)


class _Clusters:
    """An output layer that scores only the tokens of a state's best clusters. Each cluster gets panels of its own."""

    def __init__(self, weights: HeadWeights, token_order: NDArray[np.intp]) -> None:
        self._kit, self._count = weights.kit, weights.spec.clusters_per_step
        self._centroids = weights.linear("centroids", is_output=True)
        clusters = token_order.reshape(self._centroids.num_outputs, -1)
        num_panels = math.ceil(clusters.shape[1] / PANEL_SIZE)
        self._tokens = np.pad(clusters, [(0, 0), (0, num_panels * PANEL_SIZE - clusters.shape[1])], "edge")
        self._panels = np.arange(len(clusters) * num_panels, dtype=np.int32).reshape(-1, num_panels)
        self._lm_head = self._kit.linear(shuffled_rows(weights.tensor("lm_head"), self._tokens.ravel()), is_output=True)

    def logits(self, states: Rows) -> Logits:
        """The rows are scored together, and each then loses the clusters that only the others chose."""
        best = np.argsort(-self._kit.to_host(self._centroids(states)), kind="stable")[:, : self._count]
        chosen = np.unique(best)
        scores = self._lm_head(states, self._panels[chosen].ravel()).reshape(len(states), len(chosen), -1)
        for row, own in enumerate(best):
            scores[row, ~np.isin(chosen, own)] = -math.inf
        return self._kit.logits(scores.reshape(len(states), -1), self._tokens[chosen].ravel())


class AssistantSource(LastFeatureHead):
    def __init__(self, network: _Network, setup: SourceSetup) -> None:
        super().__init__(network.weights, setup)
        self._network = network
        self._vocabulary = DraftVocabulary(self._kit, setup, None)

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        output, states = self._network.output, last_states(frontiers, self._step)
        if not isinstance(output, _Clusters):
            return self._vocabulary.score(output, frontiers, states)
        return [output.logits(self._kit.join(each)) if each else self._vocabulary.empty for each in states]

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        return rows_within_depth(frontier)

    def _step(self, levels: list[Level]) -> tuple[Rows, Rows]:
        network, kit, inputs, features = self._network, self._kit, [], []
        for level in levels:
            state, count = level.frontier.state, len(level.nodes)
            inputs.append(ForwardInput(state.target_cache, level.tokens, [0] * count, range(count)))
            features += [state.feature] if level.nodes == [0] else [state.by_node[each] for each in level.parents]
        embeddings = kit.embedding.look_up([token for level in levels for token in level.tokens])
        joined = kit.join([embeddings * network.weights.spec.model.embedding_scale, kit.join(features)], 1)
        states = network.final_norm(network.layers.run(inputs, network.pre_projection(joined)))
        return states, network.post_projection(states)


def load_assistant(weights: HeadWeights) -> Head:
    network = _Network(weights)
    return Head(lambda setup: AssistantSource(network, setup), weights.kit.weight_bytes, network.layers.cache_size)
