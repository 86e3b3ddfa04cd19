"""Reads the chat template that a user gives in place of the model's."""

import os
from pathlib import Path

from specrace.errors import SpecraceError
from specrace.utils.checks import invalid_value
from specrace.utils.user_files import json_or, read_text


def read_template(given: object) -> str:
    """Return the Jinja source. `given` is that source, its file, or a JSON file with a `chat_template`."""
    if isinstance(given, str) and _is_jinja(given):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):  # noqa: PTH110
        raise invalid_value("chat_template", given, "a Jinja template, or the path of a file that holds one")
    text = read_text(Path(given))
    stored = json_or(text, None)
    source = stored.get("chat_template") if isinstance(stored, dict) else text
    if not isinstance(source, str) or not _is_jinja(source):
        raise SpecraceError(f"{given} holds no Jinja template; give one, or JSON with one as its chat_template")
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
