"""What a reader must know of the machine to judge a measurement."""

import platform
import re
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        if found := re.search(r"model name\s*: *(.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return found[1].strip()
    return platform.machine()  # Linux on ARM gives no name


def peak_memory_bytes() -> int:
    """The most that this process has had resident, loading included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
