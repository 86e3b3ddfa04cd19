"""The messages, parts and tools within a body, and what the model is shown for them, as far as all dialects agree.

Agents resend their whole history, so a part that was refused there would be refused on every later turn. A part that
the model cannot read therefore becomes a placeholder. Only a user who has just attached one is told, by an error.
"""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, model_validator

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.protocol import SYSTEM_ROLES, Json
from specrace.errors import InvalidValueError
from specrace.utils.checks import FAIL_FAST, checked, without_nulls
from specrace.utils.user_files import json_or, to_strict_json

TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
MEDIA = dict.fromkeys(["image", "image_url", "input_image", "computer_screenshot"], "An image")
MEDIA |= dict.fromkeys(["audio", "audio_url", "input_audio"], "A recording")
MEDIA |= dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], "A video")
MEDIA |= dict.fromkeys(["document", "file", "input_file", "container_upload"], "A file")

# Claude Code opens its system prompt with this line for Anthropic. The line varies, which defeats the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_INPUT = {"type": "string", "description": "The tool's whole input, as plain text."}
_PARAMETERS = {"type": "object", "properties": {"input": _INPUT}, "required": ["input"], "additionalProperties": False}
_Value = TypeVar("_Value")


def _as_tuple(value: object) -> object:
    if isinstance(value, str):
        return ({"type": "text", "text": value},)
    return () if value is None else tuple(value) if isinstance(value, list) else value


def _string_or_list(value: object) -> object:
    if not isinstance(value, str | list | tuple | None):
        raise ValueError("be a string or a list")
    return value


# A list that may be absent, or a string, which stands for one part of type text. It becomes a tuple, since pydantic
# would copy a list that is a default for every entry.
Entries = Annotated[tuple[_Value, ...], FAIL_FAST, BeforeValidator(_as_tuple)]
Parts = Annotated[Entries[_Value], BeforeValidator(_string_or_list)]


class Entry(BaseModel, strict=True):
    """An object within a body. Clients add notes of their own to these, so unknown fields are passed over."""


class TypedEntry(Entry):
    """An entry whose `type` says which fields are read. Each of those is required, unless it may be None."""

    fields_by_type: ClassVar[Mapping[str, Sequence[str]]] = {}
    common_fields: ClassVar[Sequence[str]] = ("type",)  # An entry of any type may have these, even an unknown one.

    type: str

    @model_validator(mode="before")
    @classmethod
    def _fields_of_its_type(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        common = without_nulls({name: data.get(name) for name in cls.common_fields})
        kind = str(common.get("type", cls.model_fields["type"].default))
        return common | {name: data.get(name) for name in cls.fields_by_type.get(kind, ())}


class Part(TypedEntry):
    fields_by_type = dict.fromkeys(TEXT_KINDS, ("text",)) | {"refusal": ("refusal",)}

    text: str = ""
    refusal: str = ""

    @property
    def shown(self) -> str:
        """The text that the model gets."""
        return self.text or self.refusal if self.type in TEXT_KINDS else placeholder(self.type)


class Effort(Entry):
    effort: str | None = None


class _Grammar(Entry):
    syntax: str
    definition: str


class _InputFormat(TypedEntry):
    fields_by_type = {"grammar": ("grammar",)}

    type: str = "text"
    grammar: _Grammar | None = None


def _with_nested_grammar(given: object) -> object:
    """Chats keep the grammar's fields in an object of their own, and Responses has them in the format itself."""
    return {"grammar": given} | without_nulls(given) if isinstance(given, dict) else given


class CustomTool(TypedEntry):
    """OpenAI's tool that takes free text. Chat templates know only functions, so it becomes one."""

    fields_by_type: ClassVar[Mapping[str, Sequence[str]]] = {"custom": ("name", "description", "format")}

    type: str = "custom"
    name: str = ""
    description: str | None = None
    format: Annotated[_InputFormat | None, BeforeValidator(_with_nested_grammar)] = None

    def as_function(self) -> Json:
        """The model is shown the tool's grammar, but is not held to it. The tool reports a faulty input."""
        paragraphs = [self.description]
        if form := self.format and self.format.grammar:
            paragraphs.append(f"The argument input must follow this {form.syntax} grammar:\n{form.definition}")
        return {"name": self.name, "description": "\n\n".join(filter(None, paragraphs)), "parameters": _PARAMETERS}


def arguments_object(arguments: str) -> object:
    """Return a call's arguments, for a dialect that does not send them as text. A model may write 1e999."""
    return json.loads(to_strict_json(json.loads(arguments or "{}")))


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text})


def custom_input(arguments: str) -> str:
    """Return the text for a custom tool. A model may misname the argument. Anything stranger is passed on whole."""
    match json_or(arguments, fallback=None):
        case {"input": str(text)}:
            return text
        case dict(given) if len(given) == 1 and isinstance(text := next(iter(given.values())), str):
            return text
    return arguments


def read(kind: type[_Value], value: object, path: str) -> _Value:
    """Check a value from within a body. The error's `param` is the whole path to the fault."""
    try:
        valid: _Value = checked(kind, value, path)
    except InvalidValueError as error:
        raise ApiError(400, str(error), param=error.name) from None
    return valid


def by_path(entries: Sequence[_Value], path: str) -> dict[str, _Value]:
    return {f"{path}[{index}]": entry for index, entry in enumerate(entries)}


def refusal(path: str, kind: str, reason: str = "this server cannot read what is not text, so remove it") -> ApiError:
    """Return the error for an entry of a type that the server cannot honour."""
    return ApiError.unsupported(f"{path} is of type {reprlib.repr(kind)}, which is not supported; {reason}", path)


def placeholder(kind: str) -> str:
    what = MEDIA.get(kind) or f"An item of type {kind[:64]}"
    return f"[{what} was left out here. You cannot see it.]"


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def latest_from_user(roles: Sequence[str]) -> int | None:
    """Return the index of the message that the user has just sent, or None if the agent is going on by itself.

    System messages and the start of the reply may follow that message.
    """
    spoken = [index for index, role in enumerate(roles) if role not in SYSTEM_ROLES]
    if spoken and roles[spoken[-1]] == "assistant":
        spoken.pop()
    return spoken[-1] if spoken and roles[spoken[-1]] == "user" else None


def follows_result(roles: Sequence[str], index: int) -> bool:
    return [role for role in roles[:index] if role not in SYSTEM_ROLES][-1:] == ["tool"]
