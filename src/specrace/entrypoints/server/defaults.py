"""The operator's settings for the requests that leave them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specrace.entrypoints.server.protocol import SYSTEM_ROLES, Json


@dataclass(frozen=True, kw_only=True)
class RequestDefaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Fields of `SamplingParams`.
    opening: Sequence[Json] = ()  # A system message, or nothing.
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.

    def fill(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return a request's sampling fields, with a default for each that is None or empty."""
        return dict(fields) | {name: own for name, own in self.sampling.items() if fields.get(name) in (None, [], {})}

    def opened(self, messages: list[Json]) -> list[Json]:
        has_system = any(message.get("role") in SYSTEM_ROLES for message in messages)
        return messages if has_system else [*self.opening, *messages]


NO_DEFAULTS = RequestDefaults()
