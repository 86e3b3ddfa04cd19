"""Times the variants of a product on a device, and chooses among them. The timing runs in a child process."""

import functools
import itertools
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace._native import Format
from specrace.backends.gpu.check import check_products, opened
from specrace.backends.gpu.launches import NO_NORM, Launches, Workspace
from specrace.backends.gpu.miniature import MadeUp, random_values
from specrace.backends.gpu.recording import Gpu, Recording
from specrace.backends.gpu.variants import Tuning
from specrace.backends.gpu.weights import upload_matrices
from specrace.backends.native.head_ops import HostLinear
from specrace.checkpoints.tensors import bytes_of
from specrace.utils.isa import chosen_isa
from specrace.utils.machine import usable_cores

ROWS = 1, 2, 4, 8, 16, 32, 64, 256
FORMATS = {"quantized": Format["q4_k"], "floats": Format.bf16}  # Each stands for all that use its table in a `Tuning`.
_SIZE = 4096  # The matrix has this many inputs and outputs, as in a model of 8 billion weights.
_TOTAL_BYTES = 2**27  # Products take turns on copies of the matrix, which together fit in few caches.
_TURN_S = 0.02  # No measurement needs to be longer.
_TIE = 1.1


class Speed(NamedTuple):
    """The speed of products with quantised weights."""

    bytes_per_s: float  # One row reads weights at this rate.
    multiply_adds_per_s: float  # Many rows reach this rate.

    @classmethod
    def of(cls, one_row_s: float, most_rows_s: float) -> "Speed":
        return cls(bytes_of(_SIZE**2, FORMATS["quantized"]) / one_row_s, ROWS[-1] * _SIZE**2 / most_rows_s)

    def __str__(self) -> str:
        return f"{self[0] / 1e9:,.1f} GB/s of weights for one row, {self[1] / 1e9:,.1f} G multiply-adds/s for many"


def table_from(seconds: Mapping[str, Sequence[float]]) -> dict[int, str]:
    """Choose a variant for each of `ROWS`. Each costs time to compile, so take the fewest that nearly tie the best."""

    def fastest(names: Sequence[str]) -> list[float]:
        return [min(times) for times in zip(*(seconds[name] for name in names), strict=True)]

    def worst_loss(names: Sequence[str]) -> float:
        return max(own / best for own, best in zip(fastest(names), fastest(list(seconds)), strict=True))

    choices = (min(itertools.combinations(seconds, count), key=worst_loss) for count in itertools.count(1))
    names = next(names for names in choices if worst_loss(names) <= _TIE)
    return {rows: min(names, key=lambda name: seconds[name][index]) for index, rows in enumerate(ROWS)}


def time_variant(name: str, variant: str, threads: int, kind: str) -> list[float]:
    """Check a variant, and return the seconds of a product for each of `ROWS`. A slow one does part of the matrix."""
    gpu, seconds, num_panels = Gpu(opened(name), Tuning.of(variant, threads)), [], _SIZE // 32
    check_products(gpu, FORMATS[kind])
    matrix, workspace = _matrix(FORMATS[kind]), Workspace(gpu)
    copies = [upload_matrices(gpu, [matrix]) for _ in range(_TOTAL_BYTES // matrix.num_bytes)]
    workspace["rows"].write(_rows())

    def run(recording: Recording) -> None:
        recording.replay()
        gpu.runtime.wait()

    def measure(num_rows: int, count: int, repeats: int) -> float:
        workspace["batch"].write(np.full(2, num_rows, np.int32))
        to = Launches(workspace, num_rows)
        inputs = to.prepare(to.rows("rows", _SIZE), NO_NORM, copies)
        run(Recording(gpu.runtime, [to.steps.pop()]))
        for copy in itertools.islice(itertools.cycle(copies), count):
            to.project("results", [copy._replace(num_panels=num_panels)], inputs)
        (recording := Recording(gpu.runtime, to.steps)).prepare()
        return _best_time(lambda: run(recording), repeats) / count

    measure(1, 1, 1)  # A driver may finish compiling only at the first launch.
    for num_rows in ROWS:
        if (once := measure(num_rows, 1, 1)) < _TURN_S:
            once = measure(num_rows, min(int(_TURN_S / once), 4 * len(copies)), 3)
        seconds.append(once * _SIZE / 32 / num_panels)
        if once > _TURN_S:
            num_panels = max(num_panels // 4, 2)
    return seconds


def time_cpu() -> Speed:
    matrix, rows = _matrix(FORMATS["quantized"]), _rows()
    operations, arena = _native.RowOperations(chosen_isa(), _native.ThreadPool(usable_cores()), _SIZE), _native.Arena()
    copies = [_native.Matrix(arena, matrix.format, _SIZE, _SIZE, []) for _ in range(_TOTAL_BYTES // matrix.num_bytes)]
    for copy in copies:
        copy.bytes.array[:] = matrix.bytes.array
    layers = [HostLinear(copy, operations) for copy in copies]
    one_row_s = _best_time(lambda: [layer(rows[:1]) for layer in layers], 5) / len(layers)
    return Speed.of(one_row_s, _best_time(lambda: layers[0](rows), 3))


def _best_time(work: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(work, repeat=repeats, number=1))


@functools.cache
def _matrix(format: Format) -> _native.Matrix:
    return MadeUp.of("timed", format, (_SIZE, _SIZE)).as_matrix([])


def _rows() -> NDArray[np.float32]:
    return random_values("rows", (ROWS[-1], _SIZE), "i1").astype(np.float32)
