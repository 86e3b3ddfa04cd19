"""The files of a draft head, in a folder or on the hub. Unlike a model, a head may have its weights as a pickle."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from specrace.checkpoints import layout
from specrace.checkpoints.folder import ModelFolder
from specrace.checkpoints.gguf.file_names import is_gguf, with_default_gguf
from specrace.checkpoints.snapshot import Snapshot
from specrace.checkpoints.tensors import StoredTensor, list_tensors, refuse_lfs_pointer
from specrace.errors import SpecraceError, first_line
from specrace.utils.extras import require_extra
from specrace.utils.temporary_files import replace_file

_WEIGHT_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", layout.WEIGHTS, "pytorch_model.bin")
_VERSION = "1"  # This is the version of the converted copies.


class HeadCheckpoint:
    """Opening reads only the small files, and takes any folder, since only its config says whether it holds a head."""

    config_name = layout.CONFIG
    has_interleaved_heads = False
    is_gguf: Literal[False] = False

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.name = self._folder.name
        self.config: dict[str, Any] = self._folder.settings(layout.CONFIG)
        self.has_tokenizer = any(file.startswith(("tokenizer", "vocab")) for file in self._folder.files)

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "HeadCheckpoint | None":
        """Return None for a GGUF model."""
        if folder := _cached(name):
            return cls(folder)
        return None if is_gguf(with_default_gguf(name)) else cls(_AnyFolder.open(name))

    def files(self) -> list[Path]:
        """Return the config and the weights as they are stored, without downloading anything."""
        folder = self._folder
        return [folder.path / file for file in (layout.CONFIG, *_weight_files(folder.path, folder.files))]

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors by name, downloading and converting them if need be."""
        folder = self._folder
        if not (files := _weight_files(folder.path, folder.files)):
            raise SpecraceError(f"{self.name} has no weights; it needs one of {', '.join(_WEIGHT_FILES)}")
        folder.download(files)
        paths = [folder.path / file for file in files]
        paths = [_converted(path) if path.suffix in layout.PICKLE_SUFFIXES else path for path in paths]
        return {name: tensor for path in paths for name, tensor in list_tensors(path).items()}


class _AnyFolder(ModelFolder):
    def __post_init__(self) -> None:
        """No format is refused."""


def _weight_files(folder: Path, files: Collection[str]) -> list[str]:
    shards = sorted(set(layout.read_shard_map(folder, files).values()))
    return shards or [file for file in _WEIGHT_FILES if file in files][:1]


def _cached(name: str | os.PathLike[str]) -> ModelFolder | None:
    """Return a hub repository whose config and weights are here, so that it needs no network."""
    if not isinstance(name, str) or not layout.is_hub_id(name) or Path(name).exists():
        return None
    snapshot = Snapshot.last_fetched(name)
    if snapshot is None or not (snapshot.folder / layout.CONFIG).is_file():
        return None
    folder = _AnyFolder(name, snapshot.folder, layout.list_folder(snapshot.folder))
    files = _weight_files(folder.path, folder.files)
    return folder if files and not folder.absent(files) else None


def _converted(pickle: Path) -> Path:
    """Return a safetensors copy in the hub's cache of assets, which is made once for each state of the file."""
    from huggingface_hub import cached_assets_path, constants

    try:
        status = pickle.stat()
        identity = os.fsencode(f"{pickle.resolve()} {status.st_size} {status.st_mtime_ns}")
        folder = cached_assets_path("specrace", "heads", _VERSION, assets_dir=constants.HF_ASSETS_CACHE)
        copy = folder / f"{hashlib.sha256(identity).hexdigest()}.safetensors"
        if not copy.exists():
            replace_file(copy, [_as_safetensors(pickle)])
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}"
        raise SpecraceError(f"cannot convert {pickle} ({cause}); check the file, and the room in HF_HOME") from None
    return copy


def _as_safetensors(pickle: Path) -> bytes:
    """torch's restricted loader builds only tensors and plain containers, so none of the file's code is run."""
    with pickle.open("rb") as file:
        refuse_lfs_pointer(pickle, file.read(64))
    require_extra(f"converting {pickle}", "torch", "torch")
    import safetensors.torch
    import torch

    try:
        tensors = torch.load(pickle, map_location="cpu", weights_only=True)
        return safetensors.torch.save({name: each.contiguous().clone() for name, each in tensors.items()})
    except Exception as error:  # A damaged pickle can fail in any way.
        cause = "it has objects other than tensors" if "weights_only" in str(error) else first_line(error)
        raise SpecraceError(f"{pickle} is damaged or unsafe to load ({cause}); use another copy") from None
