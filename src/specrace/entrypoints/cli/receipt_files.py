"""The receipts in a file, each with the reply that the file shows beside it, which must be the receipt's own."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from specrace.entrypoints.batch.output_table import inert, json_fields
from specrace.entrypoints.input_files.csv_entries import column_name
from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.errors import SpecraceError
from specrace.outputs import Verification
from specrace.utils.user_files import json_or

_REPLY_FIELDS = ("text", "content", "reasoning", "tool_calls", "token_ids", "finish_reason")
_ANY_REPLY_FIELDS = (*_REPLY_FIELDS, "message", "receipt")
_BOS = re.compile(r"^<[^>]*> ?")
Reply = dict[str, Any]  # The fields of a verified `Completion`, with its `prompt`.


class Claim(NamedTuple):
    place: str
    receipt: object  # It is None for a reply that has none.
    find_misquote: Callable[[Reply], str | None] = lambda reply: None  # It returns the name of a field that differs.

    def judged(self, result: Verification) -> Verification:
        if not result or result.completion is None:
            return result
        try:
            field = self.find_misquote(asdict(result.completion) | {"prompt": result.prompt})
        except SpecraceError as error:
            return Verification("not_checked", f"{error}; save the receipt by itself, and check that")
        return (
            Verification("invalid", f"the receipt is valid, but the {field} beside it is not its own")
            if field
            else result
        )


def claims_in(path: str) -> Iterator[Claim]:
    """The file is a receipt, the JSON of `generate`, a batch job's output, or a chat completion or a completion."""
    file = PromptFile(path, wanted=frozenset({"receipt"}))
    names = file.header.names if file.header else []
    for place, value, cells in file.records():
        if cells and (columns := _columns(names, "receipt")):
            cells = [*cells, *[""] * len(names)]
            if text := cells[columns[-1]]:
                yield Claim(place, receipt := json_or(text, text), partial(_in_table, names, cells, receipt))
            elif not any(cells[index] for index in _columns(names, "error")[-1:]):
                yield Claim(place, None)
        elif not isinstance(value, Mapping):
            raise SpecraceError(
                f"{place} of {path} is not a JSON object or a row of a table; give a receipt, or a job's output"
            )
        elif "arithmetic" in value:
            yield Claim(place, value)
        else:
            yield from list(_claims_within(value, place)) or ([] if value.get("error") else [Claim(place, None)])


def _claims_within(value: object, place: str) -> Iterator[Claim]:
    """A row's own fields are under "input", and are not looked into."""
    if not isinstance(value, Mapping):
        return
    choices = given if isinstance(given := value.get("choices"), list) else []
    first = choices[0] if choices and isinstance(choices[0], Mapping) else {}
    # A row with several replies repeats the first at its top.
    if any(name in value and value[name] != first.get(name) for name in _ANY_REPLY_FIELDS):
        yield Claim(place, value.get("receipt"), partial(_in_json, value))
    for name in "partial", "response", "body":
        yield from _claims_within(value.get(name), place)
    for index, choice in enumerate(choices):
        yield from _claims_within(choice, f"{place}, choice {index}")


def _in_json(shown: Mapping[str, Any], reply: Reply) -> str | None:
    expected = {name: reply[name] for name in (*_REPLY_FIELDS, "seed") if name in shown}
    match shown:
        case {"stats": _, "text": _} if "message" not in shown:
            pass
        case {"index": _, "message": Mapping() as message}:
            calls = given if isinstance(given := message.get("tool_calls") or [], list) else [given]
            if any(not isinstance(call, Mapping) or "function" not in call for call in calls):
                raise SpecraceError("only calls of functions can be compared with a receipt")
            own = {"content": message.get("content"), "reasoning": message.get("reasoning_content")}
            shown = {**shown, "message": own | {"tool_calls": [call["function"] for call in calls]}}
            expected["message"] = {name: reply[name] for name in shown["message"]}
            if not reply["content"] and reply["tool_calls"]:
                expected["message"]["content"] = None
            expected["message"]["reasoning"] = reply["reasoning"] or None
        case {"index": _, "text": str(text)}:
            if text.endswith(reply["text"]) and (echo := text.removesuffix(reply["text"])):
                if echo not in (reply["prompt"], _BOS.sub("", reply["prompt"])):
                    raise SpecraceError("the text before the reply is not the prompt as its tokens spell it")
                expected["text"] = text
        case _:
            raise SpecraceError("a response of this shape cannot be compared with its receipt")
    return next((name for name in expected if shown[name] != expected[name]), None)


def _in_table(names: Sequence[str], cells: Sequence[str], receipt: Any, reply: Reply) -> str | None:
    """Our columns follow the input's: the reply, the fields of its JSON, and the rest from `finish_reason` on."""

    def differs(index: int, *values: object) -> bool:
        return _as_read(cells[index]) not in map(_as_read, map(inert, values or [None]))

    fields = json_fields(receipt["settings"].get("response_format"), reply["content"])
    if not (_columns(names, "reply") and (ends := _columns(names, "finish_reason"))):
        raise SpecraceError("the table lacks the column reply or finish_reason")
    end, wrong = ends[-1], "reply"
    for start in (index for index in _columns(names, "reply") if index < end and not differs(index, reply["content"])):
        expected = {
            index: [value for name, value in fields.items() if index in _columns(names, column_name(name))]
            for index in range(start + 1, end)
        }
        for name in "finish_reason", "reasoning", "tool_calls":
            expected |= {index: [reply[name], reply[name] or None] for index in _columns(names, name) if index >= end}
        if not (wrong := next((names[index] for index in expected if differs(index, *expected[index])), "")):
            return None
    return wrong


def _columns(names: Sequence[str], name: str) -> list[int]:
    """A column of ours gets a prefix for as long as its name is taken."""
    return [index for index, own in enumerate(names) if re.fullmatch(rf"(reply_)*{re.escape(name)}", own)]


def _as_read(cell: str) -> str:
    return re.sub(r"\r\n?", "\n", cell).replace("\ufeff", "")
