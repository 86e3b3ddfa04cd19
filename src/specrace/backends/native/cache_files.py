"""The files of the prefix cache on disk: their names, their format and their eviction.

Processes share a folder without locks. A name stands for one content, a file appears whole or not at all, and any file
may vanish at any time. Nothing is flushed to the disk, since the checksum finds what a power cut has left.
"""

import hashlib
import os
import re
import stat
import struct
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from specrace._native import Buffer
from specrace.backends.base import CacheSize
from specrace.backends.token_cache import PAGE_TOKENS
from specrace.utils.temporary_files import replace_file

VERSION = 1
_MAGIC = b"specrace"
_HEADER = struct.Struct("<8sI16s")  # The magic, the version and the checksum.
_NAME = re.compile(r"specrace-[0-9a-f]{16}-[0-9]{8}-[0-9a-f]{32}\.kv")
_SPARE_SHARE = 0.02  # Eviction frees this much more than it must, so that a full folder is not sorted at every write.


def end_of(name: str) -> int:
    """A file's content depends on the text's tokens before this position."""
    return int(name.split("-")[2])


class TextFiles:
    """The files' names for any prefix of one text. Texts of one scope that start alike share their first files."""

    def __init__(self, model: str, size: CacheSize, text: Sequence[int], scope: str) -> None:
        self._model, self._size, self._text = model, size, np.array(text, "<i4")
        # Entry i stands for the scope, and for the tokens of the first i pages.
        self._digests = [hashlib.sha256(scope.encode(errors="surrogatepass")).digest()]
        for end in range(PAGE_TOKENS, len(text) + 1, PAGE_TOKENS):
            self._digests.append(hashlib.sha256(self._digests[-1] + self._text[end - PAGE_TOKENS : end].data).digest())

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
        ends = {end_of(name) for name in present if self._size.is_sliding_or_recurrent and self._model in name}
        lengths = sorted({*ends, *range(PAGE_TOKENS, max_length + 1, PAGE_TOKENS)}, reverse=True)
        return next((n for n in lengths if n <= max_length and all(name in present for name in self.names(n))), 0)

    def _first_gap(self, present: Container[str]) -> int:
        pages = self._pages(b"full", 0, len(self._text)) if self._size.per_token else ()
        return next((end_of(name) for name in pages if name not in present), len(self._text))

    def _pages(self, kind: bytes, start: int, end: int) -> Iterator[str]:
        for first in range(start - start % PAGE_TOKENS, end, PAGE_TOKENS):
            yield self._name(kind, min(first + PAGE_TOKENS, end))

    def _name(self, kind: bytes, end: int) -> str:
        rest = self._text[end - end % PAGE_TOKENS : end]
        key = hashlib.sha256(kind + self._digests[end // PAGE_TOKENS] + rest.data).hexdigest()[:32]
        return f"specrace-{self._model}-{end:08}-{key}.kv"


class BadFileError(Exception):
    """The message completes a sentence about the file."""


class CacheFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._sizes: dict[str, int] = {}

    def names(self) -> set[str]:
        """Return the names that have our form. A folder that is missing or unreadable has none."""
        try:
            return set(filter(_NAME.fullmatch, os.listdir(self.path)))  # noqa: PTH208
        except OSError:
            return set()

    def read(self, name: str, buffers: Sequence[Buffer]) -> None:
        """Fill the buffers, or raise BadFileError or OSError. Only they decide how much is read, and never the file."""
        with open(self.path / name, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not _is_ours(status) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise BadFileError("is not a private file of this user")
            magic, version, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            if magic != _MAGIC:
                raise BadFileError("is not a cache file")
            if version != VERSION:
                raise BadFileError(f"has version {version} of the format, not {VERSION}")
            if status.st_size != file_bytes(buffers):
                raise BadFileError("has the wrong size")
            for buffer in buffers:
                file.readinto(buffer.array.data)
        if _checksum(name, buffers) != checksum:
            raise BadFileError("is damaged, or belongs to another model or text")

    def write(self, name: str, buffers: Sequence[Buffer]) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        header = _HEADER.pack(_MAGIC, VERSION, _checksum(name, buffers))
        content = [memoryview(header), *(buffer.array.data for buffer in buffers)]
        os.close(replace_file(self.path / name, content, private=True, flush=False))

    def remove(self, name: str) -> None:
        with suppress(OSError):
            if _is_ours((path := self.path / name).lstat()):
                path.unlink()

    def mark_used(self, names: Iterable[str]) -> None:
        now_ns = time.time_ns()
        for name in names:
            with suppress(OSError):
                os.utime(self.path / name, ns=(now_ns, now_ns), follow_symlinks=False)

    def evict_to(self, num_bytes: float, spared: Container[str] = ()) -> None:
        """Remove the least recently used files. A text goes from its end, so that what is left of it is of use."""
        names = self.names()
        self._sizes = {name: self._sizes.get(name) or self._status(name)[1] for name in names}
        if sum(self._sizes.values()) <= num_bytes:
            return
        statuses = {name: self._status(name) for name in names}
        excess = sum(size for _, size in statuses.values()) - num_bytes * (1 - _SPARE_SHARE)
        for name in sorted(names, key=lambda name: (statuses[name][0], -end_of(name))):
            if excess > 0 and name not in spared:
                self.remove(name)
                excess -= statuses[name][1]

    def _status(self, name: str) -> tuple[int, int]:
        """Return the time of a file's last use, and its size. One that is gone, or is not ours, takes no room."""
        with suppress(OSError):
            if _is_ours(status := (self.path / name).lstat()):
                return status.st_mtime_ns, status.st_size
        return 0, 0


def file_bytes(buffers: Sequence[Buffer]) -> int:
    return _HEADER.size + sum(buffer.array.nbytes for buffer in buffers)


def _checksum(name: str, buffers: Sequence[Buffer]) -> bytes:
    """The checksum covers the name too, so that a sound file under another's name is refused."""
    hashed = xxhash.xxh3_128(name.encode())
    for buffer in buffers:
        hashed.update(buffer.array.data)
    return hashed.digest()


def _is_ours(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # A pipe would block.
