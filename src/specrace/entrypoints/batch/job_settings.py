"""The record of what decides a job's texts, which every output row carries.

It holds only what is set, so an option that a later release adds makes no difference to an older output.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.entrypoints.batch.fingerprints import digest, fingerprints, has_adapter, sampled_digest
from specrace.entrypoints.batch.row_defaults import RowDefaults

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_TARGET_OPTIONS = ("model", "weights", "tokenizer", "dtype", "rule", "max_model_len")
_DRAFT_OPTIONS = ("draft", "draft_weights", "tree", "acceptance")  # Under the race rule, these change no text.
_SAMPLED = ("model", "tokenizer", "draft", "acceptance")
_CACHE_SETTINGS = ("cache_gb", "max_length")  # These matter only to a reply that reaches the limit; `Job` checks that.
_CARRIED_OVER = ("template_time", "model_penalties")  # No flag sets these; `Job` takes them from the stored replies.
PENALTIES = ("presence_penalty", "frequency_penalty")  # In the record, one that is absent is 0.
_FLAGS = {"template_variables": "--template-arg or --no-think"}
_LONGEST_VALUE = 200  # A value with more characters of JSON than this is stored as a digest.


class LoadedSettings(NamedTuple):
    """The part of the record that is certain only once an engine has loaded, since loading may download models."""

    values: dict[str, Any]
    options_with_adapters: tuple[str, ...]  # This has "model" or "draft" if that model has a LoRA adapter.

    @classmethod
    def of(cls, core: "EngineCore", options: Mapping[str, Any], defaults: RowDefaults) -> "LoadedSettings":
        values: dict[str, Any] = {} if core.budget_length is None else {"max_length": core.budget_length}
        if core.target.tokenizer.chat_template.mentions("strftime_now"):
            values["template_time"] = defaults.template_time.isoformat()
        unset = [name for name in PENALTIES if getattr(defaults.params, name) is None]
        if penalties := {name: value for name in unset if (value := core.target.generation_config.get(name))}:
            values["model_penalties"] = penalties
        adapted = tuple(name for name, value in _deciding_options(options).items() if has_adapter(name, value))
        return cls(_files_digests(options, core.models.draft_name) | values, adapted)


def record_settings(options: Mapping[str, Any], defaults: RowDefaults) -> dict[str, Any]:
    settings = _deciding_options(options)
    settings |= {f"{name}_digest": sampled_digest(settings[name]) for name in _SAMPLED if settings.get(name)}
    settings |= _files_digests(options) | {"cache_gb": options["cache_gb"]} | defaults.given()
    if options.get("chat_template") is not None:
        from specrace.tokenizer.chat_template import read_template

        settings["chat_template"] = f"digest:{digest(read_template(options['chat_template']))}"
    settings |= {name: settings[name] or None for name in PENALTIES if name in settings}
    settings["raw"] = defaults.raw or None
    settings["system"] = next((message["content"] for message in defaults.opening_messages), None)
    settings["template_variables"] = dict(sorted(defaults.template_variables.items())) or None
    return {name: _as_stored(value) for name, value in settings.items() if value is not None}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a description of each setting that differs."""
    found = []
    for name in {**stored, **current}:
        if name.endswith("_digest") or name in _CACHE_SETTINGS + _CARRIED_OVER:
            continue
        before, now = stored.get(name), current.get(name)
        # Files count by their content, by the best digest that both sides have, and otherwise by their name.
        digests = (f"{name}_files_digest", f"{name}_digest")
        key = next((key for key in digests if key in stored and key in current), name)
        if stored.get(key) != current.get(key):
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            change = "had other files than it has now" if before == now else f"was {shown(before)}, not {shown(now)}"
            found.append(f"{flag} {change}")
    return found


def _deciding_options(options: Mapping[str, Any]) -> dict[str, Any]:
    names = _TARGET_OPTIONS if options["rule"] == "race" else _TARGET_OPTIONS + _DRAFT_OPTIONS
    return {name: options[name] for name in names}


def _files_digests(options: Mapping[str, Any], loaded_draft: str | None = None) -> dict[str, str]:
    found = fingerprints(_deciding_options(options), loaded_draft)
    return {f"{name}_files_digest": value for name, value in found.items()}


def _as_stored(value: object) -> object:
    text = json.dumps(value)
    if len(text) > _LONGEST_VALUE:
        return f"digest:{digest(value)}"
    return json.loads(text, parse_constant=str)  # JSON has no infinity, which logit_bias uses to ban a token.


def shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
