"""What the command line says about every row, and how a row's own fields add to it."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specrace.batch.digests import row_seed
from specrace.batch.input_file import Row
from specrace.checks import refusal
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams

_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
_FIELDS = ["id", "prompt", "messages", "chat_template_kwargs", *_SAMPLING_FIELDS]


class Defaults(NamedTuple):
    params: SamplingParams  # its seed is the job's
    raw: bool
    opening_messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any]

    def applied_to(self, row: Row) -> tuple[str | list[Mapping[str, Any]], SamplingParams, dict[str, Any]]:
        """The prompt, the params and the template's variables of its request."""
        _check_names(row.fields)
        variables = row.fields.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise refusal("chat_template_kwargs", variables, 'an object such as {"enable_thinking": false}')
        own = {name: row.fields[name] for name in _SAMPLING_FIELDS if name in row.fields}
        if self.params.seed is not None:
            own.setdefault("seed", row_seed(self.params.seed, row.id))
        return (
            self._prompt(row.fields),
            dataclasses.replace(self.params, **own),
            {**self.template_variables, **variables},
        )

    def _prompt(self, fields: Mapping[str, Any]) -> str | list[Mapping[str, Any]]:
        if ("prompt" in fields) == ("messages" in fields):
            found = 'both "prompt" and' if "prompt" in fields else 'neither "prompt" nor'
            raise SpecraceError(f'there is {found} "messages"; give one of them')
        if "prompt" in fields:
            text = fields["prompt"]
            if not isinstance(text, str) or not (text if self.raw else text.strip()):
                raise refusal("prompt", text, "a string with some text in it")
            if self.raw:
                return text
            return [*self.opening_messages, {"role": "user", "content": text.rstrip("\n")}]  # as `generate` does
        messages = fields["messages"]
        if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
            raise refusal("messages", messages, 'a list such as [{"role": "user", "content": "..."}]')
        has_own_opening = messages[0].get("role") in ("system", "developer")
        return messages if has_own_opening else [*self.opening_messages, *messages]


def _check_names(fields: Mapping[str, Any]) -> None:
    if "id" in fields:  # a sound one has been taken out
        raise refusal("id", fields["id"], "a string or a whole number")
    for name in fields:
        if name not in _FIELDS:
            similar = difflib.get_close_matches(name.lower(), _FIELDS, n=1, cutoff=0.7)
            remedy = f"write {similar[0]!r}, or remove it" if similar else "remove it"
            raise SpecraceError(f"there is no such field as {name[:80]!r}; {remedy}")
