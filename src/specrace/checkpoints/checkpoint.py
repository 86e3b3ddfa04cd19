"""A model's files, opened in two steps.

Opening reads the small files only, so the caller can refuse an unsupported or oversized model before gigabytes are
downloaded. Asking for the tensors fetches the weights. A model that is already on disk never touches the network.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from specrace.checkpoints import layout
from specrace.checkpoints.gguf.names import how_to_choose
from specrace.checkpoints.snapshot import Snapshot
from specrace.checkpoints.tensors import StoredTensor, list_tensors
from specrace.errors import SpecraceError

_WHAT_TO_GIVE = "give a folder with config.json and safetensors weights, or a hub id such as owner/model"


class Checkpoint:
    """A model's settings and weights. Make one with `Checkpoint.open`."""

    config_name = layout.CONFIG

    def __init__(self, name: str, folder: Path, files: Collection[str], snapshot: Snapshot | None = None) -> None:
        """`files` names what the model has: on disk, or on the hub if a `snapshot` is there to be completed."""
        _check_format(name, files)
        self.name = name
        self.folder = folder
        self.config: dict[str, Any] = layout.read_json_object(folder / layout.CONFIG)
        self.generation_config: dict[str, Any] = {}
        if layout.GENERATION_CONFIG in files:
            self.generation_config = layout.read_json_object(folder / layout.GENERATION_CONFIG)
        self._shard_map = layout.read_shard_map(folder, files)
        self._weight_files = layout.weight_files(self._shard_map)
        self._snapshot = snapshot
        if snapshot is not None:
            self._check_nothing_lacks([file for file in self._weight_files if file not in files])

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "Checkpoint":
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
                return cls._open_hub_id(text)
        except OSError as error:
            raise layout.unreadable(error.filename or text, error) from None
        raise SpecraceError(f"there is no folder {text}; {_WHAT_TO_GIVE}")

    @classmethod
    def _open_hub_id(cls, repo_id: str) -> "Checkpoint":
        cached = Snapshot.last_fetched(repo_id)
        if cached is not None and cached.is_complete():
            return cls(repo_id, cached.folder, layout.list_folder(cached.folder))

        from specrace.checkpoints import hub

        try:
            snapshot, files = hub.list_files(repo_id)
            _check_format(repo_id, files)
            if layout.WEIGHTS not in files and layout.INDEX not in files:
                raise layout.no_weights(repo_id)
            hub.fetch_settings(snapshot, files)
        except SpecraceError:
            if cached is None or not cached.is_usable():
                raise
            # The model may never have had the files that we came for, and only the hub could say.
            return cls(repo_id, cached.folder, layout.list_folder(cached.folder))
        return cls(repo_id, snapshot.folder, files, snapshot)

    @property
    def has_weights(self) -> bool:
        """Whether every weight file is on disk already."""
        return not self._absent_weight_files()

    @property
    def needs_download(self) -> bool:
        return self._snapshot is not None and not self.has_weights

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor by name, after downloading the weights if need be. Only the files' headers are read."""
        if self._snapshot is not None and not self.has_weights:
            from specrace.checkpoints import hub

            hub.fetch(self._snapshot, self._absent_weight_files())
        self._check_nothing_lacks(self._absent_weight_files())

        shards = {file: list_tensors(self.folder / file) for file in self._weight_files}
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        for name, file in self._shard_map.items():
            if name not in shards[file]:
                raise SpecraceError(
                    f"{self.folder / file} lacks {name}, which the index puts there; download the model again"
                )
            tensors[name] = shards[file][name]  # the index decides if two shards hold one name
        return tensors

    def _absent_weight_files(self) -> list[str]:
        # Unlike Path.is_file, this never raises.
        return [file for file in self._weight_files if not os.path.isfile(self.folder / file)]  # noqa: PTH113

    def _check_nothing_lacks(self, lacking: list[str]) -> None:
        if lacking and self._shard_map:
            raise SpecraceError(f"{self.name} lacks {lacking[0]}, a shard that its index names; get a complete copy")
        if lacking:
            raise layout.no_weights(self.name)


def _check_format(name: str, files: Collection[str]) -> None:
    """Refuse a model whose weights are all in another format, or that has no config."""
    # training_args.bin holds no weights, and a Mistral-style consolidated.safetensors is no pickle.
    if not any(file == layout.INDEX or file.endswith(".safetensors") for file in files):
        if any(file.lower().endswith(".gguf") for file in files):
            raise SpecraceError(f"{name} has only GGUF weights; {how_to_choose(name, files)}")
        if any(file.endswith(layout.PICKLE_SUFFIXES) and file != "training_args.bin" for file in files):
            raise SpecraceError(
                f"{name} has only pickle weights (.bin, .pt), which can run code and are never loaded; "
                "convert them to safetensors"
            )
    if layout.CONFIG not in files:
        raise SpecraceError(f"{name} has no {layout.CONFIG}; give a model in the Hugging Face transformers layout")
