"""The user's files as a draft source: guess what follows the text's longest suffix in them.

This is REST (He et al. 2023). Asking at every node grows its trie of continuations, with the acceptance model's chances
in place of counts. As in NEST (Li et al. 2024), an accepted token is attributed to the place that it was copied from.
"""

import bisect
import functools
import io
import itertools
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from specrace.errors import SpecraceError
from specrace.speculation.drafters.source import SUFFIX_TOKENS, DraftNode, LookupSource, RequestView, SourceSetup
from specrace.speculation.planner.acceptance_model import Evidence, Feature
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_log = logging.getLogger("specrace")
_END_OF_FILE = b"\0"
_BLOCK_BYTES = 1 << 16
_OCCURRENCES = 8
# The lengths of matches are in bytes. Any large corpus has short ones, so those are neither cited nor trusted.
_SHORTEST_MATCH, _CITED_MATCH, _LONG_MATCH = 4, 16, 32
_BYTES_BEFORE, _BYTES_AFTER = 12, 32
_SPECIAL_TOKEN = b"\xff"  # UTF-8 never has this byte, so no match reaches across it.
_INNER_BYTES = bytes(range(0x80, 0xC0))  # No character starts with one of these.
# The features are a match, and the logs of its length, of the token's occurrences, and of other tokens' occurrences.
_PRIORS = (-0.6, -0.1, 0.6), (1.0, 0.5, 0.3), (0.9, 0.2, 0.3), (-0.6, -0.2, 0.3)
MAX_BYTES, MAX_FILES = 500 * 10**6, 200_000
_SNIFFED_BYTES, _DETECTED_BYTES, _BLOCK_CHARS = 8000, 200_000, 1 << 20

_Ignores = Sequence[tuple[Path, "GitIgnoreSpec"]]  # Each has the folder that it is about. The innermost comes first.


class Occurrence(NamedTuple):
    length: int  # The number of bytes before `position` that are the end of the context.
    position: int  # The continuation starts here.


class CorpusIndex:
    """A suffix array over the bytes of a corpus, which finds the places where a text's longest suffix occurs.

    The index is over bytes, so a corpus is never tokenised, and it takes five bytes of memory for each. The text is
    stored backwards. A context's suffix is then a prefix, and one binary search lands between the places that match it
    best. Positions count from the start of the first file, in reading order.
    """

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
        self._suffixes = memoryview(divsufsort(text)).cast("B").cast("i")  # Arrays are far slower to index.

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
        return sorted(found, key=lambda match: (-match.length, match.position))[:count]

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


class CorpusSource(LookupSource):
    name = "corpus"

    def __init__(self, index: CorpusIndex, setup: SourceSetup) -> None:
        super().__init__(setup)
        self.features = [Feature(*prior) for prior in _PRIORS]  # Each corpus learns weights of its own.
        self._index = index
        self._tokenizer = setup.target.tokenizer
        self._bytes_of = functools.cache(self._tokenizer.vocabulary.token_bytes)
        self._token_between = functools.lru_cache(1 << 15)(self._tokenise)

    def suggest(self, state: object, node: DraftNode, evidence: Evidence) -> None:
        by_token = self._continuations(node.suffix)
        total = sum(map(len, by_token.values()))
        for token, found in by_token.items():
            values = 1, math.log(found[0].length / 8), math.log(len(found)), math.log(1 + total - len(found))
            evidence.setdefault(token, []).extend(zip(self.features, values, strict=True))

    def origin(self, state: object, node: DraftNode, token: int) -> str:
        length, position = self._continuations(node.suffix)[token][0]
        return self._index.place(position) if length >= _CITED_MATCH else self.name

    def has_long_match(self, state: object, request: RequestView) -> bool:
        context = self._context(request.tokens[-SUFFIX_TOKENS:])[-_LONG_MATCH:]
        return self._index.occurrences(context, 1)[0].length == _LONG_MATCH

    def _continuations(self, suffix: Sequence[int]) -> dict[int, list[Occurrence]]:
        """Group the best matches by the token that follows them, the longest first."""
        context, by_token = self._context(suffix), dict[int, list[Occurrence]]()
        found = self._index.occurrences(context, _OCCURRENCES)
        for match in found:
            if match.length < max(_SHORTEST_MATCH, found[0].length / 2):
                break
            before = context[-min(match.length, _BYTES_BEFORE) :].lstrip(_INNER_BYTES)
            token = self._token_between(before, self._index.continuation(match.position, _BYTES_AFTER))
            if token is not None:
                by_token.setdefault(token, []).append(match)
        return by_token

    def _context(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._bytes_of(token) or _SPECIAL_TOKEN for token in tokens)

    def _tokenise(self, before: bytes, after: bytes) -> int | None:
        """Return the token that starts at the seam. There is none if the corpus goes on within a token there."""
        try:
            tokens = self._tokenizer.encode_fragment((before + after).decode(errors="ignore"))
        except SpecraceError:
            return None
        spelt = b""  # The tokenizer may put a space first.
        for token in tokens:
            if spelt.endswith(before):
                return token
            spelt += self._bytes_of(token) or _SPECIAL_TOKEN
            if len(spelt) > len(before) + 1:
                break
        return None


def list_files(path: str) -> list[Path]:
    """Return the one file that is named or, in a fixed order, what a search tool would read in a folder.

    Hidden files, links, and whatever a .gitignore names are left out, since those are often secret or generated. A
    corpus that is too large is refused before its text is read.
    """
    for package in "pathspec", "pydivsufsort":
        require_extra("a corpus", package, "corpus")
    root = Path(os.path.expanduser(path))  # noqa: PTH111
    if not path or not (root.is_file() or root.is_dir()):
        raise SpecraceError(f"the corpus {path!r} is neither a file nor a folder; write corpus:PATH")
    files, num_bytes = [], 0
    for file in [root] if root.is_file() else _walk(root, _ignores_above(root.resolve())):
        files.append(file)
        with suppress(OSError), file.open("rb") as stream:  # Such a file is skipped with a notice when it is read.
            if b"\0" not in stream.read(_SNIFFED_BYTES):  # Git tests for text in this way.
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
    depth = next((index for index, above in enumerate(lineage) if os.path.lexists(above / ".git")), 0)
    ignores = [pair for above in lineage[1 : depth + 1] for pair in _ignores_in(above)]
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
