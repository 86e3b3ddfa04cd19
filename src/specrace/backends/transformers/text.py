"""Tokenizers for the transformers back end.

A tokenizer.json is read as on the native back end, because transformers replaces some of its steps. Only a tokenizer
that has no such file, or that the caller has loaded, goes through transformers.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from transformers import AutoTokenizer

from specrace.backends.transformers.staging import staged_tokenizer
from specrace.checkpoints import Checkpoint, is_gguf, layout, tokenizer_folder
from specrace.errors import SpecraceError, first_line
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.tokenizer.vocabulary import Vocabulary
from specrace.utils.temporary_files import temporary_folder


def any_tokenizer(given: Any) -> Tokenizer:
    """From a hub id, a folder, a GGUF file, or one that is loaded."""
    if not isinstance(given, str | os.PathLike):
        return _converted(given, given.name_or_path or type(given).__name__)
    if is_gguf(given):
        return open_tokenizer(given)
    name, folder = os.fspath(given), tokenizer_folder(given)
    return Tokenizer(folder, name) if _has_json(folder) else _converted(_from_older_files(name, name), name)


def checkpoint_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    name, adapter_folder = checkpoint.name, checkpoint.adapter_folder
    if _has_json(checkpoint.folder) or (adapter_folder is not None and _has_json(adapter_folder)):
        return Tokenizer(checkpoint.folder, name, adapter_folder=adapter_folder)
    return _converted(_from_older_files(checkpoint.base.name, name), name, adapter_folder)


def _has_json(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists()


def _converted(tokenizer: Any, name: str, adapter_folder: Path | None = None) -> Tokenizer:
    with temporary_folder() as folder:
        tokenizer.save_pretrained(folder)
        return Tokenizer(folder, name, adapter_folder=adapter_folder)


def _from_older_files(source: str, name: str) -> Any:
    """Load a tokenizer from files such as vocab.json or tokenizer.model, in a folder or on the hub."""
    folder = layout.expanded(source)
    try:
        with staged_tokenizer(folder) if folder.is_dir() else contextlib.nullcontext(source) as place:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # each family fails in its own way
        raise SpecraceError(f"cannot load the tokenizer of {name} ({first_line(error)}); pass --tokenizer") from None
    if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):  # what it makes up when there are no files
        raise SpecraceError(f"{name} has no tokenizer; pass --tokenizer")
    return tokenizer


class NoTokenizer(Tokenizer):
    """For a loaded model that came without one. It works on token ids, and all its text is empty."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.vocabulary = Vocabulary(tokenizers.Tokenizer(tokenizers.models.BPE()))
        self.has_chat_template = False
        self.eos_token_id = None
        self._end_tokens = frozenset()

    @property
    def chat_template(self) -> NoReturn:  # type: ignore[override]
        self._encode("", add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> NoReturn:
        raise SpecraceError(f"{self.name} came without a tokenizer; pass tokenizer=, or use token ids")
