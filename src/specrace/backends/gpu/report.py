"""What `specrace devices` says about each device. The pieces come one by one, since a check can take minutes."""

import itertools
import platform
from collections.abc import Iterable, Iterator, Mapping

from specrace import _native
from specrace.backends.gpu import has_extra
from specrace.backends.gpu.child import Child, InconclusiveError
from specrace.backends.gpu.devices import listed
from specrace.backends.gpu.drivers import PACKAGES
from specrace.backends.gpu.miniature import usual_miniature
from specrace.backends.gpu.runtime import DeviceInfo
from specrace.backends.gpu.tuning import time_cpu
from specrace.backends.gpu.verdicts import Examiner
from specrace.errors import DeviceError
from specrace.utils.extras import how_to_add, release
from specrace.utils.isa import chosen_isa
from specrace.utils.machine import total_memory_bytes, usable_cores


def report(*, starts_afresh: bool) -> Iterator[str]:
    """Yield lines."""
    yield f"specrace {release()} (arithmetic {_native.ARITHMETIC_VERSION}) on {platform.system()} {platform.machine()}"
    yield from ["", f"cpu: {chosen_isa()}, {usable_cores()} threads"]
    yield from _lines([("memory", _gigabytes(total_memory_bytes())), ("speed", time_cpu())])
    for kind in PACKAGES:
        try:
            for device in listed(kind):
                facts = [("memory", _gigabytes(device.total_bytes)), ("driver", device.driver)]
                facts += _findings(device, starts_afresh=starts_afresh)
                yield from ["", f"{device.name}: {device.label}", *_lines(facts)]
        except DeviceError as error:
            yield from ["", f"{kind}: {error}"]
    if not has_extra():
        yield from ["", f"To use GPUs, {how_to_add('gpu')}."]


def _findings(device: DeviceInfo, *, starts_afresh: bool) -> list[tuple[str, str]]:
    try:
        with Child() as child:
            examiner = Examiner(device, child, starts_afresh=starts_afresh)
            tuning, verdict = examiner.tuning_for(usual_miniature()), examiner.survey()
    except DeviceError as error:
        return [("verdict", f"failed: {error}")]
    except InconclusiveError as error:
        return [("verdict", f"not checked: {error}")]
    use = "faster than the CPU" if verdict.beats_cpu else "no faster than the CPU, so used only if named"
    attention = "plain attention" if tuning.has_plain_attention else "attention by segments"
    return [
        ("verdict", f"gives the CPU's bits; {use if device.is_gpu else 'not a GPU, so used only if named'}"),
        ("speed", str(verdict.speed)),
        ("quantised", _by_rows(tuning.quantized)),
        ("floats", _by_rows(tuning.floats)),
        ("others", f"work-groups of {tuning.threads}, {attention}"),
        *(("dropped", f"{suspect}: {fault}") for suspect, fault in verdict.faults.items()),
    ]


def _by_rows(table: Mapping[int, str]) -> str:
    runs = [(name, list(rows)[-1]) for name, rows in itertools.groupby(table, table.__getitem__)]
    return ", then ".join([*(f"{name} up to row {rows}" for name, rows in runs[:-1]), runs[-1][0]])


def _lines(facts: Iterable[tuple[str, object]]) -> list[str]:
    return [f"  {name:11}{value}" for name, value in facts]


def _gigabytes(num_bytes: int | None) -> str:
    return "unknown" if num_bytes is None else f"{num_bytes / 1e9:.1f} GB"
