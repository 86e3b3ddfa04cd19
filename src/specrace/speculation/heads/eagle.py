"""EAGLE, EAGLE-3 and MTP heads, which guess one token per step from a feature and the token after it.

Row i pairs the feature of token i with token i + 1, and guesses token i + 2. Along the text, the features are the
target's. A guess has none yet, so its row takes the state of its parent's row.
"""

from collections.abc import Sequence

from specrace.backends.base import ForwardInput, Logits
from specrace.backends.head_kit import Rows
from specrace.speculation.drafters.source import Frontier, SourceSetup
from specrace.speculation.heads.context import CachingHead, Context
from specrace.speculation.heads.head import Head, HeadWeights
from specrace.speculation.heads.stepwise import Level, last_states, rows_within_depth
from specrace.speculation.heads.vocabulary import DraftVocabulary


class _Network:
    """EAGLE and MTP merge a row's embedding and feature with one matrix. MTP norms both first."""

    def __init__(self, weights: HeadWeights) -> None:
        self.weights = weights
        self.layers = weights.kit.layers(weights.spec.model, weights.tensors)
        self.final_norm, self.lm_head = weights.norm("final_norm"), weights.lm_head()
        self._fc, self._embedding = weights.linear("fc"), weights.embedding()
        self._embedding_norm, self._feature_norm = weights.norm("embedding_norm"), weights.norm("feature_norm")

    def from_target(self, features: Rows) -> Rows:
        return features

    def run(self, inputs: Sequence[ForwardInput], features: Rows) -> Rows:
        return self.layers.run(inputs, self._fc(self._side_by_side(inputs, self._feature_norm(features))))

    def _side_by_side(self, inputs: Sequence[ForwardInput], normed_features: Rows) -> Rows:
        embeddings = self._embedding.look_up([token for each in inputs for token in each.tokens])
        return self.weights.kit.join([self._embedding_norm(embeddings), normed_features], 1)


class _Eagle3Network(_Network):
    """Its matrix merges the target's taps. Attention reads the embedding and the feature side by side."""

    def __init__(self, weights: HeadWeights) -> None:
        super().__init__(weights)
        self._joined_norm = weights.norm("joined_norm")
        self._tap_norms = [weights.norm(f"tap_norm_{index}") for index in range(len(weights.spec.taps))]

    def from_target(self, features: Rows) -> Rows:
        taps = self._joined_norm(features).reshape(len(features), len(self._tap_norms), -1)
        return self._fc(self.weights.kit.join([norm(taps[:, index]) for index, norm in enumerate(self._tap_norms)], 1))

    def run(self, inputs: Sequence[ForwardInput], features: Rows) -> Rows:
        normed = self._feature_norm(features)
        residual = normed if self.weights.spec.normed_residual else features
        return self.layers.run(inputs, residual, self._side_by_side(inputs, normed))


class EagleSource(CachingHead):
    def __init__(self, network: _Network, setup: SourceSetup) -> None:
        super().__init__(network.weights, setup)
        self._network, self._layers = network, network.layers
        self._vocabulary = DraftVocabulary(self._kit, setup, network.weights.token_ids)

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        return self._vocabulary.score(self._network.lm_head, frontiers, last_states(frontiers, self._step))

    def rows(self, frontier: Frontier) -> Sequence[int | None]:
        return rows_within_depth(frontier)

    def _store(self, state: Context, features: Rows, text: Sequence[int]) -> None:
        next_tokens = text[state.num_stored + 1 : state.num_stored + 1 + len(features)]
        self._network.run([state.chain(next_tokens)], self._network.from_target(features))

    def _step(self, levels: list[Level]) -> tuple[Rows, Rows]:
        """All trees have their roots expanded in the same step."""
        are_roots = levels[0].nodes == [0]
        inputs, parts = zip(*map(_root_input if are_roots else _guess_input, levels), strict=True)
        features = self._kit.join([rows for each in parts for rows in each])
        states = self._network.run(inputs, self._network.from_target(features) if are_roots else features)
        for level in levels if are_roots else ():
            level.frontier.state.mark_stored()
        normed = self._network.final_norm(states)
        return normed, normed if self._network.weights.spec.passes_normed else states


def _root_input(level: Level) -> tuple[ForwardInput, list[Rows]]:
    """The root's row is the last of those whose features wait."""
    state, text = level.frontier.state, level.frontier.text
    state.cut(len(text) - 1)
    state.slots = {0: len(text) - 2 - state.first}
    return state.chain(text[state.num_stored + 1 :], [len(state.waiting) - 1]), [state.waiting]


def _guess_input(level: Level) -> tuple[ForwardInput, list[Rows]]:
    state = level.frontier.state
    state.slots |= {node: slot for slot, node in enumerate(level.nodes, len(state.cache))}
    parent_slots = [state.slots[parent] for parent in level.parents]
    features = [state.by_node[parent] for parent in level.parents]
    return ForwardInput(state.cache, level.tokens, parent_slots, range(len(level.nodes))), features


def load_eagle(weights: HeadWeights) -> Head:
    network = (_Eagle3Network if weights.spec.method == "eagle3" else _Network)(weights)
    return Head(lambda setup: EagleSource(network, setup), weights.kit.weight_bytes, network.layers.cache_size)
