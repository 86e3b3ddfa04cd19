"""Gemma 4 is Gemma 3 with larger heads in its full layers, normed values, and a scale at the end of each layer.

The E models add per-layer embeddings, and their last layers reuse the keys and values of earlier ones. The mixture of
experts runs beside a dense network.
"""

from collections.abc import Mapping
from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.errors import SpecraceError
from specrace.models import gemma3
from specrace.models.dense import FULL, SLIDING, flag, layer_types, per_layer, read_attention, size
from specrace.models.experts import expert_names, read_moe
from specrace.models.spec import AttentionSpec, ModelSpec, Tensors
from specrace.utils.checks import check_int, invalid_value

_LAYER = "model.layers.{}"
TENSOR_NAMES = {
    **gemma3.TENSOR_NAMES,
    **expert_names(""),
    "output_scale": (f"{_LAYER}.layer_scalar", "blk.{}.layer_output_scale"),
    "router": (f"{_LAYER}.router.proj", "blk.{}.ffn_gate_inp"),
    "router_scale": (f"{_LAYER}.router.scale", "blk.{}.ffn_gate_inp.scale"),
    "per_expert_scale": (f"{_LAYER}.router.per_expert_scale", "blk.{}.ffn_down_exps.scale"),
    "dense_output_norm": (f"{_LAYER}.post_feedforward_layernorm_1", "blk.{}.post_ffw_norm_1"),
    "moe_norm": (f"{_LAYER}.pre_feedforward_layernorm_2", "blk.{}.pre_ffw_norm_2"),
    "moe_output_norm": (f"{_LAYER}.post_feedforward_layernorm_2", "blk.{}.post_ffw_norm_2"),
    "per_layer_embedding": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    "per_layer_projection": ("model.per_layer_model_projection", "per_layer_model_proj"),
    "per_layer_norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    "per_layer_gate": (f"{_LAYER}.per_layer_input_gate", "blk.{}.inp_gate"),
    "per_layer_down": (f"{_LAYER}.per_layer_projection", "blk.{}.proj"),
    "per_layer_output_norm": (f"{_LAYER}.post_per_layer_input_norm", "blk.{}.post_norm"),
}
_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads", "intermediate_size", "attention_k_eq_v"}
_OPTIONAL = {
    **gemma3.GGUF.optional,
    "attention.key_length": "global_head_dim",
    "attention.key_length_swa": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_REQUIRED = (
    *gemma3.GGUF.required,
    *("attention.key_length_swa", "attention.sliding_window", "attention.sliding_window_pattern"),
    *("attention.shared_kv_layers", "embedding_length_per_layer_input", "feed_forward_length"),
)


def _from_gguf(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """A GGUF file lists some sizes by layer, and has no value matrix where the keys are the values."""
    kinds = layer_types(config, SLIDING, "sliding_window_pattern", 6)
    if kinds[-1] != FULL:
        raise invalid_value("sliding_window_pattern", config["sliding_window_pattern"], "false for the last layer")
    if config["rotary_dim"] not in (None, config["global_head_dim"]):
        raise invalid_value("rope.dimension_count", config["rotary_dim"], "the size of a head in a full layer")
    if "rope_freqs.weight" not in tensors:  # It says which dimensions of those heads turn.
        raise SpecraceError("the tensor rope_freqs.weight is missing; convert the model to GGUF again")
    listed = {key: per_layer(config, key) for key in _PER_LAYER_KEYS if isinstance(config.get(key), list)}
    overrides = {
        index: {key: values[index] for key, values in listed.items()}
        | {"attention_k_eq_v": f"blk.{index}.attn_k.weight" in tensors and f"blk.{index}.attn_v.weight" not in tensors}
        | ({"head_dim": config.get("global_head_dim")} if kind == FULL else {})
        for index, kind in enumerate(kinds)
    }
    changes = {"per_layer_config": overrides, "enable_moe_block": bool(config.get("num_experts")), "rotary_dim": None}
    return config | {key: values[0] for key, values in listed.items()} | changes | {"rope_parameters": {}}


GGUF = GgufLayout(
    "gemma4", ("<turn|>", "<eos>", "<|tool_response>"), optional=_OPTIONAL, required=_REQUIRED, translate=_from_gguf
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    if config.get("rope_parameters") is None:
        config["rope_parameters"] = _ROPE
    spec = gemma3.gemma_spec(config | {"rope_parameters": None, "rope_scaling": None}, TENSOR_NAMES)
    kinds = [*layer_types(config, SLIDING, "sliding_window_pattern", 6)[:-1], FULL]
    num_own = len(kinds) - check_int("num_kv_shared_layers", config.get("num_kv_shared_layers") or 0, 0, len(kinds))
    sources = {kind: index for index, kind in enumerate(kinds[:num_own])}
    if sources.keys() != set(kinds):
        raise invalid_value("num_kv_shared_layers", len(kinds) - num_own, "small enough to leave a layer of each type")
    moe = read_moe(config, "moe_intermediate_size", "top_k_experts") if flag(config, "enable_moe_block") else None
    layers = list(spec.layers)
    for index, (kind, own) in enumerate(zip(kinds, _layer_configs(config, kinds), strict=True)):
        attention, intermediate_size = _attention(own, kind), size(own, "intermediate_size")
        if index >= num_own:
            source = layers[sources[kind]].mixer
            assert isinstance(source, AttentionSpec)
            attention = source._replace(kv_source=sources[kind])
            intermediate_size *= 1 + flag(config, "use_double_wide_mlp")
        layers[index] = layers[index]._replace(mixer=attention, intermediate_size=intermediate_size, moe=moe)
    default_size = 256 if config["model_type"] == "gemma4_text" else 0
    per_layer_size = config.get("hidden_size_per_layer_input", default_size) or 0
    per_layer_size = check_int("hidden_size_per_layer_input", per_layer_size, 0, 4095)
    return spec._replace(layers=tuple(layers), per_layer_size=per_layer_size)


def _layer_configs(config: dict[str, Any], kinds: list[str]) -> list[dict[str, Any]]:
    """transformers saves what differs between the layers as `per_layer_config`. The published files have older keys."""
    if (stated := config.get("per_layer_config")) is None:
        full = {"head_dim": config.get("global_head_dim", 512)}
        if flag(config, "attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        return [config | (full if kind == FULL else {}) for kind in kinds]
    if not isinstance(stated, Mapping) or not all(
        str(index).isdecimal() and isinstance(own, Mapping) and own.keys() <= _PER_LAYER_KEYS
        for index, own in stated.items()
    ):
        raise invalid_value("per_layer_config", stated, "a mapping from layers to the sizes of their heads")
    by_index = {int(index): dict(own) for index, own in stated.items()}
    return [config | by_index.get(index, {}) for index in range(len(kinds))]


def _attention(config: dict[str, Any], kind: str) -> AttentionSpec:
    attention = read_attention(gemma3.config_for(config, kind))._replace(scale=1, qk_norm=True, value_norm=True)
    if kind == SLIDING:
        return attention._replace(window=size(config, "sliding_window"))
    return attention._replace(keys_are_values=flag(config, "attention_k_eq_v"))
