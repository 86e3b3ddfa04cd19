"""The conventions whose calls are JSON objects. Arguments keep their spelling, so that no number is rounded."""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any

from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Convention, Functions
from specrace.structured.cursor import Cursor, Mismatch, json_children
from specrace.structured.lark import LarkWriter, literal
from specrace.tokenizer.messages import Message, to_json

CALL, END_CALL = "<tool_call>", "</tool_call>"
CALLS, END_CALLS = "<|tool_call|>", "<|/tool_call|>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "/[A-Za-z0-9]{9}/"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = {"type", "name", "id"}
_FIRST_KEYS = [f'"{key}"' for key in ("name", "type", "id", "function", *_ARGUMENT_KEYS)]
_FENCE = "```"

_INSTRUCTIONS = """\
You can use these tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{"name": "function_name", "arguments": {"parameter": "value"}}]</tool_call>

If no tool is needed, or you already have its result, answer the user in plain words."""
_AFTER_RESULTS = "Use this result to answer my question in plain words, or call another function if you still need one."


class Hermes(Convention):
    """JSON in tags, which Hermes introduced and Qwen2.5, Qwen3 and many others use.

    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>
    """

    signature = CALL
    markers = (CALL, END_CALL)
    first_chars = "<{[`"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.has_called and cursor.accept(END_CALL):
            return []  # The tag was left over from a call that other text had followed.
        is_tagged = cursor.accept(CALL)
        while is_tagged and cursor.accept(CALL):
            pass
        if not is_tagged and not cursor.is_lenient:
            raise Mismatch
        calls = self._read_body(cursor, functions, is_tagged=is_tagged)
        cursor.accept(END_CALL)
        return calls

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        body = self._body_rule(lark, functions, one_call=one_call)
        lark.calls_after_marker(CALL, f"{body} {lark.marker(END_CALL)}", separator="\n", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "\n".join(f"{CALL}\n{self._write_body(call)}\n{END_CALL}" for call in calls)

    def _read_body(self, cursor: Cursor, functions: Functions, *, is_tagged: bool) -> list[ToolCall]:
        starts_line = cursor.starts_line
        if is_tagged and cursor.is_at("{{"):  # Some templates of Qwen2.5 show the model a call in doubled braces.
            cursor.accept("{")
        calls = read_json_calls(cursor, functions, lacks_marker=not is_tagged)
        while is_tagged:  # One pair of tags may hold several calls, and brackets too many.
            if more := cursor.attempt(lambda: read_json_calls(cursor, functions)):
                calls += more
            elif not cursor.accept("}", "]", ",", ";"):
                break
        if not is_tagged and not starts_line and not cursor.is_at(END_CALL):
            raise Mismatch  # JSON in the middle of a sentence is only being talked about.
        return calls

    def _body_rule(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> str:
        return rf'"\n" {json_call_rule(lark, functions)} "\n"'

    def _write_body(self, call: Message) -> str:
        return write_json_call(call)


class Fallback(Hermes):
    """The convention that we teach a model whose template has none that we can read.

    It is a JSON list in Hermes's tags, with the tools in <tools> tags, because SmolLM2's model card says that the
    default model was trained on that shape. The wording was chosen by trial on small models (benchmarks/tool_use.py).

    <tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>
    """

    def describe_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Return the text that tells the model about the tools, for the system message."""
        shown = [
            {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}
            for tool in tools
        ]
        return _INSTRUCTIONS.replace("{tools}", to_json(shown))

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{CALL}[{', '.join(map(write_json_call, calls))}]{END_CALL}"

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        """Small models repeat any markup around a result, so it comes in a plain sentence."""
        lines = (f"The function {tool.get('name', 'that you called')} returned: {tool['content']}" for tool in results)
        return [{"role": "user", "content": "\n".join([*lines, "", _AFTER_RESULTS])}]

    def _body_rule(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> str:
        """Larger models often prefer Hermes's own layout, so the grammar allows that too."""
        call = json_call_rule(lark, functions)
        return rf'("[" {call if one_call else lark.repeat(call, ", ")} "]" | "\n" {call} "\n")'


class MarkedList(Convention):
    """A JSON list after a special token, as Granite 3 and Phi-4-mini write it. Only Phi closes it with another.

    <|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>

    Granite 3.1 often opens the list with Hermes's <tool_call> instead, so that counts too.
    """

    markers = (CALLS, END_CALLS, CALL)
    first_chars = Hermes.first_chars

    def __init__(self, signature: str, *, is_closed: bool) -> None:
        self.signature = signature
        self._is_closed = is_closed

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.accept(CALLS) or (not cursor.is_lenient and cursor.accept(CALL)):
            calls = read_json_calls(cursor, functions)
        elif cursor.is_lenient:
            calls = Hermes().read_calls(cursor, functions)
        else:
            raise Mismatch
        if self._is_closed:
            cursor.accept(END_CALLS)
        return calls

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        call, ending = json_call_rule(lark, functions), lark.marker(END_CALLS) if self._is_closed else ""
        calls = call if one_call else lark.repeat(call, ", ")
        lark.calls_after_marker(CALLS, f'"[" {calls} "]" {ending}', separator="", one_call=True, also_after=CALL)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{CALLS}[{', '.join(map(write_json_call, calls))}]{END_CALLS if self._is_closed else ''}"

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        return [{"role": "tool_response", "content": result["content"]} for result in results]


class Llama(Convention):
    """Bare JSON, as Llama 3.1 and later write it. The call may follow <|python_tag|>, and a turn has only one.

    {"name": "weather", "parameters": {"city": "Oslo"}}
    """

    signature = "<|start_header_id|>"
    markers = (PYTHON_TAG,)
    first_chars = "<{[`;"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        may_start = cursor.starts_line if cursor.is_lenient else cursor.starts_answer and not cursor.is_at("[")
        if cursor.has_called:
            cursor.accept(";")
        is_tagged = cursor.accept(PYTHON_TAG)
        if not may_start and not (is_tagged and cursor.is_lenient):
            raise Mismatch
        return read_json_calls(cursor, functions)

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        lark.rule("calls", f"{lark.marker(PYTHON_TAG)}? {json_call_rule(lark, functions, 'parameters')}")
        no_call = lark.rule("NO_CALL", rf'TEXT & ~(/\s*/ ("{{" | "{PYTHON_TAG}") TEXT)')
        lark.rule("text_or_calls", "calls", no_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "; ".join(write_json_call(call, "parameters") for call in calls)


class Mistral(Convention):
    """Mistral's three generations of calls, whose markers are special tokens. Any form is read for any model.

    [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
    [TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
    [TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
    """

    signature = ARGS
    markers = (TOOL_CALLS, CALL_ID, ARGS)
    first_chars = "[{`"

    def __init__(self, *, has_ids: bool = False) -> None:
        self._has_ids = has_ids

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        starts_line, is_marked = cursor.starts_line, cursor.accept(TOOL_CALLS)
        if not is_marked and not (cursor.is_lenient and starts_line):
            raise Mismatch
        if not is_marked or cursor.is_at("[", "{", "`"):
            return read_json_calls(cursor, functions, lacks_marker=not is_marked)
        name = cursor.read_until(CALL_ID, ARGS, "{").strip()
        if name not in functions:
            raise Mismatch
        if cursor.accept(CALL_ID):
            cursor.read_until(ARGS, "{")
        cursor.accept(ARGS)
        return [ToolCall(name, cursor.read_json_object())]

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        middle = (f"{lark.marker(CALL_ID)} {_ID} " if self._has_ids else "") + lark.marker(ARGS)
        calls = (f"{literal(name)} {middle} {lark.arguments(function)}" for name, function in functions.items())
        lark.calls_after_marker(TOOL_CALLS, lark.rule("function", *calls), separator="", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "".join(
            f"{TOOL_CALLS}{call['function']['name']}{CALL_ID + call['id'] if self._has_ids else ''}"
            f"{ARGS}{to_json(call['function']['arguments'])}"
            for call in calls
        )


class MistralList(Mistral):
    """The first generation, of Mistral 7B and Nemo."""

    signature = TOOL_CALLS

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        call = json_call_rule(lark, functions, ending=rf'(", \"id\": \"" {_ID} "\"")? "}}"')
        calls = call if one_call else lark.repeat(call, ", ")
        lark.calls_after_marker(TOOL_CALLS, f'" "? "[" {calls} "]"', separator="", one_call=True)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{TOOL_CALLS}[{', '.join(write_json_call(call, id=call['id']) for call in calls)}]"


def read_json_calls(cursor: Cursor, functions: Container[str], *, lacks_marker: bool = False) -> list[ToolCall]:
    """Read a call or a list of calls. A sloppy model may put it in a code block, or never close the list.

    A call that lacks its convention's marker must have arguments, or any record with a function's name would be one.
    """
    is_fenced = cursor.is_lenient and cursor.accept(_FENCE + "json", _FENCE + "xml", _FENCE)
    is_list = cursor.accept("[")
    calls = [_read_object(cursor, functions, lacks_marker)]
    if is_list:
        while cursor.accept(",") and (call := cursor.attempt(lambda: _read_object(cursor, functions, lacks_marker))):
            calls.append(call)
        cursor.accept("]")
    if is_fenced:
        cursor.accept(_FENCE)
    return calls


def _read_arguments(text: str) -> str:
    """Return the JSON object that `text` holds, directly or encoded once more as a string."""
    if text.startswith('"'):
        cursor = Cursor(json.loads(text).strip() or "{}", is_last=True)
        text = cursor.read_json_object()
        if not cursor.is_at_end():
            raise Mismatch
    if text in ("null", "[]"):
        return "{}"
    if not text.startswith("{"):
        raise Mismatch
    return text


def write_json_call(call: Message, key: str = "arguments", **extra: str) -> str:
    return to_json({"name": call["function"]["name"], key: call["function"]["arguments"], **extra})


def json_call_rule(lark: LarkWriter, functions: Functions, key: str = "arguments", ending: str = '"}"') -> str:
    """Return a rule for one call, as a JSON object, to any of the functions."""
    openings = {name: literal(f'{{"name": "{name}", "{key}": ') for name in functions}
    return lark.rule("function", *(f"{openings[name]} {lark.arguments(functions[name])} {ending}" for name in openings))


def _read_object(cursor: Cursor, functions: Container[str], needs_arguments: bool) -> ToolCall:
    # Looking at the first key lets other JSON be streamed at once, instead of being held until it ends.
    ahead = cursor.copy()
    ahead.expect("{")
    ahead.expect(*_FIRST_KEYS)
    return _call(cursor.read_json_object(), functions, needs_arguments)


def _call(text: str, functions: Container[str], needs_arguments: bool) -> ToolCall:
    children = json_children(text)
    members = dict(zip(map(json.loads, children[::2]), children[1::2], strict=True))
    if members.get("function", "").startswith("{"):
        return _call(members["function"], functions, needs_arguments)
    name = members.get("name", "")
    if not name.startswith('"') or json.loads(name) not in functions:
        raise Mismatch
    arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), None)
    # Without arguments, other keys would be misplaced arguments. With a description, it repeats the tool's definition.
    if "description" in members or (arguments is None and (needs_arguments or members.keys() - _OTHER_KEYS)):
        raise Mismatch
    return ToolCall(json.loads(name), _read_arguments(arguments or "{}"))
