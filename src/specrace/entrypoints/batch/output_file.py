"""A job's output on disk: locked for one run, and sound wherever that run is killed.

Rows are appended without buffering, so a failure leaves at worst the start of one row at the end. To take rows out, a
complete copy replaces the file.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specrace.entrypoints.batch.output_format import StoredRow, decode_row, is_torn
from specrace.errors import SpecraceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file, try_to_lock


class OutputFile:
    def __init__(self, name: str) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"--output is {name}, from which no job could resume; name a regular file")
        self.name = name
        self._path = Path(name).resolve()  # so that a copy replaces a link's target, and not the link
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise SpecraceError(f"cannot open {name} ({error.strerror}); name a file that you can write") from None
        # Between our opening and our locking, another run may have put a copy in its place.
        if not try_to_lock(self._descriptor) or not os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
            os.close(self._descriptor)
            raise SpecraceError(f"another run is writing to {name}; wait for it to end, or choose another --output")
        remove_abandoned_files(self._path.parent)

    def rows(self) -> Iterator[tuple[int, StoredRow]]:
        """With their line numbers. Any line but a row, a blank one or a torn last one is refused."""
        for number, line in self._lines():
            if line.strip() and not is_torn(line):
                yield number, decode_row(line, f"line {number} of {self.name}")

    def mend(self, unwanted_lines: Collection[int]) -> None:
        """Make it ready for more rows. Call this only once `rows` has shown that the file is ours."""
        with self._writing():
            if unwanted_lines:
                self._replace_without(unwanted_lines)
            size = os.fstat(self._descriptor).st_size
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                last = next(line for _, line in self._lines() if not line.endswith(b"\n"))
                if is_torn(last):
                    os.ftruncate(self._descriptor, size - len(last))
                else:
                    os.write(self._descriptor, b"\n")

    def append(self, line: bytes) -> None:
        with self._writing():
            size = os.fstat(self._descriptor).st_size
            try:
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                with suppress(OSError):  # the next run would mend it too, but other readers may come first
                    os.ftruncate(self._descriptor, size)
                raise

    def sync(self) -> None:
        """Some file systems report a full disk only now."""
        with self._writing():
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with os.fdopen(self._descriptor, "rb", closefd=False) as stream:
            stream.seek(0)
            yield from enumerate(stream, 1)

    def _replace_without(self, unwanted_lines: Collection[int]) -> None:
        kept = (line for number, line in self._lines() if number not in unwanted_lines)
        replaced, self._descriptor = self._descriptor, replace_file(self._path, kept)
        os.close(replaced)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SpecraceError(
                f"cannot write {self.name} ({error.strerror}); make room, and the same command resumes"
            ) from None
