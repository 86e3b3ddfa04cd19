"""Temporary files and folders that a killed process does not leave behind for good.

tempfile cannot see to that, as it cleans up only in the process that dies. So the owner keeps each temporary file
locked, and names each folder after such a file. The kernel releases a killed process's locks, and the next process that
writes in the same place removes what is no longer locked.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NAME = ".specrace-{}.tmp"


def replace_file(
    path: Path, content: Iterable[bytes | memoryview], *, private: bool = False, flush: bool = True
) -> int:
    """Replace a file in one step, so that it is whole at every moment, and with `flush` even after a power cut.

    Return a descriptor of the new file, which is locked and open for appending. The caller closes it.
    """
    descriptor, temporary = _create_locked(path.parent, private=private)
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


@contextmanager
def temporary_folder() -> Iterator[Path]:
    remove_abandoned_files(parent := Path(tempfile.gettempdir()))
    descriptor, lock = _create_locked(parent, private=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f"{lock.name}.", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    finally:
        lock.unlink(missing_ok=True)
        os.close(descriptor)


def remove_abandoned_files(parent: Path) -> None:
    """Remove the temporary files and folders of processes that were killed."""
    for path in parent.glob(_NAME.format("[0-9a-f]" * 16)):
        with suppress(OSError), path.open("r+b", buffering=0) as file:  # Another user may own the file.
            if try_to_lock(file.fileno()):
                for folder in parent.glob(f"{path.name}.*"):
                    shutil.rmtree(folder)
                path.unlink()


def try_to_lock(descriptor: int) -> bool:
    """The kernel releases the lock however the process ends, so no lock is ever stale."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _create_locked(parent: Path, *, private: bool) -> tuple[int, Path]:
    """Try again if another process removes the new file as abandoned before we have locked it.

    `tempfile.mkstemp` would make every file private, where a user's results should follow the umask.
    """
    while True:
        path = parent / _NAME.format(secrets.token_hex(8))
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600 if private else 0o666)
        try:
            if try_to_lock(descriptor) and path.exists():
                return descriptor, path
        except OSError:  # The file system has no locks, so nobody can take the file for abandoned either.
            return descriptor, path
        os.close(descriptor)
