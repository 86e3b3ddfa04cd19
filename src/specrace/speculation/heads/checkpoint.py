"""The files of a draft head, in a folder or on the hub. Unlike a model, a head may have its weights as a pickle."""

import os
from pathlib import Path
from typing import Any

from specrace.checkpoints import file_identity, layout
from specrace.checkpoints.checkpoint import BaseCheckpoint
from specrace.checkpoints.resolve import is_gguf, model_folder, with_default_gguf
from specrace.checkpoints.tensors import StoredTensor, list_tensors, refuse_lfs_pointer
from specrace.errors import SpecraceError, first_line
from specrace.utils.extras import require_extra
from specrace.utils.temporary_files import replace_file

_WEIGHT_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", layout.WEIGHTS, "pytorch_model.bin")
_VERSION = "1"  # The version of the converted copies.


class HeadCheckpoint(BaseCheckpoint):
    """Opening reads only the small files, and takes any folder, since only its config says whether it holds a head."""

    def __init__(self, folder: layout.Folder) -> None:
        self._folder = folder
        self.name = self._folder.name
        self.config: dict[str, Any] = self._folder.settings(layout.CONFIG)
        self.has_tokenizer = any(file.startswith(("tokenizer", "vocab")) for file in self._folder.files)

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "HeadCheckpoint | None":
        """Return None for a GGUF model."""
        return None if is_gguf(with_default_gguf(name, _WEIGHT_FILES)) else cls(model_folder(name, _WEIGHT_FILES))

    def files(self) -> list[Path]:
        """Return the config and the weights as they are stored, without downloading anything."""
        folder = self._folder
        return [folder.path / file for file in (layout.CONFIG, *_weight_files(folder))]

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors by name, downloading and converting them if need be."""
        folder = self._folder
        if not (files := _weight_files(folder)):
            raise SpecraceError(f"{self.name} has no weights; it needs one of {', '.join(_WEIGHT_FILES)}")
        folder.download(files)
        paths = [folder.path / file for file in files]
        paths = [_converted(path) if path.suffix in layout.PICKLE_SUFFIXES else path for path in paths]
        return {name: tensor for path in paths for name, tensor in list_tensors(path).items()}


def _weight_files(folder: layout.Folder) -> list[str]:
    return folder.shards() or [file for file in _WEIGHT_FILES if file in folder.files][:1]


def _converted(pickle: Path) -> Path:
    """Return a safetensors copy in the hub's cache of assets, which is made once for each state of the file."""
    from huggingface_hub import cached_assets_path, constants

    try:
        folder = cached_assets_path("specrace", "heads", _VERSION, assets_dir=constants.HF_ASSETS_CACHE)
        copy = folder / f"{file_identity([pickle])}.safetensors"
        if not copy.exists():
            os.close(replace_file(copy, [_as_safetensors(pickle)]))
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
        return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    except Exception as error:  # A damaged pickle can fail in any way.
        cause = "it has objects other than tensors" if "weights_only" in str(error) else first_line(error)
        raise SpecraceError(f"{pickle} is damaged or unsafe to load ({cause}); use another copy") from None
