"""Gemma 4's assistant: a few narrow Gemma layers that attend to the target's keys and values, and store none.

So guesses see each other only through their hidden states.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import ForwardInput, Logits
from specrace.backends.head_ops import PANEL_SIZE, Rows
from specrace.checkpoints.tensors import shuffled_rows
from specrace.errors import SpecraceError
from specrace.models import gemma4
from specrace.models.dense import flag, size
from specrace.models.spec import MAX_SIZE, AttentionSpec, LayerSpec, ModelSpec, Shapes
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.context import LastStateHead, Level, last_states
from specrace.speculation.heads.head import HeadSource
from specrace.speculation.heads.spec import HeadSpec, TargetShape, require_equal
from specrace.utils.checks import invalid_value

_NAMES = {
    "fc": ("pre_projection", "nextn.pre_projection"),
    "post_projection": ("post_projection", "nextn.post_projection"),
    "centroids": ("masked_embedding.centroids",),
    "lm_head": ("lm_head", "model.embed_tokens", "token_embd"),
}


def read_assistant(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    if not isinstance(text := config.get("text_config"), Mapping):
        raise invalid_value("text_config", text, "an object")
    if target.spec is None or "output_scale" not in target.spec.tensor_names:
        raise SpecraceError("it needs a Gemma 4 on the native or the gpu back end, whose cache it reads")
    model = gemma4.read_spec({**text, "model_type": "", "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    require_equal("vocabulary", model.vocab_size, target.vocab_size)
    require_equal("hidden size", config.get("backbone_hidden_size"), target.hidden_size)
    layers = tuple(_reading(layer, target.spec) for layer in model.layers)
    width, clusters_per_step = model.hidden_size, 0
    parts: Shapes = {"fc": (width, 2 * target.hidden_size), "post_projection": (target.hidden_size, width)}
    parts |= {"final_norm": (width,), "lm_head": (model.vocab_size, width)}
    if flag(config, "use_ordered_embeddings"):
        num_clusters = size(config, "num_centroids", 2048)
        if model.vocab_size % num_clusters:
            raise invalid_value("num_centroids", num_clusters, "a divisor of the vocabulary's size")
        parts["centroids"] = (num_clusters, width)
        clusters_per_step = size(config, "centroid_intermediate_top_k", 32, num_clusters)
    model = model._replace(
        layers=layers,
        tensor_names={**model.tensor_names, **_NAMES},
        ties_embeddings=False,
        embedding_scale=target.spec.embedding_scale,
        logit_cap=0,
    )
    return HeadSpec("assistant", model, parts, (target.num_layers,), clusters_per_step=clusters_per_step)


def _reading(layer: LayerSpec, target: ModelSpec) -> LayerSpec:
    """A sliding layer reads the target's last sliding layer that stores keys, and a full layer its last full one."""
    own = layer.mixer
    assert isinstance(own, AttentionSpec)
    for index, source in reversed(list(enumerate(mixer for mixer, *_ in target.layers))):
        assert isinstance(source, AttentionSpec)
        if source.kv_source is None and (source.window < MAX_SIZE) == (own.window < MAX_SIZE):
            require_equal("head size", own.head_dim, source.head_dim)
            require_equal("number of key-value heads", own.num_kv_heads, source.num_kv_heads)
            return layer._replace(mixer=own._replace(kv_source=index, window=source.window))
    raise SpecraceError("it has sliding layers, and the target has none")


class _Clusters:
    """An output layer that scores only the tokens of a state's best clusters. Each cluster gets panels of its own."""

    def __init__(self, head: HeadSource, token_order: NDArray[np.intp]) -> None:
        self._ops, self._count = head.ops, head.spec.clusters_per_step
        self._centroids = head.linear("centroids", is_output=True)
        clusters = token_order.reshape(self._centroids.num_outputs, -1)
        num_panels = math.ceil(clusters.shape[1] / PANEL_SIZE)
        self._tokens = np.pad(clusters, [(0, 0), (0, num_panels * PANEL_SIZE - clusters.shape[1])], "edge")
        self._panels = np.arange(len(clusters) * num_panels, dtype=np.int32).reshape(-1, num_panels)
        self._lm_head = self._ops.linear(shuffled_rows(head.tensor("lm_head"), self._tokens.ravel()), is_output=True)

    def logits(self, states: Rows) -> Logits:
        """The rows are scored together, and each then loses the clusters that only the others chose."""
        best = np.argsort(-self._ops.to_host(self._centroids(states)), kind="stable")[:, : self._count]
        chosen = np.unique(best)
        scores = self._lm_head(states, self._panels[chosen].ravel()).reshape(len(states), len(chosen), -1)
        for row, own in enumerate(best):
            scores[row, ~np.isin(chosen, own)] = -math.inf
        return self._ops.logits(scores.reshape(len(states), -1), self._tokens[chosen].ravel())


class AssistantHead(LastStateHead):
    def _load_parts(self) -> None:
        self._pre_projection, self._post_projection = self.linear("fc"), self.linear("post_projection")
        self._final_norm = self.norm("final_norm")
        self._output = self.own_or_shared("lm_head") if self.token_ids is None else _Clusters(self, self.token_ids)

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        output, states = self._output, last_states(frontiers, self._step)
        if not isinstance(output, _Clusters):
            return self._score(output, frontiers, states)
        return [output.logits(self.ops.join(rows)) if rows else self._no_logits for rows in states]

    def _step(self, levels: list[Level]) -> tuple[Rows, Rows]:
        ops, inputs, hidden = self.ops, [], []
        for level in levels:
            state, count = level.frontier.state, len(level.nodes)
            inputs.append(ForwardInput(state.target_cache, level.tokens, [0] * count, range(count)))
            hidden += [state.hidden] if level.nodes == [0] else [state.by_node[node] for node in level.parents]
        embeddings = ops.embedding.look_up([token for level in levels for token in level.tokens])
        joined = ops.join([embeddings * self.spec.model.embedding_scale, ops.join(hidden)], 1)
        states = self._final_norm(self._layers.run(inputs, self._pre_projection(joined)))
        return states, self._post_projection(states)
