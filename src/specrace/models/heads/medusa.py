"""Medusa (Cai et al. 2024): for each later position, residual blocks and an output layer on the target's last state."""

from collections.abc import Collection
from typing import Any

from specrace.models.dense import size
from specrace.models.heads.spec import HeadSpec, TargetShape
from specrace.models.shapes import Shapes
from specrace.models.spec import ModelSpec


def read_medusa(config: dict[str, Any], target: TargetShape, tensor_names: Collection[str]) -> HeadSpec:
    """The published configs understate the number of heads, so the tensors decide."""
    depth, width = size(config, "medusa_num_layers", 1, 16), target.hidden_size
    num_heads = max(1, sum(name.endswith(f".{depth}.weight") for name in tensor_names))
    parts: Shapes = {}
    for head in range(num_heads):
        parts |= {f"{head}.{block}.linear": (width, width) for block in range(depth)}
        parts[f"{head}.{depth}"] = (target.vocab_size, width)
    model = ModelSpec(target.vocab_size, width, 0, (), False, 0, {role: (role,) for role in parts})
    return HeadSpec("medusa", model, parts, (target.num_layers,), block_size=num_heads)
