"""Reads the chat template that a user gives in place of the model's."""

import os
import re
from pathlib import Path

from specrace.errors import SpecraceError
from specrace.tokenizer.from_json import named_templates
from specrace.utils.checks import invalid_value
from specrace.utils.user_files import read_json, read_text

_JSON_KEY = re.compile(r"""["']chat_template["']\s*:""")


def read_template(given: object) -> str:
    """Return the Jinja source. `given` is that source, its file, or a JSON file with a `chat_template`."""
    if isinstance(given, str) and _is_jinja(given):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):  # noqa: PTH110
        raise invalid_value("chat_template", given, "a Jinja template, or the path of a file that holds one")
    source = read_text(Path(given))
    if _JSON_KEY.search(source):  # Even if it is faulty JSON, it must not be taken for the template itself.
        stored = read_json(given)
        templates = named_templates(stored.get("chat_template")) if isinstance(stored, dict) else None
        source = (templates or {}).get("default", "")
    if not _is_jinja(source):
        raise SpecraceError(f"{given} holds no Jinja template; give one, or JSON with one as its chat_template")
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
