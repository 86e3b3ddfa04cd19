"""Chooses the back end for a model, and returns its loader.

A loader has read only the model's small files, so that whatever can be refused is refused before gigabytes are
downloaded. torch takes seconds to import, so it is imported only if it is needed or there is a GPU.
"""

import contextlib
import importlib.util
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from specrace.backends.foreign_formats import refuse_foreign_format
from specrace.backends.load_config import LoadConfig
from specrace.backends.model import is_loaded
from specrace.backends.native.native_loader import NativeLoader
from specrace.checkpoints import Checkpoint, is_gguf, with_default_gguf
from specrace.errors import SpecraceError
from specrace.models.families import UnsupportedModelError, read_spec
from specrace.utils.checks import invalid_value
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.backends.transformers.torch_loader import LoadedModelLoader, NamedModelLoader

ModelLoader: TypeAlias = "NativeLoader | NamedModelLoader | LoadedModelLoader"
_Name: TypeAlias = str | os.PathLike[str]
_log = logging.getLogger("specrace")
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # These are NVIDIA's, AMD's and WSL's.


def open_loader(model: object, load_config: LoadConfig, tokenizer: object = None) -> ModelLoader:
    """Return a loader for a model's name or a loaded model. A `tokenizer` replaces the model's own."""
    if not isinstance(tokenizer, str | os.PathLike | None) and not hasattr(tokenizer, "save_pretrained"):
        raise invalid_value("tokenizer", tokenizer, "a hub id, a folder or a transformers tokenizer")
    if isinstance(model, str | os.PathLike):
        if (chosen := with_default_gguf(model)) != model:
            _log.info("%s has only GGUF weights, so using %s; to choose, end the name like :Q8_0", model, chosen)
            model = chosen
        checkpoint = None if is_gguf(model) else Checkpoint.open(model)
        if checkpoint is not None and checkpoint.adapter is None:  # No package helps an adapter on a quantised base.
            refuse_foreign_format(checkpoint.name, checkpoint.config, load_config.backend)
        need = _need_for_transformers(checkpoint, load_config, tokenizer)
        if need is None:
            assert isinstance(tokenizer, str | os.PathLike | None)
            return _native_loader(model, checkpoint, load_config, tokenizer)
        if checkpoint is None:
            raise SpecraceError(f"GGUF files run only on the native back end, but {need}; use a safetensors model")
    elif is_loaded(model):
        need = "a loaded model needs transformers"
    else:
        raise invalid_value("model", model, "a hub id, a folder, a GGUF file or a transformers model")
    if load_config.backend == "native":
        raise SpecraceError(f"backend native was asked for, but {need}; use backend auto")
    require_extra(f"{need}, which", "torch", "torch")
    require_extra(f"{need}, which", "transformers", "torch")

    from specrace.backends.transformers import torch_loader, torch_tokenizer

    own = None if tokenizer is None else torch_tokenizer.any_tokenizer(tokenizer)
    if isinstance(model, str | os.PathLike):
        return torch_loader.NamedModelLoader(model, load_config, own)
    return torch_loader.LoadedModelLoader(model, load_config, own)


def _native_loader(
    model: _Name, checkpoint: Checkpoint | None, load_config: LoadConfig, tokenizer: _Name | None
) -> ModelLoader:
    """Files that only transformers can read, such as a tokenizer in an older form, are left to it if it may run."""

    def fall_back(error: SpecraceError) -> ModelLoader:
        is_optional = load_config.backend == "auto" and not load_config.insists_on_weights
        if checkpoint is not None and is_optional:
            with contextlib.suppress(SpecraceError):
                loader = open_loader(model, replace(load_config, backend="transformers"), tokenizer)
                _log.warning("Using the slower transformers back end: %s", error)
                return loader
        raise error

    try:
        loader = NativeLoader(
            model, load_config.weights, tokenizer, load_config.max_model_len, load_config.weights_flag
        )
    except SpecraceError as error:
        return fall_back(error)
    loader.fall_back = fall_back
    return loader


def downloaded(loader: NativeLoader) -> ModelLoader:
    """Fetch the weights, and return the loader that can read their tensors."""
    loader.download()
    try:
        loader.check_tensors()
    except SpecraceError as error:
        if loader.fall_back is None:
            raise
        return loader.fall_back(error)
    return loader


def _need_for_transformers(checkpoint: Checkpoint | None, load_config: LoadConfig, tokenizer: object) -> str | None:
    """Return why the native back end will not do, if it will not. A GGUF model has no `checkpoint`."""
    if load_config.backend == "transformers":
        return "backend transformers was asked for"
    if option := load_config.torch_option:
        return f"{option} needs the transformers back end"
    if not isinstance(tokenizer, str | os.PathLike | None):
        return "a loaded tokenizer needs the transformers back end"
    if load_config.backend == "native" or checkpoint is None:
        return None
    try:
        read_spec(checkpoint.config, checkpoint.name)
    except UnsupportedModelError as error:
        return f"{error.reason}, so it needs the transformers back end"
    return (
        "there is a GPU" if load_config.device is None and not load_config.insists_on_weights and _has_cuda() else None
    )


def _has_cuda() -> bool:
    if not any(Path(file).exists() for file in _GPU_DRIVER_FILES):
        return False
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        _log.info('Running on the CPU; for a GPU, add the torch extra with pip install ".[torch]" in the clone')
        return False
    import torch

    return torch.cuda.is_available()
