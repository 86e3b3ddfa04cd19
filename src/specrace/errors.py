"""The one exception that bad input raises."""


class SpecraceError(Exception):
    """Something the caller can mend. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote other libraries and users' files, which may span lines.
        super().__init__(" ".join(line.strip() for line in message.splitlines()))
