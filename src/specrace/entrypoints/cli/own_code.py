"""A researcher's own rule, shape or drafter, written on the command line as FILE.py:NAME."""

import re
import runpy
import sys
from pathlib import Path
from typing import Any

from specrace.errors import SpecraceError


def resolved(value: str, flag: str) -> Any:
    """The object that the value names, with a class made into an instance. Any other value stays as it is."""
    match = re.fullmatch(r"(.+\.py):(\w+)", value)
    if match is None:
        return value
    file, name = match.groups()
    if not Path(file).is_file():
        raise SpecraceError(f"{flag} names {file}, which is not a file; write FILE.py:NAME")
    sys.path.append(str(Path(file).resolve().parent))  # for the modules beside it
    names = runpy.run_path(file)  # a fault in it is the user's own, and keeps its traceback
    if name not in names:
        raise SpecraceError(f"{flag} names {name}, which {file} does not define; write FILE.py:NAME")
    return names[name]() if isinstance(names[name], type) else names[name]
