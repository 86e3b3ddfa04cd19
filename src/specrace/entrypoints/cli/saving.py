"""Files that a long run writes at its end."""

import os
from collections.abc import Mapping
from pathlib import Path

from specrace.errors import SpecraceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file


def check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[str, str | None]) -> None:
    """Find out before the work, not after it. Both are paths by flag."""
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
    """An earlier file stays whole unless the new one is."""
    path, data = Path(given), text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(data)
            return
        path = path.resolve()
        remove_abandoned_files(path.parent)
        os.close(replace_file(path, [data]))
    except OSError as error:
        raise SpecraceError(f"cannot write {given} ({error.strerror}); make room, or name another file") from None
