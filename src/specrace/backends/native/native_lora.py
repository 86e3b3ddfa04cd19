"""Merges an adapter into a checkpoint's tensors as they are read.

A merged tensor keeps its base's dtype. So the model takes no more memory than its base, and `--weights q8` or `q4`
quantises it as it would a merged copy on disk.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from specrace.checkpoints import StoredTensor
from specrace.checkpoints.adapter import Adapter
from specrace.checkpoints.lora import Lora
from specrace.checkpoints.tensors import NUMPY_DTYPES, from_floats, to_floats
from specrace.checkpoints.unused import is_harmless
from specrace.checkpoints.views import View, like
from specrace.models.spec import ModelSpec
from specrace.models.tensor_map import text_model_names


@dataclass(frozen=True)
class _MergedTensor(View):
    """Its source is the base model's tensor, or the adapter's replacement for it."""

    lora: Lora | None

    def row_reader(self) -> Callable[[int, int], NDArray[Any]]:
        merge_rows = None if self.lora is None else self.lora.read()

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            rows = to_floats(self.source.read_rows(start, stop))
            return from_floats(rows if merge_rows is None else merge_rows(start, rows), self.dtype)

        return read_rows


def new_vocab_size(adapter: Adapter, spec: ModelSpec) -> int | None:
    """Return the size of the embedding that an adapter brings if it was trained with added tokens."""
    names = _vocabulary_matrices(spec)
    change = text_model_names(adapter.changes(names)).get(names[0])
    shape = () if change is None or change.replacement is None else change.replacement.shape
    return shape[0] if shape else None


def merged_tensors(adapter: Adapter, base: Mapping[str, StoredTensor], spec: ModelSpec) -> dict[str, StoredTensor]:
    """Return the base's tensors with the adapter's changes. Nothing is merged until rows are read."""
    tensors, vocab_size = dict(base), new_vocab_size(adapter, spec)
    embedding, head = _vocabulary_matrices(spec)
    changes = text_model_names(adapter.changes((embedding, head) if spec.ties_embeddings else ()))
    if spec.ties_embeddings and embedding in base and (embedding in changes or head in changes):
        tensors.setdefault(head, base[embedding])  # The loader ties them again if they come out equal.
    for name, change in changes.items():
        if is_harmless(name):  # The adapter of a multimodal model may also change its vision tower.
            continue
        tensor = tensors.get(name)
        shape = None if tensor is None else tensor.shape
        if shape and vocab_size and name in (embedding, head) and change.replacement is not None:
            shape = (vocab_size, *shape[1:])
        adapter.check_fits(name, change, shape)
        assert tensor is not None
        if tensor.dtype in NUMPY_DTYPES:  # The loader refuses any other dtype.
            source = change.replacement or tensor
            tensors[name] = _MergedTensor(**like(source, dtype=tensor.dtype), lora=change.lora)
    return tensors


def _vocabulary_matrices(spec: ModelSpec) -> tuple[str, str]:
    return spec.name("embedding") + ".weight", spec.name("lm_head") + ".weight"
