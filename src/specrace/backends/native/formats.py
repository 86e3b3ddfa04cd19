"""Chooses a weight format for each matrix, and counts the memory that they take."""

from collections.abc import Mapping

from specrace import _native
from specrace._native import Format
from specrace.checkpoints import StoredTensor
from specrace.models.spec import ModelSpec

FLOAT_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
EXACT_FORMATS = {format.name.upper(): format for format in Format}  # These keep every value of a stored dtype.

_BLOCK_WEIGHTS = 32 * 32
_WORTHWHILE_SHARE = 0.85  # Quantising a second time adds error, so it must shrink a matrix to this share or less.

Formats = dict[str, Format]  # The keys are the matrices' names, without ".weight".


def stored_formats(spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> Formats:
    """Return formats that keep every stored value.

    Quantised models mix formats on purpose. A float model gets one format, which is fp32 if its dtypes differ.
    """
    found = {
        name.removesuffix(".weight"): EXACT_FORMATS[tensor.dtype]
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and tensor.dtype in EXACT_FORMATS
    }
    kinds = set(found.values())
    if kinds <= set(FLOAT_FORMATS.values()):
        return dict.fromkeys(spec.matrix_sizes(), kinds.pop() if len(kinds) == 1 else Format.f32)
    return dict.fromkeys(spec.matrix_sizes(), Format.q8_0) | found  # The loader reports any that are missing.


def choose_formats(spec: ModelSpec, stored: Formats, weights: str) -> Formats:
    """Return the formats to run in, given the stored ones and the `weights` option."""
    formats = dict(stored)
    if weights != "stored":
        for name, format in stored.items():
            # Four bits in these two would cost far more quality than they save memory.
            wanted = Format.q8_0 if name in (spec.name("embedding"), spec.name("lm_head")) else Format[f"{weights}_0"]
            if _native.block_bytes(wanted) <= _WORTHWHILE_SHARE * _native.block_bytes(format):
                formats[name] = wanted
    for layer in range(len(spec.layers)):
        for sharing_inputs in ("query", "key", "value"), ("gate", "up"):
            first, *others = names = [spec.name(role, layer) for role in sharing_inputs]
            if not all(_native.take_same_activations(formats[first], formats[other]) for other in others):
                formats |= dict.fromkeys(names, Format.f32)
    return formats


def count_bytes(spec: ModelSpec, formats: Formats) -> int:
    sizes = spec.matrix_sizes()
    return sum(size * _native.block_bytes(formats[name]) for name, size in sizes.items()) // _BLOCK_WEIGHTS
