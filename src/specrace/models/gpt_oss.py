"""gpt-oss: experts with biases and a clamped SwiGLU, attention with sinks, and a short window in every other layer."""

import re
from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.checkpoints.tensors import Mxfp4Tensor, every_other_row, transposed_stack
from specrace.models import llama
from specrace.models.dense import SLIDING, attention_biases, dense_spec, factor, layer_types, with_attention
from specrace.models.experts import GGUF_SETTINGS, read_moe, with_experts
from specrace.models.spec import Activation, ModelSpec, Tensors

_MLP = "model.layers.{}.mlp"
TENSOR_NAMES = {
    **llama.TENSOR_NAMES,
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    "sinks": ("model.layers.{}.self_attn.sinks", "blk.{}.attn_sinks"),
    "router": (f"{_MLP}.router", "blk.{}.ffn_gate_inp"),
    "expert_gate": (f"{_MLP}.experts.gate_proj", "blk.{}.ffn_gate_exps"),
    "expert_up": (f"{_MLP}.experts.up_proj", "blk.{}.ffn_up_exps"),
    "expert_down": (f"{_MLP}.experts.down_proj", "blk.{}.ffn_down_exps"),
}
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"sliding_window": 128, "attention_bias": True, "rope_theta": 150000}
_DEFAULTS |= {"num_experts": 128, "num_experts_per_tok": 4}
_OPTIONAL = GGUF_SETTINGS | {
    "expert_feed_forward_length": "intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
}
_REQUIRED = (*GGUF_SETTINGS, "expert_feed_forward_length", "attention.sliding_window")
_REQUIRED += ("rope.freq_base", "rope.scaling.type")
GGUF = GgufLayout("gpt-oss", ("<|return|>", "<|call|>", "<|endoftext|>"), optional=_OPTIONAL, required=_REQUIRED)
_STORED_EXPERTS = re.compile(r"(.+\.experts\.)(gate_up|down)_proj(|_blocks|_bias)")


def read_spec(config: dict[str, Any]) -> ModelSpec:
    # Most GGUF files do not say that YaRN's ramp starts and ends between pairs of dimensions.
    config = _DEFAULTS | ({"truncate": False} if config.get("from_gguf") else {"rope_parameters": _YARN}) | config
    config["layer_types"] = layer_types(config, SLIDING, "sliding_window_pattern", 2)
    biased = [*attention_biases(config), "router", "expert_gate", "expert_up", "expert_down"]
    spec = with_attention(dense_spec(config, TENSOR_NAMES, biased=biased, slides=True), has_sinks=True)
    activation = Activation(factor(config, "swiglu_alpha", 1.702), limit=factor(config, "swiglu_limit", 7), up_offset=1)
    spec = spec._replace(activation=activation, rearrange=_separate_experts)
    return with_experts(spec, read_moe(config, "intermediate_size"))


def _separate_experts(tensors: Tensors) -> Tensors:
    """In safetensors, the rows of gate and up alternate, and a matrix is either transposed or in two MXFP4 parts."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if match := _STORED_EXPERTS.fullmatch(name):
            module, kind, part = match.groups()
            del result[name]
            if part == "_blocks":
                tensor = Mxfp4Tensor.of(tensor, result.pop(f"{module}{kind}_proj_scales", None))
            elif not part:
                tensor = transposed_stack(tensor)
            suffix = "bias" if part == "_bias" else "weight"
            for first, role in enumerate(kind.split("_")):
                result[f"{module}{role}_proj.{suffix}"] = tensor if kind == "down" else every_other_row(tensor, first)
    return result
