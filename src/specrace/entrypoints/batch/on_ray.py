"""Decoding on a Ray cluster, through Ray Data.

Workers only turn blocks of rows into blocks of results. The driver reads the input and writes the output, so resuming
is the same as in one process, and the nodes need no shared disk. A seeded row has the same text wherever it is decoded
and whatever is beside it, so Ray may give a dead worker's block to any other.
"""

import logging
import math
import os
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any, NamedTuple

import pyarrow  # type: ignore[import-untyped]
import ray
import ray.data
from ray.exceptions import RayError

from specrace.engine.core import EngineCore
from specrace.entrypoints.batch.decoding import Result, decode_rows
from specrace.entrypoints.batch.job import Job
from specrace.entrypoints.batch.job_settings import LoadedSettings, RowDefaults
from specrace.errors import SpecraceError, first_line

_LoadEngine = Callable[[], tuple[EngineCore, LoadedSettings]]
_BATCHES_PER_BLOCK = 4  # The batch thins out at the end of a block, but a worker's death loses its whole block.


class WorkerPlan(NamedTuple):
    num_workers: int
    num_threads: int  # Each worker has this many, and reserves as many CPUs.
    num_gpus: float  # Each worker reserves this many.


def plan_workers(
    nodes: Sequence[Mapping[str, float]], num_workers: int | None, num_threads: int | None, num_gpus: float
) -> WorkerPlan:
    """Fill in what the user left unset. Ray would wait for ever for a worker that fits no node, so that is refused."""

    def room_by_node(threads: int) -> list[int]:
        by_cpus = [node.get("CPU", 0) // threads for node in nodes]
        by_gpus = [node.get("GPU", 0) / num_gpus for node in nodes] if num_gpus else by_cpus
        return [int(min(room)) for room in zip(by_cpus, by_gpus, strict=True)]

    room = room_by_node(num_threads or 1)
    if num_workers is None:
        # On CPUs, a second copy of the model would only share the node's memory bandwidth with the first.
        num_workers = max(1, sum(room) if num_gpus else sum(map(bool, room)))
    if sum(room) < num_workers:
        cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
        raise SpecraceError(
            f"the cluster ({cpus:g} CPUs, {gpus:g} GPUs) has room for {sum(room)} of {num_workers} workers; "
            "lower --ray-workers, --threads or --ray-gpus, or add nodes"
        )
    if num_threads is None:
        num_threads = 1
        while sum(room_by_node(num_threads + 1)) >= num_workers:
            num_threads += 1
    return WorkerPlan(num_workers, num_threads, num_gpus)


@contextmanager
def connected() -> Iterator[None]:
    """Connect to the cluster that Ray finds, as through RAY_ADDRESS, or else start one on this machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise SpecraceError(f"cannot reach or start Ray ({first_line(error)}); check RAY_ADDRESS") from None
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        if "RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S" not in os.environ:
            context.execution_no_progress_timeout_s = -1  # A block of long replies may take hours.
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        with redirect_stdout(sys.stderr):  # Ray reports a dead worker with print.
            yield
    finally:
        ray.shutdown()


def node_resources() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def decode_on_ray(
    load_engine: _LoadEngine, defaults: RowDefaults, job: Job, max_batch: int, plan: WorkerPlan
) -> Generator[Result, None, None]:
    """Yield the results of the job's pending rows. Before each block's, the job confirms what its worker has loaded."""
    block_size = min(_BATCHES_PER_BLOCK * max_batch, math.ceil(job.num_pending / plan.num_workers))
    unread, blocks = job.pending_rows(), list[Any]()
    while block := list(islice(unread, block_size)):
        blocks.append(ray.put(_table_of(block)))  # Ray's object store spills to disk what memory cannot hold.
    if not blocks:
        return
    num_workers = min(plan.num_workers, len(blocks))
    try:
        results = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(load_engine, defaults),
            compute=ray.data.ActorPoolStrategy(size=num_workers, max_tasks_in_flight_per_actor=1),
            batch_size=None,  # A worker gets a whole block at a time.
            batch_format="pyarrow",
            num_cpus=plan.num_threads,
            num_gpus=plan.num_gpus,
        )
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for result in _items_of(table):
                if isinstance(result, SpecraceError):
                    raise result
                if isinstance(result, LoadedSettings):
                    job.confirm(result)
                else:
                    yield result
    except RayError as error:
        remedy = "see its logs, and run the same command to resume"
        raise SpecraceError(f"Ray gave up ({first_line(error)}); {remedy}") from None


class _Worker:
    def __init__(self, load_engine: _LoadEngine, defaults: RowDefaults) -> None:
        self._defaults = defaults
        self._core: EngineCore | SpecraceError
        try:
            self._core, self._loaded = load_engine()
        except SpecraceError as error:  # If it were raised here, it would reach the user inside Ray's tracebacks.
            self._core = error

    def __call__(self, rows: Any) -> Any:
        if isinstance(self._core, SpecraceError):
            return _table_of([self._core])
        return _table_of([self._loaded, *decode_rows(self._core, self._defaults, _items_of(rows))])


def _table_of(items: Iterable[object]) -> Any:
    """Rows differ in their fields and in the types of those, so they travel as bytes."""
    return pyarrow.table({"item": [pickle.dumps(item) for item in items]})


def _items_of(table: Any) -> Iterator[Any]:
    return map(pickle.loads, table["item"].to_pylist())
