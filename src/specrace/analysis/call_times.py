"""What a round of a fixed shape would take on this machine, from timed calls of a few sizes."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from specrace.backends.context import Contexts
from specrace.backends.contract import Backend
from specrace.sampling.draw import Sampling
from specrace.sampling.params import SamplingParams
from specrace.trees.fixed import FixedShape

CallTimes = dict[int, float]  # seconds, by the number of rows
_ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_REPEATS = 5


def measure(
    target: Backend, drafts: Mapping[str, Backend], text: Sequence[int], params: SamplingParams, max_size: int
) -> tuple[CallTimes, dict[str, CallTimes]]:
    """Calls that follow `text`. Models and sizes take turns, since a machine's speed drifts."""
    sizes = [*(rows for rows in _ROWS if rows == 1 or rows < max_size), max_size + 1]
    timers = [_timer(target, text, params, races=1), *(_timer(each, text, params) for each in drafts.values())]
    rounds = [[[timer(rows) for rows in sizes] for timer in timers] for _ in range(_REPEATS)]
    # A further row never saves time, so a dip is noise.
    medians = np.maximum.accumulate(np.median(rounds, axis=0), axis=1).tolist()
    of_target, *of_drafts = (dict(zip(sizes, times_s, strict=True)) for times_s in medians)
    return of_target, dict(zip(drafts, of_drafts, strict=True))


def round_s(shape: FixedShape, target: CallTimes, draft: CallTimes) -> float:
    """The draft is called once per depth, with a row for each node there that has children."""
    rows_by_depth = Counter(len(node) for node in shape.num_children)
    return _between(target, shape.size + 1) + sum(_between(draft, rows) for rows in rows_by_depth.values())


def _between(times_s: CallTimes, rows: int) -> float:
    return float(np.interp(rows, list(times_s), list(times_s.values())))


def _timer(
    backend: Backend, text: Sequence[int], params: SamplingParams, races: int | None = None
) -> Callable[[int], float]:
    text = text[: backend.max_positions - 2]
    context, draw = Contexts(backend).open(text), Sampling(params, text).draw([])
    while len(context.settled) < len(text):
        backend.score([context.read(text)])
        context.settle([*text, 0])

    def time_call(rows: int) -> float:
        tokens, parents = [text[row % len(text)] for row in range(rows)], [len(text) - 1] + [len(text)] * (rows - 1)
        started = time.perf_counter()
        (logits,) = backend.score([context.feed(tokens, parents, range(rows))])
        for row in range(races or rows):
            logits.race(row, draw)
        elapsed_s = time.perf_counter() - started
        context.cache.trim(len(text))
        return elapsed_s

    return time_call


def typical(texts: Sequence[Sequence[int]]) -> Sequence[int]:
    length = statistics.median_low(map(len, texts))
    return next(text for text in texts if len(text) == length)
