"""Compiling the kernels for NVIDIA's GPUs. NVRTC is a library from PyPI, which needs no toolkit and no device."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash
from cuda.bindings import nvrtc

from specrace.backends.gpu.runtime import Program
from specrace.checkpoints.hub_cache import assets_folder
from specrace.errors import DeviceError, first_line
from specrace.utils.temporary_files import replace_file

OPTIONS = "--fmad=false", "--ftz=true", "--prec-div=true", "--prec-sqrt=true"
_FIRST_WITH_DP4A = 61
_CHECKSUM_BYTES = 16


class Compiled(NamedTuple):
    cubin: bytes  # A virtual architecture gives none.
    ptx: bytes
    log: str


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def target_for(architecture: int) -> str:
    """Choose machine code if NVRTC knows the device, or else PTX for an earlier one, which the driver compiles."""
    known = [number for number in _call(nvrtc.nvrtcGetSupportedArchs)[0] if number >= _FIRST_WITH_DP4A]
    if architecture < min(known):
        raise DeviceError(
            f"it is an sm_{architecture}, and CUDA needs sm_{min(known)} or later here; use opencl instead"
        )
    nearest = max(number for number in known if number <= architecture)
    return f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"


def image_of(program: Program, target: str) -> bytes:
    """Return what the driver loads. A copy in the cache has a checksum, since a damaged one could crash the driver."""
    source, path = program.source(), None
    key = xxhash.xxh3_128_hexdigest(repr((source, OPTIONS, target, version())).encode())
    with suppress(OSError, ValueError):
        stored = (path := assets_folder("kernels", "cuda") / key).read_bytes()
        if stored[:_CHECKSUM_BYTES] == xxhash.xxh3_128_digest(stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    compiled = compile_source(source, target)
    image = compiled.cubin or compiled.ptx
    with suppress(OSError):
        if path:
            os.close(replace_file(path, [xxhash.xxh3_128_digest(image), image], flush=False))
    return image


def compile_source(source: str, target: str, options: Sequence[str] = OPTIONS) -> Compiled:
    [program] = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernels.cu", 0, [], [])
    try:
        flags = [option.encode() for option in [f"--gpu-architecture={target}", *options]]
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cause = next((line for line in log.splitlines() if "error" in line), status.name)
            raise DeviceError(f"NVRTC cannot compile the kernels for {target} ({cause})")
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, get_size: Any, fill: Any) -> bytes:
    content = bytearray(*_call(get_size, program))
    if content:
        _call(fill, program, content)
    return bytes(content)


def _call(function: Any, *arguments: Any) -> list[Any]:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings look for the library only at the first call.
        raise DeviceError(f"NVRTC cannot be loaded ({first_line(error)}); install the gpu extra again") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"{function.__name__} gave {status.name}")
    return list(results)
