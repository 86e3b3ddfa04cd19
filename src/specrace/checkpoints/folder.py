"""Finds the folder for the name of a model or a tokenizer: a local one, or a hub snapshot in the cache."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrace.checkpoints import layout
from specrace.checkpoints.gguf.choices import how_to_choose
from specrace.checkpoints.snapshot import Snapshot
from specrace.errors import SpecraceError

_WHAT_TO_GIVE = "give a folder with config.json and safetensors weights, or a hub id such as owner/model"
_PICKLES = "which can run code and are never loaded; convert them to safetensors"


@dataclass(frozen=True)
class ModelFolder:
    """A folder with a model, an adapter or both. Making one refuses files in a format that cannot be loaded.

    The small files are on disk. If there is a `snapshot`, the other `files` may still have to be downloaded from it.
    """

    name: str
    path: Path
    files: Collection[str]
    snapshot: Snapshot | None = None

    def __post_init__(self) -> None:
        if self.has_adapter:
            self._check_adapter_format()
        if self.has_model_weights or not self.has_adapter:
            self._check_model_format()

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "ModelFolder":
        """Open a folder or, if there is none of that name, a hub id. A path object always means a folder."""
        text = os.fspath(name)
        if not text.strip():
            raise SpecraceError(f"the model's name is empty; {_WHAT_TO_GIVE}")
        path = layout.expanded(text)
        try:
            if path.is_dir():
                return cls(text, path.absolute(), layout.list_folder(path))
            if path.exists():
                raise SpecraceError(f"{text} is a file, not a folder; {_WHAT_TO_GIVE}")
            if isinstance(name, str) and layout.is_hub_id(text):
                return _open_hub_id(cls, text)
        except OSError as error:
            raise layout.unreadable(error.filename or text, error) from None
        raise SpecraceError(f"there is no folder {text}; {_WHAT_TO_GIVE}")

    @property
    def has_model_weights(self) -> bool:
        return layout.WEIGHTS in self.files or layout.INDEX in self.files

    @property
    def has_adapter(self) -> bool:
        return any(file in self.files for file in layout.ADAPTER_FILES)

    def settings(self, file: str) -> dict[str, Any]:
        """Return the file's JSON object, which is empty if there is no such file."""
        return layout.read_json_object(self.path / file) if file in self.files else {}

    def absent(self, files: Iterable[str]) -> list[str]:
        """Return those of `files` that are not on disk. Unlike `Path.is_file`, the test used here never raises."""
        return [file for file in files if not os.path.isfile(self.path / file)]  # noqa: PTH113

    def download(self, files: Iterable[str]) -> None:
        """Fetch those of `files` that are still on the hub."""
        if self.snapshot is not None and (absent := self.absent(files)):
            from specrace.checkpoints import hub

            hub.fetch(self.snapshot, absent)

    def _check_model_format(self) -> None:
        """Refuse a model whose weights are all in another format, or that has no config."""
        # training_args.bin holds no weights, and a Mistral-style consolidated.safetensors is no pickle.
        if not layout.has_safetensors(self.files):
            if any(file.lower().endswith(".gguf") for file in self.files):
                raise SpecraceError(f"{self.name} has only GGUF weights; {how_to_choose(self.name, self.files)}")
            if any(file.endswith(layout.PICKLE_SUFFIXES) and file != "training_args.bin" for file in self.files):
                raise SpecraceError(f"{self.name} has only pickle weights (.bin, .pt), {_PICKLES}")
        if layout.CONFIG not in self.files:
            raise SpecraceError(f"{self.name} has no {layout.CONFIG}; give a model in the layout of transformers")
        if self.snapshot is not None and not self.has_model_weights:
            raise layout.no_weights(self.name)

    def _check_adapter_format(self) -> None:
        if layout.ADAPTER_WEIGHTS not in self.files and layout.ADAPTER_PICKLE in self.files:
            raise SpecraceError(f"{self.name} has its adapter only as pickle weights (adapter_model.bin), {_PICKLES}")
        needed = [layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS]
        for present, missing in (needed, needed[::-1]):
            if missing not in self.files:
                raise SpecraceError(
                    f"{self.name} has {present} but no {missing}; add that, or remove {present} if the model's "
                    "weights include the adapter already"
                )


def tokenizer_folder(name: str | os.PathLike[str]) -> Path:
    """Return a folder or, if there is none of that name, a hub id's small files, downloaded if need be.

    Unlike a model, a tokenizer needs neither a config nor weights beside it.
    """
    text = os.fspath(name)
    try:
        if text.strip() and (path := layout.expanded(text)).is_dir():
            return path.absolute()
        if isinstance(name, str) and layout.is_hub_id(text):
            return _hub_tokenizer_folder(text)
    except OSError as error:
        raise layout.unreadable(error.filename or text, error) from None
    raise SpecraceError(f"the tokenizer {text!r} is not a folder; give a folder with tokenizer.json, or a hub id")


def _open_hub_id(kind: type[ModelFolder], repo_id: str) -> ModelFolder:
    cached = Snapshot.last_fetched(repo_id)
    if cached is None or not cached.is_complete():
        from specrace.checkpoints import hub

        try:
            snapshot, files = hub.list_files(repo_id)
            folder = kind(repo_id, snapshot.folder, files, snapshot)  # This refuses a wrong format.
            hub.fetch_small_files(snapshot, files)
            return folder
        except SpecraceError:  # The model may never have had the files that we came for, and only the hub could say.
            if cached is None or not cached.is_usable():
                raise
    return kind(repo_id, cached.folder, layout.list_folder(cached.folder))


def _hub_tokenizer_folder(repo_id: str) -> Path:
    cached = Snapshot.last_fetched(repo_id)
    if cached is None or not cached.has_tokenizer():
        from specrace.checkpoints import hub

        try:
            snapshot, files = hub.list_files(repo_id)
            hub.fetch_small_files(snapshot, files)
            return snapshot.folder
        except SpecraceError:  # transformers caches only the files that it needs, and the hub may be out of reach.
            if cached is None or not any((cached.folder / file).is_file() for file in layout.TOKENIZER_FILES):
                raise
    return cached.folder
