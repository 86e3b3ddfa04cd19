"""LFM2 and LFM2.5. Most layers have a gated short convolution, and the others attention with a norm on each head.

A GGUF file marks the layers with a convolution by giving them no key heads.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specrace.checkpoints import StoredTensor
from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import llama
from specrace.models.dense import FULL, dense_spec, factor, flag, layer_types, per_layer, size
from specrace.models.spec import MAX_TAPS, Floats, ModelSpec, Shapes, TensorNames
from specrace.utils.checks import check_float, check_int, invalid_value

_CONV, _LAYER = "conv", "model.layers.{}"
TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "attention_norm": (f"{_LAYER}.operator_norm", "blk.{}.attn_norm"),
    "output": (f"{_LAYER}.self_attn.out_proj", "blk.{}.attn_output"),
    "query_norm": (f"{_LAYER}.self_attn.q_layernorm", "blk.{}.attn_q_norm"),
    "key_norm": (f"{_LAYER}.self_attn.k_layernorm", "blk.{}.attn_k_norm"),
    "short_input": (f"{_LAYER}.conv.in_proj", "blk.{}.shortconv.in_proj"),
    "short_output": (f"{_LAYER}.conv.out_proj", "blk.{}.shortconv.out_proj"),
    "short_convolution": (f"{_LAYER}.conv.conv", "blk.{}.shortconv.conv"),
    "mlp_norm": (f"{_LAYER}.ffn_norm", "blk.{}.ffn_norm"),
    "gate": (f"{_LAYER}.feed_forward.w1", "blk.{}.ffn_gate"),
    "up": (f"{_LAYER}.feed_forward.w3", "blk.{}.ffn_up"),
    "down": (f"{_LAYER}.feed_forward.w2", "blk.{}.ffn_down"),
    "final_norm": ("model.embedding_norm", "token_embd_norm"),
}
_DEFAULTS = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6}
_DEFAULTS |= {"norm_eps": 1e-5, "tie_word_embeddings": True}


class ConvolutionSpec(NamedTuple):
    """A gated short convolution over the last `width` tokens. `RecurrentSpec` describes the methods."""

    width: int

    def block(self) -> tuple[str, tuple[int, ...]]:
        return "ShortConvolution", ()

    def shapes(self, hidden: int) -> Shapes:
        return {
            "short_input": (3 * hidden, hidden),
            "short_output": (hidden, hidden),
            "short_convolution": (hidden, self.width),
        }

    def constants(self, role: str, stored: Floats) -> Floats:
        return stored

    def cache_floats(self, hidden: int) -> tuple[int, int]:
        return 0, hidden

    def shrunk(self, few: Callable[[int, int], int]) -> "ConvolutionSpec":
        return self


def translate(config: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    config = config | {"norm_eps": config["rms_norm_eps"], "block_auto_adjust_ff_dim": False}
    if not isinstance(config["num_key_value_heads"], list):
        return config
    counts = [check_int("attention.head_count_kv", count, 0) for count in per_layer(config, "num_key_value_heads")]
    if len(set(counts) - {0}) != 1:
        raise invalid_value("attention.head_count_kv", counts, "the same in all layers that have attention")
    return config | {"num_key_value_heads": max(counts), "layer_types": [FULL if count else _CONV for count in counts]}


GGUF = GgufLayout(
    "lfm2",
    ("<|im_end|>",),
    optional={"shortconv.l_cache": "conv_L_cache", "attention.head_count_kv": "num_key_value_heads"},
    required=("shortconv.l_cache", "attention.head_count_kv", "rope.freq_base"),
    translate=translate,
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    return hybrid_spec(config | {"intermediate_size": _intermediate_size(config)}, TENSOR_NAMES)


def hybrid_spec(config: dict[str, Any], tensor_names: TensorNames) -> ModelSpec:
    """Return the spec of a model with both kinds of mixer, and a dense network in every layer."""
    config = _DEFAULTS | config
    config["rms_norm_eps"] = check_float("norm_eps", config["norm_eps"], 0, 1)
    config["tie_word_embeddings"] = config.get("tie_embedding", config["tie_word_embeddings"])
    if flag(config, "conv_bias"):
        raise invalid_value("conv_bias", True, "false")
    convolution = ConvolutionSpec(check_int("conv_L_cache", config.get("conv_L_cache", 3), 2, MAX_TAPS))
    spec = dense_spec(config, tensor_names, qk_norm=True)
    layers = [
        layer if kind == FULL else layer._replace(mixer=convolution)
        for layer, kind in zip(spec.layers, _layer_types(config), strict=True)
    ]
    return spec._replace(layers=tuple(layers))


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """The first models list their layers with attention, and later ones the type of every layer."""
    indexes, layers = config.get("full_attn_idxs"), range(size(config, "num_hidden_layers"))
    if config.get("layer_types") is not None or indexes is None:
        return layer_types(config, _CONV, "", 1)
    if not isinstance(indexes, list):
        raise invalid_value("full_attn_idxs", indexes, "a list of layers")
    return [FULL if index in indexes else _CONV for index in layers]


def _intermediate_size(config: dict[str, Any]) -> int:
    """A config may state the size of a network without a gate. Two thirds of that give as many weights with one."""
    config = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1} | config
    stated = size(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size", 12288)
    if not flag(config, "block_auto_adjust_ff_dim"):
        return stated
    if config["block_ffn_dim_multiplier"] is None:
        return 2 * stated // 3
    scaled = int(factor(config, "block_ffn_dim_multiplier", 1) * (2 * stated // 3))
    return scaled + -scaled % size(config, "block_multiple_of", 256)
