"""Measurements of the engine. Nothing here prints."""

from pathlib import Path

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
