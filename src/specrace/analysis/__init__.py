"""Measurements of the engine. Nothing here prints."""

from pathlib import Path
from typing import NamedTuple

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


class NamedPrompt(NamedTuple):
    id: int | str  # its number in the file, if it has none
    category: str
    text: str
    prediction: str | None = None
