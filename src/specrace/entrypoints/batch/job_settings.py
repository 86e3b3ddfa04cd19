"""What decides a job's texts: the defaults that the flags give every row, and the record that each output row carries.

The record holds only what is set, so an option that a later release adds makes no difference to an older output.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from specrace.engine.core import EngineCore
from specrace.entrypoints.batch.fingerprints import digest, fingerprints, has_adapter, sampled_digest
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.input_files.prompt_files import SOME_TEXT
from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS, SamplingParams, changed_fields
from specrace.tokenizer.chat_template import read_template
from specrace.utils.checks import MustBe, checked
from specrace.utils.user_code import UserCode

_TARGET_OPTIONS = ("model", "weights", "tokenizer", "dtype", "rule", "max_model_len")
_DRAFT_OPTIONS = ("draft", "draft_weights", "tree", "acceptance")  # Under the race rule, these change no text.
_SAMPLED = ("model", "tokenizer", "draft", "acceptance")
_CACHE_SETTINGS = ("cache_gb", "max_length")  # `Job` checks these, since only a reply at the limit depends on them.
_CARRIED_OVER = ("template_time", "model_penalties")  # No flag sets these; `Job` takes them from the stored replies.
PENALTIES = ("presence_penalty", "frequency_penalty")  # In the record, one that is absent is 0.
_FLAGS = {"template_variables": "--template-arg or --no-think"}
_VARIABLES = Annotated[dict[Any, Any], MustBe('an object such as {"enable_thinking": false}')]
_MESSAGES = Annotated[list[dict[Any, Any]], Field(min_length=1), MustBe('a list such as [{"role": "user", ...}]')]
_LONGEST_VALUE = 200  # A value with more characters of JSON than this is stored as a digest.


@dataclass(frozen=True)
class RowDefaults:
    """What the command line says about every row. A row's own fields add to it."""

    params: SamplingParams  # Each row's seed is derived from its seed.
    raw: bool
    opening_messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any]
    n: int = 1
    template: str | None = None  # This is the text of --template, and not the chat template.
    # A chat template that prints the date prints this one, for every row.
    template_time: datetime = field(default_factory=lambda: datetime.now().replace(microsecond=0))

    def applied_to(self, row: Row) -> tuple[str | list[Mapping[str, Any]], SamplingParams, dict[str, Any]]:
        """Return the prompt, the params and the template's variables of the row's request."""
        variables = checked(_VARIABLES, row.fields.get("chat_template_kwargs", {}), "chat_template_kwargs")
        own = {name: row.fields[name] for name in SAMPLING_FIELDS if name in row.fields}
        prompt = self._prompt(row.fields)
        return prompt, SamplingParams(**self.given_for(row.id) | own), {**self.template_variables, **variables}

    def given(self) -> dict[str, Any]:
        """Return the sampling fields that the flags set."""
        return changed_fields(self.params)

    def given_for(self, row_id: int | str) -> dict[str, Any]:
        """Return the same, with the row's seed in place of the job's."""
        # The seed has 53 bits, because many readers of JSON hold every number as a double.
        seed = int(digest([self.params.seed, str(row_id)]), 16) >> 11
        return self.given() | ({} if self.params.seed is None else {"seed": seed})

    def with_opening(self, messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        has_own_opening = messages[0].get("role") in ("system", "developer")
        return messages if has_own_opening else [*self.opening_messages, *messages]

    def _prompt(self, fields: Mapping[str, Any]) -> str | list[Mapping[str, Any]]:
        if ("prompt" in fields) == ("messages" in fields):
            found = 'both "prompt" and' if "prompt" in fields else 'neither "prompt" nor'
            raise SpecraceError(f'there is {found} "messages"; give one of them')
        if "messages" in fields:
            return self.with_opening(checked(_MESSAGES, fields["messages"], "messages"))
        text: str = checked(str if self.raw and fields["prompt"] else SOME_TEXT, fields["prompt"], "prompt")
        if self.raw:
            return text
        return [*self.opening_messages, {"role": "user", "content": text.rstrip("\n")}]  # `generate` does the same.


class LoadedSettings(NamedTuple):
    """The part of the record that is certain only once an engine has loaded, since loading may download models."""

    values: dict[str, Any]
    options_with_adapters: tuple[str, ...]  # "model" and "draft" are here if they have a LoRA adapter.
    arithmetic_version: int | None

    @classmethod
    def of(cls, core: EngineCore, options: Mapping[str, Any], defaults: RowDefaults) -> "LoadedSettings":
        values: dict[str, Any] = {} if core.budget_length is None else {"max_length": core.budget_length}
        if core.target.tokenizer.chat_template.mentions("strftime_now"):
            values["template_time"] = defaults.template_time.isoformat()
        unset = [name for name in PENALTIES if getattr(defaults.params, name) is None]
        if penalties := {name: value for name in unset if (value := core.target.generation_config.get(name))}:
            values["model_penalties"] = penalties
        adapted = tuple(name for name, value in _deciding_options(options).items() if has_adapter(name, value))
        values = _files_digests(options, core.models.draft_name) | values
        return cls(values, adapted, core.target.backend.arithmetic_version)


def record_settings(options: Mapping[str, Any], defaults: RowDefaults) -> dict[str, Any]:
    settings = _deciding_options(options)
    settings |= {f"{name}_digest": sampled_digest(settings[name]) for name in _SAMPLED if settings.get(name)}
    settings |= _files_digests(options) | {"cache_gb": options["cache_gb"]} | defaults.given()
    if options.get("chat_template") is not None:
        settings["chat_template"] = f"digest:{digest(read_template(options['chat_template']))}"
    settings |= {name: settings[name] or None for name in PENALTIES if name in settings}
    settings |= {"n": defaults.n if defaults.n > 1 else None, "template": defaults.template}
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
        if stored.get(key) != current.get(key) or _call(stored, name) != _call(current, name):
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            change = "had other files than it has now" if before == now else f"was {shown(before)}, not {shown(now)}"
            found.append(f"{flag} {change}")
    return found


def _call(settings: Mapping[str, Any], name: str) -> object:
    """Return the NAME and the arguments of a FILE.py:NAME(ARGS), however they are spelt. No file's digest has them."""
    if name not in ("draft", "rule", "tree") or f"{name}_digest" in settings:  # Only a model has that digest.
        return None
    text = str(settings.get(name))
    if (code := UserCode.parse(text)) and (call := code.call()):
        return code.name, list(map(ast.dump, call.args)), sorted(map(ast.dump, call.keywords))
    return text if text.startswith("digest:") else None  # A long value can only be compared whole.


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
