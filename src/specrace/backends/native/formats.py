"""Chooses a weight format for each matrix, and counts the memory that they take."""

from collections.abc import Mapping
from typing import Any

from specrace import _native
from specrace._native import Format
from specrace.models.shapes import EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING, Place, TensorMap, matrix_sizes
from specrace.models.spec import ModelSpec

FLOAT_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
EXACT_FORMATS = {format.name.upper(): format for format in Format}  # These keep every value of a stored dtype.

_BLOCK_WEIGHTS = 32 * 32
_WORTHWHILE_SHARE = 0.85  # Quantising a second time adds error, so it must shrink a matrix to this share or less.
# These are small, and rounding their inputs could change a token's experts. They always run in fp32.
_ROUTERS = ("router", "shared_weight")
# Four bits in these would cost far more quality than they save memory.
_SENSITIVE_ROLES = (EMBEDDING.role, LM_HEAD.role, PER_LAYER_EMBEDDING.role, "delta_beta", "delta_decay")

Formats = dict[Place, Format]


def stored_formats(spec: ModelSpec, found: TensorMap) -> Formats:
    """Return formats that keep every stored value."""
    return {
        place: _common_format({tensor.dtype for tensor in found.get(place, found[EMBEDDING])})
        for place in matrix_sizes(spec)
    }


def estimated_formats(spec: ModelSpec, config: Mapping[str, Any]) -> Formats:
    """Return the formats that a config implies, for weights that have not been downloaded."""
    usual = Format.f32 if config.get("dtype", config.get("torch_dtype")) == "float32" else Format.bf16
    experts = Format.mxfp4 if config.get("quantization_config") else usual  # No other quantised model runs natively.
    return {place: experts if place.role.startswith("expert_") else usual for place in matrix_sizes(spec)}


def choose_formats(stored: Formats, weights: str) -> Formats:
    """Return the formats to run in, given the stored ones and the `weights` option."""
    return {
        place: Format.f32
        if place.role in _ROUTERS
        else shrunk(format, weights, is_sensitive=place.role in _SENSITIVE_ROLES)
        for place, format in stored.items()
    }


def shrunk(stored: Format, weights: str, *, is_sensitive: bool) -> Format:
    """Return the format that the `weights` option asks for, unless the stored one is about as small."""
    if weights == "stored":
        return stored
    wanted = Format.q8_0 if is_sensitive else Format[f"{weights}_0"]
    return wanted if _native.block_bytes(wanted) <= _WORTHWHILE_SHARE * _native.block_bytes(stored) else stored


def bytes_of(num_weights: int, format: Format) -> int:
    return num_weights * _native.block_bytes(format) // _BLOCK_WEIGHTS


def matrix_bytes(spec: ModelSpec, formats: Formats, bf16_share: float = 1) -> dict[Place, int]:
    """How far bf16 compresses is known only once it has been loaded."""
    return {
        place: round(bytes_of(size, formats[place]) * (bf16_share if formats[place] == Format.bf16 else 1))
        for place, size in matrix_sizes(spec).items()
    }


def _common_format(dtypes: set[str]) -> Format:
    return EXACT_FORMATS[dtypes.pop()] if len(dtypes) == 1 else Format.f32
