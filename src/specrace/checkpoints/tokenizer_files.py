"""Where a tokenizer's files lie. Unlike a model, it needs neither a config nor weights beside it."""

import os
from pathlib import Path

from specrace.checkpoints import layout
from specrace.checkpoints.snapshot import Snapshot
from specrace.errors import SpecraceError


def tokenizer_folder(name: str | os.PathLike[str]) -> Path:
    """A folder or, if there is none of that name, a hub id's small files, downloaded if need be."""
    text = os.fspath(name)
    try:
        if text.strip() and (path := layout.expanded(text)).is_dir():
            return path.absolute()
        if isinstance(name, str) and layout.is_hub_id(text):
            return _hub_folder(text)
    except OSError as error:
        raise layout.unreadable(error.filename or text, error) from None
    raise SpecraceError(f"the tokenizer {text!r} is not a folder; give a folder with tokenizer.json, or a hub id")


def _hub_folder(repo_id: str) -> Path:
    cached = Snapshot.last_fetched(repo_id)
    if cached is not None and cached.has_tokenizer():
        return cached.folder

    from specrace.checkpoints import hub

    try:
        snapshot, files = hub.list_files(repo_id)
        hub.fetch_settings(snapshot, files)
    except SpecraceError:
        # transformers caches only the files that it needs, and the hub may be out of reach.
        if cached is None or not any((cached.folder / file).is_file() for file in layout.TOKENIZER_FILES):
            raise
        return cached.folder
    return snapshot.folder
