"""Qwen3.5 and its successors. Most layers have a gated delta block, and the others gated attention with partial RoPE.

llama.cpp's converter adds the norms' offset of one, turns the logarithms of the decay rates into the rates, and tiles
the value heads.
"""

from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import qwen2, qwen3
from specrace.models.dense import FULL, attention_biases, dense_spec, flag, layer_types, size, with_attention
from specrace.models.rope import read_partial_rope
from specrace.models.spec import MAX_TAPS, Floats, ModelSpec, Shapes
from specrace.utils.checks import invalid_value

_EXACT = Context(prec=30, traps=[])  # The C library's exp differs in the last bit between systems.
_DELTA = "model.layers.{}.linear_attn"
TENSOR_NAMES = {
    **qwen3.TENSOR_NAMES,
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    "delta_qkv": (f"{_DELTA}.in_proj_qkv", "blk.{}.attn_qkv"),
    "delta_gate": (f"{_DELTA}.in_proj_z", "blk.{}.attn_gate"),
    "delta_qkv+delta_gate": ("blk.{}.attn_qkv_gate",),
    "delta_beta": (f"{_DELTA}.in_proj_b", "blk.{}.ssm_beta"),
    "delta_decay": (f"{_DELTA}.in_proj_a", "blk.{}.ssm_alpha"),
    "delta_beta+delta_decay": ("blk.{}.ssm_beta_alpha",),
    "delta_output": (f"{_DELTA}.out_proj", "blk.{}.ssm_out"),
    "delta_convolution": (f"{_DELTA}.conv1d", "blk.{}.ssm_conv1d"),
    "delta_rates": (f"{_DELTA}.A_log", "blk.{}.ssm_a"),
    "delta_step_biases": (f"{_DELTA}.dt_bias", "blk.{}.ssm_dt.bias"),
    "delta_norm": (f"{_DELTA}.norm", "blk.{}.ssm_norm"),
}
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
_OPTIONAL = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_value_size",
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": "full_attention_interval",
    "rope.dimension_sections": "mrope_section",  # The sections differ only for images.
}
_REQUIRED = (*(key for key in _OPTIONAL if key.startswith("ssm.")), "rope.freq_base", "rope.dimension_count")
GGUF = GgufLayout("qwen35", qwen2.GGUF.end_tokens, optional=_OPTIONAL, required=_REQUIRED)


class DeltaSpec(NamedTuple):
    """A gated delta block. `RecurrentSpec` describes the methods."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int
    has_tiled_heads: bool  # Value head h uses key head h % num_key_heads.
    has_log_rates: bool  # The checkpoint stores log(-rate) for each decay rate.

    def block(self) -> tuple[str, tuple[int, ...]]:
        return "GatedDelta", (self.num_key_heads, self.has_tiled_heads)

    def shapes(self, hidden: int) -> Shapes:
        heads, values = self.num_value_heads, self.num_value_heads * self.value_dim
        channels = 2 * self.num_key_heads * self.key_dim + values
        return {
            "delta_qkv": (channels, hidden),
            "delta_beta": (heads, hidden),
            "delta_decay": (heads, hidden),
            "delta_gate": (values, hidden),
            "delta_output": (hidden, values),
            "delta_convolution": (channels, self.convolution_width),
            "delta_rates": (heads,),
            "delta_step_biases": (heads,),
            "delta_norm": (self.value_dim,),
        }

    def constants(self, role: str, stored: Floats) -> Floats:
        if role != "delta_rates" or not self.has_log_rates:
            return stored
        return np.array([-_EXACT.exp(Decimal(rate)) for rate in stored.tolist()], float).astype(np.float32)

    def cache_floats(self, hidden: int) -> tuple[int, int]:
        values = self.num_value_heads * self.value_dim
        return self.key_dim * values, 2 * self.num_key_heads * self.key_dim + values + 2 * self.num_value_heads

    def shrunk(self, few: Callable[[int, int], int]) -> "DeltaSpec":
        group = self.num_value_heads // self.num_key_heads
        count = few(self.num_key_heads, group * self.value_dim)
        return self._replace(num_key_heads=count, num_value_heads=count * group)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    from_gguf = flag(config, "from_gguf")
    spec = dense_spec(config, TENSOR_NAMES, biased=attention_biases(config), qk_norm=True, rope=read_partial_rope)
    spec = with_attention(spec, is_gated=True)
    num_key_heads = size(config, "linear_num_key_heads", 16, 4096)
    num_value_heads = size(config, "linear_num_value_heads", 32, 4096)
    if num_value_heads % num_key_heads:
        raise invalid_value("linear_num_key_heads", num_key_heads, f"a divisor of the {num_value_heads} value heads")
    value_dim = size(config, "linear_value_size", 128 * num_value_heads) // num_value_heads
    delta = DeltaSpec(
        num_key_heads,
        num_value_heads,
        key_dim=size(config, "linear_key_head_dim", 128, 512),
        value_dim=size(config, "linear_value_head_dim", value_dim, 512),
        convolution_width=size(config, "linear_conv_kernel_dim", 4, MAX_TAPS),
        has_tiled_heads=from_gguf,
        has_log_rates=not from_gguf,
    )
    kinds = layer_types(config, "linear_attention", "full_attention_interval", 4)
    layers = [
        layer if kind == FULL else layer._replace(mixer=delta) for layer, kind in zip(spec.layers, kinds, strict=True)
    ]
    return spec._replace(layers=tuple(layers), norm_offset=0 if from_gguf else 1)
