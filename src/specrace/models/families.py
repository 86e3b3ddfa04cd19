"""The model families that the native back end runs, by the `model_type` in their config.

A family is a module with two names. `read_spec(config)` returns a `ModelSpec`, and takes transformers' default for any
key that the config leaves out. `GGUF` is the `GgufLayout` of the family's GGUF files.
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
    "qwen2": "specrace.models.qwen2",
    "qwen3": "specrace.models.qwen3",
}


class UnsupportedModelError(SpecraceError):
    """The native back end cannot run this model, but transformers may. `reason` is the message without its remedy."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason


def read_spec(config: Mapping[str, Any], name: str, config_name: str = "config.json") -> ModelSpec:
    """Return the spec of the model called `name`, or raise UnsupportedModelError."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        reason = f"{name} has the unsupported model type {model_type!r}"
        raise UnsupportedModelError(reason, f"use a model of one of the types {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        remedy = "use its 16-bit original, with --weights q8 or q4 to save memory"
        raise UnsupportedModelError(f"{name} is stored quantised", remedy)
    try:
        return cast(ModelSpec, import_module(FAMILIES[model_type]).read_spec(dict(config)))
    except SpecraceError as error:
        raise UnsupportedModelError(f"{name} is unsupported (in its {config_name}, {error})") from None


def gguf_layouts() -> dict[str, GgufLayout]:
    """Return the layout of each family, by its model type."""
    return {model_type: import_module(module).GGUF for model_type, module in FAMILIES.items()}
