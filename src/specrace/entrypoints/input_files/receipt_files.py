"""The receipts in a file: one by itself, or those in a saved response, a batch job's rows or its table."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.errors import SpecraceError
from specrace.outputs import Verification
from specrace.utils.user_files import json_or

_RECEIPT_COLUMN = re.compile(r"(reply_)*receipt")
_HOLDERS = ("partial", "response", "body", "choices")  # A row's own fields are under "input", and are not looked into.


class Claim(NamedTuple):
    place: str
    receipt: object  # It is None for a reply that has none.
    shown: Mapping[str, Any] = {}  # The fields that the file shows as the reply, beside the receipt.

    def misquoted_field(self, result: Verification) -> str | None:
        """Return a field in which the file shows another reply than that of the valid receipt."""
        assert result.completion is not None
        own, shown = asdict(result.completion), dict(self.shown)
        if isinstance(message := shown.get("message"), Mapping):
            shown |= {"content": message.get("content"), "reasoning": message.get("reasoning_content")}
        if isinstance(content := shown.get("content"), list):  # Anthropic's API has blocks.
            shown["content"] = "".join(str(block.get("text", "")) for block in content if isinstance(block, Mapping))
        if not isinstance(shown.get("text"), str) or shown["text"] == f"{result.prompt}{own['text']}":  # An echo.
            shown.pop("text", None)
        if "reply" in shown:  # A table has line ends of its own, and an apostrophe before a formula.
            cell, content = (re.sub(r"\r\n?", "\n", text) for text in (shown["reply"], own["content"]))
            return None if content in (cell, cell.removeprefix("'")) else "reply"
        names = "text", "content", "reasoning", "tool_calls", "token_ids"
        return next((name for name in names if name in shown and (shown[name] or None) != (own[name] or None)), None)


def claims_in(path: str) -> Iterator[Claim]:
    file = PromptFile(path, wanted=frozenset({"receipt"}))
    names = file.header.names if file.header else []
    column = max((index for index, name in enumerate(names) if _RECEIPT_COLUMN.fullmatch(name)), default=None)
    # Our columns follow the input's, and get a prefix where a name is taken.
    reply = max((name for name in names if re.fullmatch(r"(reply_)*reply", name)), key=len, default=None)
    for place, value, cells in file.records():
        if cells and column is not None:
            row = dict(zip(names, cells, strict=False))
            if text := row.get(names[column]):
                yield Claim(place, json_or(text, text), {"reply": row.get(reply, "")} if reply else {})
            elif reply and row.get(reply):
                yield Claim(place, None)
        elif isinstance(value, SpecraceError):
            raise value
        elif isinstance(value, Mapping):
            yield from [Claim(place, value)] if "arithmetic" in value else _claims_within(value, place)


def _claims_within(value: Mapping[str, Any], place: str) -> Iterator[Claim]:
    match value:
        case {"choices": [dict(first), *_]} if first and first.items() <= value.items():
            pass  # A row with several replies repeats the first at its top.
        case {"receipt": dict()} | {"message": _} | {"text": str()}:
            yield Claim(place, value.get("receipt"), value)
    for name in _HOLDERS:
        inner = value.get(name)
        for index, item in enumerate(inner if isinstance(inner, list) else [inner]):
            if isinstance(item, Mapping):
                yield from _claims_within(item, f"{place}, choice {index}" if isinstance(inner, list) else place)
