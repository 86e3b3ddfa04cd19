"""Reads the config keys that transformers' dense decoders have in common. Each family's file adds what is its own."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from specrace.models.rope import Rope, read_rope, rope_settings, yarn_context_length
from specrace.models.spec import MAX_SIZE, AttentionSpec, LayerSpec, ModelSpec, TensorNames
from specrace.utils.checks import check_choice, check_float, check_int, invalid_value

FULL, SLIDING = "full_attention", "sliding_attention"


def dense_spec(
    config: dict[str, Any],
    tensor_names: TensorNames,
    *,
    biased: Collection[str] = (),
    qk_norm: bool = False,
    slides: bool = False,
    rope: Callable[[Mapping[str, Any], int], Rope] = read_rope,
) -> ModelSpec:
    """Return the spec of a model whose layers differ at most in their windows. A bad value raises SpecraceError.

    If `slides`, then `sliding_window` applies to the layers that `layer_types` names, or else to those from
    `max_window_layers` on.
    """
    if config.get("is_causal") is False:
        raise invalid_value("is_causal", False, "true")
    if config.get("per_layer_config"):
        raise invalid_value("per_layer_config", config["per_layer_config"], "left out, as all layers must be alike")
    check_choice("hidden_act", config.get("hidden_act", "silu"), ["silu", "swish"])
    max_positions = min(check_int("max_position_embeddings", config.get("max_position_embeddings"), 1), MAX_SIZE)
    full = read_attention(config, rope)._replace(qk_norm=qk_norm)
    attentions = [full] * size(config, "num_hidden_layers", most=4096)
    if slides and config["sliding_window"] is not None:
        for index in _sliding_layers(config, len(attentions)):
            attentions[index] = full._replace(window=size(config, "sliding_window"))
    return ModelSpec(
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        max_positions=min(yarn_context_length(max_positions, rope_settings(config)), MAX_SIZE),
        layers=tuple(LayerSpec(mixer, size(config, "intermediate_size"), biased) for mixer in attentions),
        ties_embeddings=flag(config, "tie_word_embeddings"),
        norm_epsilon=check_float("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0, 1),
        tensor_names=tensor_names,
    )


def read_attention(
    config: Mapping[str, Any], rope: Callable[[Mapping[str, Any], int], Rope] = read_rope
) -> AttentionSpec:
    """Return full attention with the config's heads and RoPE, and the usual scale."""
    hidden_size, num_heads = size(config, "hidden_size"), size(config, "num_attention_heads", most=4096)
    num_kv_heads = size(config, "num_key_value_heads", num_heads)
    head_dim = size(config, "head_dim", hidden_size // num_heads, 512)
    if num_heads % num_kv_heads:
        raise invalid_value("num_key_value_heads", num_kv_heads, f"a divisor of the {num_heads} attention heads")
    if head_dim % 2:
        raise invalid_value("head_dim", head_dim, "even")
    scale = 1 / math.sqrt(head_dim)
    return AttentionSpec(num_heads, num_kv_heads, head_dim, rope(config, head_dim), MAX_SIZE, scale, qk_norm=False)


def with_attention(spec: ModelSpec, layers: Collection[int] | None = None, **changes: Any) -> ModelSpec:
    """Change fields of the attention in these layers, or in all."""
    changed = [
        layer._replace(mixer=cast(AttentionSpec, layer.mixer)._replace(**changes))
        if layers is None or index in layers
        else layer
        for index, layer in enumerate(spec.layers)
    ]
    return spec._replace(layers=tuple(changed))


def size(config: Mapping[str, Any], key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
    return check_int(key, default if config.get(key) is None else config[key], 1, most)


def factor(config: Mapping[str, Any], key: str, default: float) -> float:
    """Return a positive number of the config, or the default if it is absent or null."""
    return default if config.get(key) is None else check_float(key, config[key], 1e-12, 1e12)


def flag(config: Mapping[str, Any], key: str) -> bool:
    """Return a switch of the config, which is off if it is absent or null."""
    if config.get(key) not in (None, False, True):
        raise invalid_value(key, config[key], "true or false")
    return bool(config.get(key))


def attention_biases(config: Mapping[str, Any]) -> list[str]:
    return ["query", "key", "value", "output"] if flag(config, "attention_bias") else []


def per_layer(config: Mapping[str, Any], key: str) -> Sequence[Any]:
    """Return a list of the config that must have an item for each layer."""
    values, num_layers = config.get(key), size(config, "num_hidden_layers", most=4096)
    if not isinstance(values, list) or len(values) != num_layers:
        raise invalid_value(key, values, f"a list with an item for each of the {num_layers} layers")
    return values


def layer_types(config: Mapping[str, Any], other: str, period_key: str, period: int) -> list[str]:
    """Return each layer's type, which is FULL or `other`.

    Without `layer_types`, every so many layers is full. GGUF files may list instead which layers are of the other type.
    """
    if config.get("layer_types") is not None:
        return [check_choice("a layer type", kind, [FULL, other]) for kind in per_layer(config, "layer_types")]
    if isinstance(config.get(period_key), list):
        return [other if is_other else FULL for is_other in per_layer(config, period_key)]
    period, num_layers = size(config, period_key, period), size(config, "num_hidden_layers", most=4096)
    return [other if (index + 1) % period else FULL for index in range(num_layers)]


def _sliding_layers(config: Mapping[str, Any], num_layers: int) -> Collection[int]:
    if config.get("layer_types") is None:
        return range(check_int("max_window_layers", config["max_window_layers"], 0), num_layers)
    return [index for index, kind in enumerate(layer_types(config, SLIDING, "", 1)) if kind == SLIDING]
