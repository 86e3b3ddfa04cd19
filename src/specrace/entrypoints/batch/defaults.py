"""What the command line says about every row, and how a row's own fields add to it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specrace.entrypoints.batch.digests import row_seed
from specrace.entrypoints.batch.field_names import PLAIN_FIELDS, SAMPLING_FIELDS, check_names
from specrace.entrypoints.batch.input_file import Row
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.utils.checks import invalid_value


class Defaults(NamedTuple):
    params: SamplingParams  # its seed is the job's
    raw: bool
    opening_messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any]

    def applied_to(self, row: Row) -> tuple[str | list[Mapping[str, Any]], SamplingParams, dict[str, Any]]:
        """The prompt, the params and the template's variables of its request."""
        check_names(row.fields, PLAIN_FIELDS)
        variables = row.fields.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise invalid_value("chat_template_kwargs", variables, 'an object such as {"enable_thinking": false}')
        own = {name: row.fields[name] for name in SAMPLING_FIELDS if name in row.fields}
        return (
            self._prompt(row.fields),
            SamplingParams(**self.given_for(row.id) | own),
            {**self.template_variables, **variables},
        )

    def given(self) -> dict[str, Any]:
        """Return the sampling fields that the flags set."""
        values = ((field, getattr(self.params, field.name)) for field in dataclasses.fields(self.params))
        return {field.name: value for field, value in values if value != field.default}

    def given_for(self, row_id: int | str) -> dict[str, Any]:
        """Return the same, with the row's seed in place of the job's."""
        return self.given() | ({} if self.params.seed is None else {"seed": row_seed(self.params.seed, row_id)})

    def with_opening(self, messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        has_own_opening = messages[0].get("role") in ("system", "developer")
        return messages if has_own_opening else [*self.opening_messages, *messages]

    def _prompt(self, fields: Mapping[str, Any]) -> str | list[Mapping[str, Any]]:
        if ("prompt" in fields) == ("messages" in fields):
            found = 'both "prompt" and' if "prompt" in fields else 'neither "prompt" nor'
            raise SpecraceError(f'there is {found} "messages"; give one of them')
        if "prompt" in fields:
            text = fields["prompt"]
            if not isinstance(text, str) or not (text if self.raw else text.strip()):
                raise invalid_value("prompt", text, "a string with some text in it")
            if self.raw:
                return text
            return [*self.opening_messages, {"role": "user", "content": text.rstrip("\n")}]  # as `generate` does
        messages = fields["messages"]
        if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
            raise invalid_value("messages", messages, 'a list such as [{"role": "user", "content": "..."}]')
        return self.with_opening(messages)
