"""The files in which a long measurement saves its results."""

import os
from collections.abc import Mapping
from pathlib import Path

from specrace.errors import SpecraceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file


def check(outputs: Mapping[str, str | None], inputs: Mapping[str, str | None]) -> None:
    """Refuse a file that cannot be saved before the long run, and not after it. Both arguments map flags to paths."""
    taken = {Path(path).resolve(): flag for flag, path in inputs.items() if path is not None}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = Path(given).resolve()
        if taken.setdefault(path, flag) != flag:
            raise SpecraceError(f"{flag} would overwrite {given}, which {taken[path]} names; choose another file")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SpecraceError(f"{flag} cannot write {given}; name a file in a folder that you can write to")


def save(given: str, text: str) -> None:
    """An earlier file is replaced only once the new one is complete."""
    path, data = Path(given), text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # It may be /dev/stdout.
            path.write_bytes(data)
            return
        path = path.resolve()
        remove_abandoned_files(path.parent)
        os.close(replace_file(path, [data]))
    except OSError as error:
        raise SpecraceError(f"cannot write {given} ({error.strerror}); make room, or name another file") from None
