"""A suffix array over the bytes of a corpus, which finds the places where a text's longest suffix occurs.

The index is over bytes, so a corpus is never tokenised, and it takes five bytes of memory for each. The text is stored
backwards. A context's suffix is then a prefix, and one binary search lands between the places that match it best.
"""

import bisect
import itertools
import logging
from pathlib import Path
from typing import NamedTuple

from specrace.errors import SpecraceError
from specrace.speculation.drafters.corpus_files import check_size, list_files, read_blocks

_log = logging.getLogger("specrace")
_END_OF_FILE = b"\0"
_BLOCK_BYTES = 1 << 16


class Occurrence(NamedTuple):
    length: int  # This many bytes before `position` are the end of the context.
    position: int  # The continuation starts here.


class CorpusIndex:
    """Positions count from the start of the first file, in reading order."""

    def __init__(self, path: str) -> None:
        text, self._files, self._starts = bytearray(), list[Path](), list[int]()
        for file in list_files(path):
            start = len(text)
            try:
                for block in read_blocks(file):
                    text += block
                    check_size(path, len(text), len(self._files))
            except OSError as error:
                _log.warning("The corpus goes without %s, which cannot be read (%s)", file, error.strerror)
                del text[start:]
            if len(text) > start:
                text += _END_OF_FILE
                self._files.append(file)
                self._starts.append(start)
        if not text:
            raise SpecraceError(f"the corpus {path} has no text; binary, hidden and ignored files are skipped")
        _log.info("Indexing %.3g MB of text in %d file(s)", len(text) / 1e6, len(self._files))

        from pydivsufsort import divsufsort

        counts = (text.count(b"\n", start, start + _BLOCK_BYTES) for start in range(0, len(text), _BLOCK_BYTES))
        self._lines_before_block = [0, *itertools.accumulate(counts)]
        text.reverse()
        self._backwards = text
        self._suffixes = memoryview(divsufsort(text)).cast("B").cast("i")  # It is far quicker to index than an array.

    def __len__(self) -> int:
        return len(self._backwards)

    def occurrences(self, context: bytes, count: int) -> list[Occurrence]:
        """Return the `count` places that match the most of the context's end, the best first."""
        text, wanted, size = self._backwards, bytearray(context[::-1]), len(context)
        middle = bisect.bisect_left(self._suffixes, wanted, key=lambda start: text[start : start + size])
        bits, found = int.from_bytes(wanted), []
        for start in self._suffixes[max(middle - count, 0) : middle + count]:
            difference = bits ^ int.from_bytes(text[start : start + size].ljust(size, _END_OF_FILE))
            found.append(Occurrence(size - (difference.bit_length() + 7) // 8, len(text) - start))
        return sorted(found, key=lambda each: (-each.length, each.position))[:count]

    def continuation(self, position: int, size: int) -> bytes:
        """Return up to `size` bytes from a position on, within its file."""
        end = len(self._backwards) - position
        return bytes(self._backwards[max(end - size, 0) : end])[::-1].partition(_END_OF_FILE)[0]

    def place(self, position: int) -> str:
        """Return a position as FILE:LINE."""
        index = bisect.bisect_right(self._starts, position) - 1
        return f"{self._files[index]}:{1 + self._lines_before(position) - self._lines_before(self._starts[index])}"

    def _lines_before(self, position: int) -> int:
        block, rest = divmod(position, _BLOCK_BYTES)
        end = len(self._backwards) - position
        return self._lines_before_block[block] + self._backwards.count(b"\n", end, end + rest)
