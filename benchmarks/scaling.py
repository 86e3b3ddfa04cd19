"""Projects how well a call would fill more cores than this machine has. The figures leave memory's bandwidth aside.

    python benchmarks/scaling.py MODEL --cores 2 16 64 --context 8000

The work is split as for each number of cores, but one thread does it all, and times each item. The pool's schedule is
then played through with those times. Efficiency is one thread's time, over the cores times their projected time. Where
this machine has the cores, the call is also run on them, as a check.
"""

import argparse
import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specrace import _native
from specrace.backends.base import ForwardInput
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.utils.machine import usable_cores


class Job(NamedTuple):
    name: str
    num_threads: int
    serial_s: float
    items_s: list[float]


def job_seconds(items_s: Sequence[float], num_threads: int) -> float:
    """Play the pool's schedule through: each thread takes its own share of the items, and then helps with the next."""
    ends = [len(items_s) * thread // num_threads for thread in range(num_threads + 1)]
    shares = [deque(items_s[ends[thread] : ends[thread + 1]]) for thread in range(num_threads)]
    clocks = [(0.0, thread) for thread in range(num_threads)]
    for _ in items_s:
        now, thread = clocks[0]
        share = next(share for offset in range(num_threads) if (share := shares[(thread + offset) % num_threads]))
        heapq.heapreplace(clocks, (now + share.popleft(), thread))
    return max(clocks)[0]


class Bench:
    """A model's weights on a pool of some size, with a context whose keys and values are all zero."""

    def __init__(self, loaded: NativeBackend, num_threads: int, context: int) -> None:
        self._pool = _native.ThreadPool(num_threads)
        self._backend = NativeBackend(loaded.spec, loaded._runtime._replace(pool=self._pool), {})
        self._cache = self._backend._decoder.blank_cache(context - 1)
        for buffer in itertools.chain(*self._cache.buffers()):
            buffer.array.fill(0)

    def _input(self, num_rows: int) -> ForwardInput:
        """Return a prompt's chunk or a binary tree, on a fork that has already copied what it must write to."""
        cache = self._cache.fork()
        self._backend.forward([ForwardInput(cache, [0], [len(cache) - 1], [], 1)])
        tokens, rows = np.random.default_rng(0).integers(1000, size=num_rows).tolist(), range(num_rows)
        if num_rows == PREFILL_CHUNK_TOKENS:
            return ForwardInput(cache, tokens, [len(cache) + row - 1 for row in rows], [], num_rows)
        return ForwardInput(cache, tokens, [len(cache) + (row - 1) // 2 for row in rows], rows)

    def seconds(self, num_rows: int) -> float:
        given, started = self._input(num_rows), time.perf_counter()
        self._backend.forward([given])
        return time.perf_counter() - started

    def trace(self, num_rows: int) -> list[_native.TracedJob]:
        given = self._input(num_rows)
        self._pool.start_trace()
        self._backend.forward([given])
        return self._pool.stop_trace()


def quickest(traces: Sequence[list[_native.TracedJob]]) -> list[Job]:
    """Take each item's least time, since a single interruption would look like an item that holds up its job."""
    return [
        Job(
            runs[0].name,
            max(1, runs[0].num_threads),
            min(run.serial_seconds for run in runs),
            np.min([run.item_seconds for run in runs], axis=0).tolist(),
        )
        for runs in zip(*traces, strict=True)
    ]


def seconds_by_name(jobs: Sequence[Job], join_s: float) -> dict[str, float]:
    totals = defaultdict[str, float](float)
    for job in jobs:
        totals["between jobs"] += job.serial_s
        totals["joins"] += join_s * (job.num_threads > 1)
        totals[job.name] += job_seconds(job.items_s, job.num_threads)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 16, 64])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, PREFILL_CHUNK_TOKENS])
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--join-us", type=float, default=3, help="the assumed time to start a job and wait for its end")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    loaded = EngineCore.load(EngineConfig(model=args.model, draft="none", weights=args.weights)).target.backend
    assert isinstance(loaded, NativeBackend)
    benches = {cores: Bench(loaded, cores, args.context) for cores in [1, *args.cores]}
    print("rows cores joins projected ms  efficiency measured ms   where most of the efficiency is lost")
    for rows in args.rows:
        traces = [{cores: bench.trace(rows) for cores, bench in benches.items()} for _ in range(args.repeats)]
        alone = seconds_by_name(quickest([turn[1] for turn in traces]), 0)
        for cores, bench in benches.items():
            jobs = quickest([turn[cores] for turn in traces])
            parts = seconds_by_name(jobs, args.join_us / 1e6)
            total_s, num_joins = sum(parts.values()), sum(job.num_threads > 1 for job in jobs)
            losses = sorted(((part_s - alone[name] / cores) / total_s, name) for name, part_s in parts.items())
            causes = ", ".join(f"{name} {loss:.0%}" for loss, name in losses[:-5:-1] if loss >= 0.005)
            can_run = 1 < cores <= usable_cores()
            measured = f"{min(bench.seconds(rows) for _ in range(args.repeats)) * 1e3:.1f}" if can_run else ""
            efficiency = sum(alone.values()) / cores / total_s
            print(
                f"{rows:4} {cores:5} {num_joins:5} {total_s * 1e3:12.1f} {efficiency:11.0%} {measured:>11}   {causes}"
            )


if __name__ == "__main__":
    main()
