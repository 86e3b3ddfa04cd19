"""Which rows of the input the output still lacks.

A reply is never removed or replaced: if it doesn't belong to this input and these settings, the job is refused. An
error row cost nothing, so it is dropped as soon as another try might end differently.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from specrace.batch.decoding import Result
from specrace.batch.input_file import InputFile, Row
from specrace.batch.output_file import OutputFile
from specrace.batch.output_format import StoredRow, encode_row
from specrace.batch.settings import differences
from specrace.errors import SpecraceError


class Job:
    def __init__(
        self, source: InputFile, output: OutputFile, settings: Mapping[str, Any], *, retry_errors: bool
    ) -> None:
        self._source = source
        self._output = output
        self._settings = settings
        self._pending = set(source.listings)
        self.num_rows = len(source.listings)
        self.errors: list[str] = []  # of this run and of earlier ones

        unwanted_lines = set()
        for number, stored in output.rows():
            objection = self._objection_to(stored, number)
            if stored.error is not None and (objection or retry_errors):
                unwanted_lines.add(number)
            elif objection:
                raise SpecraceError(f"{objection}, or choose another --output")
            else:
                self._count(stored.id, stored.error)
        output.mend(unwanted_lines)

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    @property
    def num_done(self) -> int:
        return self.num_rows - self.num_pending

    def pending_rows(self) -> Iterator[Row]:
        return self._source.rows(self._pending)

    def store(self, result: Result) -> None:
        if str(result.id) in self._pending:  # a cluster may do a row twice, if it took a worker for dead
            input_digest = self._source.listings[str(result.id)].digest
            self._output.append(encode_row(result.id, result.fields, input_digest, self._settings))
            self._count(result.id, result.fields.get("error"))

    def finish(self) -> None:
        self._output.sync()
        if self._pending:
            raise SpecraceError(f"{self._source.name} was edited during the job; run the same command again")

    def _count(self, row_id: int | str, error: str | None) -> None:
        self._pending.remove(str(row_id))
        if error is not None:
            self.errors.append(error)

    def _objection_to(self, stored: StoredRow, line_number: int) -> str | None:
        """With a remedy."""
        source, output = self._source.name, self._output.name
        if stored.settings != self._settings and (changes := differences(stored.settings, self._settings)):
            return f"{output} was made with other settings ({', and '.join(changes)}); use those"
        reply = f"line {line_number} of {output} (id {stored.id!r})"
        listing = self._source.listings.get(str(stored.id))
        if listing is None:
            return f"{reply} answers no row of {source}; put that row back, delete the reply"
        if listing.digest != stored.input_digest:
            return f"{listing.place} of {source} is not the row that {reply} answers; undo the edit, delete the reply"
        if str(stored.id) not in self._pending:
            return f"{reply} repeats an earlier line's id; delete one of them"
        return None
