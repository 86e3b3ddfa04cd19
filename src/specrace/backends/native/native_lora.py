"""Merges an adapter into a checkpoint's tensors as they are read.

A merged tensor keeps its base's dtype. So the model takes no more memory than its base, and `--weights q8` or `q4`
quantises it as it would a merged copy on disk.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.backends.native.formats import EMBEDDING, HEAD
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.adapter import Adapter
from specrace.checkpoints.lora import Lora
from specrace.checkpoints.tensors import NUMPY_DTYPES, from_floats, to_floats

_VOCABULARY_MATRICES = f"{EMBEDDING}.weight", f"{HEAD}.weight"


@dataclass(frozen=True)
class _MergedTensor(StoredTensor):
    source: StoredTensor  # of the base model, or its replacement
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


def new_vocab_size(adapter: Adapter) -> int | None:
    """An adapter that was trained with added tokens brings a resized embedding."""
    change = adapter.changes(_VOCABULARY_MATRICES).get(_VOCABULARY_MATRICES[0])
    shape = () if change is None or change.replacement is None else change.replacement.shape
    return shape[0] if shape else None


def merged_tensors(adapter: Adapter, base: Mapping[str, StoredTensor], *, tied: bool) -> dict[str, StoredTensor]:
    tensors, vocab_size = dict(base), new_vocab_size(adapter)
    changes = adapter.changes(_VOCABULARY_MATRICES if tied else ())
    embedding, head = _VOCABULARY_MATRICES
    if tied and embedding in base and (embedding in changes or head in changes):
        tensors.setdefault(head, base[embedding])  # the loader ties them again if they come out equal
    for name, change in changes.items():
        tensor = tensors.get(name)
        shape = None if tensor is None else tensor.shape
        if shape and vocab_size and name in _VOCABULARY_MATRICES and change.replacement is not None:
            shape = (vocab_size, *shape[1:])
        adapter.check_fits(name, change, shape)
        assert tensor is not None
        if tensor.dtype in NUMPY_DTYPES:  # the loader refuses any other
            source = change.replacement or tensor
            tensors[name] = _MergedTensor(**vars(replace(source, dtype=tensor.dtype)), source=source, lora=change.lora)
    return tensors
