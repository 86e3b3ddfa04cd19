"""Calls functions in another process, where a driver can crash or hang without taking ours with it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

from specrace.errors import DeviceError, OutOfMemoryError, SpecraceError, first_line

_T = TypeVar("_T")
TIME_LIMIT_S = 120  # A step may have to compile several programs.
_STILL_WORKING: Any = ...
_FROM_OUTSIDE = signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM


class InconclusiveError(SpecraceError):
    """A call failed for a reason that may pass, and that says nothing about the device."""


class Child:
    """The process starts with the first call, and again after any failure, which may have spoilt the driver's state."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the kernel ends when it can.
                process.kill()
                process.communicate(timeout=5)

    def call(self, function: Callable[..., _T], *arguments: object, share_of_limit: float = 1) -> _T:
        """Raise `DeviceError` if the function does so, crashes or hangs, and `InconclusiveError` for other failures.

        The time limit starts again whenever a generator yields. Its result is None.
        """
        try:
            if self._running is None:
                self._start()
            return self._exchange((function, arguments), TIME_LIMIT_S * share_of_limit)  # type: ignore[no-any-return]
        except BaseException:
            self.__exit__()
            raise

    def _start(self) -> None:
        from huggingface_hub import constants

        settings = {"PYTHONPATH": os.pathsep.join(_import_path()), "HF_ASSETS_CACHE": str(constants.HF_ASSETS_CACHE)}
        try:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | settings,
                    start_new_session=True,  # Ctrl-C then reaches only the parent, and cannot look like a crash.
                )
            self._running = process, ours
            self._exchange((int, ()), 60)
        except (OSError, DeviceError) as error:
            raise InconclusiveError(f"a second Python process did not start ({first_line(error)})") from None

    def _exchange(self, request: object, limit_s: float) -> Any:
        assert self._running
        process, connection = self._running
        try:
            connection.send(request)
            result = _STILL_WORKING
            while result is _STILL_WORKING:
                if not connection.poll(limit_s):
                    raise DeviceError(f"it hung for {limit_s:g} seconds")
                result = connection.recv()
        except (EOFError, OSError):
            status = 0
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(5)
            if -status in _FROM_OUTSIDE:
                raise InconclusiveError("its process was killed, perhaps for lack of memory") from None
            raise DeviceError(
                f"it crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
            ) from None
        if isinstance(result, SpecraceError):
            raise result
        return result


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while request := connection.recv_bytes():
        try:
            function, arguments = pickle.loads(request)
            if isinstance(result := function(*arguments), Generator):
                for _ in result:
                    connection.send(_STILL_WORKING)
                result = None
        except (MemoryError, OutOfMemoryError):
            result = InconclusiveError("too little memory is free")
        except DeviceError as error:
            result = error
        except Exception as error:
            result = InconclusiveError(first_line(error))
        connection.send(result)


def _end_with_parent() -> None:
    """Nothing is written to the standard input, so it ends when the parent does."""
    os.read(0, 1)
    os._exit(0)


def _import_path() -> list[str]:
    """Return our own path without the working directory, whose files could take the place of any module."""
    home, here = Path(__file__).parents[3], Path().stat()
    folders = [folder for folder in map(Path, sys.path) if folder.is_absolute() and os.access(folder, os.R_OK)]
    folders = [folder for folder in folders if not os.path.samestat(folder.stat(), here)]
    return list(map(str, folders if home in folders else [home, *folders]))
