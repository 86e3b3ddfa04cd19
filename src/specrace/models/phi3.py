"""Phi-3, 3.5 and 4 are Llama with fused matrices, and in some models partial RoPE, LongRoPE or a sliding window."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import llama
from specrace.models.dense import dense_spec
from specrace.models.rope import read_long_rope, read_partial_rope, rope_settings
from specrace.models.spec import ModelSpec

_FUSED = {
    "query+key+value": ("model.layers.{}.self_attn.qkv_proj", "blk.{}.attn_qkv"),
    "gate+up": ("model.layers.{}.mlp.gate_up_proj", "blk.{}.ffn_up"),
}
TENSOR_NAMES = {**_FUSED, **llama.TENSOR_NAMES, **_FUSED}  # The fused tensors are looked for first.
_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_END_TOKENS = "<|end|>", "<|im_end|>", "<|endoftext|>"
GGUF = GgufLayout(
    "phi3",
    _END_TOKENS,
    optional={"attention.sliding_window": "sliding_window"},
    required_past={"rope.freq_base": 4096},  # The first files of Phi-3 leave out its 10,000, but Phi-4 has another.
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config | {"max_window_layers": 0}
    rope = read_partial_rope
    if "long_factor" in (scaling := rope_settings(config)):  # Early configs call it "su" or "yarn".
        config["rope_scaling"], rope = {**scaling, "rope_type": "longrope"}, read_long_rope
    return dense_spec(config, TENSOR_NAMES, slides=bool(config.get("sliding_window")), rope=rope)
