"""The `HeadKit` of the transformers back end. Its rows are tensors like the model's hidden states.

Nothing but `to_host` reads from the device, so the host queues a whole draft step and waits only for the sampler.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrace.backends.base import Logits
from specrace.backends.head_kit import HeadLayers
from specrace.backends.transformers.head_layers import TorchLayers
from specrace.backends.transformers.head_matrices import Matrix, shared_matrix
from specrace.backends.transformers.memory import reporting_out_of_memory, upload
from specrace.backends.transformers.wrapped_model import WrappedModel, fixed_modes
from specrace.checkpoints import StoredTensor
from specrace.models.shapes import TensorMap
from specrace.models.spec import ModelSpec


class TorchKit:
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
        """It works in fp32. Squares overflow fp16, and bf16 would lose most of what Qwen3.5 adds to a weight of 1."""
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

    def to_host(self, rows: Tensor) -> NDArray[np.float32]:
        return rows.to("cpu", torch.float32).numpy()

    @reporting_out_of_memory()
    def logits(self, scores: Tensor, token_ids: NDArray[np.intp] | None) -> Logits:
        if token_ids is None:
            return self._logits_of(scores)
        rows = scores.new_full((len(scores), self.output_layer.num_outputs), -math.inf)
        rows[:, upload(token_ids, scores.device)] = scores
        return self._logits_of(rows)
