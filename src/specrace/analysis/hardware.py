"""Facts about the machine, without which a measurement cannot be judged."""

import platform
import re
import resource
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specrace.utils.isa import chosen_isa
from specrace.utils.machine import usable_cores


@dataclass(frozen=True)
class Machine:
    processor: str
    isa: str
    threads: int

    def __str__(self) -> str:
        return f"{self.processor}, {self.isa}, threads {self.threads}"


def this_machine(threads: int | None, gpus: Sequence[str]) -> Machine:
    return Machine(" and ".join([processor_name(), *gpus]), chosen_isa(), threads or usable_cores())


def processor_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        if found := re.search(r"model name\s*: *(.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return found[1].strip()
    return platform.machine()  # Linux on ARM gives no name.


def peak_memory_bytes() -> int:
    """Return the peak resident memory of this process, including that of loading."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
