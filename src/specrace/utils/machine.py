"""How much of the machine this process may use.

The hardware's totals mislead. Hyperthreads share one core's arithmetic units, efficiency cores lag behind the rest,
and a container sees all of its host while being held to a share. Linux keeps that share in control groups (cgroups),
where the limit of every enclosing group applies too. `root` is where /proc and /sys are found.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_FEWEST_CORES = 4  # With fewer fast cores than this, slower ones add more than they cost.
_FULL_SPEED = 0.8  # Arm's middle cores have about 0.85 of the fastest one's capacity, and efficiency cores 0.7 or less.


def usable_cores(root: Path = Path("/")) -> int:
    """Return the default number of threads: one for each full-speed physical core that we may keep busy."""
    if sys.platform == "darwin":
        num_cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    else:
        num_cores = min([_num_fast_cores(root), *_cpu_quotas(root)])
    return max(1, (os.cpu_count() or 1) if num_cores is None else num_cores)


def usable_memory_bytes(root: Path = Path("/")) -> int | None:
    """Return how much more memory this process could use without swapping or being killed, or None if unknown."""
    if sys.platform == "darwin":
        # macOS compresses and swaps others' memory on demand, so what is free now says little.
        return _sysctl("hw.memsize")
    bounds = list(_memory_headrooms(root))
    if (available_kib := _read_table(root / "proc/meminfo").get("MemAvailable:")) is not None:
        bounds.append(available_kib * 1024)
    return min(bounds, default=None)


def total_memory_bytes(root: Path = Path("/")) -> int | None:
    if sys.platform == "darwin":
        return _sysctl("hw.memsize")
    return 1024 * _read_table(root / "proc/meminfo").get("MemTotal:", 0) or None


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed, which for a tokenizer is tens of megabytes. Other allocators do not."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _num_fast_cores(root: Path) -> int:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hyperthreads of one core give the same list of siblings. A CPU that gives none counts as a core.
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu: cpu for cpu in cpus}
    speeds = sorted((_speed(root, cpu) for cpu in cores.values()), reverse=True)
    return sum(speed >= _FULL_SPEED * min(speeds[:_FEWEST_CORES]) for speed in speeds)


def _speed(root: Path, cpu: int) -> int:
    """Return a CPU's speed relative to the others, or 0 if the kernel does not say.

    On x86, capacities are all equal while hyperthreads are on, and clock rates differ among cores of one kind. So only
    the kind counts there: Intel's hybrids list the CPUs of their performance cores, as in "0-7,12".
    """
    if platform.machine() == "x86_64":
        spans = re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_core/cpus"))
        return any(int(first) <= cpu <= int(last or first) for first, last in spans)
    capacity = _read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity")
    return int(capacity) if capacity.isdecimal() else 0


def _cpu_quotas(root: Path) -> Iterator[int]:
    """Yield each group's quota in cores, rounded down, as one thread too many gets all paused for the period."""
    for group in _cgroups(root, "cpu"):
        v1_limit = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or v1_limit).partition(" ")
        if quota.isdecimal() and period.isdecimal() and int(period) > 0:  # Unlimited is "max" in v2 and -1 in v1.
            yield int(quota) // int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    """Yield each group's limit, less the memory in use that the kernel cannot reclaim."""
    for group in _cgroups(root, "memory"):
        stats = _read_table(group / "memory.stat")
        if limit := _read(group / "memory.max"):
            used = _read(group / "memory.current")
            reclaimable = ["active_file", "inactive_file", "slab_reclaimable"]
        else:
            limit, used = _read(group / "memory.limit_in_bytes"), _read(group / "memory.usage_in_bytes")
            reclaimable = ["total_active_file", "total_inactive_file"]
        if limit.isdecimal() and int(limit) < 2**62:  # Unlimited is "max" in v2 and nearly 2**63 in v1.
            held = (int(used) if used.isdecimal() else 0) - sum(stats.get(kind, 0) for kind in reclaimable)
            yield max(0, int(limit) - max(0, held))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's groups and their ancestors.

    Some may not exist: a container can be told its path on the host while its own group is mounted at the top.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2 has one tree for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):  # Version 1 has a tree for each controller.
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        yield from (mount / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    """Return a file's text, or "" if it is unreadable. Which files exist varies with the kernel and the sandbox."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _sysctl(name: str) -> int | None:
    try:
        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", name], stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
