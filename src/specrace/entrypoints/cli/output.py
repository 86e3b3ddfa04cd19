"""What goes to stdout: the model's text or one JSON object, and nothing else."""

import json
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from specrace.entrypoints.cli import notices
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.streams import harmless
from specrace.errors import SpecraceError
from specrace.outputs import Chunk, Completion

ShowDrafts = Annotated[bool, switch("--show-drafts", "Colour the tokens that the drafter guessed.")]


class OutputError(SpecraceError):
    """Unlike other errors, this one ends a chat."""


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has seen enough, which needs no message
    except OSError as error:
        raise OutputError(f"cannot write to standard output ({error.strerror}); send it somewhere else") from None


def write_json(fields: Mapping[str, Any]) -> None:
    # JSON has no infinity, so a ban, or the log of a probability too small for a float, becomes null.
    strict = json.loads(json.dumps(fields), parse_constant=lambda _: None)
    write(json.dumps(strict) + "\n")


class Reply:
    """A reply that is printed as it arrives. If that is cut short, `text` holds what the user saw."""

    def __init__(self, *, show_drafts: bool) -> None:
        self.text = ""
        self._show_drafts = show_drafts

    def print(self, chunks: Generator[Chunk, None, None]) -> Completion:
        with notices.holding_log(), closing(chunks):
            try:
                for chunk in chunks:
                    self.text += chunk.text
                    write(self._shown(chunk))
            except BaseException:
                with suppress(OSError, OutputError):  # the first failure is the one to report
                    write("\n" if self.text else "")
                raise
            write("\n")
        assert chunk.completion is not None
        return chunk.completion

    def _shown(self, chunk: Chunk) -> str:
        text = harmless(chunk.text) if sys.stdout.isatty() else chunk.text
        return typer.style(text, fg="green") if text and chunk.drafted and self._show_drafts else text
