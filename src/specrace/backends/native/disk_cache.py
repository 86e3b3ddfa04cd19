"""The prefix cache on disk, which lets a long text be computed once across restarts.

Each page of the KV cache is a file, as is a recurrent state. So texts share the files of their common prefix, and a
chat's next turn writes only what is new.
"""

import logging
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from specrace import _native
from specrace.backends.base import Backend, Cache
from specrace.backends.long_rope import LongRopeCache
from specrace.backends.native.cache_files import BadFileError, CacheFolder, TextFiles, end_of, file_bytes
from specrace.backends.token_cache import PAGE_TOKENS, TokenCache, whole_pages
from specrace.utils.temporary_files import remove_abandoned_files

_log = logging.getLogger("specrace")
_WRITER = "specrace-cache-writer"
_MAX_WAITING_TEXTS = 32  # Waiting texts hold memory, so a disk that cannot keep up misses some.
_MIN_TOKENS_PER_STATE = 128
_Files = dict[str, list[_native.Buffer]]


class NativeDiskCache:
    """`decoders` has one for each side of LongRoPE, or just one. `identity` stands for all that decides the bits."""

    def __init__(
        self,
        backend: Backend,
        decoders: Sequence[_native.Decoder],
        identity: str,
        path: Path,
        max_bytes: float,
        num_threads: int,
    ) -> None:
        self._backend, self._decoders, self._identity = backend, decoders, identity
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
                cache = self._decoders[side].blank_cache(length)
                files = _files_with_buffers(text_files, cache)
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

    def _read(self, name: str, buffers: list[_native.Buffer]) -> bool:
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
        self, text: list[int], scope: str, side: int, caches: list[_native.Cache], earlier: list[threading.Thread]
    ) -> None:
        for thread in earlier:
            thread.join()
        try:
            self._save(text, scope, side, caches)
        except (OSError, MemoryError) as error:
            cause = error.strerror if isinstance(error, OSError) else "out of memory"
            self._notify("Cannot write to %s (%s), so texts may have to be computed again after a restart", cause)

    def _save(self, text: list[int], scope: str, side: int, caches: list[_native.Cache]) -> None:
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
            files |= _files_with_buffers(text_files, cache)
        files = self._within_limit(files)
        new = [name for name in files if name not in present]
        self._folder.evict_to(self._max_bytes - sum(file_bytes(files[name]) for name in new), spared=files)
        try:
            for name in new:
                self._folder.write(name, files[name])
        finally:
            self._folder.mark_used([*used, *files])
            self._folder.evict_to(self._max_bytes)  # Another process may have written meanwhile.

    def _cut(self, cache: _native.Cache) -> int:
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


def _files_with_buffers(text_files: TextFiles, cache: _native.Cache) -> _Files:
    full, sliding, state = cache.buffers()
    contents = ([state] if state else []) + [[page] for page in [*sliding, *full]]
    return dict(zip(text_files.names(len(cache)), contents, strict=True))
