"""Reads the config keys that transformers' dense decoders have in common. Each family's file adds what is its own."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from specrace.models.rope import read_rope, rope_settings, yarn_context_length
from specrace.models.spec import MAX_SIZE, AttentionSpec, LayerSpec, ModelSpec
from specrace.utils.checks import check_choice, check_float, check_int, invalid_value


def dense_spec(
    config: dict[str, Any],
    tensor_names: Mapping[str, tuple[str, str]],
    *,
    biased: Collection[str] = (),
    qk_norm: bool = False,
    slides: bool = False,
) -> ModelSpec:
    """Return the spec of a model whose layers differ at most in their windows. A bad value raises SpecraceError.

    If `slides`, then `sliding_window` applies to the layers that `layer_types` names, or else to those from
    `max_window_layers` on.
    """

    def size(key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        return check_int(key, default if config.get(key) is None else config[key], 1, most)

    if config.get("is_causal") is False:
        raise invalid_value("is_causal", False, "true")
    if config.get("per_layer_config"):
        raise invalid_value("per_layer_config", config["per_layer_config"], "left out, as all layers must be alike")
    check_choice("hidden_act", config.get("hidden_act", "silu"), ["silu", "swish"])
    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads", most=4096)
    num_kv_heads, head_dim = size("num_key_value_heads", num_heads), size("head_dim", hidden_size // num_heads, 512)
    if num_heads % num_kv_heads:
        raise invalid_value("num_key_value_heads", num_kv_heads, f"a divisor of the {num_heads} attention heads")
    if head_dim % 2:
        raise invalid_value("head_dim", head_dim, "even")

    max_positions = min(check_int("max_position_embeddings", config["max_position_embeddings"], 1), MAX_SIZE)
    scale = 1 / float(np.float32(math.sqrt(head_dim)))  # The released bits depend on rounding the root to float32.
    full = AttentionSpec(num_heads, num_kv_heads, head_dim, read_rope(config, head_dim), MAX_SIZE, scale, qk_norm)
    attentions = [full] * size("num_hidden_layers", most=4096)
    if slides and config["sliding_window"] is not None:
        for index in _sliding_layers(config, len(attentions)):
            attentions[index] = full._replace(window=size("sliding_window"))
    return ModelSpec(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        max_positions=min(yarn_context_length(max_positions, rope_settings(config)), MAX_SIZE),
        layers=tuple(LayerSpec(each, size("intermediate_size"), biased) for each in attentions),
        ties_embeddings=flag(config, "tie_word_embeddings"),
        norm_epsilon=check_float("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0, 1),
        tensor_names=tensor_names,
    )


def flag(config: Mapping[str, Any], key: str) -> bool:
    """Return a switch of the config, which is off if it is absent or null."""
    if config.get(key) not in (None, False, True):
        raise invalid_value(key, config[key], "true or false")
    return bool(config.get(key))


def _sliding_layers(config: Mapping[str, Any], num_layers: int) -> Collection[int]:
    kinds, choices = config.get("layer_types"), ["full_attention", "sliding_attention"]
    if kinds is None:
        return range(check_int("max_window_layers", config["max_window_layers"], 0), num_layers)
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise invalid_value("layer_types", kinds, f"a list of {num_layers} names")
    return [at for at, kind in enumerate(kinds) if check_choice("a layer type", kind, choices) == "sliding_attention"]
