"""The `HeadOps` of the transformers back end. Its rows are tensors like the model's hidden states.

Nothing but `to_host` reads from the device, so the host queues a whole draft step and waits only for the sampler.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu

from specrace.backends.base import CacheSize, ForwardInput, Logits
from specrace.backends.head_ops import PANEL_SIZE, HeadLayers, Linear, Sublayer, outputs_of
from specrace.backends.transformers.kernels import fast_product, grouped_attention, without_cudnn_attention
from specrace.backends.transformers.memory import reporting_out_of_memory, upload
from specrace.backends.transformers.trees import KVPool, NewRows, PoolCache, groups_of
from specrace.backends.transformers.wrapped_model import WrappedModel, fixed_modes
from specrace.checkpoints import StoredTensor
from specrace.errors import SpecraceError
from specrace.models.spec import Activation, AttentionSpec, ModelSpec, MoeSpec, Place, TensorMap

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Function = Callable[[Tensor], Tensor]


class Matrix:
    """A matrix may lie on another device than the head, as a target's output layer does under `device_map`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, like: Tensor) -> None:
        """Results get the device and the dtype of `like`."""
        self.num_outputs = len(weight)
        self._weight, self._bias, self._like = weight, bias, like
        self._product: Callable[..., Tensor] = fast_product(weight) or torch.nn.functional.linear

    def multiply(self, rows: Tensor, outputs: slice | Tensor = slice(None)) -> Tensor:
        """The caller has fixed torch's modes."""
        return self._product(rows, self._weight[outputs], None if self._bias is None else self._bias[outputs])

    @reporting_out_of_memory()
    def __call__(
        self, rows: Tensor, panels: NDArray[np.int32] | None = None, scale: float = 1, cap: float = 0
    ) -> Tensor:
        with fixed_modes(rows.device):
            rows = rows.to(self._weight)
            scores = self.multiply(rows) if panels is None else self._multiply_panels(rows, panels)
            return _as_logits(scores.to(self._like), scale, cap)

    @reporting_out_of_memory()
    def look_up(self, indices: Sequence[int]) -> Tensor:
        return self._weight[upload(np.array(indices, np.int64), self._weight.device)].to(self._like)

    def _multiply_panels(self, rows: Tensor, panels: NDArray[np.int32]) -> Tensor:
        """Most panels are the matrix's first ones, which are read in place. The others' weights are gathered."""
        num_first = int(np.count_nonzero(panels == np.arange(len(panels))))
        others = outputs_of(panels[num_first:], self.num_outputs)
        parts = [self.multiply(rows, slice(num_first * PANEL_SIZE))] if num_first else []
        parts += [self.multiply(rows, upload(others, rows.device))] if len(others) else []
        return torch.cat(parts, 1)


class _Module:
    """A target's layer that is quantised, offloaded or wrapped by an adapter. Only its own `forward` can read it."""

    def __init__(self, model: WrappedModel, module: torch.nn.Module, like: Tensor) -> None:
        self.num_outputs = model.vocab_size
        self._model, self._module, self._like = model, module, like

    def __call__(
        self, rows: Tensor, panels: NDArray[np.int32] | None = None, scale: float = 1, cap: float = 0
    ) -> Tensor:
        if self._is_embedding:
            raise SpecraceError("this model's embedding can only be looked up")
        outputs = slice(self.num_outputs) if panels is None else self._upload(outputs_of(panels, self.num_outputs))
        return _as_logits(self._forward(rows)[:, outputs], scale, cap)

    def look_up(self, indices: Sequence[int]) -> Tensor:
        chosen = self._upload(indices)
        if self._is_embedding:
            scale = next((part.embed_scale for part in self._module.modules() if hasattr(part, "embed_scale")), 1)
            return self._forward(chosen) / torch.as_tensor(scale).to(self._like)
        # Multiplying the identity matrix shows the weights. That is slow, but a head does it only while it loads.
        identity = torch.eye(self._model.config.hidden_size).to(self._like)
        bias = self._forward(torch.zeros_like(identity[:1]))[:, chosen]
        return (torch.cat([self._forward(rows)[:, chosen] for rows in identity.split(256)]) - bias).T

    @property
    def _is_embedding(self) -> bool:
        return self._module is self._model.module.get_input_embeddings()

    def _upload(self, indices: Sequence[int] | NDArray[np.int64]) -> Tensor:
        return upload(np.array(indices, np.int64), self._like.device)

    @reporting_out_of_memory()
    def _forward(self, inputs: Tensor) -> Tensor:
        with self._model.inference_mode():
            outputs: Tensor = self._module(inputs[None])
            return outputs[0].to(self._like)


def shared_matrix(model: WrappedModel, module: Any, like: Tensor) -> Linear:
    """Return a view of the target's embedding or output layer. Nothing is copied."""
    if module is None:
        raise SpecraceError("transformers does not name this model's output layer")
    weight = module.weight if isinstance(module, torch.nn.Linear | torch.nn.Embedding) else None
    if type(weight) is not torch.nn.Parameter or weight.is_meta or weight.dtype not in _PLAIN_DTYPES:
        return _Module(model, module, like)
    bias, size = getattr(module, "bias", None), model.vocab_size
    return Matrix(weight.detach()[:size], None if bias is None else bias.detach()[:size], like)


def _as_logits(scores: Tensor, scale: float, cap: float) -> Tensor:
    scores = scores if scale == 1 else scores * scale
    return torch.tanh(scores / cap) * cap if cap > 0 else scores


class TorchHeadOps:
    target_spec: ModelSpec | None = None

    def __init__(self, model: WrappedModel, logits_of: Callable[[Tensor], Logits]) -> None:
        self.like = torch.empty(0, dtype=model.dtype, device=model.device)  # All rows have its dtype and device.
        self.embedding = shared_matrix(model, model.module.get_input_embeddings(), self.like)
        self.output_layer = shared_matrix(model, model.module.get_output_embeddings(), self.like)
        self.weight_bytes = 0
        self._logits_of = logits_of

    @reporting_out_of_memory("use a smaller draft")
    def stack(self, tensors: Sequence[StoredTensor]) -> Tensor:
        """Read tensors of one shape onto the device, one at a time."""
        stack = self.like.new_empty((len(tensors), *tensors[0].shape))
        for place, tensor in zip(stack, tensors, strict=True):
            stored = torch.from_numpy(tensor.read_rows(0, tensor.shape[0]))
            place.copy_(stored.view(torch.bfloat16) if tensor.dtype == "BF16" else stored)
        self.weight_bytes += stack.nbytes
        return stack

    def linear(self, weight: StoredTensor, bias: StoredTensor | None = None, *, is_output: bool = False) -> Matrix:
        return Matrix(self.stack([weight])[0], None if bias is None else self.stack([bias])[0], self.like)

    @reporting_out_of_memory("use a smaller draft")
    def norm(self, weights: NDArray[np.float32], epsilon: float) -> Callable[[Tensor], Tensor]:
        """Work in fp32. Squares overflow fp16, and bf16 would lose most of what Qwen3.5 adds to a weight of 1."""
        scales = upload(weights, self.like.device)

        @reporting_out_of_memory()
        def normalize(rows: Tensor) -> Tensor:
            return torch.nn.functional.rms_norm(rows.float(), scales.shape, scales, epsilon).to(rows.dtype)

        return normalize

    @reporting_out_of_memory("use a smaller draft")
    def layers(self, spec: ModelSpec, tensors: TensorMap) -> HeadLayers:
        return TorchLayers(self, spec, tensors)

    @reporting_out_of_memory()
    def join(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        with fixed_modes(self.like.device):
            return torch.cat(list(parts), axis)

    def silu(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.silu(rows)

    @reporting_out_of_memory()
    def from_host(self, values: NDArray[np.float32]) -> Tensor:
        return upload(values, self.like.device).to(self.like.dtype)

    def to_host(self, rows: Tensor) -> NDArray[np.float32]:
        return rows.to("cpu", torch.float32).numpy()

    @reporting_out_of_memory()
    def logits(self, scores: Tensor, token_ids: NDArray[np.intp] | None) -> Logits:
        if token_ids is None:
            return self._logits_of(scores)
        rows = scores.new_full((len(scores), self.output_layer.num_outputs), -math.inf)
        rows[:, upload(token_ids, scores.device)] = scores
        return self._logits_of(rows)


class LayerWeights(NamedTuple):
    """Loads one layer's tensors by their roles."""

    ops: TorchHeadOps
    spec: ModelSpec
    tensors: TensorMap
    layer: int

    def linear(self, role: str) -> Function:
        biases = self.tensors.get(Place(f"{role}.bias", self.layer), [])
        return self.ops.linear(self.tensors[Place(role, self.layer)][0], *biases).multiply

    def norm(self, role: str) -> Function:
        """A norm that the layer lacks does nothing."""
        if (stored := self.tensors.get(Place(role, self.layer))) is None:
            return lambda rows: rows
        return self.ops.norm(stored[0].read_floats() + np.float32(self.spec.norm_offset), self.spec.norm_epsilon)

    def experts(self, role: str) -> Tensor:
        """Return the experts' matrices as [expert, output, input]."""
        return self.ops.stack(self.tensors[Place(f"expert_{role}", self.layer)])


class Attention:
    """Keys and values are [row, head, dimension], as in the pool."""

    def __init__(self, weights: LayerWeights, spec: AttentionSpec) -> None:
        self.spec = spec
        self._query, self._key, self._value, self._output = map(weights.linear, ["query", "key", "value", "output"])
        self._query_norm, self._key_norm = weights.norm("query_norm"), weights.norm("key_norm")
        self._frequencies = upload(np.array(spec.rope.frequencies, np.float32), weights.ops.like.device)

    def keys_and_values(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (part(rows).view(len(rows), self.spec.num_kv_heads, -1) for part in (self._key, self._value))
        return self._rotated(self._key_norm(keys), positions), values

    def attend(self, rows: Tensor, positions: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        spec = self.spec
        queries, *gates = self._query(rows).view(len(rows), spec.num_heads, -1, spec.head_dim).unbind(2)
        queries = self._rotated(self._query_norm(queries), positions)
        queries, keys, values = (heads.transpose(0, 1)[None] for heads in (queries, keys, values))
        attended = grouped_attention(queries, keys, values, visible[None, None], spec.scale)[0]
        return self._output((attended * gates[0].sigmoid() if gates else attended).flatten(1))

    def _rotated(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Apply RoPE to the first dimensions of each head. The angles are in fp32."""
        angles, half = positions[:, None, None] * self._frequencies, len(self._frequencies)
        cosines, sines = angles.cos() * self.spec.rope.scale, angles.sin() * self.spec.rope.scale
        x, y, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([x * cosines - y * sines, y * cosines + x * sines, rest], -1).to(heads.dtype)


def mlp(weights: LayerWeights, prefix: str = "") -> Function:
    gate, up, down = (weights.linear(prefix + role) for role in ("gate", "up", "down"))
    return lambda rows: down(silu(gate(rows)) * up(rows))


class Moe:
    """A mixture of experts, with a gated expert that all tokens share.

    A loop over the chosen experts would make the host wait to learn which they are. So a few rows each get a copy of
    their experts' weights, and many rows, which would choose most experts anyway, go through all of them.
    """

    def __init__(self, weights: LayerWeights, spec: MoeSpec) -> None:
        self._spec, self._router = spec, weights.linear("router")
        self._experts = [weights.experts(role) for role in ("gate", "up", "down")]
        self._shared, self._shared_weight = mlp(weights, "shared_"), weights.linear("shared_weight")

    def __call__(self, rows: Tensor) -> Tensor:
        shares, chosen = self._router(rows).float().softmax(-1).topk(self._spec.experts_per_token)
        if self._spec.renormalizes:
            shares = shares / shares.sum(-1, keepdim=True)
        if 3 * chosen.numel() < self._spec.num_experts:  # A copy is read, written and read again.
            outputs = _through(rows[:, None, None], *(stack[chosen] for stack in self._experts))[:, :, 0]
        else:
            outputs = _through(rows, *self._experts)[chosen, torch.arange(len(rows), device=rows.device)[:, None]]
        mixed = (outputs * shares[..., None]).sum(1).to(rows.dtype)
        return mixed + self._shared(rows) * self._shared_weight(rows).sigmoid()


def _through(rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (silu(rows @ gate.mT) * (rows @ up.mT)) @ down.mT


class _Layer:
    def __init__(self, weights: LayerWeights) -> None:
        spec = weights.spec.layers[weights.layer]
        if not isinstance(spec.mixer, AttentionSpec) or spec.mixer.kv_source is not None:
            raise SpecraceError(
                "its layers have no keys and values of their own, which needs the native or the gpu back end"
            )
        if weights.spec.activation != Activation():
            raise SpecraceError("its activation is not SiLU, which needs the native or the gpu back end")
        self.attention_norm, self.attention = weights.norm("attention_norm"), Attention(weights, spec.mixer)
        self.mlp_norm, self.mlp = weights.norm("mlp_norm"), Moe(weights, spec.moe) if spec.moe else mlp(weights)


class TorchLayers:
    """A head's decoder layers, with their keys and values in a `KVPool` of their own.

    The blocks are Llama's and Qwen3's, and Qwen3.5's gated attention and mixture of experts. As in trees.py, the inputs
    are packed into one sequence, and a mask lets each row see only its own text.
    """

    def __init__(self, ops: TorchHeadOps, spec: ModelSpec, tensors: TensorMap) -> None:
        self._layers = [_Layer(LayerWeights(ops, spec, tensors, index)) for index in range(len(spec.layers))]
        self._device, self._pool = ops.like.device, KVPool()
        sizes = [layer.attention.spec.num_kv_heads * layer.attention.spec.head_dim for layer in self._layers]
        self.cache_size = CacheSize(2 * sum(sizes) * ops.like.itemsize)

    def new_cache(self) -> PoolCache:
        return PoolCache(self._pool)

    def run(self, inputs: Sequence[ForwardInput], hidden: Tensor, attention_inputs: Tensor | None = None) -> Tensor:
        first_inputs, results, end = hidden if attention_inputs is None else attention_inputs, [], 0
        with self._running():
            for group in groups_of(inputs):
                own = slice(end, end := end + sum(len(entry.tokens) for entry in group))
                results.append(self._run(group, hidden[own], first_inputs[own]))
            return torch.cat(results)

    def run_sublayer(self, inputs: Sequence[ForwardInput], sublayer: Sublayer, rows: Tensor) -> Tensor:
        layer, results, end = self._layers[sublayer.layer], [], 0
        with self._running():
            for group in groups_of(inputs):
                new, own = NewRows(group), rows[end : (end := end + sum(len(entry.tokens) for entry in group))]
                if not sublayer.is_attention:
                    results.append(layer.mlp(own))
                    continue
                columns, positions = self._places(new)
                self._store(sublayer.layer, own, columns, positions)
                attended = upload(new.slot_columns(), self._device)
                keys, values = (stored[attended] for stored in self._pool.tensors[sublayer.layer])
                visible = upload(_mask(new, layer.attention.spec), self._device)
                results.append(layer.attention.attend(own, positions, keys, values, visible))
            return torch.cat(results)

    def store(self, inputs: Sequence[ForwardInput], rows: Tensor) -> None:
        with self._running():
            columns, positions = self._places(NewRows(inputs))
            for index in range(len(self._layers)):
                self._store(index, rows, columns, positions)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with reporting_out_of_memory(), fixed_modes(self._device), without_cudnn_attention:
            yield

    def _run(self, inputs: Sequence[ForwardInput], hidden: Tensor, first_inputs: Tensor) -> Tensor:
        new = NewRows(inputs)
        columns, positions = self._places(new)
        attended = upload(new.slot_columns(), self._device)
        for index, layer in enumerate(self._layers):
            rows = layer.attention_norm(hidden if index else first_inputs)
            self._store(index, rows, columns, positions)
            if is_last := layer is self._layers[-1]:  # Of its other rows, only the keys and values are needed.
                wanted = upload(np.array(new.wanted, np.int64), self._device)
                hidden, rows, positions = hidden[wanted], rows[wanted], positions[wanted]
                if not len(wanted):
                    break
            keys, values = (stored[attended] for stored in self._pool.tensors[index])
            visible = upload(_mask(new, layer.attention.spec)[new.wanted if is_last else slice(None)], self._device)
            hidden = hidden + layer.attention.attend(rows, positions, keys, values, visible)
            hidden = hidden + layer.mlp(layer.mlp_norm(hidden))
        return hidden

    def _places(self, new: NewRows) -> Sequence[Tensor]:
        """Return each row's column and position, on the device."""
        return upload(np.stack([new.columns, new.positions]), self._device).unbind()

    def _store(self, index: int, rows: Tensor, columns: Tensor, positions: Tensor) -> None:
        new = self._layers[index].attention.keys_and_values(rows, positions)
        if index not in self._pool.tensors:
            self._pool.add_layer(index, new)
        for stored, added in zip(self._pool.tensors[index], new, strict=True):
            stored.index_copy_(0, columns, added)


def _mask(new: NewRows, spec: AttentionSpec) -> NDArray[np.bool_]:
    """Return which row sees which slot. csrc/layers/attention.h has the rules."""
    visible = new.visible(sees_whole_block=spec.sees_whole_block)
    if spec.window < visible.shape[1] and spec.has_block_window:
        block_starts = np.array([cache.positions[slots.start] for cache, slots in new.parts for _ in slots])
        visible &= new.slot_positions() >= block_starts[:, None] - spec.window
    elif spec.window < visible.shape[1]:
        visible &= abs(new.slot_positions() - new.positions[:, None]) < spec.window
    return visible
