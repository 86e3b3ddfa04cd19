"""What goes to stderr: remarks, errors and the closing line, each as one line of plain text."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from specrace.entrypoints.cli.streams import harmless
from specrace.outputs import Completion


def say(message: str) -> None:
    with suppress(OSError):  # the text is still worth having when the remarks on it have nowhere to go
        print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def error(message: str) -> None:
    say(f"specrace: {message}")


def closing_line(completion: Completion) -> None:
    stats = completion.stats
    parts = ["1 token" if stats.new_tokens == 1 else f"{stats.new_tokens} tokens"]
    if completion.finish_reason == "length":
        parts[0] += " (length limit)"
    if stats.target_calls:  # rates are counted from the first token on
        parts += [f"{stats.tokens_per_s:.1f} tokens/s", f"{stats.tokens_per_call:.2f} tokens per target call"]
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens cached")
    say(", ".join([*parts, f"seed {completion.seed}"]))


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
    """Pass on what the library has to say, such as which draft it picked."""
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
    """Keep the library's remarks for afterwards. On a terminal they would land in the middle of the text."""
    held = _handler.held = list[str]()
    try:
        yield
    finally:
        _handler.held = None
        for message in held:
            say(message)
