"""Our own matrix products for bf16 models, on processors where PyTorch has no good one.

Without bf16 instructions, PyTorch converts all weights again for each row. Checking eight guesses then costs eight
calls, and no drafter can gain anything. Our kernel reads the model's own weights in place.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specrace import _native
from specrace.utils.isa import chosen_isa


def torch_lacks_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return not any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class FastLinears:
    """The linear layers of a model that our kernel can run. On most processors there are none."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._isa = chosen_isa()
        is_wanted = self._isa != "portable" and torch_lacks_bf16()
        # Subclasses, and layers that accelerate has hooked, do more than multiply.
        layers = [each for each in model.modules() if type(each) is torch.nn.Linear and "forward" not in vars(each)]
        self._forwards = {each: functools.partial(self._forward, each) for each in layers if is_wanted and _fits(each)}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Replace the layers' products for one call only, since the model may be the caller's own."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]

    def _forward(self, layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.dtype != torch.bfloat16 or torch.compiler.is_compiling():
            return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
        rows = inputs.reshape(-1, layer.in_features).contiguous()
        results = torch.empty((len(rows), layer.out_features), dtype=torch.float32)
        weights, values = layer.weight.view(torch.uint16).numpy(), rows.view(torch.uint16).numpy()
        _native.multiply_unpacked(self._isa, torch.get_num_threads(), weights, values, results.numpy())
        if layer.bias is not None:
            results += layer.bias
        return results.to(torch.bfloat16).view(*inputs.shape[:-1], layer.out_features)


def _fits(layer: torch.nn.Linear) -> bool:
    weights = layer.weight
    is_plain = type(weights) is torch.nn.Parameter and weights.is_cpu and weights.is_contiguous()
    return is_plain and weights.dtype == torch.bfloat16 and layer.in_features % 32 == layer.out_features % 32 == 0
