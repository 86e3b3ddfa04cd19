"""The model families that the native back end runs, by the `model_type` in their config.

A family is a module with two names. `read_spec(config)` returns a `ModelSpec`, and takes transformers' default for any
key that published configs leave out. `GGUF` is the `GgufLayout` of the family's GGUF files.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, cast

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.errors import SpecraceError
from specrace.models.spec import ModelSpec

FAMILIES = {
    "llama": "specrace.models.llama",
    "mistral": "specrace.models.mistral",
    "ministral": "specrace.models.mistral",
    "ministral3": "specrace.models.ministral3",
    "mixtral": "specrace.models.mixtral",
    "qwen2": "specrace.models.qwen2",
    "qwen2_moe": "specrace.models.qwen2_moe",
    "qwen3": "specrace.models.qwen3",
    "qwen3_moe": "specrace.models.qwen3_moe",
    "qwen3_5_text": "specrace.models.qwen3_5",
    "qwen3_5_moe_text": "specrace.models.qwen3_5_moe",
    "gemma3_text": "specrace.models.gemma3",
    "gemma4_text": "specrace.models.gemma4",
    "gemma4_unified_text": "specrace.models.gemma4",
    "gpt_oss": "specrace.models.gpt_oss",
    "granite": "specrace.models.granite",
    "granitemoe": "specrace.models.granite_moe",
    "granitemoeshared": "specrace.models.granite_moe",
    "lfm2": "specrace.models.lfm2",
    "lfm2_moe": "specrace.models.lfm2_moe",
    "phi3": "specrace.models.phi3",
    "smollm3": "specrace.models.smollm3",
}
# A multimodal model runs as its text model, whose type is the one given here unless its config states another.
_MULTIMODAL = {name: f"{name}_text" for name in ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")}
_MULTIMODAL["mistral3"] = "mistral"


class UnsupportedModelError(SpecraceError):
    """The native back end cannot run this model, but transformers may. `reason` is the message without its remedy."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config of a multimodal model's text model, or any other config as it is."""
    text, model_type = config.get("text_config"), config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _MULTIMODAL or not isinstance(text, Mapping):
        return config
    # Either config may tie the embeddings, and transformers' defaults differ. A stored output layer is used anyway.
    is_tied = config.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
    outer = {key: config[key] for key in ("quantization_config", "dtype", "torch_dtype") if key in config}
    return {"model_type": _MULTIMODAL[model_type], **outer, **text, "tie_word_embeddings": is_tied}


def read_spec(
    config: Mapping[str, Any], name: str, config_name: str = "config.json", max_model_len: int | None = None
) -> ModelSpec:
    """Return the spec of the model called `name`, or raise UnsupportedModelError. LongRoPE needs `max_model_len`."""
    text = text_config(config)
    model_type = text.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        reason = f"{name} has the unsupported model type {model_type!r}"
        raise UnsupportedModelError(reason, f"use a model of one of the types {', '.join(FAMILIES)}")
    quantization = text.get("quantization_config")
    is_mxfp4 = isinstance(quantization, Mapping) and quantization.get("quant_method") == "mxfp4"
    if quantization and not (is_mxfp4 and model_type == "gpt_oss"):
        remedy = "use a GGUF file, or its 16-bit original with --weights q8 or q4 to save memory"
        raise UnsupportedModelError(f"{name} is stored quantised", remedy)
    try:
        return cast(ModelSpec, import_module(FAMILIES[model_type]).read_spec({**text, "max_model_len": max_model_len}))
    except SpecraceError as error:
        raise UnsupportedModelError(f"{name} is unsupported (in its {config_name}, {error})") from None


def gguf_layouts() -> dict[str, GgufLayout]:
    """Return the layout of each family, by its model type."""
    return {model_type: import_module(module).GGUF for model_type, module in FAMILIES.items()}
