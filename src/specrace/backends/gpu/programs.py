"""The macros of each file in kernels/. Sizes are arguments where they can be, so models share compiled programs."""

import functools
import struct

from specrace import _native
from specrace._native import Format
from specrace.backends.gpu.runtime import Program
from specrace.backends.gpu.variants import PLAIN, VARIANTS
from specrace.backends.native.weights import FLOAT_FORMATS

DELTA_THREADS = 32  # A state has few columns, and small work-groups spread them over more of the device.


def padded(size: int) -> int:
    """Round up to whole blocks."""
    return size + -size % 32


def is_quantized(format: Format) -> bool:
    return format not in FLOAT_FORMATS.values()


@functools.cache
def products(name: str, first: Format, second: Format) -> Program:
    variant = VARIANTS[name]
    macros: dict[str, int | str] = {
        "PLAIN": int(name == PLAIN),
        "TEAM_ROWS": variant.team_rows,
        "SLICES": variant.slices,
        "STRETCH": variant.stretch,
        "TENSOR_CORES": int(variant.uses_tensor_cores),
        "FIRST_FORMAT": _as_struct(first),
        "SECOND_FORMAT": _as_struct(second),
        "SAME_FORMATS": int(first == second),
        "HAS_FLOATS": int(not (is_quantized(first) and is_quantized(second))),
    }
    return Program("products.cl", variant.threads, tuple(macros.items()))


def look_up(threads: int, format: Format) -> Program:
    return Program("look_up.cl", threads, (("FORMAT", _as_struct(format)),))


def rows(threads: int) -> Program:
    return Program("rows.cl", threads)


def experts(threads: int) -> Program:
    return Program("experts.cl", threads)


def attention(threads: int, head_dim: int, num_heads: int, *, caches_floats: bool) -> Program:
    macros = ("HEAD_SIZE", padded(head_dim)), ("HEADS", num_heads), ("CACHES_FLOATS", int(caches_floats))
    return Program("attention.cl", threads, macros)


def delta_rule(key_dim: int) -> Program:
    return Program("delta_rule.cl", DELTA_THREADS, (("KEY_SIZE", padded(key_dim)),))


def short_convolution(threads: int) -> Program:
    return Program("short_convolution.cl", threads)


def _as_struct(format: Format) -> str:
    """Return the format's row of the CPU's table, as the initialiser of a Format in kernels/weights.h."""
    fields, table = _native.layout_of(format)
    words = struct.unpack("<4I", struct.pack("16b", *table, *[0] * (16 - len(table))))
    return f"{{{', '.join(map(str, [*fields, int(bool(table))]))}, {{{', '.join(f'{word}u' for word in words)}}}}}"
