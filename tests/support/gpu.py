"""Loads models on the GPU back end with a given tuning and placement, and without the check at load."""

import os
from contextlib import ExitStack
from unittest import mock

import pytest

from specrace.backends.gpu.variants import Tuning
from specrace.backends.loader import LoadConfig, PendingModel

os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # PoCL then offers two devices.
DEVICE = os.environ.get("SPECRACE_TEST_DEVICE", "opencl:0")
USUAL = Tuning.of("tile 8")  # PoCL takes a second or more to compile each variant for each format.


def require_device(device=DEVICE):
    """Skip where the extra or the device is missing, unless this is CI, which must have both."""
    try:
        from specrace.backends.gpu.devices import open_runtime

        return open_runtime(device)
    except Exception as error:
        if os.environ.get("SPECRACE_TEST_DEVICE"):
            raise
        pytest.skip(f"{device} cannot be opened: {error}")


def trusting(tuning=USUAL, placement=None):
    """Return a context in which devices are taken as they are. `placement` replaces the planner."""
    patches = ExitStack()
    trusted = mock.patch(
        "specrace.backends.gpu.devices.trusted_tunings", lambda names, *_, **__: dict.fromkeys(names, tuning)
    )
    patches.enter_context(trusted)
    if placement:
        patches.enter_context(mock.patch("specrace.backends.gpu.gpu_loader.plan", placement))
    return patches


def split(*starts, host_experts=(), has_host_output=False):
    """Return a planner that gives each device the layers from its start on, and the CPU those before."""
    from specrace.backends.gpu.placement import Placement, Stage

    def plan(spec, formats, runtimes, max_model_len):
        ends = [*starts[1:], len(spec.layers)]
        stages = [Stage(runtime, range(*span), 0, 0) for runtime, *span in zip(runtimes, starts, ends, strict=True)]
        return Placement(stages, frozenset(host_experts), has_host_output)

    return plan


def load_model(path, weights="stored", tuning=USUAL, device=DEVICE, placement=None):
    require_device(device.split(",")[-1])
    with trusting(tuning, placement):
        return PendingModel(path, LoadConfig(backend="gpu", device=device, weights=weights, threads=1)).load(None)


def load(path, weights="stored", tuning=USUAL, device=DEVICE, placement=None):
    return load_model(path, weights, tuning, device, placement).backend
