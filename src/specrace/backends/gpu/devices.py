"""Finds the devices that `--device` names, or that are worth taking without it, and has each one checked."""

import functools
import importlib.util
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from specrace.backends.gpu import has_extra
from specrace.backends.gpu.child import Child, InconclusiveError
from specrace.backends.gpu.drivers import PACKAGES, list_devices
from specrace.backends.gpu.drivers import open_runtime as open_runtime
from specrace.backends.gpu.miniature import Miniature, miniature_of
from specrace.backends.gpu.runtime import DeviceInfo, refuse_after_fork
from specrace.backends.gpu.variants import Tuning
from specrace.backends.gpu.verdicts import Examiner
from specrace.backends.loader import UnsuitableError
from specrace.backends.native.weights import Formats
from specrace.errors import DeviceError, SpecraceError
from specrace.models.spec import ModelSpec
from specrace.utils.checks import invalid_value
from specrace.utils.extras import how_to_add

_log = logging.getLogger("specrace")
_NAME = re.compile(rf"({'|'.join(PACKAGES)})(:(0|[1-9][0-9]*))?")
AUTO, ANY = "auto", "any"  # In place of a name, these ask for GPUs that beat the CPU, and for whatever there is.


def names_in(device: str, option: str) -> list[str]:
    names = [name.strip() for name in device.split(",")]
    if not all(map(_NAME.fullmatch, names)):
        forms = "cpu, mps, cuda, opencl, or GPUs such as cuda:0,opencl:1"
        raise invalid_value(option, device, f"{forms} ({_what_exists()})")
    return names


def is_installed(kind: str) -> bool:
    with suppress(ModuleNotFoundError):  # The package that holds it is missing.
        return importlib.util.find_spec(PACKAGES[kind]) is not None
    return False


def listed(kind: str) -> list[DeviceInfo]:
    """Only a child loads the driver. Raise DeviceError if that fails."""
    if isinstance(found := _listing(kind), str):
        raise DeviceError(f"the {kind} driver cannot list its devices: {found}")
    return found


def trusted_tunings(
    names: Sequence[str],
    spec: ModelSpec,
    formats: Formats,
    are_enough: Callable[[Sequence[str]], bool] = lambda names: False,
    *,
    option: str = "device",
    has_other_way: bool = False,
) -> dict[str, Tuning]:
    """Return the devices to use, in order. Only under `AUTO` may there be none, and the CPU is then the best.

    Of a whole kind, no more GPUs are checked or opened than `are_enough` wants. `UnsuitableError` passes the model on
    if there is no GPU under `AUTO`, or if transformers, as the other way, may know a cuda device that we do not.
    """
    miniature, tunings = miniature_of(spec, formats), dict[str, Tuning]()
    if list(names) == [AUTO]:
        return _worthwhile_tunings(miniature, are_enough)
    if has_other_way and not (has_extra() and listed("cuda")):  # torch also calls AMD's GPUs cuda.
        raise UnsuitableError(f"device {names[0]} needs the gpu extra and an NVIDIA GPU, or the transformers back end")
    if list(names) == [ANY]:
        names = ["cuda" if _gpus("cuda", []) else "opencl"]
    for name, found in [(name, _named(name, option)) for name in names]:
        for device in found:
            if device.name in tunings or (":" not in name and tunings and are_enough(list(tunings))):
                continue
            try:
                with Child() as child:
                    tunings[device.name] = Examiner(device, child).tuning_for(miniature)
            except (DeviceError, InconclusiveError) as error:
                raise DeviceError(f"{_failure(device, error)}; use another device, such as cpu") from None
    return tunings


def _worthwhile_tunings(miniature: Miniature, are_enough: Callable[[Sequence[str]], bool]) -> dict[str, Tuning]:
    """Only one kind is used, since OpenCL lists NVIDIA's GPUs too."""
    notices, tunings = list[str](), dict[str, Tuning]()
    for kind in PACKAGES:
        for device in _gpus(kind, notices):
            try:
                with Child() as child:
                    if (examiner := Examiner(device, child)).survey().beats_cpu:
                        refuse_after_fork()
                        tunings[device.name] = examiner.tuning_for(miniature)
                    else:
                        notices.append(f"{device.name} ({device.label}) is no faster than the CPU")
            except (DeviceError, InconclusiveError) as error:
                notices.append(_failure(device, error))
            if device.name in tunings and are_enough(list(tunings)):
                break
        if tunings:
            break
    if notices:
        _warn_once(f"Running on {' and '.join(tunings) or 'the CPU'}, as {', and '.join(notices)}")
    elif not tunings:
        raise UnsuitableError("there is no GPU for the gpu back end")
    return tunings


def _gpus(kind: str, notices: list[str]) -> list[DeviceInfo]:
    """Those with memory of their own come first, as they are nearly always the faster."""
    try:
        return sorted((own for own in listed(kind) if own.is_gpu), key=lambda own: own.shares_host_memory)
    except DeviceError as error:
        notices.append(str(error))
        return []


def _named(name: str, option: str) -> list[DeviceInfo]:
    kind = name.partition(":")[0]
    if not is_installed(kind):
        raise SpecraceError(f"device {name} needs {PACKAGES[kind]}; {how_to_add('gpu')}")
    devices = listed(kind)
    found = _gpus(kind, []) or devices[:1] if name == kind else [device for device in devices if device.name == name]
    if not found:
        raise invalid_value(option, name, f"one that exists ({_what_exists()})")
    return found


def _failure(device: DeviceInfo, error: SpecraceError) -> str:
    if isinstance(error, InconclusiveError):
        return f"{device.name} ({device.label}) could not be checked: {error}"
    return f"{device.name} ({device.label}) failed its check: {error} (`specrace devices --recheck` tries again)"


def _what_exists() -> str:
    names = ["cpu"]
    for kind in PACKAGES:
        with suppress(DeviceError):
            names += [device.name for device in listed(kind)]
    return f"specrace finds {', '.join(names)}" + " without the gpu extra" * (not has_extra())


@functools.cache
def _listing(kind: str) -> list[DeviceInfo] | str:
    """A failure is kept too, so that a draft does not wait for the same driver again."""
    try:
        with Child() as child:
            return child.call(list_devices, kind, share_of_limit=0.25) if is_installed(kind) else []
    except (DeviceError, InconclusiveError) as error:
        return str(error)


@functools.cache
def _warn_once(notice: str) -> None:
    _log.warning("%s", notice)
