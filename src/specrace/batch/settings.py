"""The record of what decides a job's texts, which every output row carries.

It holds only what is set, so an option that a later release adds makes no difference to an older output.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from specrace.batch.defaults import Defaults
from specrace.batch.digests import digest, files_digest

_OF_THE_TARGET = ("model", "weights", "tokenizer", "dtype", "rule")
_OF_THE_GUESSES = ("draft", "draft_weights", "tree", "acceptance")
_MAY_NAME_FILES = ("model", "tokenizer", "draft", "acceptance")
_FLAGS = {"template_variables": "--template-arg or --no-think"}
_LONGEST_VALUE = 200  # in characters of JSON; a longer one is stored as a digest


def record_settings(engine_options: Mapping[str, Any], defaults: Defaults) -> dict[str, Any]:
    names = _OF_THE_TARGET if engine_options["rule"] == "race" else _OF_THE_TARGET + _OF_THE_GUESSES
    settings = {name: engine_options[name] for name in names}
    settings |= {f"{name}_digest": files_digest(settings[name]) for name in _MAY_NAME_FILES if settings.get(name)}
    for field in dataclasses.fields(defaults.params):
        if (value := getattr(defaults.params, field.name)) != field.default:
            settings[field.name] = value
    settings["raw"] = defaults.raw or None
    settings["system"] = next((message["content"] for message in defaults.opening_messages), None)
    settings["template_variables"] = dict(sorted(defaults.template_variables.items())) or None
    return {name: _as_stored(value) for name, value in settings.items() if value is not None}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Each in words."""
    found = []
    for name in {**stored, **current}:
        if name.endswith("_digest"):
            continue
        before, now = stored.get(name), current.get(name)
        files_before, files_now = stored.get(f"{name}_digest"), current.get(f"{name}_digest")
        # Files count by their content, since a folder may be moved, or overwritten by further training.
        if files_before != files_now if files_before and files_now else before != now:
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            change = "had other files than it has now" if before == now else f"was {_shown(before)}, not {_shown(now)}"
            found.append(f"{flag} {change}")
    return found


def _as_stored(value: object) -> object:
    text = json.dumps(value)
    if len(text) > _LONGEST_VALUE:
        return f"digest:{digest(value)}"
    return json.loads(text, parse_constant=str)  # JSON has no infinity, and a ban in logit_bias is one


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
