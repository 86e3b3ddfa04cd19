"""Chooses the instruction set (ISA) of the kernels. All give the same bits, so the choice affects only the speed."""

import functools
import os

from specrace import _native
from specrace.errors import SpecraceError


def chosen_isa() -> str:
    """Return the fastest instruction set that this processor has, unless SPECRACE_ISA forces one."""
    supported = _native.supported_isas()
    forced = os.environ.get("SPECRACE_ISA", "").strip().lower()
    if forced and forced not in supported:
        raise SpecraceError(f"this processor cannot run SPECRACE_ISA={forced}; unset it or use {', '.join(supported)}")
    return forced or supported[0]


def compresses_bf16(isa: str) -> bool:
    """Return whether to keep bf16 weights in about 12 bits. Narrower vectors restore them too slowly to gain by it."""
    forced = os.environ.get("SPECRACE_COMPRESS", "").strip()
    if forced not in ("", "0", "1"):
        raise SpecraceError(f"SPECRACE_COMPRESS={forced} means nothing; unset it or use 0 or 1")
    return forced == "1" if forced else isa.startswith("avx512")


@functools.cache
def sampler_kernels(isa: str) -> _native.Sampler:
    return _native.Sampler(isa)
