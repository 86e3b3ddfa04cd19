"""SmolLM3 is Llama without RoPE in every fourth layer."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import llama
from specrace.models.dense import flag, per_layer, size, with_attention
from specrace.models.rope import NO_ROPE
from specrace.models.spec import ModelSpec
from specrace.utils.checks import invalid_value

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
GGUF = GgufLayout(
    "smollm3",
    llama.GGUF.end_tokens,
    interleaved=True,
    optional={"attention.rope_pattern": "no_rope_layers"},
    required=("rope.freq_base",),
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    if flag(config, "use_sliding_window"):
        raise invalid_value("use_sliding_window", True, "false")
    spec, interval = llama.read_spec(_DEFAULTS | config), size(config, "no_rope_layer_interval", 4)
    without = list(range(interval - 1, len(spec.layers), interval))
    if config.get("no_rope_layers") is not None:  # Despite its name, it has a 1 for each layer with RoPE.
        without = [index for index, has_rope in enumerate(per_layer(config, "no_rope_layers")) if not has_rope]
    return with_attention(spec, without, rope=NO_ROPE)
