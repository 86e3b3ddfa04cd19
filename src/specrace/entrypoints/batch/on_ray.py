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
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow  # type: ignore[import-untyped]
import ray
import ray.data
from ray.exceptions import RayError

from specrace.entrypoints.batch.crew import Crew, plan_crew
from specrace.entrypoints.batch.decoding import Result, decode_rows
from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.settings import LoadedSettings
from specrace.errors import SpecraceError, first_line

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_LoadEngine = Callable[[], tuple["EngineCore", LoadedSettings]]
_BATCHES_PER_BLOCK = 4  # the batch thins out at the end of a block, but a whole block is lost with its worker


@contextmanager
def connected() -> Iterator[None]:
    """To the cluster that Ray finds in its usual ways, such as RAY_ADDRESS, or else to a new one on this machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise SpecraceError(f"cannot reach or start Ray ({first_line(error)}); check RAY_ADDRESS") from None
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        if "RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S" not in os.environ:
            context.execution_no_progress_timeout_s = -1  # a block of long replies may take hours
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        with redirect_stdout(sys.stderr):  # Ray reports a dead worker with print
            yield
    finally:
        ray.shutdown()


def crew_for_cluster(num_workers: int | None, num_threads: int | None, num_gpus: float) -> Crew:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return plan_crew(nodes, num_workers, num_threads, num_gpus)


def decode_on_ray(
    load_engine: _LoadEngine,
    defaults: Defaults,
    rows: Iterable[Row],
    *,
    num_rows: int,
    max_batch: int,
    crew: Crew,
    confirm: Callable[[LoadedSettings], None],
) -> Generator[Result, None, None]:
    """Each block's results come after a call of `confirm` with what its worker has loaded."""
    block_size = min(_BATCHES_PER_BLOCK * max_batch, math.ceil(num_rows / crew.num_workers))
    unread, blocks = iter(rows), list[Any]()
    while block := list(islice(unread, block_size)):
        blocks.append(ray.put(_table_of(block)))  # Ray's object store spills to disk what memory can't hold
    if not blocks:
        return
    try:
        results = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(load_engine, defaults),
            compute=ray.data.ActorPoolStrategy(
                size=min(crew.num_workers, len(blocks)), max_tasks_in_flight_per_actor=1
            ),
            batch_size=None,  # a block at a time
            batch_format="pyarrow",
            num_cpus=crew.num_threads,
            num_gpus=crew.num_gpus,
        )
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for result in _items_of(table):
                if isinstance(result, SpecraceError):
                    raise result
                if isinstance(result, LoadedSettings):
                    confirm(result)
                else:
                    yield result
    except RayError as error:
        raise SpecraceError(
            f"Ray gave up ({first_line(error)}); see its logs, and run the same command to resume"
        ) from None


class _Worker:
    def __init__(self, load_engine: _LoadEngine, defaults: Defaults) -> None:
        self._defaults = defaults
        self._core: EngineCore | SpecraceError
        try:
            self._core, self._loaded = load_engine()
        except SpecraceError as error:  # raised here, it would reach the user inside Ray's tracebacks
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
