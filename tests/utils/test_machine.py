import os
import platform
import subprocess
import sys

import pytest
from support.engines import load, models_of

from specrace.backends.resources import RESOURCES
from specrace.engine.budget import CacheBudget
from specrace.utils.machine import usable_cores, usable_memory_bytes

GIB = 2**30
CGROUP = "sys/fs/cgroup"


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Build the /proc and /sys of a machine with 8 cores of 2 hyperthreads and 64 GiB available."""

    def build(files, cpus=range(16)):
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
        defaults = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemFree: 1 kB\nMemAvailable:   {64 * 2**20} kB"}
        for cpu in range(16):
            defaults[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        for name, text in (defaults | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


@pytest.fixture
def macos(monkeypatch):
    def build(values):
        def sysctl(command, **options):
            if command[-1] not in values:
                raise subprocess.CalledProcessError(1, command)
            return f"{values[command[-1]]}\n".encode()

        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.delattr(os, "sched_getaffinity", raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 12)
        monkeypatch.setattr(subprocess, "check_output", sysctl)

    return build


@pytest.mark.parametrize(("cpus", "expected"), [(range(16), 8), ([0, 8], 1), ([8, 9, 2, 10], 3), ([20, 21], 2)])
def test_hyperthreads_within_the_mask_count_once(linux, cpus, expected):
    assert usable_cores(linux({}, cpus)) == expected


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("max 100000", 8),
        ("400000 100000", 4),
        ("125000 50000", 2),
        ("1000 100000", 1),
        ("99 1", 8),
        ("1 0", 8),
        ("", 8),
    ],
)
def test_a_v2_quota_caps_the_cores(linux, limit, expected):
    assert usable_cores(linux({"proc/self/cgroup": "0::/", f"{CGROUP}/cpu.max": limit})) == expected


@pytest.mark.parametrize(("quota", "expected"), [(-1, 8), (300000, 3)])
def test_a_v1_quota_is_found_when_the_container_is_told_the_hosts_path(linux, quota, expected):
    files = {
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/",
        f"{CGROUP}/cpu/cpu.cfs_quota_us": quota,
        f"{CGROUP}/cpu/cpu.cfs_period_us": 100000,
        f"{CGROUP}/cpu/other/cpu.cfs_quota_us": 100000,
        f"{CGROUP}/cpu/other/cpu.cfs_period_us": 100000,
    }
    assert usable_cores(linux(files)) == expected


@pytest.fixture
def processor(linux, monkeypatch):
    """Each core is given as its number of hyperthreads and its capacity. CPUs are numbered in that order."""

    def count(machine, cores, files, mask=None):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        files, first = dict(files), 0
        for num_threads, capacity in cores:
            for cpu in range(first, first + num_threads):
                siblings = f"{first}-{first + 1}" if num_threads == 2 else first
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
                files[f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity"] = capacity
            first += num_threads
        return usable_cores(linux(files, mask or range(first)))

    return count


@pytest.mark.parametrize(
    ("num_fast", "num_slow", "listed", "mask", "expected"),
    [
        (8, 16, "0-15", None, 8),
        (4, 8, "0-7", None, 4),
        (2, 8, "0-3", None, 10),
        (8, 16, "0-15", range(8, 32), 4),
        (8, 16, "0-15", range(10, 20), 7),
        (8, 16, "0-15", range(16, 32), 16),
        (8, 16, "0,2,4-7,10", [0, 2, 4, 5, 6, 7, 10, *range(16, 32)], 5),  # Some CPUs are offline.
        (8, 16, "", None, 24),
    ],
)
def test_intels_efficiency_cores_count_only_beside_few_others(processor, num_fast, num_slow, listed, mask, expected):
    cores = [(2, 1024)] * num_fast + [(1, 1024)] * num_slow
    assert processor("x86_64", cores, {"sys/devices/cpu_core/cpus": listed}, mask) == expected


@pytest.mark.parametrize(("quota", "expected"), [(2, 2), (6, 6), (12, 8)])
def test_a_quota_caps_the_fast_cores(processor, quota, expected):
    files = {"sys/devices/cpu_core/cpus": "0-15", "proc/self/cgroup": "0::/", f"{CGROUP}/cpu.max": f"{quota}000 1000"}
    assert processor("x86_64", [(2, 1024)] * 8 + [(1, 1024)] * 16, files) == expected


def test_x86_cores_of_one_kind_all_count_whatever_their_capacities(processor):
    assert processor("x86_64", [(2, 1024)] * 4 + [(2, 660)] * 8, {}) == 12
    favoured = [(1, 1024)] * 2 + [(1, 1005)] * 6 + [(1, 850)] * 16
    assert processor("x86_64", favoured, {"sys/devices/cpu_core/cpus": "0-7"}) == 8


@pytest.mark.parametrize(
    ("capacities", "mask", "expected"),
    [
        pytest.param([414] * 4 + [1024] * 4, None, 4, id="big and little"),
        pytest.param([446] * 4 + [1024] * 2, None, 6, id="only two big"),
        pytest.param([261] * 4 + [871] * 3 + [1024], None, 4, id="Snapdragon 855"),
        pytest.param([280] * 3 + [855] * 4 + [1024], None, 5, id="a prime core and four big"),
        pytest.param([160] * 4 + [498] * 2 + [1024] * 2, None, 4, id="the middle tier makes four"),
        pytest.param([718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024], None, 10, id="GB10"),
        pytest.param([414] * 4 + [1024] * 4, range(6), 6, id="two big in the mask"),
        pytest.param([1024] * 64, None, 64, id="all alike"),
        pytest.param([""] * 8, None, 8, id="no capacities"),
    ],
)
def test_arms_tiers_count_from_the_fastest_until_there_are_four_cores(processor, capacities, mask, expected):
    assert processor("aarch64", [(1, capacity) for capacity in capacities], {}, mask) == expected


def test_the_tightest_enclosing_group_decides(linux):
    files = {"proc/self/cgroup": "0::/a/b:c"}
    for group, size in {"a": 2, "a/b:c": 6, "neighbour": 1}.items():
        files |= {f"{CGROUP}/{group}/cpu.max": f"{size}000 1000", f"{CGROUP}/{group}/memory.max": size * GIB}
    root = linux(files)
    assert (usable_cores(root), usable_memory_bytes(root)) == (2, 2 * GIB)


@pytest.mark.parametrize(("limit", "expected_gib"), [("max", 64), (99 * GIB, 64), (8 * GIB, 6), (GIB, 0)])
def test_v2_memory_counts_the_file_cache_as_free(linux, limit, expected_gib):
    files = {
        "proc/self/cgroup": "0::/job",
        f"{CGROUP}/job/memory.max": limit,
        f"{CGROUP}/job/memory.current": 7 * GIB,
        # "file" includes shared memory, which can't be dropped.
        f"{CGROUP}/job/memory.stat": f"file {6 * GIB}\nshmem {GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}",
    }
    assert usable_memory_bytes(linux(files)) == expected_gib * GIB


@pytest.mark.parametrize(("limit", "expected"), [(2**63 - 4096, None), (8 * GIB, 5 * GIB)])
def test_v1_memory_without_mem_available(linux, limit, expected):
    files = {
        "proc/meminfo": "MemTotal: 1 kB",
        "proc/self/cgroup": "4:memory:/job",
        f"{CGROUP}/memory/job/memory.limit_in_bytes": limit,
        f"{CGROUP}/memory/job/memory.usage_in_bytes": 7 * GIB,
        f"{CGROUP}/memory/job/memory.stat": f"inactive_file 1\ntotal_active_file {GIB}\ntotal_inactive_file {3 * GIB}",
    }
    assert usable_memory_bytes(linux(files)) == expected


def test_a_system_that_tells_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: None)
    assert (usable_cores(tmp_path), usable_memory_bytes(tmp_path)) == (1, None)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"hw.perflevel0.physicalcpu": 8, "hw.physicalcpu": 12, "hw.memsize": 16 * GIB}, (8, 16 * GIB)),
        ({"hw.physicalcpu": 6, "hw.memsize": 8 * GIB}, (6, 8 * GIB)),
        ({}, (12, None)),
    ],
    ids=["apple silicon", "intel", "no sysctl"],
)
def test_macos(macos, values, expected):
    macos(values)
    assert (usable_cores(), usable_memory_bytes()) == expected


def test_the_default_cache_budget_leaves_out_the_weights_on_macos(macos, folders, monkeypatch):
    monkeypatch.setattr(RESOURCES, "_reservations", {})
    macos({"hw.memsize": GIB})
    models = models_of(load(folders["target"]), load(folders["good"], "q8"))
    macos({"hw.memsize": sum(backend.weight_bytes for backend in models.backends) + 2_000_000})
    assert CacheBudget(models, None).num_bytes == 1_000_000


def test_this_machine():
    assert 1 <= usable_cores() <= os.cpu_count()
    assert 0 < usable_memory_bytes() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
