"""Recognises that PyTorch has run out of memory.

Only CUDA's caching allocator raises `torch.OutOfMemoryError`. MPS, the CPU, the CUDA driver and cuBLAS raise a plain
`RuntimeError`, which only its message tells apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specrace.errors import OutOfMemoryError

_MESSAGES = (
    "out of memory",  # MPS and the CUDA driver say this.
    "Invalid buffer size",  # MPS says this of one tensor that is larger than Metal allows.
    "DefaultCPUAllocator",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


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
