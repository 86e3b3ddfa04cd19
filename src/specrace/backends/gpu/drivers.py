"""The two kinds of device. Listing or opening one loads its driver, which `devices` first tries in a child process."""

import functools
import importlib
from typing import cast

from specrace.backends.gpu.runtime import DeviceInfo, Runtime, refuse_after_fork

# Each kind has a module of its name, which needs this package. Under auto, the first kind that can be used is taken.
PACKAGES = {"cuda": "cuda.bindings", "opencl": "pyopencl"}


def list_devices(kind: str) -> list[DeviceInfo]:
    return cast(list[DeviceInfo], importlib.import_module(f"{__package__}.{kind}").list_devices())


def open_runtime(name: str) -> Runtime:
    """All models of a process share a device's runtime, and so its compiled programs."""
    refuse_after_fork()
    return _open(name)


@functools.cache
def _open(name: str) -> Runtime:
    kind, _, index = name.partition(":")
    return cast(Runtime, importlib.import_module(f"{__package__}.{kind}").open_device(int(index or 0)))
