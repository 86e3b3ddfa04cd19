"""Our own matrix products for bf16 models, on processors where PyTorch has no good one.

Without bf16 instructions, PyTorch converts all weights again for each row. Checking eight guesses then costs eight
calls, and no drafter can gain anything. Our kernel reads the model's own weights in place.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specrace import _native
from specrace.utils.isa import chosen_isa


def torch_lacks_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return not any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def fast_product(weight: Tensor) -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    """Return our stand-in for `torch.nn.functional.linear`, if it can run this matrix and is faster."""
    fits = weight.is_cpu and weight.is_contiguous() and weight.dtype == torch.bfloat16
    if fits and not any(size % 32 for size in weight.shape) and (isa := chosen_isa()) != "portable":
        return functools.partial(_product, isa) if torch_lacks_bf16() else None
    return None


def _product(isa: str, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.dtype != torch.bfloat16 or torch.compiler.is_compiling():
        return torch.nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, weight.shape[1]).contiguous()
    results = torch.empty((len(rows), len(weight)), dtype=torch.float32)
    weights, values = weight.view(torch.uint16).numpy(), rows.view(torch.uint16).numpy()
    _native.multiply_unpacked(isa, torch.get_num_threads(), weights, values, results.numpy())
    if bias is not None:
        results += bias
    return results.to(torch.bfloat16).view(*inputs.shape[:-1], len(weight))


class FastLinears:
    """The linear layers of a model that our kernel can run. On most processors there are none."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Subclasses, and layers that accelerate has hooked, do more than multiply.
        layers = [each for each in model.modules() if type(each) is torch.nn.Linear and "forward" not in vars(each)]
        products = {each: fast_product(each.weight) for each in layers if type(each.weight) is torch.nn.Parameter}
        self._forwards = {each: functools.partial(_forward, each, fast) for each, fast in products.items() if fast}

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


def _forward(layer: torch.nn.Linear, product: Callable[..., Tensor], inputs: Tensor) -> Tensor:
    return product(inputs, layer.weight, layer.bias)
