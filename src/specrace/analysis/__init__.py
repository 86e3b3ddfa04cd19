"""Measurements of the engine, for the commands bench, analyze and audit. Nothing here prints."""

from pathlib import Path
from typing import NamedTuple

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


class NamedPrompt(NamedTuple):
    id: int | str  # A prompt without an id gets its number in the file.
    category: str
    text: str
    prediction: str | None = None
    later_turns: tuple[str, ...] = ()  # The user says each of these after a reply. Only `bench` uses them.
