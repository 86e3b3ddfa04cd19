"""The files that `corpus:PATH` stands for: one file, or what a search tool would read in a folder.

That leaves out hidden files, links, and whatever a .gitignore names, since those are often secret or generated.
"""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from specrace.errors import SpecraceError
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_BYTES, MAX_FILES = 500 * 10**6, 200_000
_SNIFFED_BYTES, _DETECTED_BYTES, _BLOCK_CHARS = 8000, 200_000, 1 << 20

_Ignores = Sequence[tuple[Path, "GitIgnoreSpec"]]  # Each has the folder that it is about. The innermost comes first.


def list_files(path: str) -> list[Path]:
    """Return the files in a fixed order. A corpus that is too large is refused before its text is read."""
    for package in "pathspec", "pydivsufsort":
        require_extra("a corpus", package, "corpus")
    root = Path(os.path.expanduser(path))  # noqa: PTH111
    if not path or not (root.is_file() or root.is_dir()):
        raise SpecraceError(f"the corpus {path!r} is neither a file nor a folder; write corpus:PATH")
    files, num_bytes = [], 0
    for file in [root] if root.is_file() else _walk(root, _ignores_above(root.resolve())):
        files.append(file)
        with suppress(OSError), file.open("rb") as stream:  # Such a file is skipped with a notice when it is read.
            if b"\0" not in stream.read(_SNIFFED_BYTES):  # This is git's quick test for text.
                num_bytes += file.stat().st_size
        check_size(path, num_bytes, len(files))
    return files


def check_size(path: str, num_bytes: int, num_files: int) -> None:
    if num_bytes > MAX_BYTES or num_files > MAX_FILES:
        limit = f"{MAX_FILES} files" if num_files > MAX_FILES else f"{MAX_BYTES / 1e6:g} MB of text"
        raise SpecraceError(f"the corpus {path} has more than {limit}; name a part of it, or add a .gitignore")


def read_blocks(file: Path) -> Iterator[bytes]:
    """Yield a file's text as UTF-8 with LF line ends, and nothing if it is binary.

    Unlike a prompt, it may be in any encoding, because a wrong guess at that costs only speed.
    """
    import chardet

    with file.open("rb") as stream:
        if encoding := chardet.detect(stream.read(_DETECTED_BYTES))["encoding"]:
            stream.seek(0)
            text = io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding, errors="replace")
            while block := text.read(_BLOCK_CHARS):
                yield block.encode(errors="replace")


def _walk(folder: Path, ignores: _Ignores) -> Iterator[Path]:
    real = folder.resolve()
    ignores = [*_ignores_in(real), *ignores]
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder  # Reading it will fail too, and that is reported.
        return
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(".") or _is_ignored(real / entry.name, "/" * is_folder, ignores):
            continue
        if is_folder:
            yield from _walk(folder / entry.name, ignores)
        elif entry.is_file(follow_symlinks=False):
            yield folder / entry.name


def _is_ignored(path: Path, ending: str, ignores: _Ignores) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{ending}").include for folder, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _ignores_above(folder: Path) -> _Ignores:
    """Within a repository, the folders above also have a say, unless they ignore the very folder that was named."""
    lineage = [folder, *folder.parents]
    depth = next((index for index, each in enumerate(lineage) if os.path.lexists(each / ".git")), 0)
    ignores = [pair for each in lineage[1 : depth + 1] for pair in _ignores_in(each)]
    return [] if _is_ignored(folder, "/", ignores) else ignores


def _ignores_in(folder: Path) -> _Ignores:
    from pathspec import GitIgnoreSpec

    lines = []
    for file in folder / ".git" / "info" / "exclude", folder / ".gitignore":
        with suppress(OSError):
            for line in b"".join(read_blocks(file)).decode().splitlines() if file.is_file() else []:
                with suppress(ValueError, re.error):  # Git passes over a malformed pattern too.
                    GitIgnoreSpec.from_lines([line])
                    lines.append(line)
    return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []
