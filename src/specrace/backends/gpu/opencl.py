"""The `Runtime` on OpenCL 1.2, which reaches the GPUs of AMD, Intel and Apple."""

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from specrace.backends.gpu.runtime import Buffer, DeviceInfo, Launch, Program, packed, refuse_after_fork
from specrace.errors import DeviceError, first_line
from specrace.utils.machine import usable_memory_bytes

# dialect.h also turns contraction off. A driver may ignore all three, so only its results show that it has not.
OPTIONS = ["-cl-denorms-are-zero", "-cl-fp32-correctly-rounded-divide-sqrt", "-w"]
_OUT_OF_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY
# Drivers also give these when they cannot allocate. After a launch, they may mean any fault.
_CANNOT_ALLOCATE = (
    *_OUT_OF_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
)


def list_devices() -> list[DeviceInfo]:
    return [_info(index, device) for index, device in enumerate(_devices())]


def open_device(index: int) -> "OpenClRuntime":
    return OpenClRuntime(index)


class OpenClRuntime:
    def __init__(self, index: int) -> None:
        device = _devices()[index]
        self.info = _info(index, device)
        with self._reporting_errors():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._programs: dict[Program, cl.Program] = {}
        self._sizes: dict[object, int] = {}  # OpenCL does not tell how much memory is free, so our own use is counted.
        self._copies: list[cl.Event] = []  # Dropping the event of a copy would wait for it.

    def free_bytes(self) -> int:
        room = self.info.total_bytes - sum(self._sizes.copy().values())
        host_room = usable_memory_bytes() if self.info.shares_host_memory else None
        return room if host_room is None else min(room, host_room)

    def allocate(self, num_bytes: int, *, is_zeroed: bool = False) -> Buffer:
        if num_bytes > min(self.info.max_buffer_bytes, self.info.total_bytes - sum(self._sizes.copy().values())):
            raise MemoryError  # Many drivers would move other buffers to main memory, and become very slow.
        with self._reporting_errors(_CANNOT_ALLOCATE):
            buffer = _Buffer(self._context, cl.mem_flags.READ_WRITE, num_bytes)
            # A driver takes the memory only when it is first written to.
            cl.enqueue_fill_buffer(self._queue, buffer, np.zeros(1, np.uint8), 0, num_bytes if is_zeroed else 1).wait()
        self._sizes[key := object()] = num_bytes
        weakref.finalize(buffer, self._sizes.pop, key)
        return buffer

    def host_array(self, num_bytes: int) -> NDArray[np.uint8]:
        with self._reporting_errors(_CANNOT_ALLOCATE):
            buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, num_bytes)
            flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
            array, _ = cl.enqueue_map_buffer(self._queue, buffer, flags, 0, (num_bytes,), np.dtype(np.uint8))
        return cast(NDArray[np.uint8], array)

    def write(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        with self._reporting_errors():
            self._copies.append(cl.enqueue_copy(self._queue, buffer, values, dst_offset=offset, is_blocking=False))

    def read(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        with self._reporting_errors():
            self._copies.append(cl.enqueue_copy(self._queue, values, buffer, src_offset=offset, is_blocking=False))

    def copy(self, source: Buffer, target: Buffer, num_bytes: int) -> None:
        with self._reporting_errors():
            cl.enqueue_copy(self._queue, target, source, byte_count=num_bytes)

    def compile(self, program: Program) -> None:
        """pyopencl keeps a cache on the disk for the drivers that have none of their own."""
        if program not in self._programs:
            with self._reporting_errors(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                self._programs[program] = cl.Program(self._context, program.source()).build(OPTIONS)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Each launch gets a kernel object of its own, so that its arguments are set only once."""
        with self._reporting_errors():
            calls = [self._bind(launch) for launch in launches]
        return functools.partial(self._replay, calls, launches)

    def wait(self) -> None:
        copies, self._copies = self._copies, []
        with self._reporting_errors():
            self._queue.finish()
        copies.clear()

    def _bind(self, launch: Launch) -> tuple[cl.Kernel, tuple[int, int, int], tuple[int, int, int]]:
        self.compile(launch.program)
        kernel = cl.Kernel(self._programs[launch.program], launch.kernel)
        for index, value in enumerate(launch.arguments):
            kernel.set_arg(index, packed(value) if isinstance(value, int | float | tuple) else value)
        threads, (x, y, z) = launch.program.threads, launch.groups
        return kernel, (x * threads, y, z), (threads, 1, 1)

    def _replay(self, calls: Sequence[tuple[Any, ...]], owners_of_buffers: object) -> None:
        queue, enqueue = self._queue, cl.enqueue_nd_range_kernel
        with self._reporting_errors():
            for kernel, num_threads, group_size in calls:
                enqueue(queue, kernel, num_threads, group_size)

    @contextmanager
    def _reporting_errors(self, out_of_memory: Container[int] = _OUT_OF_MEMORY) -> Iterator[None]:
        refuse_after_fork()
        try:
            yield
        except cl.Error as error:
            if error.code in out_of_memory:
                raise MemoryError from None
            complaint = next((line for line in str(error).splitlines() if "error:" in line), first_line(error))
            raise DeviceError(f"{self.info.name} ({self.info.label}) failed: {complaint.strip()}") from error


class _Buffer(cl.Buffer):
    """Unlike the compiled class, a subclass allows weak references."""


def _devices() -> list[cl.Device]:
    """GPUs come first, so that opencl:0 is one if there is any."""
    devices: list[cl.Device] = []
    for platform in _or_none(cl.get_platforms):
        devices += _or_none(platform.get_devices)
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def _or_none(list_them: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return list_them()
    except cl.Error:
        return []


def _info(index: int, device: cl.Device) -> DeviceInfo:
    return DeviceInfo(
        f"opencl:{index}",
        device.name.strip(),
        f"{' '.join(device.platform.version.split())}, driver {device.driver_version.strip()}",
        bool(device.type & cl.device_type.GPU),
        device.global_mem_size,
        device.max_mem_alloc_size,
        device.max_work_group_size,
        shares_host_memory=bool(device.host_unified_memory),
    )
