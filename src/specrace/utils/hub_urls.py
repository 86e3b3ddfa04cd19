"""Model names as people copy them from a browser, or from Ollama's `hf.co/owner/model:Q4_K_M`."""

import os
import re
from typing import Any
from urllib.parse import unquote

from specrace.errors import SpecraceError

_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)/(?P<repo>[^/:?#]+(?:/(?!(?:tree|blob|resolve)/)[^/:?#]+)?)"
    r"(?::(?P<choice>[^?#]+)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?)?/?(?:[?#].*)?",
    re.IGNORECASE,
)
_SHOWN_FILE = re.compile(r"[?&]show_file_info=([^&#]+)")  # A model's page has this while it shows a GGUF file.


def without_hub_url(name: str) -> str:
    """Return the hub id that a URL stands for, with any GGUF file after a colon. Return any other name as it is."""
    match = _URL.fullmatch(name.strip())
    if match is None or match["revision"] not in (None, "main"):
        return name
    shown = _SHOWN_FILE.search(name)
    file = unquote(shown[1] if shown else match["file"] or "").strip("/")
    if file.lower().endswith(".gguf"):
        return f"{match['repo']}:{file}"
    if file and ("/" in file or "." not in file):  # It lies in a subfolder, or is one.
        return name
    return match["repo"] if match["choice"] in (None, "latest") else f"{match['repo']}:{match['choice']}"


def model_name(given: Any) -> Any:
    """Like `without_hub_url`, but a path that exists stays a path, and a URL that names no model is refused."""
    if not isinstance(given, str) or os.path.exists(given):  # noqa: PTH110
        return given
    name = without_hub_url(given)
    if re.match(r"https?://", name, re.IGNORECASE) or _URL.fullmatch(name):
        raise SpecraceError(
            f"{given} is not the URL of a model, or of a GGUF file, on the main branch at huggingface.co; "
            "give one of those, or download the files and give their path"
        )
    return name
