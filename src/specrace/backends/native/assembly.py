"""Builds the C++ decoder's blocks from a `ModelSpec` and the tensors that were found for it."""

import math
from itertools import starmap
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.native.weights import Formats, WeightLoader, has_tied_embeddings
from specrace.models.spec import (
    AttentionSpec,
    LayerSpec,
    ModelSpec,
    MoeSpec,
    Place,
    RecurrentSpec,
    TensorMap,
    is_matrix,
)


class Runtime(NamedTuple):
    """A model's weights, and what they run on."""

    model: _native.Model
    isa: str
    pool: _native.ThreadPool
    short_model: _native.Model | None = None  # Under LongRoPE, `model` is for long texts and this one for short ones.


def assemble(spec: ModelSpec, tensors: TensorMap, formats: Formats, loader: WeightLoader) -> list[_native.Model]:
    """Return the model, which must not be used until the loader has filled its matrices.

    Under LongRoPE, a second one follows. It has the same matrices, and the frequencies for short texts.
    """
    stacks = stacks_of(spec, tensors, formats, loader, len(spec.layers))
    outer = Blocks(spec, tensors, formats, loader, None)
    lm_head = outer.matrix("embedding" if has_tied_embeddings(spec, tensors) else "lm_head")
    return [outer.model(stack, outer.norm("final_norm"), lm_head) for stack in reversed(stacks)]


def stacks_of(
    spec: ModelSpec, tensors: TensorMap, formats: Formats, loader: WeightLoader, num_layers: int
) -> list[list[_native.Layer]]:
    """Return a model's first layers once, or under LongRoPE for short texts and then for long ones."""
    layers = [Blocks(spec, tensors, formats, loader, index) for index in range(num_layers)]
    keeps_pages = bool(spec.long_rope_start)  # LongRoPE's caches go back to any length.
    sides = [True, False] if spec.long_rope_start else [False]
    return [[blocks.layer(keeps_pages=keeps_pages, is_short=is_short) for blocks in layers] for is_short in sides]


def frees_old_pages(spec: ModelSpec, attention: AttentionSpec) -> bool:
    return attention.window < spec.max_positions


def caches_floats(spec: ModelSpec, formats: Formats) -> bool:
    """Keys and values are cached in fp16, unless the first key matrix runs in f32."""
    keys = (formats[place] for index in range(len(spec.layers)) if (place := Place("key", index)) in formats)
    return next(keys, None) == _native.Format.f32


class Parts:
    """The tensors of one layer, or with no layer those of the whole model, by their roles. Both back ends use it."""

    def __init__(self, spec: ModelSpec, tensors: TensorMap, formats: Formats, index: int | None) -> None:
        self.spec, self._tensors, self._formats, self.index = spec, tensors, formats, index

    def has(self, role: str) -> bool:
        return Place(role, self.index) in self._tensors

    def reserve(self, loader: WeightLoader, role: str, expert: int = 0) -> _native.Matrix:
        place, bias = Place(role, self.index), self.floats(f"{role}.bias", expert).tolist()
        return loader.matrix(self._tensors[place][expert], self._formats[place], bias)

    def floats(self, role: str, expert: int = 0) -> NDArray[np.float32]:
        """The result is empty if the model has no such tensor."""
        tensors = self._tensors.get(Place(role, self.index))
        return tensors[expert].read_floats() if tensors else np.empty(0, np.float32)

    def norm_weights(self, role: str) -> NDArray[np.float32]:
        """A norm that the model lacks has no weights, and does nothing."""
        if role == "value_norm":
            attention = cast(AttentionSpec, self.layer_spec.mixer)
            return np.ones(attention.head_dim * attention.value_norm, np.float32)
        if role == "router_norm":
            return self.floats("router_scale") / np.float32(math.sqrt(self.spec.hidden_size))
        offset = self.spec.norm_offset
        return self.floats(role) + np.float32(offset) if offset else self.floats(role)

    def constants(self, role: str) -> NDArray[np.float32]:
        """Return a recurrent mixer's vector, taps or norm. Such a norm has no offset."""
        return cast(RecurrentSpec, self.layer_spec.mixer).constants(role, self.floats(role))

    def expert_scales(self) -> NDArray[np.float32]:
        """The result is empty if nothing scales the experts' weights."""
        moe, stored = cast(MoeSpec, self.layer_spec.moe), self.floats("per_expert_scale")
        if moe.weight_scale == 1:
            return stored
        return np.full(moe.num_experts, moe.weight_scale, np.float32) * (stored if stored.size else np.float32(1))

    @property
    def layer_spec(self) -> LayerSpec:
        assert self.index is not None
        return self.spec.layers[self.index]


class Blocks(Parts):
    """Makes the compiled blocks of those parts."""

    def __init__(
        self, spec: ModelSpec, tensors: TensorMap, formats: Formats, loader: WeightLoader, index: int | None
    ) -> None:
        super().__init__(spec, tensors, formats, index)
        self._loader, self._activation = loader, _native.ActivationFunction(*spec.activation)
        self._matrices: dict[tuple[str, int], _native.Matrix] = {}

    def model(self, layers: list[_native.Layer], final_norm: _native.RmsNorm, lm_head: _native.Matrix) -> _native.Model:
        spec, model = self.spec, _native.Model(self.matrix("embedding"), layers, final_norm, lm_head)
        model.embedding_scale = spec.embedding_scale
        model.logit_scale, model.logit_cap = spec.logit_scale, spec.logit_cap
        if spec.per_layer_size:
            table, projection = self.matrix("per_layer_embedding"), self.matrix("per_layer_projection")
            model.per_layer_embedding = _native.PerLayerEmbedding(table, projection, self.norm("per_layer_norm"))
        return model

    def first_stage(self, layers: list[_native.Layer]) -> _native.Model:
        """Return a model whose last tap is the residual stream after these layers. Its logits mean nothing."""
        return self.model(layers, _native.RmsNorm([], 0), self.matrix("embedding"))

    def layer(self, *, keeps_pages: bool, is_short: bool = False) -> _native.Layer:
        """With `keeps_pages`, even a sliding layer can be cut back to any prefix."""
        spec = self.layer_spec
        mixer = (
            self._attention(spec.mixer, keeps_pages=keeps_pages, is_short=is_short)
            if isinstance(spec.mixer, AttentionSpec)
            else self._recurrent(spec.mixer)
        )
        layer = _native.Layer(self.norm("attention_norm"), mixer, self.feed_forward())
        layer.mixer_output_norm = self.norm("attention_output_norm")
        layer.residual_scale = self.spec.residual_scale
        if self.spec.per_layer_size:
            gate, down = self.matrix("per_layer_gate"), self.matrix("per_layer_down")
            layer.per_layer_input = _native.PerLayerInput(
                gate, down, self._activation, self.norm("per_layer_output_norm")
            )
        if self.has("output_scale"):
            [layer.output_scale] = self._vector("output_scale")
        return layer

    def feed_forward(self) -> _native.FeedForward:
        block, scale = self._feed_forward(self.layer_spec), self.spec.residual_scale
        return _native.FeedForward(self.norm("mlp_norm"), block, self.norm("mlp_output_norm"), scale)

    def matrix(self, role: str, expert: int = 0) -> _native.Matrix:
        if (role, expert) not in self._matrices:
            self._matrices[role, expert] = self.reserve(self._loader, role, expert)
        return self._matrices[role, expert]

    def norm(self, role: str) -> _native.RmsNorm:
        return _native.RmsNorm(self.norm_weights(role).tolist(), self.spec.norm_epsilon)

    def _attention(self, spec: AttentionSpec, *, keeps_pages: bool, is_short: bool) -> _native.Attention:
        query = self.matrix("query")
        key, value = (self.matrix(role) if self.has(role) else None for role in ("key", "value"))
        parts = query, key, value, self.matrix("output"), self.norm("query_norm"), self.norm("key_norm")
        rope = _native.Rope(spec.rope.short_frequencies if is_short else spec.rope.frequencies, spec.rope.scale)
        attention = _native.Attention(*parts, rope, spec.head_dim, spec.window, spec.scale)
        attention.frees_old_pages = frees_old_pages(self.spec, spec) and not keeps_pages
        attention.value_norm = self.norm("value_norm")
        attention.kv_source = -1 if spec.kv_source is None else spec.kv_source
        attention.is_gated, attention.sinks = spec.is_gated, self._vector("sinks")
        attention.scale_growth, attention.scale_period = spec.scale_growth, spec.scale_period
        attention.sees_whole_block, attention.has_block_window = spec.sees_whole_block, spec.has_block_window
        return attention

    def _recurrent(self, spec: RecurrentSpec) -> Any:
        def part(role: str, shape: tuple[int, ...]) -> object:
            if is_matrix(role, shape):
                return self.matrix(role)
            values = self.constants(role).T.tolist()
            return _native.RmsNorm(values, self.spec.norm_epsilon) if role.endswith("_norm") else values

        name, settings = spec.block()
        return getattr(_native, name)(*starmap(part, spec.shapes(self.spec.hidden_size).items()), *settings)

    def _feed_forward(self, spec: LayerSpec) -> _native.Mlp | _native.Moe | _native.MlpBesideMoe:
        if spec.moe is None:
            return self._mlp("")
        if not spec.intermediate_size:
            return self._moe(spec.moe)
        dense = self._mlp(""), self.norm("dense_output_norm")
        return _native.MlpBesideMoe(*dense, self.norm("moe_norm"), self._moe(spec.moe), self.norm("moe_output_norm"))

    def _mlp(self, prefix: str, expert: int = 0) -> _native.Mlp:
        mlp = _native.Mlp(*(self.matrix(prefix + role, expert) for role in ("gate", "up", "down")))
        mlp.activation = self._activation
        return mlp

    def _moe(self, spec: MoeSpec) -> _native.Moe:
        router, experts = self.matrix("router"), [self._mlp("expert_", expert) for expert in range(spec.num_experts)]
        moe = _native.Moe(router, experts, spec.experts_per_token, spec.renormalizes)
        if spec.shared_size:
            moe.shared_expert = self._mlp("shared_")
        if self.has("shared_weight"):
            moe.shared_gate = self.matrix("shared_weight")
        moe.router_norm = self.norm("router_norm")
        moe.expert_scales = self.expert_scales().tolist()
        moe.has_sigmoid_scores, moe.selection_biases = spec.has_sigmoid_scores, self._vector("selection_bias")
        return moe

    def _vector(self, role: str) -> list[float]:
        return cast(list[float], self.floats(role).tolist())
