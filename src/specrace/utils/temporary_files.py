"""Temporary files and folders that a killed process does not leave behind for good.

Their owner keeps them locked. A killed process cannot remove them, but the kernel releases its locks. So the next
process that writes in the same place can tell that they are abandoned, and removes them.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FILE, _FOLDER = ".specrace-{}.tmp", "specrace-{}.tmp"
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def replace_file(
    path: Path, content: Iterable[bytes | memoryview], *, private: bool = False, flush: bool = True
) -> int:
    """Replace a file in one step, so that it is whole at every moment, and with `flush` even after a power cut.

    Return a descriptor of the new file, which is locked and open for appending. The caller closes it.
    """
    descriptor, temporary = _create_locked(path.parent, _FILE, lambda new: _create_file(new, private=private))
    try:
        with suppress(FileNotFoundError):
            if not private:
                shutil.copymode(path, temporary)
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.writelines(content)
        if flush:
            os.fsync(descriptor)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        os.close(descriptor)
        raise
    return descriptor


def remove_abandoned_files(folder: Path) -> None:
    """Remove the temporary files of processes that were killed during `replace_file`."""
    _remove_abandoned(folder, _FILE, os.O_RDWR, Path.unlink)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    _remove_abandoned(parent, _FOLDER, _AS_FOLDER, shutil.rmtree)
    descriptor, folder = _create_locked(parent, _FOLDER, _create_folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def try_to_lock(descriptor: int) -> bool:
    """The kernel releases the lock however the process ends, so no lock is ever stale."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_abandoned(parent: Path, pattern: str, open_flags: int, remove: Callable[[Path], None]) -> None:
    for path in parent.glob(pattern.format("[0-9a-f]" * 16)):
        with suppress(OSError):  # It may belong to another user.
            descriptor = os.open(path, open_flags)
            try:
                if try_to_lock(descriptor):
                    remove(path)
            finally:
                os.close(descriptor)


def _create_locked(parent: Path, pattern: str, create: Callable[[Path], int | None]) -> tuple[int, Path]:
    """Try again if another process removes the new file or folder as abandoned before we have locked it."""
    while True:
        path = parent / pattern.format(secrets.token_hex(8))
        if (descriptor := create(path)) is None:
            continue
        try:
            if try_to_lock(descriptor) and path.exists():
                return descriptor, path
        except OSError:  # This file system has no locks, so nobody can take it for abandoned either.
            return descriptor, path
        os.close(descriptor)


def _create_file(path: Path, *, private: bool) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600 if private else 0o666)


def _create_folder(path: Path) -> int | None:
    path.mkdir(0o700)
    with suppress(FileNotFoundError):
        return os.open(path, _AS_FOLDER)
    return None
