"""Turns one request's tokens into its text, and splits that into reasoning, content and tool calls while it arrives."""

from collections import deque

from specrace.outputs import ToolCall
from specrace.structured.harmony_parser import HarmonyParser
from specrace.structured.output_parser import OutputParser, Parts
from specrace.structured.output_spec import OutputSpec
from specrace.tokenizer import TextStream


class OutputProcessor:
    """Each token goes through the text stream and then, if the reply can have parts, through the parser."""

    def __init__(self, stream: TextStream, spec: OutputSpec) -> None:
        self._stream = stream
        self._parser: OutputParser | HarmonyParser | None = None
        if spec.is_harmony:
            self._parser = HarmonyParser(spec)
        elif spec.functions or spec.thinking:
            self._parser = OutputParser(spec)
        self._markers = {token: marker for marker, token in spec.marker_ids.items()}
        self._pending: deque[tuple[int, str]] = deque()  # These markers await the parser, at these text offsets.
        self._num_chars = 0
        self._pieces: list[str] = []  # This and the next have an entry for each token.
        self._parts: list[Parts] = []

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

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
        """Add the next token. None stands for a stop token, which has no text."""
        self._pieces.append("")
        self._parts.append(Parts())
        if token in self._markers:
            self._pending.append((self._num_chars + self._stream.num_chars_held, self._markers[token]))
        if token is not None:
            self._parse(self._stream.push(token), is_last=False)

    def finish(self) -> None:
        """End the reply. Text that was held back counts as the last token's."""
        self._parse(self._stream.flush(), is_last=True)

    def latest(self) -> tuple[str, Parts]:
        """Return the text and the parts that became certain with the last token."""
        return self._pieces[-1], self._parts[-1]

    def _parse(self, text: str, *, is_last: bool) -> None:
        new = Parts(text) if self._parser is None else self._parser.push(self._with_markers(text), is_last=is_last)
        old = self._parts[-1]
        self._parts[-1] = Parts(
            old.content + new.content, old.reasoning + new.reasoning, old.tool_calls + new.tool_calls
        )
        self._pieces[-1] += text
        self._num_chars += len(text)

    def _with_markers(self, text: str) -> str:
        """Insert the markers that are special tokens, which the text leaves out, for the parser to see.

        The text may lag behind them while a stop string is in doubt.
        """
        marked, start = "", 0
        last_place = len(text) - self._stream.may_be_at_stop  # A marker after the text may belong to a stop string.
        while self._pending and (end := self._pending[0][0] - self._num_chars) <= last_place:
            marked += text[start:end] + self._pending.popleft()[1]
            start = end
        return marked + text[start:]
