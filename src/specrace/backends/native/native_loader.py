"""Loads a model for the native back end.

It takes two steps, so that whatever can be refused is refused before gigabytes are downloaded.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from specrace import _native
from specrace.backends.model import Model, Progress, eos_token_ids, named_eos_token_ids
from specrace.backends.native.assembly import assemble
from specrace.backends.native.cache_names import file_versions, model_identity
from specrace.backends.native.formats import Formats, choose_formats, estimated_formats, matrix_bytes, stored_formats
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_kit import Runtime
from specrace.backends.native.native_lora import merged_tensors, new_vocab_size
from specrace.backends.native.tensor_map import map_tensors, text_model_names
from specrace.backends.native.weights import WORKING_BYTES, WeightLoader
from specrace.checkpoints import Checkpoint, is_gguf
from specrace.checkpoints.resolve import largest_within
from specrace.errors import SpecraceError
from specrace.models.families import gguf_layouts, read_spec, text_config
from specrace.models.shapes import TensorMap, matrix_sizes, share_read
from specrace.tokenizer import Tokenizer, open_tokenizer
from specrace.utils.isa import chosen_isa, compresses_bf16
from specrace.utils.machine import usable_memory_bytes

if TYPE_CHECKING:
    from specrace.backends.loader import ModelLoader
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

_log = logging.getLogger("specrace")
_MEMORY_PER_FILE_BYTE = 1.2  # No type of GGUF file takes more than this in our layout.


class NativeLoader:
    """The constructor reads only a model's settings and tokenizer, and `load` reads its weights.

    `tokenizer` names a folder or hub id whose tokenizer and chat template replace the model's own.
    """

    fall_back: "Callable[[SpecraceError], ModelLoader] | None" = None  # It finds another loader, or raises the error.

    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: str,
        tokenizer: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        weights_flag: str = "--weights",
    ) -> None:
        replacement = None if tokenizer is None else open_tokenizer(tokenizer)
        checkpoint = self.checkpoint = _open_checkpoint(name)
        self._weights, self._weights_flag = weights, weights_flag
        self._file_versions = file_versions(checkpoint.files())
        self.name = checkpoint.name
        self.config = text_config(checkpoint.config)
        self.spec = read_spec(checkpoint.config, self.name, checkpoint.config_name, max_model_len)
        if checkpoint.adapter is not None and (vocab_size := new_vocab_size(checkpoint.adapter, self.spec)):
            self.spec = self.spec._replace(vocab_size=vocab_size)
        self.tokenizer = replacement or _own_tokenizer(checkpoint)
        configs = checkpoint.generation_config, checkpoint.config, self.config
        self._eos_token_ids = eos_token_ids(self.name, self.tokenizer, *configs)
        if replacement is not None:
            replacement.check_fits(self.spec.vocab_size, self.name)
            self._eos_token_ids |= eos_token_ids(self.name, replacement)  # Its template ends turns with that token.
        if not isinstance(checkpoint, Checkpoint) or checkpoint.has_weights:  # A GGUF header describes every tensor.
            self.check_tensors()
        else:
            self._stored = estimated_formats(self.spec, self.config)

    @property
    def num_weights(self) -> int:
        """This counts the weights that one token uses, which in a mixture of experts are only a part."""
        return round(sum(size * share_read(self.spec, place, 1) for place, size in matrix_sizes(self.spec).items()))

    @property
    def num_bytes(self) -> int:
        return self._num_bytes_as(self._weights)

    def check_fits(self, beside_bytes: int = 0) -> None:
        """Raise SpecraceError unless there is memory for this model, beside another model of `beside_bytes`."""
        usable, needed = usable_memory_bytes(), self.num_bytes
        if usable is None or needed + beside_bytes + WORKING_BYTES <= usable:
            return
        room, remedy = max(0, usable - beside_bytes - WORKING_BYTES), "free some memory, or use a smaller model"
        largest = "q8" if self._num_bytes_as("q8") <= room else "q4"
        if is_gguf(self.name) and (found := largest_within(self.name, room / _MEMORY_PER_FILE_BYTE)):
            remedy = f"the largest file that fits is {found[0]}, of {found[1] / 1e9:.1f} GB"
        elif (smaller := self._num_bytes_as(largest)) < needed:
            option = f"{self._weights_flag} {largest} needs {smaller / 1e9:.1f} GB"
            remedy = option if smaller <= room else f"even {option}, so {remedy}"
        raise SpecraceError(
            f"{self.name} needs {needed / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free; {remedy}"
        )

    def download(self) -> None:
        if self.checkpoint.needs_download:
            _log.info("Downloading %s", self.name)
            self.checkpoint.download()

    def check_tensors(self) -> None:
        """Raise SpecraceError unless the stored tensors are those that the config implies."""
        self._stored = self._found[1]

    def load(self, pool: _native.ThreadPool, progress: Progress | None = None) -> Model:
        self.download()
        versions = file_versions(self.checkpoint.files()) | self._file_versions
        self.check_tensors()
        self.check_fits()
        checkpoint, isa, tensors = self.checkpoint, chosen_isa(), self._found[0]
        formats = choose_formats(self._stored, self._weights)
        loader = WeightLoader(compresses_bf16=compresses_bf16(isa))
        try:
            model, *short_model = assemble(self.spec, tensors, formats, loader)
            loader.fill(isa, pool.size, lambda share: progress(self.name, share) if progress else None)
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {self.name}; try {self._weights_flag} q4") from None
        sizes = matrix_bytes(self.spec, formats, loader.bf16_share)
        backend = NativeBackend(self.spec, Runtime(model, isa, pool, *short_model), sizes)
        if file_versions(checkpoint.files()) == versions:  # Otherwise a file was replaced while it was being read.
            backend.identity = model_identity(versions, self.spec, formats)
        return Model(
            self.name,
            backend,
            self.tokenizer,
            checkpoint.generation_config,
            self._eos_token_ids,
            other_eos_token_ids=named_eos_token_ids(checkpoint.all_configs),
        )

    @functools.cached_property
    def _found(self) -> tuple[TensorMap, Formats]:
        """This has the model's tensors, with any adapter merged in, and the formats that they are stored in."""
        checkpoint = self.checkpoint
        stored = text_model_names(checkpoint.tensors())
        merged = stored if checkpoint.adapter is None else merged_tensors(checkpoint.adapter, stored, self.spec)
        tensors = map_tensors(checkpoint, self.spec, merged)
        return tensors, stored_formats(self.spec, tensors)

    def _num_bytes_as(self, weights: str) -> int:
        return sum(matrix_bytes(self.spec, choose_formats(self._stored, weights)).values())


def _own_tokenizer(checkpoint: "Checkpoint | GgufCheckpoint") -> Tokenizer:
    if isinstance(checkpoint, Checkpoint):
        return Tokenizer(checkpoint.folder, checkpoint.name, adapter_folder=checkpoint.adapter_folder)
    return Tokenizer(checkpoint.metadata, checkpoint.name)


def _open_checkpoint(name: str | os.PathLike[str]) -> "Checkpoint | GgufCheckpoint":
    if not is_gguf(name):
        return Checkpoint.open(name)

    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, gguf_layouts())
