"""From a model's name to something that runs on our kernels.

It takes two steps, so that whatever can be refused is refused before gigabytes are downloaded.
"""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from specrace import _native
from specrace._native import Format
from specrace.backends.model import Model, Progress, eos_token_ids, named_eos_token_ids
from specrace.backends.native.formats import choose_formats, count_bytes, same_formats, stored_formats
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_lora import merged_tensors, new_vocab_size
from specrace.backends.native.weights import Loader
from specrace.checkpoints import Checkpoint, StoredTensor, is_gguf
from specrace.errors import SpecraceError
from specrace.models.spec import read_architecture
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.utils.isa import chosen_isa
from specrace.utils.machine import usable_memory_bytes

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.checkpoint import GgufCheckpoint

_log = logging.getLogger("specrace")
_WORKING_BYTES = 200 * 2**20  # for activations and the start of a cache


class NativeLoader:
    """A model that we can run, of which only the settings have been read.

    `tokenizer` names a folder or hub id whose tokenizer and chat template replace the model's own.
    """

    def __init__(
        self, name: str | os.PathLike[str], weights: str, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        replacement = None if tokenizer is None else open_tokenizer(tokenizer)  # first: a GGUF file downloads at once
        checkpoint = self._checkpoint = _open_checkpoint(name)
        self._weights = weights
        self.name = checkpoint.name
        self.config = checkpoint.config
        self.architecture = read_architecture(self.config, self.name, checkpoint.config_name)
        if checkpoint.adapter is not None and (vocab_size := new_vocab_size(checkpoint.adapter)):
            self.architecture = dataclasses.replace(self.architecture, vocab_size=vocab_size)
        self.tokenizer = replacement or _own_tokenizer(checkpoint)
        self._eos_token_ids = eos_token_ids(self.name, self.tokenizer, checkpoint.generation_config, self.config)
        if replacement is not None:
            replacement.check_fits(self.architecture.vocab_size, self.name)
            self._eos_token_ids |= eos_token_ids(self.name, replacement)  # its template ends turns with that token
        if checkpoint.has_weights:
            self._stored = stored_formats(self.architecture, checkpoint.tensors())
        else:  # for its size, until the files themselves can say
            is_float32 = self.config.get("dtype", self.config.get("torch_dtype")) == "float32"
            self._stored = same_formats(self.architecture, Format.f32 if is_float32 else Format.bf16)

    @property
    def num_weights(self) -> int:
        return self.architecture.num_layer_weights + self.architecture.num_embedding_weights

    @property
    def num_bytes(self) -> int:
        return self._num_bytes_as(self._weights)

    def check_fits(self, beside_bytes: int = 0) -> None:
        usable = usable_memory_bytes()
        if usable is None or self.num_bytes + beside_bytes + _WORKING_BYTES <= usable:
            return
        room, smallest = max(0, usable - beside_bytes - _WORKING_BYTES), self._num_bytes_as("q4")
        remedy = "free some memory, or use a smaller model"
        if smallest < self.num_bytes:
            flag = "--draft-weights q4" if beside_bytes else "--weights q4"
            needs = f"needs {smallest / 1e9:.1f} GB"
            remedy = f"{flag} {needs}" if smallest <= room else f"even {flag} {needs}, so {remedy}"
        raise SpecraceError(
            f"{self.name} needs {self.num_bytes / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free; {remedy}"
        )

    def load(self, pool: _native.ThreadPool, progress: Progress | None = None) -> Model:
        checkpoint, isa = self._checkpoint, chosen_isa()
        if checkpoint.needs_download:
            _log.info("Downloading %s", self.name)
        tensors: Mapping[str, StoredTensor] = checkpoint.tensors()
        self._stored = stored_formats(self.architecture, tensors)
        if checkpoint.adapter is not None:
            tensors = merged_tensors(checkpoint.adapter, tensors, tied=self.architecture.ties_embeddings)
        self.check_fits()
        formats = choose_formats(self.architecture, self._stored, self._weights)
        loader = Loader(
            self.name,
            checkpoint.config_name,
            self.architecture,
            tensors,
            formats,
            declares_biases=isinstance(checkpoint, Checkpoint),
        )
        try:
            model = loader.assemble()
            loader.fill(isa, pool.size, lambda share: progress(self.name, share) if progress else None)
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {self.name}; try --weights q4") from None
        backend = NativeBackend(self.architecture, model, isa, pool, self.num_bytes)
        return Model(
            self.name,
            backend,
            self.tokenizer,
            checkpoint.generation_config,
            self._eos_token_ids,
            other_eos_token_ids=named_eos_token_ids(checkpoint.all_configs),
        )

    def _num_bytes_as(self, weights: str) -> int:
        return count_bytes(self.architecture, choose_formats(self.architecture, self._stored, weights))


def _own_tokenizer(checkpoint: "Checkpoint | GgufCheckpoint") -> Tokenizer:
    if isinstance(checkpoint, Checkpoint):
        return Tokenizer(checkpoint.folder, checkpoint.name, adapter_folder=checkpoint.adapter_folder)
    return Tokenizer(checkpoint.metadata, checkpoint.name)


def _open_checkpoint(name: str | os.PathLike[str]) -> "Checkpoint | GgufCheckpoint":
    if not is_gguf(name):
        return Checkpoint.open(name)

    from specrace.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(name)
