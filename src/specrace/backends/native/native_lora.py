"""Merges an adapter into a checkpoint's tensors as they are read.

A merged tensor keeps its base's dtype. So the model takes no more memory than its base, and `--weights q8` or `q4`
quantises it as it would a merged copy on disk.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints import StoredTensor
from specrace.checkpoints.adapter import Adapter
from specrace.checkpoints.lora import Lora
from specrace.checkpoints.tensors import NUMPY_DTYPES, from_floats, to_floats
from specrace.models.spec import ModelSpec


@dataclass(frozen=True)
class _MergedTensor(StoredTensor):
    source: StoredTensor  # This is the base model's tensor, or the adapter's replacement for it.
    lora: Lora | None

    def row_reader(self) -> Callable[[int, int], NDArray[Any]]:
        merge_rows = None if self.lora is None else self.lora.read()

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            rows = to_floats(self.source.read_rows(start, stop))
            return from_floats(rows if merge_rows is None else merge_rows(start, rows), self.dtype)

        return read_rows

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        return self.row_reader()(start, stop)

    def read_floats(self) -> NDArray[np.float32]:
        return to_floats(self.read_rows(0, self.shape[0]))


def new_vocab_size(adapter: Adapter, spec: ModelSpec) -> int | None:
    """Return the size of the embedding that an adapter brings if it was trained with added tokens."""
    names = _vocabulary_matrices(spec)
    change = adapter.changes(names).get(names[0])
    shape = () if change is None or change.replacement is None else change.replacement.shape
    return shape[0] if shape else None


def merged_tensors(adapter: Adapter, base: Mapping[str, StoredTensor], spec: ModelSpec) -> dict[str, StoredTensor]:
    """Return the base's tensors with the adapter's changes. Nothing is merged until rows are read."""
    tensors, vocab_size = dict(base), new_vocab_size(adapter, spec)
    embedding, head = _vocabulary_matrices(spec)
    changes = adapter.changes((embedding, head) if spec.ties_embeddings else ())
    if spec.ties_embeddings and embedding in base and (embedding in changes or head in changes):
        tensors.setdefault(head, base[embedding])  # The loader ties them again if they come out equal.
    for name, change in changes.items():
        tensor = tensors.get(name)
        shape = None if tensor is None else tensor.shape
        if shape and vocab_size and name in (embedding, head) and change.replacement is not None:
            shape = (vocab_size, *shape[1:])
        adapter.check_fits(name, change, shape)
        assert tensor is not None
        if tensor.dtype in NUMPY_DTYPES:  # The loader refuses any other dtype.
            source = change.replacement or tensor
            tensors[name] = _MergedTensor(**vars(replace(source, dtype=tensor.dtype)), source=source, lora=change.lora)
    return tensors


def _vocabulary_matrices(spec: ModelSpec) -> tuple[str, str]:
    return spec.name("embedding") + ".weight", spec.name("lm_head") + ".weight"
