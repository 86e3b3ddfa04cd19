"""The Harmony format of gpt-oss. A reply is a series of messages, each with a header that names its channel.

    <|channel|>analysis<|message|>I need the weather.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

The prompt ends in the first header, after <|start|>assistant. A call is a message with a recipient, which may stand
before the channel too, and it ends the reply. The answer is a message in the channel "final". `HarmonyParser` reads the
series.
"""

import re
from collections.abc import Sequence

from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Convention, Functions
from specrace.structured.cursor import Cursor, Mismatch
from specrace.structured.lark import LarkWriter, literal
from specrace.tokenizer.messages import Message, to_json

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_NAMESPACE = "functions."


def parse_header(text: str) -> tuple[str, str]:
    """Return the channel and, for a call, the recipient. The last of each counts, as a header may start over."""
    channels = re.findall(rf"{re.escape(CHANNEL)}\s*(\w+)", text)
    recipients = [name for name in re.findall(r"\bto=([^\s<]+)", text) if name != "assistant"]
    return channels[-1] if channels else "", recipients[-1] if recipients else ""


class Harmony(Convention):
    signature = CONSTRAIN
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    first_chars = "<t"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """The cursor is at the start of a header."""
        _, recipient = parse_header(cursor.read_until(MESSAGE))
        if (name := recipient.removeprefix(_NAMESPACE)) not in functions:
            raise Mismatch
        cursor.expect(MESSAGE)
        is_empty = cursor.is_at_end() or cursor.is_at(END)
        return [
            ToolCall(name, "{}" if is_empty and not functions[name].get("parameters") else cursor.read_json_object())
        ]

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        channel = lark.rule("call_channel", f'{lark.marker(CHANNEL)} ("commentary" | "analysis")')
        calls = []
        for name, function in functions.items():
            recipient = literal(f" to={_NAMESPACE}{name}")
            header = f"({recipient} {channel} | {channel} {recipient}) {_json_header_end(lark)}"
            calls.append(f"{header} {lark.arguments(function)}")
        lark.rule("calls", *calls)
        answer = f"{final_header(lark)} TEXT"
        lark.rule("text_or_calls", f"({message_rule(lark, 'commentary')})? (calls | {answer})")

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"<|call|>{START}assistant".join(
            f" to={_NAMESPACE}{function['name']}{CHANNEL}commentary json{MESSAGE}{to_json(function['arguments'])}"
            for function in (call["function"] for call in calls)
        )


def message_rule(lark: LarkWriter, channel: str) -> str:
    """Match a message of free text in this channel, and the start of the next header."""
    header = f"{lark.marker(CHANNEL)} {literal(channel)} {lark.marker(MESSAGE)}"
    return f'{header} {lark.up_to("TEXT", END)} {lark.marker(START)} "assistant"'


def after_open_message(lark: LarkWriter, rule: str) -> str:
    """Return `calls` or `text_or_calls` for a reply that continues the caller's start of a message."""
    calls = f'{lark.marker(START)} "assistant" calls'
    return f"{lark.marker(END)} {calls}" if rule == "calls" else f"({lark.up_to('TEXT', END)} {calls} | TEXT)"


def final_header(lark: LarkWriter) -> str:
    return f'{lark.marker(CHANNEL)} "final" {_json_header_end(lark)}'


def _json_header_end(lark: LarkWriter) -> str:
    constrain = lark.marker(CONSTRAIN)
    return lark.rule("header_end", f'((" " | " "? {constrain}) "json")? {lark.marker(MESSAGE)}')
