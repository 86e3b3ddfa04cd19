"""The `Runtime` on CUDA's driver, which adds graphs and tensor cores to what OpenCL gives on NVIDIA's GPUs."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from specrace.backends.gpu import nvrtc
from specrace.backends.gpu.runtime import Argument, Buffer, DeviceInfo, Launch, Program, packed, refuse_after_fork
from specrace.errors import DeviceError, errors_about, first_line

_FIRST_WITH_INTEGER_TENSOR_CORES = 75


def list_devices() -> list[DeviceInfo]:
    """A device that the kernels cannot be compiled for is listed too, so that `open_device` can tell why."""
    try:
        _call(driver.cuInit, 0)
    except DeviceError as error:
        if isinstance(error.__cause__, RuntimeError) or "NO_DEVICE" in str(error) or "STUB_LIBRARY" in str(error):
            return []  # There is no driver, or no GPU.
        raise
    return [_info(index) for index in range(_call(driver.cuDeviceGetCount))]


def open_device(index: int) -> "CudaRuntime":
    return CudaRuntime(index)


class CudaRuntime:
    def __init__(self, index: int) -> None:
        with errors_about(f"cuda:{index} cannot be used"):
            _call(driver.cuInit, 0)
            self.info = _info(index)
            device = _call(driver.cuDeviceGet, index)
            self._target = nvrtc.target_for(_architecture(device))
            if (needed := nvrtc.version()[0]) > _call(driver.cuDriverGetVersion) // 1000:
                raise DeviceError(f"its driver is too old for CUDA {needed}; update the driver, or use opencl instead")
            self._queue = _Queue(device, f"{self.info.name} ({self.info.label}) failed")
        self._modules: dict[Program, _Handle] = {}
        self._copies: list[NDArray[Any]] = []  # The driver knows only their addresses, so these are kept for it.

    def free_bytes(self) -> int:
        with self._queue.current():
            return int(_call(driver.cuMemGetInfo)[0])

    def allocate(self, num_bytes: int, *, is_zeroed: bool = False) -> Buffer:
        with self._queue.current() as stream:
            buffer = self._queue.owned(int(_call(driver.cuMemAlloc, num_bytes)), driver.cuMemFree)
            if is_zeroed:
                _call(driver.cuMemsetD8Async, buffer.value, 0, num_bytes, stream)
        return buffer

    def host_array(self, num_bytes: int) -> NDArray[np.uint8]:
        with self._queue.current():
            address = _call(driver.cuMemHostAlloc, num_bytes, driver.CU_MEMHOSTALLOC_PORTABLE)
        memory: Any = (ctypes.c_uint8 * num_bytes).from_address(address)
        memory.owner = self._queue.owned(address, driver.cuMemFreeHost)
        return np.frombuffer(memory, np.uint8)

    def write(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        with self._queue.current() as stream:
            _call(driver.cuMemcpyHtoDAsync, buffer.value + offset, _address(values), values.nbytes, stream)
        self._copies.append(values)

    def read(self, buffer: Buffer, values: NDArray[Any], offset: int = 0) -> None:
        with self._queue.current() as stream:
            _call(driver.cuMemcpyDtoHAsync, _address(values), buffer.value + offset, values.nbytes, stream)
        self._copies.append(values)

    def copy(self, source: Buffer, target: Buffer, num_bytes: int) -> None:
        with self._queue.current() as stream:
            _call(driver.cuMemcpyDtoDAsync, target.value, source.value, num_bytes, stream)

    def compile(self, program: Program) -> None:
        if program not in self._modules:
            with self._queue.current():
                module = _call(driver.cuModuleLoadData, nvrtc.image_of(program, self._target))
            # If another thread was faster, its module stays, since a graph may already use it.
            self._modules.setdefault(program, self._queue.owned(module, driver.cuModuleUnload))

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The graph is built node by node, since capturing the stream would also take in other threads' work."""
        for launch in launches:
            self.compile(launch.program)
        with self._queue.current():
            graph, last = _call(driver.cuGraphCreate, 0), list[Any]()
            try:
                for launch in launches:
                    if all(launch.groups):  # CUDA refuses an empty grid.
                        last = [self._add_node(graph, last, launch)]
                executable = self._queue.owned(_call(driver.cuGraphInstantiate, graph, 0), driver.cuGraphExecDestroy)
            finally:
                driver.cuGraphDestroy(graph)
        return functools.partial(self._replay, executable, threading.Lock(), tuple(launches))

    def wait(self) -> None:
        copies, self._copies = self._copies, []
        with self._queue.current() as stream:
            _call(driver.cuStreamSynchronize, stream)
        copies.clear()

    def _add_node(self, graph: Any, earlier: list[Any], launch: Launch) -> Any:
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func = _call(driver.cuModuleGetFunction, self._modules[launch.program].value, launch.kernel.encode())
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.groups
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.program.threads, 1, 1
        values = [_as_bytes(argument) for argument in launch.arguments]
        pointers = (ctypes.c_char_p * len(values))(*values)
        node.kernelParams = ctypes.addressof(pointers)
        return _call(driver.cuGraphAddKernelNode, graph, earlier, len(earlier), node)

    def _replay(self, executable: "_Handle", lock: threading.Lock, owners_of_buffers: object) -> None:
        with lock, self._queue.current() as stream:  # The driver does not guard a graph against two threads.
            _call(driver.cuGraphLaunch, executable.value, stream)


class _Handle:
    """Something of the driver's, which is given back when this is dropped."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Queue:
    """A stream in the device's primary context, which torch shares. It lasts as long as anything that it owns."""

    def __init__(self, device: Any, subject_of_errors: str) -> None:
        self._subject_of_errors = subject_of_errors
        self._context, self._stream = _call(driver.cuDevicePrimaryCtxRetain, device), None
        streams: list[Any] = []
        weakref.finalize(self, _close, device, streams).atexit = False
        with self.current():
            self._stream = _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        streams.append(self._stream)

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Give the stream to the calling thread. Its own context returns afterwards, as it may be using another GPU."""
        refuse_after_fork()
        with errors_about(self._subject_of_errors):
            _call(driver.cuCtxPushCurrent, self._context)
            try:
                yield self._stream
            finally:
                driver.cuCtxPopCurrent()

    def owned(self, value: Any, give_back: Callable[[Any], Any]) -> _Handle:
        handle = _Handle(value)
        weakref.finalize(handle, self._give_back, value, give_back).atexit = False  # Daemon threads may still use it.
        return handle

    def _give_back(self, value: Any, give_back: Callable[[Any], Any]) -> None:
        """Queued work may use the value. A failure of that work lasts, so the next call reports it."""
        with suppress(DeviceError, MemoryError), self.current() as stream:
            driver.cuStreamSynchronize(stream)
            give_back(value)


def _close(device: Any, streams: Sequence[Any]) -> None:
    for stream in streams:
        driver.cuStreamDestroy(stream)
    driver.cuDevicePrimaryCtxRelease(device)


def _call(function: Any, *arguments: Any) -> Any:
    """Return a function's only result, or else the list of its results."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The driver is missing, or lacks this function.
        raise DeviceError(first_line(error)) from error
    if status == driver.CUresult.CUDA_SUCCESS:
        return results[0] if len(results) == 1 else results
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    raise DeviceError(f"{function.__name__} gave {status.name}")


def _as_bytes(argument: Argument) -> bytes:
    if isinstance(argument, int | float | tuple):
        return packed(argument)
    return struct.pack("Q", 0 if argument is None else argument.value)


def _address(values: NDArray[Any]) -> int:
    """The bindings would take an array with one element for an address, so they never get the array itself."""
    if not values.flags.c_contiguous:
        raise ValueError("only a contiguous array can be copied")
    return values.ctypes.data


def _attribute(device: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call(driver.cuDeviceGetAttribute, attribute, device))


def _architecture(device: Any) -> int:
    return 10 * _attribute(device, "COMPUTE_CAPABILITY_MAJOR") + _attribute(device, "COMPUTE_CAPABILITY_MINOR")


def _versions() -> str:
    number = _call(driver.cuDriverGetVersion)
    versions = [f"CUDA {number // 1000}.{number % 1000 // 10}"]
    with suppress(OSError):  # Many releases of the driver share one version of CUDA.
        versions.append(f"driver {Path('/sys/module/nvidia/version').read_text().strip()}")
    with suppress(DeviceError):
        versions.append("NVRTC {}.{}".format(*nvrtc.version()))
    return ", ".join(versions)


def _info(index: int) -> DeviceInfo:
    device = _call(driver.cuDeviceGet, index)
    total_bytes = _call(driver.cuDeviceTotalMem, device)
    return DeviceInfo(
        f"cuda:{index}",
        _call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(errors="replace").strip(),
        _versions(),
        True,
        total_bytes,
        total_bytes,
        _attribute(device, "MAX_THREADS_PER_BLOCK"),
        has_tensor_cores=_architecture(device) >= _FIRST_WITH_INTEGER_TENSOR_CORES,
        shares_host_memory=bool(_attribute(device, "INTEGRATED")),
    )
