"""Names the files of the prefix cache on disk, after all that decides their bits: the model, and the text so far."""

import hashlib
import json
import os
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path

import numpy as np

from specrace import _native
from specrace.backends.base import CacheSize
from specrace.backends.native.cache_files import VERSION, end_of, file_name
from specrace.backends.native.formats import Formats
from specrace.models.spec import ModelSpec

PAGE_SLOTS = 32
FileVersions = dict[str, tuple[int, ...]]


def file_versions(paths: Iterable[Path]) -> FileVersions:
    """Return a version for each file that exists, without reading it. No program can set back `st_ctime_ns`."""
    versions: FileVersions = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions[os.path.realpath(path)] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return versions


def model_identity(files: FileVersions, spec: ModelSpec, formats: Formats) -> str:
    """The spec has what options decide, such as RoPE's table. The compiled extension decides the layout of a page."""
    build = file_versions([Path(_native.__file__)])
    facts = VERSION, os.geteuid(), build, files, spec._replace(tensor_names={}), sorted(map(str, formats.items()))
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_as_json).encode()).hexdigest()[:16]


def _as_json(value: object) -> object:
    """A set's order and a function's address differ from one process to the next."""
    return sorted(value) if isinstance(value, Set) else None if callable(value) else repr(value)


class TextFiles:
    """The files' names for any prefix of one text. Texts of one scope that start alike share their first files."""

    def __init__(self, model: str, size: CacheSize, text: Sequence[int], scope: str) -> None:
        self._model, self._size, self._text = model, size, np.array(text, "<i4")
        # Entry i stands for the scope, and for the tokens of the first i pages.
        self._digests = [hashlib.sha256(scope.encode(errors="surrogatepass")).digest()]
        for end in range(PAGE_SLOTS, len(text) + 1, PAGE_SLOTS):
            self._digests.append(hashlib.sha256(self._digests[-1] + self._text[end - PAGE_SLOTS : end].data).digest())

    def names(self, length: int) -> Iterator[str]:
        """Yield the files that a cache of this length is made of: its state, its window's pages and its full pages."""
        size = self._size
        if size.fixed:
            yield self._name(b"state", length)
        if size.per_window_token:
            yield from self._pages(b"sliding", max(0, length + 1 - size.window), length)
        if size.per_token:
            yield from self._pages(b"full", 0, length)

    def longest_in(self, present: set[str], max_length: int) -> int:
        """Return the length of the longest prefix whose files are all present."""
        max_length = min(max_length, self._first_gap(present))
        ends = {end_of(name) for name in present if self._model in name} if self._size.forgets else set()
        lengths = sorted({*ends, *range(PAGE_SLOTS, max_length + 1, PAGE_SLOTS)}, reverse=True)
        return next((n for n in lengths if n <= max_length and all(name in present for name in self.names(n))), 0)

    def _first_gap(self, present: Container[str]) -> int:
        pages = self._pages(b"full", 0, len(self._text)) if self._size.per_token else ()
        return next((end_of(name) for name in pages if name not in present), len(self._text))

    def _pages(self, kind: bytes, start: int, end: int) -> Iterator[str]:
        for first in range(start - start % PAGE_SLOTS, end, PAGE_SLOTS):
            yield self._name(kind, min(first + PAGE_SLOTS, end))

    def _name(self, kind: bytes, end: int) -> str:
        rest = self._text[end - end % PAGE_SLOTS : end]
        key = hashlib.sha256(kind + self._digests[end // PAGE_SLOTS] + rest.data).hexdigest()[:32]
        return file_name(self._model, end, key)
