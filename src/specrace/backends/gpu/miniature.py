"""A small model with made-up weights that runs on the same compiled programs as a real one.

A program depends on formats, on head sizes and on the heads that share a key, but on no other size.
"""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace._native import Format
from specrace.backends.gpu.programs import is_quantized
from specrace.backends.native.weights import Formats, WeightLoader
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.gguf.blocks import QuantizedRows
from specrace.checkpoints.tensors import from_floats
from specrace.models.rope import Rope
from specrace.models.spec import AttentionSpec, LayerSpec, ModelSpec, Place, TensorMap, matrix_sizes, tensor_shapes
from specrace.utils.isa import chosen_isa

_WIDTH = 256  # The rows of some formats come only in multiples of this.
_CONTEXT, _WINDOW = 512, 70


class Miniature(NamedTuple):
    spec: ModelSpec
    formats: Formats

    def unrounded(self) -> "Miniature":
        """Most matrices round their inputs, which hides a wrong last bit. Here each block ends in one that does not."""
        ends = [place for place in self.formats if place.role.endswith(("output", "down", "lm_head"))]
        return self._replace(formats=self.formats | dict.fromkeys(ends, Format.f32))

    def tensors(self) -> TensorMap:
        tensors = TensorMap()
        for place, shape in tensor_shapes(self.spec).items():
            count, shape = (shape[0], shape[1:]) if len(shape) == 3 else (1, shape)
            names = [f"{place.role} {place.layer} {expert}" for expert in range(count)]
            stored = self.formats.get(place, Format.f32)
            if is_quantized(stored) and shape[-1] % 32:  # Only `--weights` quantises such rows.
                stored = Format.bf16
            tensors[place] = [MadeUp.of(name, stored, shape) for name in names]
            if place.layer is not None and place.role in self.spec.layers[place.layer].biased:
                biases = [MadeUp.of(f"bias of {name}", Format.f32, shape[:1]) for name in names]
                tensors[place._replace(role=f"{place.role}.bias")] = list(biases)
        return tensors


def miniature_of(spec: ModelSpec, formats: Formats) -> Miniature:
    """It has one of each kind of layer. Its repr is the same in every process, and for models that are alike."""
    kinds, new_indexes = list[tuple[LayerSpec, dict[str, Format]]](), list[int]()
    for index, layer in enumerate(spec.layers):
        kind = _shrunk(layer, spec, new_indexes), {role: own for (role, at), own in formats.items() if at == index}
        kinds += [kind] * (kind not in kinds)
        new_indexes.append(kinds.index(kind))
    small = spec._replace(
        vocab_size=100,
        hidden_size=min(spec.hidden_size, 2 * _WIDTH),
        max_positions=_CONTEXT,
        layers=tuple(layer for layer, _ in kinds),
        ties_embeddings=False,
        tensor_names=dict.fromkeys(sorted(spec.tensor_names), ()),
        per_layer_size=min(spec.per_layer_size, _WIDTH),
        rearrange=dict,
    )
    outer = {place: format for place, format in formats.items() if place.layer is None}
    inner = {Place(role, index): format for index, (_, own) in enumerate(kinds) for role, format in own.items()}
    return Miniature(small, outer | inner)


def head_as_model(spec: ModelSpec, formats: Formats, *, caches_floats: bool) -> Miniature:
    """Return a model with a head's layers, which here have keys of their own and read the residual stream."""
    plain = {"kv_source": None, "input_size": 0, "sees_whole_block": False, "has_block_window": False}
    layers = [layer._replace(mixer=cast(Any, layer.mixer)._replace(**plain)) for layer in spec.layers]
    model, query = spec._replace(layers=tuple(layers), ties_embeddings=False), formats[Place("query", 0)]
    missing = Format.f32 if caches_floats else Format.bf16 if query == Format.f32 else query
    return Miniature(model, {place: formats.get(place, missing) for place in matrix_sizes(model)})


def usual_miniature(format: Format = Format["q4_k"]) -> Miniature:
    """Return a Llama, which stands in where no model is given."""
    attention = AttentionSpec(4, 1, 128, Rope([1 / 2**pair for pair in range(64)], 1.0), _CONTEXT, 0.09, qk_norm=False)
    spec = ModelSpec(100, _WIDTH, _CONTEXT, (LayerSpec(attention, _WIDTH, ()),), False, 1e-5, {})
    return Miniature(spec, dict.fromkeys(matrix_sizes(spec), format))


def _shrunk(layer: LayerSpec, spec: ModelSpec, new_indexes: list[int]) -> LayerSpec:
    mixer, moe = layer.mixer, layer.moe
    if isinstance(mixer, AttentionSpec):
        group = mixer.num_heads // mixer.num_kv_heads
        count = _few(mixer.num_kv_heads, group * mixer.head_dim)
        mixer = mixer._replace(
            num_heads=count * group,
            num_kv_heads=count,
            rope=Rope(mixer.rope.frequencies, mixer.rope.scale),
            window=min(mixer.window, _WINDOW) if mixer.window < spec.max_positions else _CONTEXT,
            kv_source=None if mixer.kv_source is None else new_indexes[mixer.kv_source],
            scale_period=min(mixer.scale_period, _WINDOW),
        )
    else:
        mixer = mixer.shrunk(_few)
    if moe:
        moe = moe._replace(
            num_experts=min(moe.num_experts, 6),
            experts_per_token=min(moe.experts_per_token, 3),
            intermediate_size=min(moe.intermediate_size, _WIDTH),
            shared_size=min(moe.shared_size, _WIDTH),
        )
    width, biased = min(layer.intermediate_size, _WIDTH), tuple(sorted(layer.biased))
    return layer._replace(mixer=mixer, intermediate_size=width, biased=biased, moe=moe)


def _few(num_groups: int, size: int) -> int:
    """Return a few groups of heads, whose results still make a row that the real model's format can have."""
    unit = math.gcd(num_groups * size, _WIDTH)
    return next((count for count in range(2, num_groups) if count * size % unit == 0), num_groups)


def random_values(name: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """NumPy's generators may change between its versions, and a hash does not."""
    num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(num_bytes), dtype).reshape(shape)


@dataclass(frozen=True)
class MadeUp(StoredTensor):
    """A tensor whose name decides its values. With edges, some rows of a matrix have tiny or infinite weights."""

    has_edges: bool = False

    @classmethod
    def of(cls, name: str, format: Format, shape: tuple[int, ...], *, has_edges: bool = False) -> "MadeUp":
        return cls(name, format.name.upper(), shape, Path(), 0, has_edges)

    def as_matrix(self, bias: list[float]) -> _native.Matrix:
        matrix = (loader := WeightLoader()).matrix(self, Format[self.dtype.lower()], bias)
        loader.fill(chosen_isa(), 1, lambda share: None)
        return matrix

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        values = self._random("values", start, stop, self.shape[1:], "<i2") / 2**15
        if len(self.shape) == 1:  # A decay rate must be negative.
            values = (1 + values / 2) * (-1 if "_rates " in self.name else 1)
        else:
            values = self._with_edges(values / 8, 2**-12)
        return from_floats(values.astype(np.float32), self.dtype)

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        fields, table = _native.layout_of(Format[self.dtype.lower()])
        _, low, high, _, num_terms, runs, blocks, has_bf16, *_ = fields
        width, num_multipliers = self.shape[1], num_terms * runs * (blocks > 1)
        quants = self._random("quants", start, stop, (width,), "u1") >> 8 - low - high
        multipliers = self._random("multipliers", start, stop, (width // 32 * num_multipliers,), "i1") >> 2
        factors = self._random("factors", start, stop, (width // 32 // blocks * num_terms,), "<i2") / 2**18
        factors = self._with_edges(factors / (max(table, default=2 ** (low + high)) * (32 if blocks > 1 else 1)), 2**-7)
        bits = from_floats(factors.astype(np.float32), "BF16" if has_bf16 else "F16").view(np.uint16)
        return QuantizedRows(quants, bits, multipliers)

    def _random(self, part: str, start: int, stop: int, row_shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        return random_values(f"{part} {start} {self.name}", (min(stop, self.shape[0]) - start, *row_shape), dtype)

    def _with_edges(self, values: NDArray[Any], to_denormals: float) -> NDArray[Any]:
        if self.has_edges:
            values[1::4] *= to_denormals
            values[2, 0], values[6, -1] = np.inf, -np.inf
        return values
