"""Finds the stored tensor for each role of a `ModelSpec`, with any adapter merged in, and checks that the two agree.

No weights are read here.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints import StoredTensor
from specrace.checkpoints.adapter import Adapter, Lora
from specrace.checkpoints.checkpoint import BaseCheckpoint, is_harmless, refuse_unused
from specrace.checkpoints.tensors import NUMPY_DTYPES, View, from_floats, like, rows_of, to_floats, unstacked
from specrace.errors import SpecraceError, UnreadableError
from specrace.models.spec import (
    EMBEDDING,
    LM_HEAD,
    AttentionSpec,
    ModelSpec,
    Place,
    TensorMap,
    Tensors,
    is_matrix,
    tensor_shapes,
)

_T = TypeVar("_T")
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.|(?=(lm_head)))?")
_SQUEEZED_ROLES = ("_convolution", "shared_weight")  # GGUF drops a dimension of size 1 from roles that end so.


def text_model_names(by_name: Mapping[str, _T]) -> dict[str, _T]:
    """Give the text model of a multimodal checkpoint the names that it would have on its own."""
    return {_TEXT_MODEL.sub(lambda match: "" if match[3] else "model.", name): item for name, item in by_name.items()}


def map_tensors(
    checkpoint: BaseCheckpoint,
    spec: ModelSpec,
    tensors: Tensors,
    shapes: Mapping[Place, tuple[int, ...]] | None = None,
    optional: Collection[str] = (),
) -> TensorMap:
    """Raise SpecraceError if a tensor is missing, misshapen or left over. A tied output layer may be missing.

    A draft head has other `shapes` than a whole model, and may lack the tensors of its `optional` roles.
    """
    optional = [*optional, *([LM_HEAD.role] if spec.ties_embeddings else [])]
    return _Mapper(checkpoint, spec, spec.rearrange(tensors), shapes or tensor_shapes(spec)).run(optional)


class _Mapper:
    def __init__(
        self, checkpoint: BaseCheckpoint, spec: ModelSpec, tensors: Tensors, shapes: Mapping[Place, tuple[int, ...]]
    ) -> None:
        self._checkpoint, self._spec, self._tensors, self._shapes = checkpoint, spec, tensors, shapes
        self._is_gguf = checkpoint.is_gguf
        self._usual_places = tensor_shapes(spec).keys()
        self._unused = set(tensors)
        self._missing: list[str] = []
        self._keys_by_role: dict[str, list[str]] = {}
        for key in spec.tensor_names:
            for role in key.split("+"):
                self._keys_by_role.setdefault(role, []).append(key)

    def run(self, optional: Collection[str]) -> TensorMap:
        spec, found = self._spec, TensorMap()
        for place, shape in self._shapes.items():
            if tensors := self._find(place, "weight", is_needed=place.role not in optional):
                found[place] = tensors
            is_biased = place.layer is not None and place.role in spec.layers[place.layer].biased
            # A GGUF file declares no biases, so any of its matrices may have one. Nor do heads for their own parts.
            is_undeclared = self._is_gguf or (place.layer is None and place not in self._usual_places)
            may_be_biased = is_matrix(place.role, shape) and place != EMBEDDING
            if (is_biased or (is_undeclared and may_be_biased)) and (biases := self._find(place, "bias", is_biased)):
                found[place._replace(role=f"{place.role}.bias")] = biases
        if spec.layers and self._unused.intersection(self._names("attention_norm", len(spec.layers), "weight")):
            raise self._mismatch(
                f"it has more than the {len(spec.layers)} layers of its {self._checkpoint.config_name}"
            )
        for index, layer in enumerate(spec.layers):
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None:
                for role in "key", "value", "key_norm":  # Gemma 4 is published with these, and never reads them.
                    self._unused.difference_update(self._names(role, index, "weight"))
        if self._missing:
            error = self._mismatch(f"it lacks the tensor {self._missing[0]}")
            # If others are left over, the files may only have names that another back end knows.
            raise error if all(map(is_harmless, self._unused)) else UnreadableError(str(error))
        if self._is_gguf and self._unused:
            unsupported = f"{self._checkpoint.name} has the unsupported tensor {min(self._unused)}"
            raise SpecraceError(f"{unsupported}; use the model's safetensors files")
        refuse_unused(self._unused, self._checkpoint.name, self._checkpoint.config_name)
        for tensor in itertools.chain.from_iterable(found.values()):
            self._checkpoint.check_type(tensor)  # Types come last, since another quantisation cures no other fault.
        return found

    def _find(self, place: Place, kind: str, is_needed: bool) -> list[StoredTensor]:
        """Return a place's weights or biases, from tensors of their own or as rows of a fused one."""
        shape = self._shapes[place]
        count, shape = (shape[0], shape[1:]) if len(shape) == 3 else (0, shape)
        row_shape = shape[1:] if kind == "weight" else ()
        for key in self._keys_by_role[place.role]:
            roles = key.split("+")
            sizes = [self._shapes.get(Place(role, place.layer), (0, 0))[bool(count)] for role in roles]
            first, whole = sum(sizes[: roles.index(place.role)]), (sum(sizes), *row_shape)
            for name in self._names(key, place.layer, kind):
                if "{}" in name and name.format(0) in self._tensors:
                    return [self._take(name.format(expert), whole) for expert in range(count)]
                if name in self._tensors and count:
                    stack = unstacked(self._take(name, (count, *whole)))
                    starts = range(first, count * whole[0], whole[0])
                    return [rows_of(stack, range(start, start + shape[0])) for start in starts]
                if name in self._tensors:
                    tensor = self._take(name, whole, may_squeeze=place.role.endswith(_SQUEEZED_ROLES))
                    part = tensor if len(roles) == 1 else rows_of(tensor, range(first, first + shape[0]))
                    return [self._in_order(place, part)]
        if is_needed:
            names = self._spec.tensor_names[self._keys_by_role[place.role][0]]
            self._missing.append(f"{names[-self._is_gguf].format(place.layer, 0)}.{kind}")
        return []

    def _names(self, key: str, layer: int | None, kind: str) -> Iterator[str]:
        """Yield the names to look for. Those of an expert's own tensors still have {} for its index."""
        for pattern in self._spec.tensor_names[key]:
            name = pattern.format(layer, "{}")
            yield from [f"{name}.{kind}", name] if kind == "weight" else [f"{name}.{kind}"]

    def _take(self, name: str, shape: tuple[int, ...], *, may_squeeze: bool = False) -> StoredTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise self._mismatch(f"it lacks the tensor {name}")
        if may_squeeze and [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]:
            tensor = tensor.reshaped(shape)
        if tensor.shape != shape:
            implied = f"{self._checkpoint.config_name} implies {list(shape)}"
            raise self._mismatch(f"{name} has the shape {list(tensor.shape)}, where {implied}")
        self._unused.discard(name)
        return tensor

    def _in_order(self, place: Place, tensor: StoredTensor) -> StoredTensor:
        """Some GGUF files interleave the halves of each query and key head, as llama.cpp rotates adjacent pairs."""
        if place.role not in ("query", "key") or not self._checkpoint.has_interleaved_heads:
            return tensor
        assert place.layer is not None
        attention = self._spec.layers[place.layer].mixer
        assert isinstance(attention, AttentionSpec)
        pairs = np.arange(tensor.shape[0]).reshape(-1, attention.head_dim // 2, 2)
        return rows_of(tensor, pairs.swapaxes(1, 2).ravel())

    def _mismatch(self, cause: str) -> SpecraceError:
        name, config_name = self._checkpoint.name, self._checkpoint.config_name
        return SpecraceError(f"cannot load {name}: {cause}; use weights and a {config_name} of the same model")


@dataclass(frozen=True)
class _MergedTensor(View):
    """The source is the base model's tensor, or the adapter's replacement for it."""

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
    """Return the base's tensors with the adapter's changes. Nothing is merged until rows are read.

    A merged tensor keeps its base's dtype. So the model takes no more memory than its base, and `--weights q8` or `q4`
    quantises it as it would a merged copy on disk.
    """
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
        try:
            adapter.check_fits(name, change, shape)
        except SpecraceError as error:  # Another back end may know the base's tensor by that name.
            raise (UnreadableError(str(error)) if tensor is None else error) from None
        assert tensor is not None
        if tensor.dtype in NUMPY_DTYPES:  # The loader refuses any other dtype.
            source = change.replacement or tensor
            tensors[name] = _MergedTensor(**like(source, dtype=tensor.dtype), lora=change.lora)
    return tensors


def _vocabulary_matrices(spec: ModelSpec) -> tuple[str, str]:
    return spec.name("embedding") + ".weight", spec.name("lm_head") + ".weight"
