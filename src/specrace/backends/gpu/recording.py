"""Lists of launches that are recorded once and then replayed, and the growing buffers that they work on."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from specrace.backends.gpu.runtime import Buffer, Launch, Runtime
from specrace.backends.gpu.variants import Tuning

HostStep = Callable[[int], None]  # Work for the CPU amid the launches, which is told the number of rows.


class Gpu:
    """One model's use of a device. The lock is for its disk cache, which reads pages on a thread of its own."""

    def __init__(self, runtime: Runtime, tuning: Tuning) -> None:
        self.runtime, self.tuning, self.lock = runtime, tuning, threading.RLock()

    def upload(self, values: NDArray[Any]) -> Buffer:
        """Return a new buffer with these values, or None if there are none."""
        if values.size == 0:
            return None
        buffer = self.runtime.allocate(values.nbytes)
        self.runtime.write(buffer, np.ascontiguousarray(values))
        return buffer


class Growable:
    """A buffer that may be replaced by a larger one. The recordings that use it are then made again."""

    def __init__(self, runtime: Runtime) -> None:
        self.buffer: Buffer = None
        self.num_bytes = 0
        self.users = weakref.WeakSet[Recording]()
        self._runtime = runtime

    def reserve(self, num_bytes: int, *, keeps_contents: bool = False) -> "Growable":
        if num_bytes > self.num_bytes:
            larger = self._runtime.allocate(num_bytes, is_zeroed=keeps_contents)
            if keeps_contents and self.num_bytes:
                self._runtime.copy(self.buffer, larger, self.num_bytes)
            self._runtime.wait()
            for recording in self.users:
                recording.forget()
            self.buffer, self.num_bytes = larger, num_bytes
        return self

    def write(self, values: NDArray[Any]) -> None:
        """Grow to fit, and start to copy. Every write comes before the replay that reads it."""
        if values.nbytes > self.num_bytes:
            self.reserve(2 * values.nbytes)
        self._runtime.write(self.buffer, values)


class Recording:
    """A launch's arguments may be `Growable`s."""

    def __init__(self, runtime: Runtime, steps: Sequence[Launch | HostStep]) -> None:
        self.steps, self._runtime = steps, runtime
        self._parts: list[HostStep] = []

    def compile(self) -> None:
        for program in {step.program for step in self.steps if isinstance(step, Launch)}:
            self._runtime.compile(program)

    def forget(self) -> None:
        self._parts = []

    def prepare(self) -> None:
        if self._parts:
            return
        parts: list[HostStep] = []
        for _, group in itertools.groupby(self.steps, type):
            steps = list(group)
            launches = [step for step in steps if isinstance(step, Launch)]
            parts += [self._record(launches)] if launches else cast(list[HostStep], steps)
        self._parts = parts

    def replay(self, num_rows: int = 0) -> None:
        self.prepare()
        for part in self._parts:
            part(num_rows)

    def _record(self, launches: list[Launch]) -> HostStep:
        start = self._runtime.record(
            [launch._replace(arguments=tuple(map(self._resolve, launch.arguments))) for launch in launches]
        )
        return lambda num_rows: start()

    def _resolve(self, argument: object) -> object:
        if not isinstance(argument, Growable):
            return argument
        argument.users.add(self)
        return argument.buffer
