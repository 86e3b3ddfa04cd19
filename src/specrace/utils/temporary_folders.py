"""Temporary folders that a killed process does not leave behind for good.

As with the files of `replacing`, the owner keeps its folder locked. So whoever makes the next one can remove those that
have no owner any more.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specrace.utils.replacing import try_to_lock

_NAME = "specrace-{}.tmp"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    _remove_abandoned_folders(parent)
    descriptor, folder = _create_locked(parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def _remove_abandoned_folders(parent: Path) -> None:
    for folder in parent.glob(_NAME.format("[0-9a-f]" * 16)):
        with suppress(OSError):  # it may be another user's
            descriptor = _open(folder)
            try:
                if try_to_lock(descriptor):
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def _create_locked(parent: Path) -> tuple[int, Path]:
    """Try again if another process takes the new folder for abandoned before it is locked."""
    while True:
        folder = parent / _NAME.format(secrets.token_hex(8))
        folder.mkdir(0o700)
        try:
            descriptor = _open(folder)
        except FileNotFoundError:
            continue
        try:
            if try_to_lock(descriptor) and folder.exists():
                return descriptor, folder
        except OSError:  # this file system has no locks, so nobody can take the folder for abandoned either
            return descriptor, folder
        os.close(descriptor)


def _open(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
