"""A reply's form as a grammar, in llguidance's dialect of Lark. Whatever it allows, `parser` must read the same way."""

import json
from typing import Any

from specrace.structured.conventions import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, CallStyle, Thinking
from specrace.structured.form import Form
from specrace.structured.schemas import SchemaChecker

# One layout, that of json.dumps: a model cannot lose itself in white space, and more of the text is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"additionalProperties": False}
_TERMINALS = {"TEXT": "/(?s:.*)/", "GAP": r"/[ \n]{1,4}/"}


def lark_grammar(form: Form) -> str:
    rules = _TERMINALS | _thinking_rules(form)
    answers, checker = [], SchemaChecker()
    if form.schema is not None:
        content = _json(checker.enforceable(form.schema, "response_format is not supported"))
        if not form.must_call:
            rules["content"] = content
            answers.append("content")
    if form.functions:
        rules |= _function_rules(form, checker)
        rules |= _llama_rules(form) if form.style is CallStyle.LLAMA else _tagged_rules(form)
        answers.append("calls" if form.must_call or form.schema is not None else "text_or_calls")
    thought = {Thinking.NEVER: "", Thinking.OPTIONAL: "(think thought)?", Thinking.BEGUN: "thought"}[form.thinking]
    rules["start"] = f"{thought} ({' | '.join(answers)})"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _thinking_rules(form: Form) -> dict[str, str]:
    if form.thinking is Thinking.NEVER:
        return {}
    return _up_to("think", "GAP?", THINK, form) | _up_to("musing", "TEXT", END_THINK, form) | {"thought": "musing GAP?"}


def _function_rules(form: Form, checker: SchemaChecker) -> dict[str, str]:
    key = "parameters" if form.style is CallStyle.LLAMA else "arguments"
    rules = {}
    for index, (name, function) in enumerate(form.functions.items()):
        is_enforced = form.must_call or function.get("strict")
        parameters = {"type": "object", **(function.get("parameters", _NO_PARAMETERS) if is_enforced else {})}
        arguments = _json(checker.enforceable(parameters, f"tools is not supported, in the parameters of {name}"))
        opening = json.dumps(f'{{"name": "{name}", "{key}": ')
        rules[f"function_{index}"] = f'{opening} {arguments} "}}"'
    return rules | {"function": " | ".join(rules)}


def _tagged_rules(form: Form) -> dict[str, str]:
    return _up_to("text_and_tag", "TEXT", CALL, form) | {
        "after_tag": rf'"\n" function "\n" {_marker(END_CALL, form)}',
        "call": f"{_marker(CALL, form)} after_tag",
        "calls": "call" if form.one_call else r'call ("\n" call)*',
        "text_or_calls": "text_and_tag after_tag | TEXT" if form.one_call else "(text_and_tag after_tag)* TEXT",
    }


def _llama_rules(form: Form) -> dict[str, str]:
    """Llama 3's templates take one call a turn."""
    return {
        "calls": f"{_marker(PYTHON_TAG, form)}? function",
        "NO_CALL": rf'TEXT & ~(/\s*/ ("{{" | "{PYTHON_TAG}") TEXT)',
        "text_or_calls": "calls | NO_CALL",
    }


def _up_to(name: str, text: str, marker: str, form: Form) -> dict[str, str]:
    """Rules for some text and then a marker. A lazy rule ends at its first match."""
    as_token = f" | {text} {_marker(marker, form)}" if marker in form.hidden_markers else ""
    return {f"{name}_spelt[lazy]": f'{text} "{marker}"', name: f"{name}_spelt{as_token}"}


def _marker(marker: str, form: Form) -> str:
    return f"<[{form.hidden_markers[marker]}]>" if marker in form.hidden_markers else f'"{marker}"'


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})
