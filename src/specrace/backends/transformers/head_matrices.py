"""The matrices of a draft head: its own, and those that it shares with its target."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrace.backends.head_kit import PANEL_SIZE, Linear
from specrace.backends.transformers.linear import fast_product
from specrace.backends.transformers.memory import reporting_out_of_memory, upload
from specrace.backends.transformers.wrapped_model import WrappedModel, fixed_modes
from specrace.errors import SpecraceError

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Matrix:
    """It may lie on another device than the head, as a target's output layer does under `device_map`."""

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
        others = _outputs_of(panels[num_first:], self.num_outputs)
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
        outputs = slice(self.num_outputs) if panels is None else self._upload(_outputs_of(panels, self.num_outputs))
        return _as_logits(self._forward(rows)[:, outputs], scale, cap)

    def look_up(self, indices: Sequence[int]) -> Tensor:
        chosen = self._upload(indices)
        if self._is_embedding:
            scale = next((each.embed_scale for each in self._module.modules() if hasattr(each, "embed_scale")), 1)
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


def _outputs_of(panels: NDArray[np.int32], num_outputs: int) -> NDArray[np.int64]:
    outputs = (panels[:, None] * PANEL_SIZE + np.arange(PANEL_SIZE, dtype=np.int64)).ravel()
    return outputs[outputs < num_outputs]


def _as_logits(scores: Tensor, scale: float, cap: float) -> Tensor:
    scores = scores if scale == 1 else scores * scale
    return torch.tanh(scores / cap) * cap if cap > 0 else scores
