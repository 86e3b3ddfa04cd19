"""What the command line says about every row, and how a row's own fields add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from specrace.entrypoints.batch.fingerprints import digest
from specrace.entrypoints.batch.input_file import Row
from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS, SamplingParams
from specrace.utils.checks import invalid_value


@dataclass(frozen=True)
class RowDefaults:
    params: SamplingParams  # Each row's seed is derived from its seed.
    raw: bool
    opening_messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any]
    # A chat template that prints the date prints this one, for every row.
    template_time: datetime = field(default_factory=lambda: datetime.now().replace(microsecond=0))

    def applied_to(self, row: Row) -> tuple[str | list[Mapping[str, Any]], SamplingParams, dict[str, Any]]:
        """Return the prompt, the params and the template's variables of the row's request."""
        variables = row.fields.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise invalid_value("chat_template_kwargs", variables, 'an object such as {"enable_thinking": false}')
        own = {name: row.fields[name] for name in SAMPLING_FIELDS if name in row.fields}
        prompt = self._prompt(row.fields)
        return prompt, SamplingParams(**self.given_for(row.id) | own), {**self.template_variables, **variables}

    def given(self) -> dict[str, Any]:
        """Return the sampling fields that the flags set."""
        return {name: value for name, value in vars(self.params).items() if value != SAMPLING_FIELDS[name].default}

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
        if "prompt" in fields:
            text = fields["prompt"]
            if not isinstance(text, str) or not (text if self.raw else text.strip()):
                raise invalid_value("prompt", text, "a string with some text in it")
            if self.raw:
                return text
            return [*self.opening_messages, {"role": "user", "content": text.rstrip("\n")}]  # `generate` does the same.
        messages = fields["messages"]
        if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
            raise invalid_value("messages", messages, 'a list such as [{"role": "user", "content": "..."}]')
        return self.with_opening(messages)
