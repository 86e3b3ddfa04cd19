"""A job knows which rows of the input the output still lacks.

A reply is never removed or replaced: if it does not belong to this input and these settings, the job is refused. An
error row holds no usable reply, so it is dropped as soon as another try might end differently.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from specrace.entrypoints.batch.decoding import Result
from specrace.entrypoints.batch.disk_dict import DiskDict
from specrace.entrypoints.batch.input_file import InputFile, Row
from specrace.entrypoints.batch.job_settings import PENALTIES, LoadedSettings, RowDefaults, differences, shown
from specrace.entrypoints.batch.output_file import UNSTATED, OutputFile, StoredRow, encode_row, error_in
from specrace.errors import SpecraceError

_log = logging.getLogger("specrace")


class Job:
    def __init__(
        self, source: InputFile, output: OutputFile, settings: Mapping[str, Any], *, retry_errors: bool
    ) -> None:
        self._source = source
        self._output = output
        self._settings = dict(settings)
        self._earlier_settings: list[Mapping[str, Any]] = []  # The distinct settings of the stored replies.
        self._longest_with_other_cache: StoredRow | None = None
        self._arithmetic: int | None = None  # The version of the engine that was confirmed last.
        self._arithmetics: set[int | None] = set()  # The versions of all stored rows and confirmed engines.
        self._done = DiskDict()
        self.num_rows = source.num_rows
        self.num_done = self.num_failed = 0  # These count the rows of this run and of earlier ones.
        self.first_error: str | None = None

        unwanted_lines = set()
        for number, stored in output.rows():
            conflict = self._conflict_with(stored, number)
            if stored.error is not None and (conflict or retry_errors):
                unwanted_lines.add(number)
            elif conflict:
                raise SpecraceError(f"{conflict}, or choose another --output")
            else:
                self._count(stored.id, stored.error)
                self._remember(stored)
        output.repair(unwanted_lines)

    @property
    def num_pending(self) -> int:
        return self.num_rows - self.num_done

    def pending_rows(self) -> Iterator[Row]:
        """Leave out any row that has been edited since the job started."""
        rows = (row for row in self._source.rows() if not self._done.get(row.id))
        return (row for row in rows if row.digest == self._source.summary(row.id)[1])

    def continuing(self, defaults: RowDefaults) -> RowDefaults:
        """Return the defaults with the date that the stored replies had, and without penalties that they lacked."""
        if not self._earlier_settings:
            return defaults
        times = [earlier["template_time"] for earlier in self._earlier_settings if "template_time" in earlier]
        try:
            time = min(map(datetime.fromisoformat, times), default=defaults.template_time)
        except (TypeError, ValueError):
            raise SpecraceError(f"{self._output.name} has a template_time that is no date; undo the edit") from None
        followed = self._earlier_settings[0].get("model_penalties", {})
        off: dict[str, Any] = {name: 0.0 for name in PENALTIES if name not in followed and name not in defaults.given()}
        return replace(defaults, template_time=time, params=replace(defaults.params, **off))

    def confirm(self, loaded: LoadedSettings) -> None:
        """Check the models that an engine has really loaded, before any of its results are stored."""
        settings = self._settings | loaded.values
        for earlier in self._earlier_settings:
            if changes := differences(earlier, settings):
                raise SpecraceError(f"{self._other_settings(changes)}, or choose another --output")
            if (before := earlier.get("model_penalties")) != (now := settings.get("model_penalties")):
                change = f"the penalties from the model's files were {shown(before)}, not {shown(now)}"
                raise SpecraceError(f"{self._other_settings([change])}, or choose another --output")
            for option in loaded.options_with_adapters:
                if f"{option}_files_digest" not in earlier:
                    raise SpecraceError(
                        f"{self._output.name} has replies from version 0.1.0, which ignored the LoRA adapter of "
                        f"--{option}, so resuming would mix two models; choose another --output"
                    )
        longest = self._longest_with_other_cache
        if longest is not None and longest.num_tokens > settings.get("max_length", math.inf):
            raise SpecraceError(f"{self._other_cache(longest)}, or choose another --output")
        if changes := differences(self._settings, settings):
            raise SpecraceError(
                f"the files changed while the job started, or differ between its nodes ({', and '.join(changes)}); "
                "put the same files everywhere, and run it again"
            )
        self._settings = settings
        self._use_arithmetic(loaded.arithmetic_version)

    def store(self, result: Result) -> None:
        if not self._done.get(result.id):  # A cluster may decode a row twice, if it took a worker for dead.
            _, input_digest = self._source.summary(result.id)
            fields = result.fields | {"arithmetic_version": self._arithmetic}
            self._output.append(encode_row(result.id, fields, input_digest, self._settings))
            self._count(result.id, error_in(result.fields))

    def finish(self) -> None:
        self._output.sync()
        if self.num_pending:
            raise SpecraceError(f"{self._source.name} was edited during the job; run the same command again")

    def _use_arithmetic(self, version: int | None) -> None:
        """Make the stored rows name their arithmetic, and tell the user if this one is new to the output."""
        name = self._output.name
        if UNSTATED in self._arithmetics:
            # Such rows do not say which back end made them. The same command takes the same one as it did then.
            earlier = None if version is None else 1
            self._arithmetics = self._arithmetics - {UNSTATED} | {earlier}
            try:
                self._output.state_arithmetic(earlier)
            except OSError as error:  # The job can go on without the copy, and the next run tries again.
                _log.warning("Cannot copy %s (%s), so its earlier rows get no arithmetic_version", name, error.strerror)
        if self._arithmetics and version not in self._arithmetics:
            before = " and ".join(sorted(map(_arithmetic_name, self._arithmetics)))
            notice = "%s keeps its rows from %s. The remaining rows are made by %s, which may give a seed another text"
            _log.warning(notice, name, before, _arithmetic_name(version))
        self._arithmetic = version
        self._arithmetics.add(version)

    def _count(self, row_id: int | str, error: str | None) -> None:
        self._done[row_id] = True
        self.num_done += 1
        if error is not None:
            self.num_failed += 1
            self.first_error = self.first_error or error

    def _remember(self, stored: StoredRow) -> None:
        """Keep what `confirm` needs to know about a row."""
        self._arithmetics.add(stored.arithmetic_version)
        if stored.error is None and stored.settings not in self._earlier_settings:
            self._earlier_settings.append(stored.settings)
        longest = self._longest_with_other_cache
        if self._had_other_cache(stored) and (longest is None or stored.num_tokens > longest.num_tokens):
            self._longest_with_other_cache = stored

    def _had_other_cache(self, stored: StoredRow) -> bool:
        return stored.settings.get("cache_gb") != self._settings.get("cache_gb")

    def _other_cache(self, stored: StoredRow) -> str:
        before, now = (shown(settings.get("cache_gb")) for settings in (stored.settings, self._settings))
        return self._other_settings([f"--cache-gb was {before}, not {now}, which moves the end of reply {stored.id!r}"])

    def _other_settings(self, changes: list[str]) -> str:
        return f"{self._output.name} was made with other settings ({', and '.join(changes)}); use those"

    def _conflict_with(self, stored: StoredRow, line_number: int) -> str | None:
        """If the stored row does not belong to this job, return the cause and a remedy."""
        source, output = self._source.name, self._output.name
        if stored.settings != self._settings and (changes := differences(stored.settings, self._settings)):
            return self._other_settings(changes)
        may_be_cut = stored.error is not None or stored.num_tokens >= stored.settings.get("max_length", math.inf)
        if may_be_cut and self._had_other_cache(stored):
            return self._other_cache(stored)
        reply = f"line {line_number} of {output} (id {stored.id!r})"
        place, input_digest = self._source.summary(stored.id)
        if not place:
            return f"{reply} answers no row of {source}; put that row back, delete the reply"
        if input_digest != stored.input_digest:
            return f"{place} of {source} is not the row that {reply} answers; undo the edit, delete the reply"
        if self._done.get(stored.id):
            return f"{reply} repeats an earlier line's id; delete one of them"
        return None


def _arithmetic_name(version: int | None) -> str:
    return "a back end with its own arithmetic" if version is None else f"arithmetic {version}"
