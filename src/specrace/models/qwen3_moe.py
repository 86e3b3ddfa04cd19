"""Qwen3-MoE is Qwen3 with a mixture of experts."""

from typing import Any

from specrace.models import qwen2_moe, qwen3
from specrace.models.dense import attention_biases, dense_spec, flag
from specrace.models.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4}
_DEFAULTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TENSOR_NAMES = {**qwen3.TENSOR_NAMES, **qwen2_moe.EXPERT_NAMES}
GGUF = qwen2_moe.GGUF._replace(architecture="qwen3moe")


def read_spec(config: dict[str, Any]) -> ModelSpec:
    # Most GGUF files do not say whether the weights are renormalised. In every published model they are.
    config = _DEFAULTS | {"norm_topk_prob": flag(config, "from_gguf")} | config
    spec = dense_spec(config, TENSOR_NAMES, biased=attention_biases(config), qk_norm=True)
    return qwen2_moe.with_sparse_layers(spec, config, shared_size=0)
