"""Ministral 3 is Mistral with YaRN, and with attention scores that grow past the original context, as in Llama 4."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import mistral
from specrace.models.dense import size, with_attention
from specrace.models.rope import rope_settings
from specrace.models.spec import ModelSpec
from specrace.utils.checks import check_float

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
_DEFAULTS = {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": None}
_OPTIONAL = {
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
GGUF = GgufLayout(
    "mistral3",
    ("</s>",),
    interleaved=True,
    optional=_OPTIONAL,
    required=("rope.freq_base",),
    required_past={"rope.scaling.type": 131072},  # Mistral Small 3 has this architecture too, with no scaling.
    required_with_yarn=tuple(_OPTIONAL),
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    unstated = {"mscale": 1} if config.get("from_gguf") else {"head_dim": 128, "rope_parameters": _YARN}
    config = _DEFAULTS | unstated | config
    spec, settings = mistral.read_spec(config), {**config, **rope_settings(config)}
    if not settings.get("llama_4_scaling_beta"):
        return spec
    growth = check_float("llama_4_scaling_beta", settings["llama_4_scaling_beta"], 0, 1e6)
    return with_attention(spec, scale_growth=growth, scale_period=size(settings, "original_max_position_embeddings"))
