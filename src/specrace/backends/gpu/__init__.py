"""The GPU back end, which gives the native back end's bits through OpenCL and CUDA. docs/gpu.md describes it."""

from typing import Any

from specrace.backends.loader import LoadConfig, Loader, UnsuitableError


def open_loader(config: LoadConfig, source: Any) -> Loader:
    if config.backend != "gpu" and not (config.device or "").startswith("opencl"):
        raise UnsuitableError(config.reason)

    from specrace.backends.gpu.gpu_loader import GpuLoader

    return GpuLoader(config, source)
