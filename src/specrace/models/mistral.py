"""Mistral and Ministral are Llama with sliding windows. Their GGUF files say "llama", and only the window tells."""

from typing import Any

from specrace.models import llama
from specrace.models.dense import dense_spec
from specrace.models.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
GGUF = llama.GGUF._replace(settings={"attention.sliding_window": "sliding_window"})


def read_spec(config: dict[str, Any]) -> ModelSpec:
    return dense_spec(_DEFAULTS | config | {"max_window_layers": 0}, llama.TENSOR_NAMES, slides=True)
