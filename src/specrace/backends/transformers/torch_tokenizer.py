"""Tokenizers for the transformers back end.

A tokenizer.json is read as on the native back end, because transformers replaces some of its steps. Only a tokenizer
that has no such file, or that the caller has loaded, goes through transformers.
"""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from transformers import AutoTokenizer

from specrace.checkpoints import is_gguf, layout, tokenizer_folder
from specrace.checkpoints.resolve import may_download
from specrace.errors import SpecraceError, first_line
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.tokenizer.vocabulary import Vocabulary
from specrace.utils.temporary_files import temporary_folder


def any_tokenizer(given: Any) -> Tokenizer:
    """Return the tokenizer of a hub id, a folder or a GGUF file, or convert a tokenizer that is loaded."""
    if not isinstance(given, str | os.PathLike):
        return _converted(given, given.name_or_path or type(given).__name__)
    if is_gguf(given):
        return open_tokenizer(given)
    return folder_tokenizer(tokenizer_folder(given), os.fspath(given), os.fspath(given))


def folder_tokenizer(folder: Path, source: str, name: str, adapter_folder: Path | None = None) -> Tokenizer:
    """Return the tokenizer in a folder. `source` is the path or hub id that led there, and `name` is for messages."""
    if any(place is not None and (place / "tokenizer.json").exists() for place in (folder, adapter_folder)):
        return Tokenizer(folder, name, adapter_folder=adapter_folder)
    return _converted(_from_older_files(source, name), name, adapter_folder)


def _converted(tokenizer: Any, name: str, adapter_folder: Path | None = None) -> Tokenizer:
    with temporary_folder() as folder:
        tokenizer.save_pretrained(folder)
        return Tokenizer(folder, name, adapter_folder=adapter_folder)


def _from_older_files(source: str, name: str) -> Any:
    """Load a tokenizer from files such as vocab.json or tokenizer.model, in a folder or on the hub."""
    folder, is_offline = layout.expanded(source), not may_download.get()
    try:
        with _without_byte_order_marks(folder) if folder.is_dir() else contextlib.nullcontext(source) as place:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False, local_files_only=is_offline)
    except Exception as error:  # Each family fails in its own way.
        raise SpecraceError(f"cannot load the tokenizer of {name} ({first_line(error)}); pass --tokenizer") from None
    if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):  # Without files, transformers makes this up.
        raise SpecraceError(f"{name} has no tokenizer; pass --tokenizer")
    return tokenizer


@contextlib.contextmanager
def _without_byte_order_marks(source: Path) -> Iterator[Path]:
    """Yield a folder with clean copies of the text files, and links to all else. transformers fails on such a mark."""
    with temporary_folder() as folder:
        for path in source.absolute().iterdir():
            if path.suffix in (".json", ".txt", ".jinja") and path.is_file():
                (folder / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                (folder / path.name).symlink_to(path)
        yield folder


class NoTokenizer(Tokenizer):
    """Stands in when a loaded model comes without a tokenizer. Only token ids work then, and all text is empty."""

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
