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


@functools.cache
def sampler_kernels(isa: str) -> _native.Sampler:
    return _native.Sampler(isa)
