"""Turns one request's tokens into its text, and splits that into reasoning, content and tool calls while it arrives.

If a reply can have parts, its stops apply to the content, and the parser finds them. The text stream then looks only
for those that name a special token or a marker, which the content never holds.
"""

from collections import deque
from collections.abc import Sequence

from specrace.outputs import ToolCall
from specrace.structured.output_parser import AnswerStops, HarmonyParser, OutputParser, Parts
from specrace.structured.output_spec import OutputSpec
from specrace.tokenizer import TextStream
from specrace.tokenizer.vocabulary import Vocabulary

_Segment = tuple[str, bool]  # Some of the parser's input, and whether it is a part of the reply's text too.


class OutputProcessor:
    """Each token goes through the text stream and then, if the reply can have parts, through the parser."""

    def __init__(self, stream: TextStream, spec: OutputSpec, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        """`stops` are the stream's stop strings."""
        self._stream, self._spec, self._vocabulary = stream, spec, vocabulary
        self._stops = AnswerStops(stops, are_included=stream.includes_stop)
        self._parser: OutputParser | HarmonyParser | None = None
        if spec.is_harmony:
            self._parser = HarmonyParser(spec, self._stops)
        elif spec.functions or spec.thinking:
            self._parser = OutputParser(spec, self._stops)
        self._may_stop = bool(stops)  # If so, the text waits for the parser, since a stop may cut it short.
        self._markers = {token: marker for marker, token in spec.marker_ids.items() if stream.skips_special}
        self._pending: deque[tuple[int, str]] = deque()  # Markers that await the parser, with their offsets.
        self._num_chars = 0
        self._unshown: deque[_Segment] = deque()
        self._num_unshown = 0
        self._pieces: list[str] = []  # The pieces and the parts have an entry for each token.
        self._parts: list[Parts] = []

    @property
    def stop_string(self) -> str | None:
        return self._stops.stop_string or self._stream.stop_string

    @property
    def is_complete(self) -> bool:
        """Whether the reply has met a stop, or has made the only call that it may."""
        return (
            self._stream.stopped or self._stops.has_stopped or (self._parser is not None and self._parser.is_complete)
        )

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

    def ends_at_once(self, stop_token: int) -> bool:
        """Return whether one of the caller's stop tokens, coming next, ends the reply whatever text surrounds it."""
        if self._parser is None:
            return True
        if (text := self._vocabulary.added_tokens.get(stop_token, "")) in self._spec.markers:
            return not self._parser.is_in_thought or self._is_end_of_thought(text)
        return not self._vocabulary.token_bytes(stop_token)

    def push(self, token: int | None, *, is_stop_token: bool = False) -> None:
        """Add the next token. None stands for one that ends the reply at once, and has no text."""
        self._pieces.append("")
        self._parts.append(Parts())
        if token is None:
            return
        self._may_stop |= is_stop_token
        self._stops.are_active = self._stream.looks_for_stops
        is_hurried = self._may_stop and self._parser is not None  # A byte token may be, or complete, a stop.
        if is_hurried:
            self._parse(self._stream.release(), is_last=False)
            self._narrow_stops()
        if token in self._markers:
            self._pending.append((self._num_chars + self._stream.num_chars_held, self._markers[token]))
        self._stops.is_at_stop_token = is_stop_token
        self._parse(self._stream.push(token) + (self._stream.release() if is_hurried else ""), is_last=False)
        self._stops.is_at_stop_token = False

    def finish(self, stop_token: int | None = None) -> None:
        """End the reply. Text that was held back counts as the last token's.

        The text of `stop_token` follows unparsed. It is content too, unless it ends a thought or a reply with calls.
        """
        self._parse(self._stream.flush(), is_last=True)
        if stop_token is not None and not self._stops.has_stopped:
            text = self._stream.push(stop_token) + self._stream.flush()
            self._pieces[-1] += text
            if self._parser is None or not (self._parser.is_in_thought or self.tool_calls):
                self._parts[-1] = self._parts[-1].then(Parts(text))

    def latest(self) -> tuple[str, Parts]:
        """Return the text and the parts that became certain with the last token."""
        return self._pieces[-1], self._parts[-1]

    def _narrow_stops(self) -> None:
        """A thought may quote anything, so only its own end or a special token outside the markers stops it."""
        assert self._parser is not None
        stops, markers = self._stops.strings, self._spec.markers
        marked = [stop for stop in stops if any(marker in stop for marker in markers)]
        if self._parser.is_in_thought:
            ends = list(filter(self._is_end_of_thought, marked))
            self._stream.narrow_stops(as_text=ends, as_tokens=[*ends, *(stop for stop in stops if stop not in marked)])
        else:
            self._stream.narrow_stops(as_text=marked, as_tokens=stops)

    def _is_end_of_thought(self, text: str) -> bool:
        return self._spec.thinking is not None and text.strip() == self._spec.thinking.end

    def _parse(self, text: str, *, is_last: bool) -> None:
        if self._stops.has_stopped:
            return
        new = Parts(text)
        if self._parser is not None:
            segments = self._with_markers(text)
            self._num_chars += len(text)
            new = self._parser.push("".join(segment for segment, _ in segments), is_last=is_last)
            waits = self._stops.has_stopped or (self._may_stop and not is_last)
            text = self._show(segments, self._parser.num_chars_held if waits else 0)
        self._parts[-1] = self._parts[-1].then(new)
        self._pieces[-1] += text

    def _with_markers(self, text: str) -> list[_Segment]:
        """Insert the markers that are special tokens, which the text leaves out, for the parser to see.

        The text may lag behind them while a stop string is in doubt.
        """
        segments, start = [], 0
        last_place = len(text) - self._stream.may_be_at_stop  # A marker after the text may belong to a stop string.
        while self._pending and (end := self._pending[0][0] - self._num_chars) <= last_place:
            segments += [(text[start:end], True), (self._pending.popleft()[1], False)]
            start = end
        return [*segments, (text[start:], True)]

    def _show(self, segments: list[_Segment], num_held: int) -> str:
        """Return the new text, up to where the parser's last `num_held` characters start."""
        self._unshown += segments
        self._num_unshown += sum(len(segment) for segment, _ in segments)
        text = ""
        while (num_due := self._num_unshown - num_held) > 0:
            segment, is_text = self._unshown.popleft()
            if segment[num_due:]:
                self._unshown.appendleft((segment[num_due:], is_text))
            self._num_unshown -= len(segment[:num_due])
            text += segment[:num_due] if is_text else ""
        return text
