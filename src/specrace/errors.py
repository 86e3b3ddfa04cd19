"""What bad input raises."""


class SpecraceError(Exception):
    """Something the caller can mend. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote other libraries and users' files, which may span lines.
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class NonFiniteLogitsError(SpecraceError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "the model gave non-finite logits (NaN or infinity), so its weights are damaged or overflow; "
            "download it again, or try a copy stored in float32"
        )
