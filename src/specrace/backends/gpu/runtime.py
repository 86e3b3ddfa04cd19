"""The little that the GPU back end asks of OpenCL or CUDA: allocate, copy, compile, and replay a list of launches.

A device does its work in the order in which it was asked for. Several threads may use one runtime at once. When the
device's memory runs out, any method may raise MemoryError, and the runtime still works afterwards. Every other failure
is a `DeviceError`.
"""

import functools
import importlib.resources
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.errors import DeviceError

Buffer = Any  # A runtime's own handle of some device memory. Dropping the last reference frees the memory.
# A buffer or None is passed as a pointer, and an int or a float in 32 bits. A tuple of numbers is passed as a struct.
Argument = Any
_FIRST_USER: dict[str, int] = {}
_HEADERS = "dialect.h", "batch.h", "arithmetic.h", "inputs.h", "weights.h"


class DeviceInfo(NamedTuple):
    name: str  # The name is what `--device` takes, such as "cuda:0".
    label: str  # The label is the maker's name for the product.
    driver: str  # The versions of all the software that compiles and runs the kernels.
    is_gpu: bool  # OpenCL also has drivers for processors.
    total_bytes: int
    max_buffer_bytes: int
    max_threads: int  # No work-group may be larger.
    has_tensor_cores: bool = False
    shares_host_memory: bool = False


class Program(NamedTuple):
    """A file in kernels/, with the macros that it is compiled for. Its kernels take work-groups of `threads`."""

    file: str
    threads: int
    macros: tuple[tuple[str, int | str], ...] = ()

    def source(self) -> str:
        macros = [f"#define {name} {value}\n" for name, value in [("THREADS", self.threads), *self.macros]]
        return "".join([*macros, *map(_read, [*_HEADERS, self.file])])


class Launch(NamedTuple):
    program: Program
    kernel: str
    groups: tuple[int, int, int]  # The number of work-groups along each axis.
    arguments: tuple[Argument, ...]


class Runtime(Protocol):
    info: DeviceInfo

    def free_bytes(self) -> int: ...

    def allocate(self, num_bytes: int, *, is_zeroed: bool = False) -> Buffer: ...

    def host_array(self, num_bytes: int) -> NDArray[np.uint8]:
        """Return main memory that the device copies to and from at its full speed. It lasts as long as any view."""

    def write(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        """Start to copy a contiguous array to this byte of a buffer. It must not change before the next `wait`."""

    def read(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        """Start to fill a contiguous array from this byte of a buffer. It is complete after the next `wait`."""

    def copy(self, source: Buffer, target: Buffer, num_bytes: int) -> None: ...

    def compile(self, program: Program) -> None:
        """Compile a program now, unless it is in the cache. Otherwise its first `record` would."""

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Return a function that starts these launches. It keeps their buffers alive."""

    def wait(self) -> None:
        """Return when all that was started has been done."""


def refuse_after_fork() -> None:
    """Call this before any use of a driver. A forked child lacks the driver's threads, and would wait for ever."""
    if _FIRST_USER.setdefault("process", os.getpid()) != os.getpid():
        raise DeviceError("a GPU cannot be used after a fork; start processes with spawn, or use device cpu")


def packed(value: float | tuple[float, ...]) -> bytes:
    """Return an argument that is not a pointer as the kernels take it."""
    fields = value if isinstance(value, tuple) else (value,)
    return struct.pack("".join("f" if isinstance(field, float) else "i" for field in fields), *fields)


@functools.cache
def _read(file: str) -> str:
    return f'#line 1 "{file}"\n' + (importlib.resources.files(__package__) / "kernels" / file).read_text()
