"""Gemma 3 has GELU, a norm after each block as well as before it, and sliding layers with a RoPE of their own."""

import math
from collections.abc import Mapping
from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import qwen3
from specrace.models.dense import (
    FULL,
    SLIDING,
    attention_biases,
    dense_spec,
    factor,
    flag,
    layer_types,
    size,
    with_attention,
)
from specrace.models.rope import read_rope
from specrace.models.spec import Activation, ModelSpec, TensorNames
from specrace.utils.checks import check_choice, invalid_value

TENSOR_NAMES = {
    **qwen3.TENSOR_NAMES,
    "attention_output_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    "mlp_norm": ("model.layers.{}.pre_feedforward_layernorm", "blk.{}.ffn_norm"),
    "mlp_output_norm": ("model.layers.{}.post_feedforward_layernorm", "blk.{}.post_ffw_norm"),
}
# The configs of the multimodal models leave out every value that equals its default.
DEFAULTS = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
DEFAULTS |= {"tie_word_embeddings": True, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_OPTIONAL = {
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
GGUF = GgufLayout(
    "gemma3",
    ("<end_of_turn>", "<eos>"),
    optional=_OPTIONAL,
    required=("rope.freq_base", "attention.key_length"),
    required_past={"rope.scaling.type": 32768},  # Every model with a longer context scales its RoPE.
    required_without_yarn=("attention.sliding_window",),  # Rnj-1 has this architecture with YaRN and no window.
)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_LAYERS_OF_27B = 62


def read_spec(config: dict[str, Any]) -> ModelSpec:
    if from_gguf := flag(config, "from_gguf"):
        config = {"sliding_window": None, "query_pre_attn_scalar": _unstated_scalar(config)} | config
    config = DEFAULTS | config
    if config.get("attn_logit_softcapping") is not None:
        raise invalid_value("attn_logit_softcapping", config["attn_logit_softcapping"], "null")
    spec = gemma_spec(config, TENSOR_NAMES)
    if config["sliding_window"] is not None:
        kinds = layer_types(config, SLIDING, "sliding_window_pattern", 6)
        rope = read_rope(config_for(config, SLIDING), size(config, "head_dim"))
        sliding = [index for index, kind in enumerate(kinds) if kind == SLIDING]
        spec = with_attention(spec, sliding, rope=rope, window=size(config, "sliding_window"))
    spec = with_attention(spec, scale=1 / math.sqrt(factor(config, "query_pre_attn_scalar", 256)))
    return spec._replace(norm_offset=0 if from_gguf else 1)  # llama.cpp's converter has added it.


def gemma_spec(config: dict[str, Any], tensor_names: TensorNames) -> ModelSpec:
    """Return what Gemma 3 and 4 have in common, with full attention in every layer."""
    check_choice("hidden_activation", config.get("hidden_activation", "gelu_pytorch_tanh"), ["gelu_pytorch_tanh"])
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise invalid_value("use_bidirectional_attention", config["use_bidirectional_attention"], "off for text")
    plain = {"hidden_act": "silu", "per_layer_config": None, "rope_parameters": None, "rope_scaling": None}
    spec = dense_spec(config | plain, tensor_names, biased=attention_biases(config), qk_norm=True)
    return with_attention(spec, rope=read_rope(config_for(config, FULL), size(config, "head_dim")))._replace(
        activation=Activation(_GELU_SLOPE, _GELU_SLOPE * 0.044715),
        embedding_scale=math.sqrt(spec.hidden_size),
        logit_cap=factor(config, "final_logit_softcapping", 0) if config.get("final_logit_softcapping") else 0,
    )


def config_for(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Return the config with only the RoPE settings of one type of layer, from the older keys or the newer."""
    by_kind = config.get("rope_parameters") or {}
    own = by_kind.get(kind) or {} if isinstance(by_kind, Mapping) and by_kind.keys() <= {FULL, SLIDING} else None
    if not isinstance(own, Mapping):
        raise invalid_value("rope_parameters", by_kind, "an object for each type of layer")
    scaling = (config.get("rope_scaling") or {}) if kind == FULL else {}
    if not isinstance(scaling, Mapping):
        raise invalid_value("rope_scaling", scaling, "an object")
    theta = config.get("rope_theta", 1e6) if kind == FULL else config.get("rope_local_base_freq", 1e4)
    return {**config, "rope_theta": theta, "rope_parameters": None, "rope_scaling": {**own, **scaling}}


def _unstated_scalar(config: Mapping[str, Any]) -> int:
    """GGUF files leave out the attention's scale. It follows from the head's size in every model but the 27B."""
    if config["num_hidden_layers"] == _LAYERS_OF_27B:
        return size(config, "hidden_size") // size(config, "num_attention_heads")
    return size(config, "head_dim")
