"""The standard streams. stdout gets the model's text or one JSON object, and stderr gets all else, a line at a time.

Any of them may be closed or full, or have an encoding that lacks some characters.
"""

import io
import logging
import os
import select
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress

import typer

from specrace.errors import SpecraceError
from specrace.outputs import Chunk, Completion
from specrace.utils.user_files import decode_text, to_strict_json

STDIN = "standard input"
_CONTROL_CODES = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\t\n"}


def escape_controls(text: str) -> str:
    """Spell out the control characters, so that a terminal shows them instead of obeying them."""
    return text.translate(_ESCAPES)


def prepare_streams() -> None:
    # Python leaves a stream at None if the shell closed it. As stdout, a read-only file makes each write an error.
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def drop_unwritable() -> None:
    """Python flushes once more at exit, and would complain of output that had nowhere to go."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def typed_text(text: str, where: str) -> str:
    """Check text from the command line or the keyboard, where Python keeps undecodable bytes as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return decode_text(os.fsencode(text), where)
    return text


class OutputError(SpecraceError):
    """Unlike other errors, this one ends a chat."""


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # The reader has seen enough, which needs no message.
    except OSError as error:
        raise OutputError(f"cannot write to standard output ({error.strerror}); send it somewhere else") from None


def write_json(value: object) -> None:
    write(to_strict_json(value) + "\n")


class ReplyPrinter:
    """Prints a reply as it arrives. If that is interrupted, `text` holds what the user saw.

    With `by_parts`, reasoning, content and calls are printed apart, for a model whose text has no tags between them.
    """

    def __init__(self, *, show_drafts: bool, by_parts: bool) -> None:
        self.text = ""
        self.message = {"role": "assistant", "content": ""}  # This is the reply so far, for a chat's history.
        self._show_drafts = show_drafts
        self._by_parts = by_parts
        self._last_part = ""

    def print(self, chunks: Generator[Chunk, None, None]) -> Completion:
        with holding_log(), closing(chunks):
            try:
                for chunk in chunks:
                    text = self._take(chunk)
                    self.text += text
                    write(self._shown(text, is_drafted=chunk.drafted))
            except BaseException:
                with suppress(OSError, OutputError):  # The first failure is the one to report.
                    write("\n" if self.text else "")
                raise
            write("\n")
        assert chunk.completion is not None
        return chunk.completion

    def _take(self, chunk: Chunk) -> str:
        """Add the chunk to the message, and return its text to print."""
        if not self._by_parts:
            self.message["content"] += chunk.text
            return chunk.text
        parts, text = [("reasoning_content", chunk.reasoning), ("content", chunk.content)], ""
        for part, piece in [*parts, *(("", f"{call.name}({call.arguments})") for call in chunk.tool_calls)]:
            if piece:
                is_new_part = (self.text or text) and (part != self._last_part or not part)
                text += "\n\n" + piece if is_new_part else piece
                self._last_part, key = part, part or "content"
                self.message[key] = self.message.get(key, "") + piece
        return text

    def _shown(self, text: str, *, is_drafted: bool) -> str:
        text = escape_controls(text) if sys.stdout.isatty() else text
        return typer.style(text, fg="green") if text and is_drafted and self._show_drafts else text


def say(message: str) -> None:
    with suppress(OSError):  # The reply is still worth having if stderr cannot be written.
        print(escape_controls(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def say_unless_blocked(message: str) -> None:
    """Drop the message if stderr is a pipe that nobody reads, since waiting for it would stop a server."""
    with suppress(OSError, ValueError):
        if select.select([], [sys.stderr], [], 0)[1]:
            say(message)


def error(message: str) -> None:
    say(f"specrace: {message}")


def say_stats(completion: Completion) -> None:
    stats = completion.stats
    parts = ["1 token" if stats.new_tokens == 1 else f"{stats.new_tokens} tokens"]
    if completion.finish_reason == "length":
        parts[0] += " (length limit)"
    if stats.target_calls:  # Rates are counted from the first token on.
        parts += [f"{stats.tokens_per_s:.1f} tokens/s", f"{stats.tokens_per_call:.2f} tokens per target call"]
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens cached")
    if stats.lossy:
        parts.append("lossy rule (not the target's distribution)")
    say(", ".join([*parts, f"seed {completion.seed}"]))


def say_cut_short() -> None:
    error("the reply ran out of tokens before its JSON or tool call was whole; raise --max-tokens, or ask for less")


class _Handler(logging.Handler):
    held: list[str] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is None:
            say(record.getMessage())
        else:
            self.held.append(record.getMessage())


_handler = _Handler()


@contextmanager
def showing_log() -> Iterator[None]:
    """Show the library's log messages, such as which draft it picked."""
    logger = logging.getLogger("specrace")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler)
    try:
        yield
    finally:
        logger.removeHandler(_handler)
        logger.setLevel(level)


@contextmanager
def holding_log() -> Iterator[None]:
    """Keep the library's log messages until afterwards. On a terminal they would land in the middle of the text."""
    held = _handler.held = list[str]()
    try:
        yield
    finally:
        _handler.held = None
        for message in held:
            say(message)
