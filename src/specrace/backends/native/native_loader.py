"""Loads a model for the native back end.

It takes two steps, so that whatever can be refused is refused before gigabytes are downloaded.
"""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from specrace import _native
from specrace._native import Format
from specrace.backends.model import Model, Progress, eos_token_ids, named_eos_token_ids
from specrace.backends.native.formats import choose_formats, count_bytes, stored_formats
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_lora import merged_tensors, new_vocab_size
from specrace.backends.native.weights import WeightLoader
from specrace.checkpoints import Checkpoint, StoredTensor, is_gguf
from specrace.errors import SpecraceError
from specrace.models.families import gguf_layouts, read_spec
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.utils.isa import chosen_isa
from specrace.utils.machine import usable_memory_bytes

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

_log = logging.getLogger("specrace")
_WORKING_BYTES = 200 * 2**20  # This is set aside for activations and the start of a cache.


class NativeLoader:
    """The constructor reads only a model's settings and tokenizer, and `load` reads its weights.

    `tokenizer` names a folder or hub id whose tokenizer and chat template replace the model's own.
    """

    def __init__(
        self, name: str | os.PathLike[str], weights: str, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        replacement = None if tokenizer is None else open_tokenizer(tokenizer)
        checkpoint = self._checkpoint = _open_checkpoint(name)
        self._weights = weights
        self.name = checkpoint.name
        self.config = checkpoint.config
        self.spec = read_spec(self.config, self.name, checkpoint.config_name)
        if checkpoint.adapter is not None and (vocab_size := new_vocab_size(checkpoint.adapter, self.spec)):
            self.spec = self.spec._replace(vocab_size=vocab_size)
        self.tokenizer = replacement or _own_tokenizer(checkpoint)
        self._eos_token_ids = eos_token_ids(self.name, self.tokenizer, checkpoint.generation_config, self.config)
        if replacement is not None:
            replacement.check_fits(self.spec.vocab_size, self.name)
            self._eos_token_ids |= eos_token_ids(self.name, replacement)  # Its template ends turns with that token.
        if not isinstance(checkpoint, Checkpoint):  # The header of a GGUF file describes every tensor.
            self._stored = stored_formats(self.spec, checkpoint.tensors())
            checkpoint.check_types()
        elif checkpoint.has_weights:
            self._stored = stored_formats(self.spec, checkpoint.tensors())
        else:  # Until the weights are downloaded, their size is estimated from the config.
            is_float32 = self.config.get("dtype", self.config.get("torch_dtype")) == "float32"
            self._stored = dict.fromkeys(self.spec.matrix_sizes(), Format.f32 if is_float32 else Format.bf16)

    @property
    def num_weights(self) -> int:
        return sum(self.spec.matrix_sizes().values())

    @property
    def num_bytes(self) -> int:
        return self._num_bytes_as(self._weights)

    def check_fits(self, beside_bytes: int = 0) -> None:
        """Raise SpecraceError unless there is memory for this model, beside another model of `beside_bytes`."""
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
            checkpoint.download()
        tensors: Mapping[str, StoredTensor] = checkpoint.tensors()
        self._stored = stored_formats(self.spec, tensors)
        if checkpoint.adapter is not None:
            tensors = merged_tensors(checkpoint.adapter, tensors, self.spec)
        self.check_fits()
        formats = choose_formats(self.spec, self._stored, self._weights)
        loader = WeightLoader(checkpoint, self.spec, tensors, formats)
        try:
            model = loader.assemble()
            loader.fill(isa, pool.size, lambda share: progress(self.name, share) if progress else None)
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {self.name}; try --weights q4") from None
        backend = NativeBackend(self.spec, model, isa, pool, self.num_bytes)
        return Model(
            self.name,
            backend,
            self.tokenizer,
            checkpoint.generation_config,
            self._eos_token_ids,
            other_eos_token_ids=named_eos_token_ids(checkpoint.all_configs),
        )

    def _num_bytes_as(self, weights: str) -> int:
        return count_bytes(self.spec, choose_formats(self.spec, self._stored, weights))


def _own_tokenizer(checkpoint: "Checkpoint | GgufCheckpoint") -> Tokenizer:
    if isinstance(checkpoint, Checkpoint):
        return Tokenizer(checkpoint.folder, checkpoint.name, adapter_folder=checkpoint.adapter_folder)
    return Tokenizer(checkpoint.metadata, checkpoint.name)


def _open_checkpoint(name: str | os.PathLike[str]) -> "Checkpoint | GgufCheckpoint":
    if not is_gguf(name):
        return Checkpoint.open(name)

    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, gguf_layouts())
