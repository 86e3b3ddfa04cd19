"""Granite 3 and 4, without Mamba layers, is Llama with four constant multipliers."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import llama
from specrace.models.dense import factor, with_attention
from specrace.models.rope import NO_ROPE
from specrace.models.spec import ModelSpec

_OPTIONAL = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.scaling.finetuned": "uses_rope",  # llama.cpp borrows this key.
}
GGUF = GgufLayout(
    "granite",
    ("<|end_of_text|>",),
    interleaved=True,
    optional=_OPTIONAL,
    required=("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "rope.freq_base"),
    harmless=("ssm.", "expert_shared_feed_forward_length"),  # Granite 4 states the sizes of blocks that it lacks.
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    spec = with_attention(llama.read_spec(config), scale=factor(config, "attention_multiplier", 1))
    if config.get("uses_rope") is False:
        spec = with_attention(spec, rope=NO_ROPE)
    return spec._replace(
        embedding_scale=factor(config, "embedding_multiplier", 1),
        residual_scale=factor(config, "residual_multiplier", 1),
        logit_scale=1 / factor(config, "logits_scaling", 1),
    )
