"""Builds the C++ decoder's blocks from a `ModelSpec` and the tensors that were found for it."""

import math
from decimal import Context, Decimal
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.native.weights import Formats, WeightLoader, has_tied_embeddings
from specrace.models.spec import AttentionSpec, DeltaSpec, LayerSpec, ModelSpec, MoeSpec, Place, TensorMap

_EXACT = Context(prec=30, traps=[])  # The C library's exp differs in the last bit between systems.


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
    layers = [Blocks(spec, tensors, formats, loader, index) for index in range(len(spec.layers))]
    sides = [False, True] if spec.long_rope_start else [False]
    keeps_pages = bool(spec.long_rope_start)  # LongRoPE's caches go back to any length.
    stacks = [[blocks.layer(keeps_pages=keeps_pages, is_short=is_short) for blocks in layers] for is_short in sides]
    outer, is_tied = Blocks(spec, tensors, formats, loader, None), has_tied_embeddings(spec, tensors)
    return [outer.model(stack, is_tied=is_tied) for stack in stacks]


class Blocks:
    """Makes the blocks of one layer, or with no layer those of the whole model. Tensors go by their roles."""

    def __init__(
        self, spec: ModelSpec, tensors: TensorMap, formats: Formats, loader: WeightLoader, layer: int | None
    ) -> None:
        self._spec, self._tensors, self._formats, self._loader, self._layer = spec, tensors, formats, loader, layer
        self._activation = _native.ActivationFunction(*spec.activation)
        self._matrices: dict[tuple[str, int], _native.Matrix] = {}

    def model(self, layers: list[_native.Layer], *, is_tied: bool) -> _native.Model:
        spec, embedding = self._spec, self.matrix("embedding")
        lm_head = embedding if is_tied else self.matrix("lm_head")
        model = _native.Model(embedding, layers, self.norm("final_norm"), lm_head)
        model.embedding_scale = spec.embedding_scale
        model.logit_scale, model.logit_cap = spec.logit_scale, spec.logit_cap
        if spec.per_layer_size:
            table, projection = self.matrix("per_layer_embedding"), self.matrix("per_layer_projection")
            model.per_layer_embedding = _native.PerLayerEmbedding(table, projection, self.norm("per_layer_norm"))
        return model

    def layer(self, *, keeps_pages: bool, is_short: bool = False) -> _native.Layer:
        """With `keeps_pages`, even a sliding layer can be cut back to any prefix."""
        assert self._layer is not None
        spec = self._spec.layers[self._layer]
        mixer = (
            self._attention(spec.mixer, keeps_pages=keeps_pages, is_short=is_short)
            if isinstance(spec.mixer, AttentionSpec)
            else self._delta(spec.mixer)
        )
        layer = _native.Layer(self.norm("attention_norm"), mixer, self.norm("mlp_norm"), self._feed_forward(spec))
        layer.mixer_output_norm = self.norm("attention_output_norm")
        layer.feed_forward_output_norm = self.norm("mlp_output_norm")
        layer.residual_scale = self._spec.residual_scale
        if self._spec.per_layer_size:
            gate, down = self.matrix("per_layer_gate"), self.matrix("per_layer_down")
            layer.per_layer_input = _native.PerLayerInput(
                gate, down, self._activation, self.norm("per_layer_output_norm")
            )
        if self._has("output_scale"):
            [layer.output_scale] = self._vector("output_scale")
        return layer

    def matrix(self, role: str, expert: int = 0) -> _native.Matrix:
        if (role, expert) not in self._matrices:
            place, bias = Place(role, self._layer), self._vector(f"{role}.bias", expert)
            self._matrices[role, expert] = self._loader.matrix(self._tensors[place][expert], self._formats[place], bias)
        return self._matrices[role, expert]

    def norm(self, role: str) -> _native.RmsNorm:
        """A norm that the model lacks has no weights, and does nothing."""
        weights = self._floats(role)
        return self._norm_of(weights + np.float32(self._spec.norm_offset) if self._spec.norm_offset else weights)

    def _attention(self, spec: AttentionSpec, *, keeps_pages: bool, is_short: bool) -> _native.Attention:
        query = self.matrix("query")
        key, value = (self.matrix(role) if self._has(role) else None for role in ("key", "value"))
        parts = query, key, value, self.matrix("output"), self.norm("query_norm"), self.norm("key_norm")
        rope = _native.Rope(spec.rope.short_frequencies if is_short else spec.rope.frequencies, spec.rope.scale)
        attention = _native.Attention(*parts, rope, spec.head_dim, spec.window, spec.scale)
        attention.frees_old_pages = spec.window < self._spec.max_positions and not keeps_pages
        attention.value_norm = self._norm_of(np.ones(spec.head_dim * spec.value_norm, np.float32))
        attention.kv_source = -1 if spec.kv_source is None else spec.kv_source
        attention.is_gated, attention.sinks = spec.is_gated, self._vector("sinks")
        attention.scale_growth, attention.scale_period = spec.scale_growth, spec.scale_period
        attention.sees_whole_block, attention.has_block_window = spec.sees_whole_block, spec.has_block_window
        return attention

    def _delta(self, spec: DeltaSpec) -> _native.GatedDelta:
        qkv, beta, decay, gate, output = (
            self.matrix(f"delta_{part}") for part in ("qkv", "beta", "decay", "gate", "output")
        )
        rates = self._vector("delta_rates")
        if spec.has_log_rates:
            rates = [-float(_EXACT.exp(Decimal(rate))) for rate in rates]
        vectors = self._floats("delta_convolution").T.tolist(), rates, self._vector("delta_step_biases")
        norm = self._norm_of(self._floats("delta_norm"))  # The delta norm has no offset.
        return _native.GatedDelta(
            qkv, beta, decay, gate, output, *vectors, norm, spec.num_key_heads, spec.has_tiled_heads
        )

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
        if self._has("shared_weight"):
            moe.shared_gate = self.matrix("shared_weight")
        moe.router_norm = self._norm_of(self._floats("router_scale") / np.float32(math.sqrt(self._spec.hidden_size)))
        moe.expert_scales = self._vector("per_expert_scale")
        return moe

    def _norm_of(self, weights: NDArray[np.float32]) -> _native.RmsNorm:
        return _native.RmsNorm(weights.tolist(), self._spec.norm_epsilon)

    def _has(self, role: str) -> bool:
        return Place(role, self._layer) in self._tensors

    def _floats(self, role: str, expert: int = 0) -> NDArray[np.float32]:
        """The result is empty if the model has no such tensor."""
        tensors = self._tensors.get(Place(role, self._layer))
        return tensors[expert].read_floats() if tensors else np.empty(0, np.float32)

    def _vector(self, role: str, expert: int = 0) -> list[float]:
        return cast(list[float], self._floats(role, expert).tolist())
