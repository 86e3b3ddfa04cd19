"""The `Loader` of the native back end."""

import functools
import hashlib
import importlib.util
import json
import logging
import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING

from specrace import _native
from specrace.backends.base import Backend
from specrace.backends.loader import LoadConfig, ModelInfo, UnsuitableError
from specrace.backends.model import Model, Progress, eos_token_ids, is_loaded, named_eos_token_ids
from specrace.backends.native.assembly import Runtime, assemble
from specrace.backends.native.disk_cache import VERSION
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.spec_backend import SpecBackend
from specrace.backends.native.weights import (
    Formats,
    WeightLoader,
    choose_formats,
    estimated_formats,
    matrix_bytes,
    stored_formats,
)
from specrace.backends.resources import HOST, Device, Resources
from specrace.checkpoints import Checkpoint, file_identity
from specrace.errors import SpecraceError
from specrace.models.families import UnsupportedModelError, read_spec, text_config
from specrace.models.spec import ModelSpec, TensorMap, matrix_sizes, share_read
from specrace.models.tensor_map import map_tensors, merged_tensors, new_vocab_size, text_model_names
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.utils.extras import how_to_add
from specrace.utils.isa import chosen_isa, compresses_bf16
from specrace.utils.machine import usable_cores

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

_log = logging.getLogger("specrace")
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's.


class NativeLoader:
    """A `QuantizingLoader`."""

    backend_class: type[Backend] = NativeBackend

    def __init__(self, config: LoadConfig, checkpoint: "Checkpoint | GgufCheckpoint") -> None:
        if is_loaded(checkpoint):
            raise UnsuitableError("a loaded model needs transformers")
        if config.names_gpus:  # Under auto, the gpu back end has just said why it passes the model on.
            raise UnsuitableError(config.reason if config.backend == "auto" else f"device {config.device} is no CPU")
        if option := config.torch_option:
            raise UnsuitableError(f"{option} needs the transformers back end")
        if not isinstance(config.tokenizer, str | os.PathLike | None):
            raise UnsuitableError("a loaded tokenizer needs the transformers back end")
        self._config, self._checkpoint, name = config, checkpoint, checkpoint.name
        self._file_identity = file_identity(checkpoint.files())
        self._spec = spec = self._read_spec()
        text = text_config(checkpoint.config)
        # A fault that nothing mends is named first: a folder's damaged tensors, which transformers cannot read either,
        # and a GGUF file's tokenizer, which is the same in every quantisation.
        has_weights = isinstance(checkpoint, Checkpoint) and checkpoint.has_weights
        self._stored = self._found[1] if has_weights else estimated_formats(spec, text)
        tokenizer = _own_tokenizer(checkpoint) if config.tokenizer is None else open_tokenizer(config.tokenizer)
        if checkpoint.is_gguf:  # Its header describes every tensor.
            self._stored = self._found[1]
        self._eos_token_ids = eos_token_ids(name, tokenizer, checkpoint.generation_config, checkpoint.config, text)
        if config.tokenizer is not None:
            tokenizer.check_fits(spec.vocab_size, name)
            self._eos_token_ids |= eos_token_ids(name, tokenizer)  # The new template ends turns with that token.
        num_weights = sum(size * share_read(spec, place, 1) for place, size in matrix_sizes(spec).items())
        self.info = ModelInfo(name, text["model_type"], tokenizer, checkpoint, spec, round(num_weights))

    def memory(self) -> Mapping[Device, int]:
        return {HOST: self.num_bytes_as(self._config.weights)}

    def num_bytes_as(self, weights: str) -> int:
        return sum(matrix_bytes(self._spec, choose_formats(self._stored, weights)).values())

    def load(self, resources: Resources, progress: Progress) -> Model:
        spec, name, isa = self._spec, self.info.name, chosen_isa()
        pool = self._thread_pool(resources)
        tensors, stored = self._found
        formats = choose_formats(stored, self._config.weights)
        loader = WeightLoader(compresses_bf16=compresses_bf16(isa))
        try:
            model, *short_model = assemble(spec, tensors, formats, loader)
            loader.fill(isa, pool.size, functools.partial(progress, name))
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {name}; try {self._config.weights_flag} q4") from None
        sizes = matrix_bytes(spec, formats, loader.bf16_share)
        return self._model(NativeBackend(spec, Runtime(model, isa, pool, *short_model), sizes), formats)

    def _model(self, backend: SpecBackend, formats: Formats, device: Device = HOST, layout: object = None) -> Model:
        """`layout` is whatever else decides the bytes of a cache's pages."""
        checkpoint = self._checkpoint
        if file_identity(checkpoint.files()) == self._file_identity:  # Otherwise a file was replaced while it was read.
            backend.identity = _cache_identity(self._file_identity, self._spec, formats, layout)
        return Model(
            self.info.name,
            backend,
            self.info.tokenizer,
            checkpoint.generation_config,
            self._eos_token_ids,
            device=device,
            files=checkpoint.files(),
            file_identity=self._file_identity,
            other_eos_token_ids=named_eos_token_ids(checkpoint.all_configs),
        )

    def _thread_pool(self, resources: Resources) -> _native.ThreadPool:
        """Models with one number of threads take turns on one pool. A single thread is the caller's own."""
        size = self._config.threads or usable_cores()
        if size == 1:
            return _native.ThreadPool(1)
        try:
            return resources.shared((_SharedPool, size), lambda: _SharedPool(size))
        except RuntimeError as error:
            raise SpecraceError(f"cannot start {size} threads ({error}); ask for fewer") from None

    def _read_spec(self) -> ModelSpec:
        checkpoint, config = self._checkpoint, self._config
        has_choice = config.backend == "auto" and not checkpoint.is_gguf
        try:
            spec = read_spec(checkpoint.config, checkpoint.name, checkpoint.config_name, config.max_model_len)
        except UnsupportedModelError as error:
            if has_choice:
                raise UnsuitableError(f"{error.reason}, so it needs the transformers back end") from None
            raise
        if config.backend == "auto" and config.device is None:  # The gpu back end has found nothing to use.
            if has_choice and not config.insists_on_weights and _has_cuda():
                raise UnsuitableError("there is a GPU")
            _suggest_gpu_extra()
        if checkpoint.adapter is not None and (vocab_size := new_vocab_size(checkpoint.adapter, spec)):
            return spec._replace(vocab_size=vocab_size)
        return spec

    @functools.cached_property
    def _found(self) -> tuple[TensorMap, Formats]:
        """The model's tensors, with any adapter merged in, and the formats that they are stored in."""
        checkpoint = self._checkpoint
        stored = text_model_names(checkpoint.tensors())
        merged = stored if checkpoint.adapter is None else merged_tensors(checkpoint.adapter, stored, self._spec)
        tensors = map_tensors(checkpoint, self._spec, merged)
        return tensors, stored_formats(self._spec, tensors)


class _SharedPool(_native.ThreadPool):
    """Unlike the compiled class, a subclass allows weak references."""


def _own_tokenizer(checkpoint: "Checkpoint | GgufCheckpoint") -> Tokenizer:
    if isinstance(checkpoint, Checkpoint):
        return Tokenizer(checkpoint.folder, checkpoint.name, adapter_folder=checkpoint.adapter_folder)
    return Tokenizer(checkpoint.metadata, checkpoint.name)


def _cache_identity(files: str, spec: ModelSpec, formats: Formats, layout: object) -> str:
    """The spec has what options decide, such as RoPE's table. The compiled extension decides the layout of a page."""
    build = NativeBackend.arithmetic_version, file_identity([Path(_native.__file__)]), layout
    facts = VERSION, os.geteuid(), build, files, spec._replace(tensor_names={}), sorted(map(str, formats.items()))
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_as_json).encode()).hexdigest()[:16]


def _as_json(value: object) -> object:
    """A set's order and a function's address change from one process to the next."""
    return sorted(value) if isinstance(value, Set) else None if callable(value) else repr(value)


def _has_cuda() -> bool:
    if not _has_gpu_driver() or not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        return False
    import torch

    return torch.cuda.is_available()


def _has_gpu_driver() -> bool:
    return any(Path(file).exists() for file in _GPU_DRIVER_FILES)


@functools.cache
def _suggest_gpu_extra() -> None:
    if _has_gpu_driver() and importlib.util.find_spec("pyopencl") is None:
        _log.info("Running on the CPU; for a GPU, %s", how_to_add("gpu"))
