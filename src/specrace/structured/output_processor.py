"""One request's reply, token by token: its text, and the parts that the parser finds in it."""

from collections import deque

from specrace.outputs import ToolCall
from specrace.structured.output_spec import OutputSpec
from specrace.structured.parser import Parts, ReplyParser
from specrace.tokenizer import TextStream


class OutputProcessor:
    def __init__(self, stream: TextStream, form: OutputSpec) -> None:
        self._stream = stream
        self._parser = ReplyParser(form) if form.functions or form.thinking else None
        self._markers = {token: marker for marker, token in form.hidden_markers.items()}
        self._due: deque[tuple[int, str]] = deque()  # hidden markers, each with its place in the text
        self._num_chars = 0
        self._pieces: list[str] = []
        self._parts: list[Parts] = []

    @property
    def met_stop_string(self) -> bool:
        return self._stream.stopped

    @property
    def is_complete(self) -> bool:
        return self._parser is not None and self._parser.is_complete

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def content(self) -> str:
        return "".join(parts.content for parts in self._parts)

    @property
    def reasoning(self) -> str | None:
        has_thought = self._parser is not None and self._parser.has_thought
        return "".join(parts.reasoning for parts in self._parts) if has_thought else None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for parts in self._parts for call in parts.tool_calls]

    def push(self, token: int | None) -> None:
        """None stands for a stop token, which has no text."""
        self._pieces.append("")
        self._parts.append(Parts())
        if token in self._markers:
            self._due.append((self._num_chars + self._stream.num_chars_held, self._markers[token]))
        if token is not None:
            self._read(self._stream.push(token), is_last=False)

    def finish(self) -> None:
        """What was held back joins the last token's share."""
        self._read(self._stream.flush(), is_last=True)

    def latest(self) -> tuple[str, Parts]:
        """What became certain with the last token."""
        return self._pieces[-1], self._parts[-1]

    def _read(self, text: str, *, is_last: bool) -> None:
        new = Parts(text) if self._parser is None else self._parser.push(self._with_markers(text), is_last=is_last)
        old = self._parts[-1]
        self._parts[-1] = Parts(
            old.content + new.content, old.reasoning + new.reasoning, old.tool_calls + new.tool_calls
        )
        self._pieces[-1] += text
        self._num_chars += len(text)

    def _with_markers(self, text: str) -> str:
        """The text leaves special tokens out, and may lag behind them while a stop string is in doubt."""
        marked, start = "", 0
        last_place = len(text) - self._stream.may_be_at_stop  # A marker after the text may belong to a stop string.
        while self._due and (end := self._due[0][0] - self._num_chars) <= last_place:
            marked += text[start:end] + self._due.popleft()[1]
            start = end
        return marked + text[start:]
