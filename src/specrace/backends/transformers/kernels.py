"""The kernels that our calls use in place of the usual ones: attention under a tree mask, and bf16 products on a CPU.

Without bf16 instructions, PyTorch converts all weights again for each row. Checking eight guesses then costs eight
calls, and no drafter can gain anything. Our kernel reads the model's own weights in place.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from specrace import _native
from specrace.utils.isa import chosen_isa

TREE_ATTENTION = "specrace_sdpa"


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The inputs are [batch, head, row, dimension], and the result is [batch, row, head, dimension].

    Given a mask and several rows, transformers' SDPA wrapper copies the keys and values once for each query head that
    shares them. Stacking those heads' queries as further rows needs no copy.
    """
    batch_size, num_heads, num_rows, _ = query.shape
    group_size = num_heads // key.shape[1]
    stacked = query.reshape(batch_size, key.shape[1], group_size * num_rows, -1)
    attended = torch.nn.functional.scaled_dot_product_attention(
        stacked, key, value, mask.repeat(1, 1, group_size, 1), scale=scale
    )
    return attended.reshape(batch_size, num_heads, num_rows, -1).transpose(1, 2).contiguous()


def _tree_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend under a tree mask, which FlashAttention cannot take."""
    is_special = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if query.shape[1] == key.shape[1] or attention_mask is None or attention_mask.shape[1] != 1 or is_special:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return grouped_attention(query, key, value, attention_mask, options.get("scaling")), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)


class _WithoutCudnnAttention:
    """A context in which PyTorch's attention does not use cuDNN.

    On H100 and later GPUs, PyTorch may prefer cuDNN for `scaled_dot_product_attention`. cuDNN builds a plan for each
    new shape, which takes longer than a whole forward pass, and in decoding nearly every call has a new number of keys.
    The switch is for the whole process, so the first call to begin turns it off, and the last to end restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_calls = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_calls:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                # A caller who has turned off the kernel of last resort has chosen among the others, and may need cuDNN.
                if torch.backends.cuda.math_sdp_enabled():
                    torch.backends.cuda.enable_cudnn_sdp(False)
            self._num_calls += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._num_calls -= 1
            if not self._num_calls:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


without_cudnn_attention = _WithoutCudnnAttention()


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
        layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and "forward" not in vars(layer)]
        products = {layer: fast_product(layer.weight) for layer in layers if type(layer.weight) is torch.nn.Parameter}
        self._forwards = {layer: functools.partial(_forward, layer, fast) for layer, fast in products.items() if fast}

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
