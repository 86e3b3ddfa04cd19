"""Gemma 4's assistant: a few narrow Gemma layers that attend to the target's keys and values, and store none."""

from collections.abc import Mapping
from typing import Any

from specrace.errors import SpecraceError
from specrace.models import gemma4
from specrace.models.dense import flag, size
from specrace.models.heads.spec import HeadSpec, TargetShape, require_equal
from specrace.models.shapes import Shapes
from specrace.models.spec import MAX_SIZE, AttentionSpec, LayerSpec, ModelSpec
from specrace.utils.checks import invalid_value

_NAMES = {
    "fc": ("pre_projection",),
    "post_projection": ("post_projection",),
    "centroids": ("masked_embedding.centroids",),
    "lm_head": ("lm_head", "model.embed_tokens"),
}


def read_assistant(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    if not isinstance(text := config.get("text_config"), Mapping):
        raise invalid_value("text_config", text, "an object")
    if target.spec is None or "output_scale" not in target.spec.tensor_names:
        raise SpecraceError("it needs a Gemma 4 on the native back end, whose cache it reads")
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
    for index, source in reversed(list(enumerate(each.mixer for each in target.layers))):
        assert isinstance(source, AttentionSpec)
        if source.kv_source is None and (source.window < MAX_SIZE) == (own.window < MAX_SIZE):
            require_equal("head size", own.head_dim, source.head_dim)
            require_equal("number of key-value heads", own.num_kv_heads, source.num_kv_heads)
            return layer._replace(mixer=own._replace(kv_source=index, window=source.window))
    raise SpecraceError("it has sliding layers, and the target has none")
