"""Refuses a model that was quantised for another engine, by its config and so before its weights are downloaded."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from specrace.errors import SpecraceError

# The transformers back end can run these formats if it has these packages.
_PACKAGES = {
    "AWQ": ("torch", "transformers", "accelerate", "gptqmodel"),
    "GPTQ": ("torch", "transformers", "optimum", "gptqmodel"),
    "bitsandbytes": ("torch", "transformers", "accelerate", "bitsandbytes"),
    "compressed-tensors": ("torch", "transformers", "compressed_tensors"),  # Many repositories named AWQ hold this.
}
_INSTEAD = "use a GGUF file of the model, or its 16-bit original with --weights q8 or q4"


def refuse_foreign_format(name: str, config: Mapping[str, Any], backend: str) -> None:
    """Raise SpecraceError for MLX weights, and for those in `_PACKAGES` unless transformers can run them."""
    format = _format_of(config)
    if format is None:
        return
    stored = f"{name} is quantised in the {format} format"
    if format not in _PACKAGES:
        raise SpecraceError(f"{stored}, which is unsupported; {_INSTEAD}")
    if backend not in ("auto", "transformers"):
        raise SpecraceError(f"{stored}, which the {backend} back end cannot run; {_INSTEAD}")
    if missing := [package for package in _PACKAGES[format] if importlib.util.find_spec(package) is None]:
        raise SpecraceError(
            f"{stored}, which runs only on the transformers back end, after pip install {' '.join(missing)}; "
            f"do that, or {_INSTEAD}"
        )


def _format_of(config: Mapping[str, Any]) -> str | None:
    settings = _section(config, "quantization_config") or _section(
        _section(config, "text_config"), "quantization_config"
    )
    method = str(settings.get("quant_method", "")).upper()
    # MLX names no method, and may keep the settings of the model that it converted. "metal" is transformers' own.
    if method != "METAL" and "group_size" in _section(config, "quantization"):
        return "MLX"
    return next((format for format in _PACKAGES if format.upper() == method), None)


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := config.get(key), Mapping) else {}
