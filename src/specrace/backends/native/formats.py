"""Which of the kernels' formats each matrix gets, and the memory that they take together."""

import math
from collections.abc import Iterator, Mapping

from specrace import _native
from specrace._native import Format
from specrace.checkpoints import StoredTensor
from specrace.models.spec import Architecture

FLOAT_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
EXACT_FORMATS = {format.name.upper(): format for format in Format}  # These keep every value of a dtype.

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_SHARING_INPUTS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")
_BLOCK_WEIGHTS = 32 * 32
_WORTHWHILE_SHARE = 0.85  # quantising a second time adds error, so it must shrink a matrix to this share at least

Formats = dict[str, Format]  # by a matrix's name, less ".weight"


def same_formats(architecture: Architecture, format: Format) -> Formats:
    return {name: format for name, _ in _matrices(architecture)}


def stored_formats(architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> Formats:
    """Quantised models mix formats on purpose. Otherwise all get one: if they differ, fp32 holds them all exactly."""
    found = {
        name.removesuffix(".weight"): EXACT_FORMATS[tensor.dtype]
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and tensor.dtype in EXACT_FORMATS
    }
    kinds = set(found.values())
    if kinds <= set(FLOAT_FORMATS.values()):
        return same_formats(architecture, kinds.pop() if len(kinds) == 1 else Format.f32)
    return same_formats(architecture, Format.q8_0) | found  # the loader reports any that are missing


def choose_formats(architecture: Architecture, stored: Formats, weights: str) -> Formats:
    formats = dict(stored)
    if weights != "stored":
        for name, format in stored.items():
            # Four bits in these two would cost far more quality than they save memory.
            wanted = Format.q8_0 if name in (EMBEDDING, HEAD) else Format[f"{weights}_0"]
            if _native.block_bytes(wanted) <= _WORTHWHILE_SHARE * _native.block_bytes(format):
                formats[name] = wanted
    for layer in range(len(architecture.windows)):
        for parts in _SHARING_INPUTS:
            first, *others = names = [f"model.layers.{layer}.{part}" for part in parts]
            if not all(_native.take_same_activations(formats[first], formats[other]) for other in others):
                formats |= dict.fromkeys(names, Format.f32)
    return formats


def count_bytes(architecture: Architecture, formats: Formats) -> int:
    total = sum(
        math.prod(shape) * _native.block_bytes(formats[name])
        for name, shape in _matrices(architecture)
        if name != HEAD or not architecture.ties_embeddings
    )
    return total // _BLOCK_WEIGHTS


def _matrices(architecture: Architecture) -> Iterator[tuple[str, tuple[int, int]]]:
    for name in EMBEDDING, HEAD:
        yield name, (architecture.vocab_size, architecture.width)
    for layer in range(len(architecture.windows)):
        for part, shape in architecture.layer_shapes.items():
            yield f"model.layers.{layer}.{part}", shape
