"""The errors that specrace raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class SpecraceError(Exception):
    """The caller can correct the cause of this error. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote other libraries and users' files, which may span lines.
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class InvalidValueError(SpecraceError):
    """A value is of the wrong type or out of range. An entry point may report it under its own name, such as a flag."""

    name = complaint = ""

    @classmethod
    def of(cls, name: str, complaint: str) -> "InvalidValueError":
        error = cls(f"{name} {complaint}")
        error.name, error.complaint = name, complaint
        return error

    @property
    def field(self) -> str:
        """The outermost field of the name, such as `tools` for `tools[0].type`."""
        return re.split(r"[.\[']", self.name)[0]


class UnsupportedFieldError(InvalidValueError):
    """An object has a field that is unknown, or that asks for a feature which we lack."""


class NonFiniteLogitsError(SpecraceError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "the model gave non-finite logits (NaN or infinity), so its weights are damaged or overflow; "
            "download it again, or try a copy stored in float32"
        )


class ContextLengthError(SpecraceError):
    """The prompt leaves no room for a reply."""

    @classmethod
    def of(cls, prompt_size: str, max_length: int, why: str = "") -> "ContextLengthError":
        """Clients such as LiteLLM recognise an overflow by the words "this model's maximum context length is"."""
        return cls(
            f"the prompt has {prompt_size}, but this model's maximum context length is {max_length} tokens{why}, "
            "including the reply; shorten the prompt"
        )


class UnreadableError(SpecraceError):
    """The files may be sound, and another back end may read them, as with a tokenizer in an older form."""


class MachineError(SpecraceError):
    """The machine is at fault and not the request, so a server answers with status 500."""


class OutOfMemoryError(MachineError):
    """Main memory or a device's has run out."""


class DeviceError(MachineError):
    """A GPU or its driver has failed."""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, for quoting."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def errors_about(subject: str | None) -> Iterator[None]:
    """Put the name of an input before any SpecraceError, to say which of several was refused."""
    try:
        yield
    except SpecraceError as error:
        if subject is None:
            raise
        raise type(error)(f"{subject}: {error}") from None
