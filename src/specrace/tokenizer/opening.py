"""A tokenizer by name, apart from any weights."""

import os

from specrace.checkpoints import is_gguf, tokenizer_folder
from specrace.tokenizer.tokenizer import Tokenizer


def open_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer and chat template of a folder, a hub id or a GGUF file."""
    if not is_gguf(name):
        return Tokenizer(tokenizer_folder(name), os.fspath(name))

    from specrace.checkpoints.gguf.file_names import find_files
    from specrace.checkpoints.gguf.header import read_header

    return Tokenizer(read_header(find_files(name)[0]).metadata, os.fspath(name))
