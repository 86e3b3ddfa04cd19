"""The prefix cache on disk, which lets a long text be computed once across restarts.

Each page of the KV cache is a file, as is a recurrent state. So texts share the files of their common prefix, and a
chat's next turn writes only what is new.

Processes share a folder without locks. A name stands for one content, a file appears whole or not at all, and any file
may vanish at any time. Nothing is flushed to the disk, since the checksum finds what a power cut has left.
"""

import hashlib
import itertools
import logging
import os
import re
import stat
import struct
import sys
import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Backend, Cache, CacheSize
from specrace.backends.long_rope import LongRopeCache
from specrace.backends.token_cache import PAGE_TOKENS, TokenCache, whole_pages
from specrace.errors import DeviceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file

_log = logging.getLogger("specrace")
_WRITER = "specrace-cache-writer"
_MAX_WAITING_TEXTS = 32  # Waiting texts hold memory, so a disk that cannot keep up misses some.
_MIN_TOKENS_PER_STATE = 128
VERSION = 1
_MAGIC = b"specrace"
_HEADER = struct.Struct("<8sI16s")  # The magic, the version and the checksum.
_NAME = re.compile(r"specrace-[0-9a-f]{16}-[0-9]{8}-[0-9a-f]{32}\.kv")
_SPARE_SHARE = 0.02  # Eviction frees this much more than it must, so that a full folder is not sorted at every write.


class StoredBuffer(Protocol):
    @property
    def num_bytes(self) -> int: ...

    def read(self) -> NDArray[np.uint8]: ...

    def filling(self) -> AbstractContextManager[NDArray[np.uint8]]:
        """Give an array whose contents are the buffer's afterwards. Only a blank cache's may be filled."""


class HostBuffer(NamedTuple):
    """A cache's own memory, which needs no copy."""

    buffer: _native.Buffer

    @property
    def num_bytes(self) -> int:
        return self.buffer.num_bytes

    def read(self) -> NDArray[np.uint8]:
        return self.buffer.array

    def filling(self) -> AbstractContextManager[NDArray[np.uint8]]:
        return nullcontext(self.buffer.array)


# What continuing a text needs: the full pages, the window's pages, and the parts of the recurrent state.
CacheBuffers = tuple[Sequence[StoredBuffer], Sequence[StoredBuffer], Sequence[StoredBuffer]]
_Files = dict[str, list[StoredBuffer]]


class StorableRunner(Protocol):
    """A runner whose caches can be stored. Any thread may call these methods."""

    def blank_cache(self, num_slots: int) -> Cache:
        """Return a cache with a text of this length, whose buffers the caller must fill."""

    def buffers(self, cache: Cache) -> list[CacheBuffers]:
        """Return the buffers of each device that holds a part of the cache."""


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

    def read(self, name: str, buffers: Sequence[StoredBuffer]) -> None:
        """Fill the buffers, or raise BadFileError or OSError. Only they decide how much is read, and never the file."""
        with open(self.path / name, "rb", opener=_open_without_waiting) as file, ExitStack() as filled:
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
            arrays = [filled.enter_context(buffer.filling()) for buffer in buffers]
            for array in arrays:
                file.readinto(array.data)
            if _checksum(name, arrays) != checksum:
                raise BadFileError("is damaged, or belongs to another model or text")

    def write(self, name: str, buffers: Sequence[StoredBuffer]) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        arrays = [buffer.read() for buffer in buffers]
        header = _HEADER.pack(_MAGIC, VERSION, _checksum(name, arrays))
        content = [memoryview(header), *(array.data for array in arrays)]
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


class NativeDiskCache:
    """`runners` has one for each side of LongRoPE, or just one. `identity` stands for all that decides the bits."""

    def __init__(
        self,
        backend: Backend,
        runners: Sequence[StorableRunner],
        identity: str,
        path: Path,
        max_bytes: float,
        num_threads: int,
    ) -> None:
        self._backend, self._runners, self._identity = backend, runners, identity
        self._max_bytes, self._num_threads = max_bytes, num_threads
        self._folder = CacheFolder(path)
        self._notices: set[str] = set()
        wait_for_writes()  # An earlier engine of this process may still be writing.
        with suppress(OSError):
            remove_abandoned_files(path)
        if (names := self._folder.names()) and not any(identity in name for name in names):
            self._notify("Skipping the files in %s, which are for other weights, settings or builds of specrace")

    def load(self, text: Sequence[int], scope: str, min_length: int, max_length: int) -> TokenCache | None:
        if max_length < min_length:
            return None
        empty = self._backend.new_cache()
        side = empty.side_for(len(text)) if isinstance(empty, LongRopeCache) else 0
        text_files, present = self._files_of(text, scope, side), self._folder.names()
        with suppress(MemoryError):
            while (length := text_files.longest_in(present, max_length)) >= max(min_length, 1):
                cache = self._runners[side].blank_cache(length)
                files = self._files(text_files, side, cache)
                with ThreadPoolExecutor(self._num_threads) as threads:
                    were_read = list(threads.map(self._read, files, files.values()))
                if all(were_read):
                    whole = empty.holding(text[:length], side, cache) if isinstance(empty, LongRopeCache) else cache
                    return TokenCache.restored(self._backend, whole, text[:length])
                present -= {name for name, was_read in zip(files, were_read, strict=True) if not was_read}
        return None

    def save(self, tokens: TokenCache, scope: str) -> None:
        """Store a text in the background, after those that wait. The interpreter waits for that before it exits."""
        earlier = _writers()
        if len(tokens.computed) < PAGE_TOKENS or len(earlier) >= _MAX_WAITING_TEXTS or sys.is_finalizing():
            return
        lengths = [len(part) for part in _sides(tokens.cache)]
        side = lengths.index(max(lengths))
        parts = [_sides(fork)[side] for fork in tokens.forks()]
        arguments = list(tokens.computed), scope, side, parts, earlier
        with suppress(RuntimeError):  # No thread can be started.
            threading.Thread(target=self._save_after, args=arguments, name=_WRITER, daemon=False).start()

    def flush(self) -> None:
        wait_for_writes()

    def _read(self, name: str, buffers: list[StoredBuffer]) -> bool:
        try:
            self._folder.read(name, buffers)
            return True
        except FileNotFoundError:  # Another process has just evicted it.
            pass
        except BadFileError as error:
            self._notify("Skipping a file in %s that %s", str(error))
            self._folder.remove(name)
        except OSError as error:
            self._notify("Skipping a file in %s that cannot be read (%s)", error.strerror)
        return False

    def _save_after(
        self, text: list[int], scope: str, side: int, caches: list[Cache], earlier: list[threading.Thread]
    ) -> None:
        for thread in earlier:
            thread.join()
        try:
            self._save(text, scope, side, caches)
        except (OSError, MemoryError, DeviceError) as error:
            cause = "out of memory" if isinstance(error, MemoryError) else getattr(error, "strerror", error)
            self._notify("Cannot write to %s (%s), so texts may have to be computed again after a restart", cause)

    def _save(self, text: list[int], scope: str, side: int, caches: list[Cache]) -> None:
        text_files, present = self._files_of(text, scope, side), self._folder.names()
        num_stored = text_files.longest_in(present, len(text))
        used = set(text_files.names(num_stored)) if num_stored else set()
        self._folder.mark_used(used)
        by_length = {length: cache for cache in caches if (length := self._cut(cache)) > num_stored}
        # A state is large, and each is written whole. So a chat gets a new one only once it has grown by an eighth.
        min_gain = max(_MIN_TOKENS_PER_STATE, num_stored // 8) if self._backend.cache_size.fixed else 1
        if max(by_length, default=0) < num_stored + min_gain:
            return
        files: _Files = {}
        for length, cache in by_length.items():
            cache.trim(length)
            files |= self._files(text_files, side, cache)
        files = self._within_limit(files)
        new = [name for name in files if name not in present]
        self._folder.evict_to(self._max_bytes - sum(file_bytes(files[name]) for name in new), spared=files)
        try:
            for name in new:
                self._folder.write(name, files[name])
        finally:
            self._folder.mark_used([*used, *files])
            self._folder.evict_to(self._max_bytes)  # Another process may have written meanwhile.

    def _cut(self, cache: Cache) -> int:
        """Return the length at which to store a cache. It is whole pages if it can be, and else the text's end.

        A length amid a prompt would tell a client that guesses the prompt when it has that much right.
        """
        if self._backend.cache_size.fixed:
            return cache.min_slots  # A recurrent state lies at a page's end, or at the start of the last round.
        return whole_pages(len(cache)) if whole_pages(len(cache)) >= cache.min_slots else len(cache)

    def _within_limit(self, files: _Files) -> _Files:
        kept, room = {}, self._max_bytes
        for name in sorted(files, key=end_of):
            if (room := room - file_bytes(files[name])) < 0:
                self._notify("A text is too long to be stored whole in %s; raise --cache-dir-gb")
                break
            kept[name] = files[name]
        return kept

    def _files(self, text_files: TextFiles, side: int, cache: Cache) -> _Files:
        """A file has the part of each device that has such pages."""
        full, sliding, states = zip(*self._runners[side].buffers(cache), strict=True)
        contents = [list(itertools.chain(*states))] if any(states) else []
        contents += [list(parts) for pages in (sliding, full) for parts in zip(*filter(None, pages), strict=True)]
        return dict(zip(text_files.names(len(cache)), contents, strict=True))

    def _files_of(self, text: Sequence[int], scope: str, side: int) -> TextFiles:
        """LongRoPE's two sides compute other values for the same tokens, so each has files of its own."""
        return TextFiles(self._identity, self._backend.cache_size, text, f"{side}:{scope}")

    def _notify(self, message: str, *details: object) -> None:
        if (notice := message % (self._folder.path, *details)) not in self._notices:
            self._notices.add(notice)
            _log.warning("%s", notice)


def wait_for_writes() -> None:
    for thread in _writers():
        thread.join()


def _writers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == _WRITER and thread.is_alive()]


def _sides(cache: Cache) -> Sequence[Cache]:
    return cache.sides if isinstance(cache, LongRopeCache) else [cache]


def file_bytes(buffers: Sequence[StoredBuffer]) -> int:
    return _HEADER.size + sum(buffer.num_bytes for buffer in buffers)


def _checksum(name: str, arrays: Sequence[NDArray[np.uint8]]) -> bytes:
    """The checksum covers the name too, so that a sound file under another's name is refused."""
    hashed = xxhash.xxh3_128(name.encode())
    for array in arrays:
        hashed.update(array.data)
    return hashed.digest()


def _is_ours(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # A pipe would block.
