"""The record of what decides a job's texts, which every output row carries.

It holds only what is set, so an option that a later release adds makes no difference to an older output.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.digests import digest, sampled_digest
from specrace.entrypoints.batch.fingerprints import fingerprints, has_adapter

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_OF_THE_TARGET = ("model", "weights", "tokenizer", "dtype", "rule")
_OF_THE_GUESSES = ("draft", "draft_weights", "tree", "acceptance")
_SAMPLED = ("model", "tokenizer", "draft", "acceptance")
_FINGERPRINTED = (*_SAMPLED, "rule", "tree")
_OF_THE_CACHE = ("cache_gb", "max_length")  # they matter only to a reply that reaches the limit, which `Job` checks
_FLAGS = {"template_variables": "--template-arg or --no-think"}
_LONGEST_VALUE = 200  # in characters of JSON; a longer one is stored as a digest


class LoadedSettings(NamedTuple):
    """The part of the record that is certain only once an engine has loaded, since loading may download models."""

    values: dict[str, Any]
    options_with_adapters: tuple[str, ...]  # those of "model" and "draft" that name a model with a LoRA adapter

    @classmethod
    def of(cls, core: "EngineCore", engine_options: Mapping[str, Any]) -> "LoadedSettings":
        limit = {} if core.budget_length is None else {"max_length": core.budget_length}
        adapted = tuple(
            option for option, name in _deciding_options(engine_options).items() if has_adapter(option, name)
        )
        return cls(_files_digests(engine_options, core.models.draft_name) | limit, adapted)


def record_settings(engine_options: Mapping[str, Any], defaults: Defaults) -> dict[str, Any]:
    settings = _deciding_options(engine_options)
    settings |= {f"{name}_digest": sampled_digest(settings[name]) for name in _SAMPLED if settings.get(name)}
    settings |= _files_digests(engine_options) | {"cache_gb": engine_options["cache_gb"]} | defaults.given()
    settings["raw"] = defaults.raw or None
    settings["system"] = next((message["content"] for message in defaults.opening_messages), None)
    settings["template_variables"] = dict(sorted(defaults.template_variables.items())) or None
    return {name: _as_stored(value) for name, value in settings.items() if value is not None}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Each in words."""
    found = []
    for name in {**stored, **current}:
        if name.endswith("_digest") or name in _OF_THE_CACHE:
            continue
        before, now = stored.get(name), current.get(name)
        # Files count by their content, by the best digest that both sides have, and otherwise by their name.
        key = next(
            (key for key in (f"{name}_files_digest", f"{name}_digest") if key in stored and key in current), name
        )
        if stored.get(key) != current.get(key):
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            change = "had other files than it has now" if before == now else f"was {shown(before)}, not {shown(now)}"
            found.append(f"{flag} {change}")
    return found


def _deciding_options(engine_options: Mapping[str, Any]) -> dict[str, Any]:
    names = _OF_THE_TARGET if engine_options["rule"] == "race" else _OF_THE_TARGET + _OF_THE_GUESSES
    return {name: engine_options[name] for name in names}


def _files_digests(engine_options: Mapping[str, Any], loaded_draft: str | None = None) -> dict[str, str]:
    options = {name: value for name, value in _deciding_options(engine_options).items() if name in _FINGERPRINTED}
    return {f"{name}_files_digest": value for name, value in fingerprints(options, loaded_draft).items()}


def _as_stored(value: object) -> object:
    text = json.dumps(value)
    if len(text) > _LONGEST_VALUE:
        return f"digest:{digest(value)}"
    return json.loads(text, parse_constant=str)  # JSON has no infinity, and a ban in logit_bias is one


def shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
