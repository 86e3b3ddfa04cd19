"""Qwen3.5 with a mixture of experts, and a shared expert as in Qwen2-MoE."""

from typing import Any

from specrace.models import qwen2_moe, qwen3_5
from specrace.models.dense import size
from specrace.models.experts import read_moe, with_experts
from specrace.models.spec import ModelSpec

_DEFAULTS = {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
TENSOR_NAMES = {**qwen3_5.TENSOR_NAMES, **qwen2_moe.EXPERT_NAMES}
GGUF = qwen3_5.GGUF._replace(
    architecture="qwen35moe",
    optional={**qwen3_5.GGUF.optional, **qwen2_moe.EXPERT_SETTINGS},
    required=(*qwen3_5.GGUF.required, *qwen2_moe.GGUF.required),
    translate=qwen2_moe.with_expert_sizes,
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config | {"intermediate_size": 1}  # No layer has a dense network.
    spec = qwen3_5.read_spec(config)._replace(tensor_names=TENSOR_NAMES)
    shared_size = size(config, "shared_expert_intermediate_size", 512)
    return with_experts(spec, read_moe(config, "moe_intermediate_size")._replace(shared_size=shared_size))
