"""Attention under a tree mask, without copies of the cache.

Given a mask and several rows, transformers' SDPA wrapper copies the keys and values once for each query head that
shares them. Stacking those heads' queries as further rows needs no copy. FlashAttention takes no such mask at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "specrace_sdpa"


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,  # [batch, head, row, dimension]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    batch_size, num_heads, num_rows, _ = query.shape
    group_size = num_heads // key.shape[1]
    is_special = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if group_size == 1 or attention_mask is None or attention_mask.shape[1] != 1 or is_special:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    stacked = query.reshape(batch_size, key.shape[1], group_size * num_rows, -1)
    attended = torch.nn.functional.scaled_dot_product_attention(
        stacked, key, value, attention_mask.repeat(1, 1, group_size, 1), scale=options.get("scaling")
    )
    return attended.reshape(batch_size, num_heads, num_rows, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)


@contextmanager
def taking_tree_masks(model: Any, config: Any) -> Iterator[None]:
    """Only for the length of a call, since the model may be somebody else's."""
    own = config._attn_implementation_internal
    if own != "eager":
        config._attn_implementation_internal = _NAME if model._supports_sdpa else "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = own
