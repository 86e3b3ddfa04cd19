"""Mixtral is Mistral with a mixture of experts. Its GGUF files say "llama", and only the experts tell."""

from typing import Any

from specrace.models import llama
from specrace.models.dense import dense_spec
from specrace.models.experts import GGUF_SETTINGS, expert_names, read_moe, with_experts
from specrace.models.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_DEFAULTS |= {"num_experts": 8, "num_experts_per_tok": 2}
TENSOR_NAMES = {**llama.TENSOR_NAMES, **expert_names("block_sparse_moe.", gate="w1", up="w3", down="w2")}
GGUF = llama.GGUF._replace(
    settings=GGUF_SETTINGS, optional={"attention.sliding_window": "sliding_window"}, required=("rope.freq_base",)
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config | {"max_window_layers": 0}
    spec = dense_spec(config, TENSOR_NAMES, slides=bool(config.get("sliding_window")))
    return with_experts(spec, read_moe(config, "intermediate_size"))
