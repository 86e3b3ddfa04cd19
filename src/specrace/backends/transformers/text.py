"""Our tokenizer from one of transformers', which knows the quirks of every family."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from transformers import AutoTokenizer

from specrace.errors import SpecraceError, first_line
from specrace.text import Tokenizer
from specrace.text.vocabulary import Vocabulary


def any_tokenizer(given: Any) -> Tokenizer:
    """From a hub id, a folder, or one that is loaded."""
    if isinstance(given, str | os.PathLike):
        return auto_tokenizer(os.fspath(given), os.fspath(given))
    return _converted(given, given.name_or_path or type(given).__name__)


def _converted(tokenizer: Any, name: str) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return Tokenizer(Path(folder), name)


def auto_tokenizer(source: str | Path, name: str) -> Tokenizer:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # each family fails in its own way
        raise SpecraceError(f"cannot load the tokenizer of {name} ({first_line(error)}); pass --tokenizer") from None
    if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):  # what it makes up when there are no files
        raise SpecraceError(f"{name} has no tokenizer; pass --tokenizer")
    return _converted(tokenizer, name)


class NoTokenizer(Tokenizer):
    """For a loaded model that came without one. It works on token ids, and all its text is empty."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.vocabulary = Vocabulary(tokenizers.Tokenizer(tokenizers.models.BPE()))
        self.has_chat_template = False
        self.eos_token_id = None

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> NoReturn:
        self._encode("", add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> NoReturn:
        raise SpecraceError(f"{self.name} came without a tokenizer; pass tokenizer=, or use token ids")
