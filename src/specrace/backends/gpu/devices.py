"""Finds the devices that `--device` names."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import cast

from specrace.backends.gpu.runtime import Runtime
from specrace.backends.gpu.variants import Tuning
from specrace.backends.native.weights import Formats
from specrace.models.spec import ModelSpec


def open_runtime(name: str) -> Runtime:
    """All models of a process share a device's runtime, and so its compiled programs."""
    return _open(name, os.getpid())


@functools.cache
def _open(name: str, process: int) -> Runtime:
    kind, _, index = name.partition(":")
    return cast(Runtime, importlib.import_module(f"{__package__}.{kind}").open_device(int(index or 0)))


def trusted_tunings(names: Sequence[str], spec: ModelSpec, formats: Formats) -> dict[str, Tuning]:
    return {open_runtime(name).info.name: Tuning.of("tile 8") for name in names}
