"""Puts arrays into a device's memory, and recognises that PyTorch has run out of it.

Only CUDA's caching allocator raises `torch.OutOfMemoryError`. MPS, the CPU, the CUDA driver and cuBLAS raise a plain
`RuntimeError`, which only its message tells apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from specrace.errors import OutOfMemoryError

_MESSAGES = (
    "out of memory",  # MPS and the CUDA driver say this.
    "Invalid buffer size",  # MPS says this of one tensor that is larger than Metal allows.
    "DefaultCPUAllocator",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    # CUDA stages the bytes before it returns, so there is no need to wait for the work that is queued.
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError | OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)


@contextmanager
def reporting_out_of_memory(remedy: str = "use a shorter text, or --device-map auto") -> Iterator[None]:
    """Raise the engine's own error, for which a server does not blame the request. It also works as a decorator."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(f"the device is out of memory; {remedy}") from error
        raise
