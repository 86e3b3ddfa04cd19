"""The CUDA runtime, through NVIDIA's bindings, on a simulated driver."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cuda.bindings import driver
from support.simulated_cuda import simulated, variable

from specrace.backends.gpu import cuda, programs
from specrace.backends.gpu.runtime import Launch
from specrace.errors import DeviceError

ADD_TO_TOTAL = 1


def uploaded(runtime, values):
    buffer = runtime.allocate(values.nbytes)
    runtime.write(buffer, values)
    return buffer


def downloaded(runtime, buffer, count, offset=0):
    runtime.read(buffer, values := np.zeros(count, np.float32), offset)
    runtime.wait()
    return values.tolist()


def adding(runtime, values, scale, totals, groups=(1, 1, 1)):
    """Return a launch that adds scale * values to the totals. Nothing else refers to its other buffers."""
    batch, source = uploaded(runtime, np.int32([1])), uploaded(runtime, np.float32(values))
    arguments = batch, source, len(values), None, 0.0, scale, ADD_TO_TOTAL, totals, 0, 0
    return Launch(programs.rows(64), "join_rows", groups, arguments)


def test_there_are_no_devices_and_no_error_where_cuda_shows_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "from specrace.backends.gpu import cuda; print(cuda.list_devices()); cuda.open_device(0)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "DeviceError: cuda:0 cannot be used: " in done.stderr.splitlines()[-1]


@simulated
def test_devices_are_listed_and_those_that_cannot_work_are_refused():
    devices = cuda.list_devices()
    assert [(device.name, device.label, device.has_tensor_cores) for device in devices] == [
        ("cuda:0", "Simulated 90", True),
        ("cuda:1", "Simulated 75", True),
        ("cuda:2", "Simulated 52", False),
    ]
    assert devices[0].driver.startswith("CUDA 13.0, ") and "NVRTC" in devices[0].driver
    assert (devices[0].total_bytes, devices[0].max_threads) == (2**30, 1024)
    assert cuda.open_device(1).info == devices[1]
    with pytest.raises(DeviceError, match="cuda:2 cannot be used: it is an sm_52"):
        cuda.open_device(2)
    with pytest.raises(DeviceError, match=r"cuda:3 cannot be used: .*INVALID_DEVICE"):
        cuda.open_device(3)
    variable("driver_version").value = 11080
    with pytest.raises(DeviceError, match="cuda:0 cannot be used: its driver is too old"):
        cuda.open_device(0)


@simulated
def test_copies_keep_their_order_and_their_offsets():
    runtime = cuda.open_device(0)
    first, second = runtime.allocate(16, is_zeroed=True), runtime.allocate(16, is_zeroed=True)
    pinned = runtime.host_array(8).view(np.float32)
    pinned[:] = 1, 2
    runtime.write(first, pinned, 4)
    runtime.copy(first, second, 12)
    runtime.write(second, np.full(1, 7, np.float32), 12)
    np.full(1, 9, np.float32)  # This would take the place of the last array, if that had been freed.
    assert downloaded(runtime, second, 4) == [0, 1, 2, 7]
    assert downloaded(runtime, first, 2, offset=8) == [2, 0]
    with pytest.raises(ValueError, match="contiguous"):
        runtime.write(first, np.zeros(4, np.float32)[::2])


@simulated
def test_a_recording_keeps_its_buffers_and_can_be_replayed():
    runtime = cuda.open_device(0)
    totals = runtime.allocate(8, is_zeroed=True)
    empty = adding(runtime, [5, 5], 1.0, totals, groups=(1, 0, 1))
    launches = [adding(runtime, [1, 2], 0.5, totals), empty, adding(runtime, [10, 20], 3.0, totals)]
    replay = runtime.record(launches)
    launches.clear()
    replay()
    runtime.record([])()
    replay()
    assert downloaded(runtime, totals, 2) == [61, 122]


@simulated
def test_all_that_is_dropped_is_freed_but_only_after_the_work_that_uses_it():
    runtime = cuda.open_device(0)
    totals = runtime.allocate(8, is_zeroed=True)
    runtime.record([adding(runtime, [1, 2], 2.0, totals)])()
    assert (runtime.info.total_bytes - runtime.free_bytes(), variable("num_graphs").value) == (8, 0)
    assert downloaded(runtime, totals, 2) == [2, 4]
    view = runtime.host_array(4096)[100:].view(np.int32)
    del runtime
    view[:] = 1
    assert (variable("used").value, variable("num_pinned").value) == (8, 1)
    del totals, view
    assert (variable("used").value, variable("num_pinned").value) == (0, 0)


@simulated
def test_the_runtime_still_works_after_its_memory_has_run_out():
    variable("capacity").value = 1000
    runtime = cuda.open_device(0)
    held = runtime.allocate(600)
    with pytest.raises(MemoryError):
        runtime.allocate(600)
    del held
    assert downloaded(runtime, runtime.allocate(600, is_zeroed=True), 150) == [0] * 150


@simulated
def test_other_failures_name_the_device_and_the_cause():
    runtime = cuda.open_device(1)
    with pytest.raises(DeviceError, match=r"^cuda:1 \(Simulated 75\) failed: cuMemcpyDtoHAsync gave .*INVALID_VALUE$"):
        downloaded(runtime, runtime.allocate(4), 2)
    with pytest.raises(DeviceError, match=r"^cuda:1 .*NOT_FOUND$"):
        runtime.record([Launch(programs.rows(64), "missing", (1, 1, 1), ())])
    assert variable("num_graphs").value == 0


@simulated
def test_any_thread_may_use_two_devices_and_free_their_memory_and_is_left_without_a_context():
    runtimes = [cuda.open_device(0), cuda.open_device(1)]
    buffers = [runtime.allocate(4) for runtime in runtimes * 20]

    def work(number):
        runtime = runtimes[number % 2]
        buffers.pop()
        totals = runtime.allocate(4, is_zeroed=True)
        runtime.record([adding(runtime, [number], 2.0, totals)])()
        assert downloaded(runtime, totals, 1) == [2 * number]
        assert driver.cuMemGetInfo()[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(len(buffers))))
    assert variable("used").value == 0
