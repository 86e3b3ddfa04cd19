"""The sampling of `run` and `chat`: the user's settings, else the model's, else a conversational default."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specrace.entrypoints.cli import console
from specrace.sampling.params import MODEL_SET_FIELDS, SamplingParams, conversational_sampling, with_defaults

SETTINGS = (*MODEL_SET_FIELDS, "max_tokens", "seed")
_UNSET = {"max_tokens": "unlimited", "seed": "random"}


def for_conversation(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    defaults = conversational_sampling(generation_config)
    return replace(params, **{name: value for name, value in defaults.items() if getattr(params, name) is None})


def say_sampling(params: SamplingParams, generation_config: Mapping[str, Any], *, only_active: bool = True) -> None:
    """Show the values that a conversation with the user's `params` runs on."""
    used = replace(with_defaults(for_conversation(params, generation_config), generation_config), seed=params.seed)
    values = {name: getattr(used, name) for name in SETTINGS}
    shown = [
        f"{name} {_UNSET[name] if value is None else value}"
        for name, value in values.items()
        if value or not only_active or not name.endswith("_penalty")
    ]
    remark = " (the model sets none, so these start from a default for chats)"
    console.say(f"Sampling: {', '.join(shown)}{remark if conversational_sampling(generation_config) else ''}")
