"""From a model's name to something that runs on our kernels.

It takes two steps, so that whatever can be refused is refused before gigabytes are downloaded.
"""

import logging
import os

from specrace import _native
from specrace._native import Format
from specrace.backends.native.architecture import read_architecture
from specrace.backends.native.backend import NativeBackend
from specrace.backends.native.weights import Formats, Loader, stored_format
from specrace.checkpoints import Checkpoint
from specrace.errors import SpecraceError
from specrace.isa import chosen_isa
from specrace.machine import usable_memory_bytes
from specrace.models import Model, Progress, eos_token_ids
from specrace.text import Tokenizer

_log = logging.getLogger("specrace")
_WORKING_BYTES = 200 * 2**20  # for activations and the start of a cache


class NativeSource:
    """A model that we can run, of which only the small files have been read."""

    def __init__(self, name: str | os.PathLike[str], weights: str) -> None:
        self._checkpoint = Checkpoint.open(name)
        self._weights = weights
        self.name = self._checkpoint.name
        self.config = self._checkpoint.config
        self.architecture = read_architecture(self.config, self.name)
        self.tokenizer = Tokenizer(self._checkpoint.folder, self.name)
        self._eos_token_ids = eos_token_ids(self.name, self.tokenizer, self._checkpoint.generation_config, self.config)
        is_float32 = self.config.get("dtype", self.config.get("torch_dtype")) == "float32"
        self._stored = Format.f32 if is_float32 else Format.bf16  # for its size, until the files themselves can say
        if self._checkpoint.has_weights:
            self._stored = stored_format(self._checkpoint.tensors())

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
        if self._weights != "q4":
            flag = "--draft-weights q4" if beside_bytes else "--weights q4"
            needs = f"needs {smallest / 1e9:.1f} GB"
            remedy = f"{flag} {needs}" if smallest <= room else f"even {flag} {needs}, so {remedy}"
        raise SpecraceError(
            f"{self.name} needs {self.num_bytes / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free; {remedy}"
        )

    def load(self, pool: _native.ThreadPool, progress: Progress | None = None) -> Model:
        isa = chosen_isa()
        if self._checkpoint.needs_download:
            _log.info("Downloading %s", self.name)
        tensors = self._checkpoint.tensors()
        self._stored = stored_format(tensors)
        self.check_fits()
        loader = Loader(self.name, self.architecture, tensors)
        try:
            model = loader.assemble(Formats.choose(self._weights, self._stored))
            loader.fill(isa, pool.size, lambda share: progress(self.name, share) if progress else None)
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {self.name}; try --weights q4") from None
        backend = NativeBackend(self.architecture, model, isa, pool, self.num_bytes)
        return Model(self.name, backend, self.tokenizer, self._checkpoint.generation_config, self._eos_token_ids)

    def _num_bytes_as(self, weights: str) -> int:
        return Formats.choose(weights, self._stored).num_bytes(self.architecture)
