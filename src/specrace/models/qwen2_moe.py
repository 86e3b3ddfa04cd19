"""Qwen1.5-MoE and Qwen2-MoE: experts in some or all layers, beside a shared expert that has a sigmoid gate."""

from collections.abc import Mapping
from typing import Any

from specrace.models import llama, qwen2
from specrace.models.dense import dense_spec, flag, size
from specrace.models.experts import GGUF_SETTINGS, expert_names, read_moe
from specrace.models.spec import ModelSpec, Tensors
from specrace.utils.checks import invalid_value

_SHARED = "model.layers.{}.mlp.shared_expert"
EXPERT_NAMES = {
    **expert_names("mlp."),
    "shared_gate": (f"{_SHARED}.gate_proj", "blk.{}.ffn_gate_shexp"),
    "shared_up": (f"{_SHARED}.up_proj", "blk.{}.ffn_up_shexp"),
    "shared_down": (f"{_SHARED}.down_proj", "blk.{}.ffn_down_shexp"),
    "shared_weight": (f"{_SHARED}_gate", "blk.{}.ffn_gate_inp_shexp"),
}
EXPERT_SETTINGS = GGUF_SETTINGS | {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 16, "qkv_bias": True}
_DEFAULTS |= {"num_experts": 60, "num_experts_per_tok": 4}
_DEFAULTS |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}


def with_expert_sizes(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Early GGUF files leave out the experts' sizes. As in llama.cpp, they then follow from the dense network's."""
    dense_size = size(config, "intermediate_size")
    expert_size = dense_size // size(config, "num_experts_per_tok")
    return {"moe_intermediate_size": expert_size, "shared_expert_intermediate_size": dense_size} | config


GGUF = qwen2.GGUF._replace(
    architecture="qwen2moe",
    optional=EXPERT_SETTINGS | dict.fromkeys(["expert_weights_norm", "norm_top_k_prob"], "norm_topk_prob"),
    required=("rope.freq_base", *GGUF_SETTINGS),
    translate=with_expert_sizes,
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    biased = ["query", "key", "value"] if flag(config, "qkv_bias") else []
    spec = dense_spec(config, {**llama.TENSOR_NAMES, **EXPERT_NAMES}, biased=biased)
    return with_sparse_layers(spec, config, size(config, "shared_expert_intermediate_size"))


def with_sparse_layers(spec: ModelSpec, config: Mapping[str, Any], shared_size: int) -> ModelSpec:
    """Put experts in the layers that the config does not keep dense."""
    if flag(config, "use_sliding_window"):
        raise invalid_value("use_sliding_window", True, "false in a mixture of experts")
    moe = read_moe(config, "moe_intermediate_size")
    moe = moe._replace(renormalizes=flag(config, "norm_topk_prob"), shared_size=shared_size)
    step, dense = size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise invalid_value("mlp_only_layers", dense, "a list of layers")
    layers = [
        layer if index in dense or (index + 1) % step else layer._replace(intermediate_size=0, moe=moe)
        for index, layer in enumerate(spec.layers)
    ]
    return spec._replace(layers=tuple(layers))
