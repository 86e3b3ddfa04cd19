"""Qwen2 and Qwen2.5 are Llama with biases on the query, key and value, and an optional window in the later layers."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models.dense import dense_spec, flag
from specrace.models.llama import TENSOR_NAMES
from specrace.models.spec import ModelSpec

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
GGUF = GgufLayout("qwen2", end_tokens=("<|im_end|>", "<|endoftext|>"), required_past={"rope.freq_base": 4096})


def read_spec(config: dict[str, Any]) -> ModelSpec:
    slides = flag(config, "use_sliding_window")
    return dense_spec(DEFAULTS | config, TENSOR_NAMES, biased=["query", "key", "value"], slides=slides)
