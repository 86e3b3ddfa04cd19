"""The blocks of a draft head's layers: Llama's and Qwen3's, and Qwen3.5's gated attention and mixture of experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from specrace.backends.transformers.attention import grouped_attention
from specrace.backends.transformers.memory import upload
from specrace.models.shapes import Place, TensorMap
from specrace.models.spec import AttentionSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from specrace.backends.transformers.torch_kit import TorchKit

Function = Callable[[Tensor], Tensor]


class LayerWeights(NamedTuple):
    """Loads one layer's tensors by their roles."""

    kit: "TorchKit"
    spec: ModelSpec
    tensors: TensorMap
    layer: int

    def linear(self, role: str) -> Function:
        biases = self.tensors.get(Place(f"{role}.bias", self.layer), [])
        return self.kit.linear(self.tensors[Place(role, self.layer)][0], *biases).multiply

    def norm(self, role: str) -> Function:
        """A norm that the layer lacks does nothing."""
        if (stored := self.tensors.get(Place(role, self.layer))) is None:
            return lambda rows: rows
        return self.kit.norm(stored[0].read_floats() + np.float32(self.spec.norm_offset), self.spec.norm_epsilon)

    def experts(self, role: str) -> Tensor:
        """Return them as [expert, output, input]."""
        return self.kit.stack(self.tensors[Place(f"expert_{role}", self.layer)])


class Attention:
    """Keys and values are [row, head, dimension], as in the pool."""

    def __init__(self, weights: LayerWeights, spec: AttentionSpec) -> None:
        self.spec = spec
        self._query, self._key, self._value, self._output = map(weights.linear, ["query", "key", "value", "output"])
        self._query_norm, self._key_norm = weights.norm("query_norm"), weights.norm("key_norm")
        self._frequencies = upload(np.array(spec.rope.frequencies, np.float32), weights.kit.like.device)

    def keys_and_values(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (each(rows).view(len(rows), self.spec.num_kv_heads, -1) for each in (self._key, self._value))
        return self._rotated(self._key_norm(keys), positions), values

    def attend(self, rows: Tensor, positions: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        spec = self.spec
        queries, *gates = self._query(rows).view(len(rows), spec.num_heads, -1, spec.head_dim).unbind(2)
        queries = self._rotated(self._query_norm(queries), positions)
        queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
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
            outputs = _through(rows[:, None, None], *(each[chosen] for each in self._experts))[:, :, 0]
        else:
            outputs = _through(rows, *self._experts)[chosen, torch.arange(len(rows), device=rows.device)[:, None]]
        mixed = (outputs * shares[..., None]).sum(1).to(rows.dtype)
        return mixed + self._shared(rows) * self._shared_weight(rows).sigmoid()


def _through(rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (silu(rows @ gate.mT) * (rows @ up.mT)) @ down.mT
