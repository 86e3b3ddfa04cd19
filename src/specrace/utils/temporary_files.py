"""Replacing a file in one step, so that it is whole at every moment.

The new content goes into a temporary file beside it, which its writer keeps locked. A killed process cannot remove that
file, but the kernel releases its lock, and so the next command that writes in the folder can tell that it is abandoned.
"""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_TEMPORARY = ".specrace-{}.tmp"


def replace_file(path: Path, content: Iterable[bytes]) -> int:
    """Return a descriptor of the new file, which is locked and open for appending. The caller closes it."""
    descriptor, temporary = _create_locked(path.parent)
    try:
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.writelines(content)
        os.fsync(descriptor)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        os.close(descriptor)
        raise
    return descriptor


def remove_abandoned_files(folder: Path) -> None:
    for path in folder.glob(_TEMPORARY.format("[0-9a-f]" * 16)):
        with suppress(OSError), path.open("r+b") as stream:  # it may be another user's
            if try_to_lock(stream.fileno()):
                path.unlink()


def try_to_lock(descriptor: int) -> bool:
    """The kernel lets go when the process ends in any way, so no lock is ever stale."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _create_locked(folder: Path) -> tuple[int, Path]:
    while True:
        path = folder / _TEMPORARY.format(secrets.token_hex(8))
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        try:
            if try_to_lock(descriptor) and path.exists():
                return descriptor, path
        except OSError:  # this file system has no locks, so nobody can take the file for abandoned either
            return descriptor, path
        os.close(descriptor)  # another process took it for abandoned before we had locked it
