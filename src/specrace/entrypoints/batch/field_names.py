"""The names that a row's fields may have. A misspelt one must never be ignored, since it would change the reply."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.utils.checks import invalid_value

SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
PLAIN_FIELDS = ["id", "prompt", "messages", "chat_template_kwargs", *SAMPLING_FIELDS]
API_FIELDS = ["custom_id", "method", "url", "body"]
_WORDS_OF_SETTINGS = {"system", "temp", "tokens", "penalty", "schema"}


def check_names(fields: Mapping[str, Any], known: Sequence[str]) -> None:
    """The first of the `known` names is that of the row's id."""
    if known[0] in fields:  # a sound id has been taken out
        raise invalid_value(known[0], fields[known[0]], "a string or a whole number")
    for name in fields:
        if name not in known:
            similar = _most_similar(name, known)
            remedy = f"write {similar!r}, or remove it" if similar else "remove it"
            raise SpecraceError(f"there is no such field as {name[:80]!r}; {remedy}")


def unrelated_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns of a table that are its owner's own, such as notes, and are not meant as settings."""
    known = PLAIN_FIELDS if "prompt" in columns or "messages" in columns else API_FIELDS
    return [
        name
        for name in columns
        if name == "prompt_id"  # many data sets have this column, and nobody means it as the prompt
        or (name != "custom_id" and not _most_similar(name, known) and _WORDS_OF_SETTINGS.isdisjoint(name.split("_")))
    ]


def _most_similar(name: str, known: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)), None)
