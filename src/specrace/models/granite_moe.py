"""Granite with a mixture of experts, and in some models a shared expert."""

from typing import Any

from specrace.models import granite, llama
from specrace.models.dense import size
from specrace.models.experts import GGUF_SETTINGS, expert_names, read_moe, with_experts
from specrace.models.spec import ModelSpec

_MOE, _SHARED = "model.layers.{}.block_sparse_moe", "model.layers.{}.shared_mlp"
_USUAL = expert_names("block_sparse_moe.")
TENSOR_NAMES = {
    **llama.TENSOR_NAMES,
    "router": (f"{_MOE}.router.layer", f"{_MOE}.router", "blk.{}.ffn_gate_inp"),
    "expert_gate+expert_up": (f"{_MOE}.input_linear", *_USUAL["expert_gate+expert_up"]),
    "expert_gate": _USUAL["expert_gate"],
    "expert_up": _USUAL["expert_up"],
    "expert_down": (f"{_MOE}.output_linear", *_USUAL["expert_down"]),
    "shared_gate+shared_up": (f"{_SHARED}.input_linear",),
    "shared_gate": ("blk.{}.ffn_gate_shexp",),
    "shared_up": ("blk.{}.ffn_up_shexp",),
    "shared_down": (f"{_SHARED}.output_linear", "blk.{}.ffn_down_shexp"),
}
GGUF = granite.GGUF._replace(
    architecture="granitemoe",
    optional={
        **granite.GGUF.optional,
        **GGUF_SETTINGS,
        "expert_shared_feed_forward_length": "shared_intermediate_size",
    },
    required=(*granite.GGUF.required, *GGUF_SETTINGS),
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    spec = granite.read_spec(config)._replace(tensor_names=TENSOR_NAMES)
    moe = read_moe({"num_experts": 8, "num_experts_per_tok": 2} | config, "intermediate_size")
    if config.get("shared_intermediate_size"):
        moe = moe._replace(shared_size=size(config, "shared_intermediate_size"))
    return with_experts(spec, moe)
