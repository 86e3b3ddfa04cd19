"""Qwen3 is Qwen2 with a norm on each query and key head, and with biases only if its config asks for them."""

from typing import Any

from specrace.models import llama, qwen2
from specrace.models.dense import attention_biases, dense_spec, flag
from specrace.models.spec import ModelSpec

TENSOR_NAMES = {
    **llama.TENSOR_NAMES,
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
}
GGUF = qwen2.GGUF._replace(architecture="qwen3")


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = qwen2.DEFAULTS | {"head_dim": 128} | config
    biased = attention_biases(config)
    return dense_spec(config, TENSOR_NAMES, biased=biased, qk_norm=True, slides=flag(config, "use_sliding_window"))
