"""The GPU back end, which gives the native back end's bits through OpenCL and CUDA. docs/gpu.md describes it."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from specrace.backends.loader import LoadConfig, Loader, UnsuitableError

_DRIVER_FILES = "nvidiactl", "kfd", "dxg", "dri/renderD*"  # NVIDIA's, AMD's, WSL's, and that of any GPU that draws.


def open_loader(config: LoadConfig, source: Any) -> Loader:
    """Where no GPU is wanted or to be expected, nothing more is imported."""
    if config.device is not None and not config.names_gpus:
        raise UnsuitableError(f"it does not run on device {config.device}")
    if config.device is None and config.backend == "auto" and not (has_extra() and may_have_gpu()):
        raise UnsuitableError("there is no GPU for the gpu back end")

    from specrace.backends.gpu.gpu_loader import GpuLoader

    return GpuLoader(config, source)


def has_extra() -> bool:
    """NVIDIA's packages say nothing about the extra, as torch brings them too."""
    return importlib.util.find_spec("pyopencl") is not None


def may_have_gpu(folder: Path = Path("/dev")) -> bool:
    return sys.platform == "darwin" or any(any(folder.glob(pattern)) for pattern in _DRIVER_FILES)
