"""LFM2 with a mixture of experts in all but its first layers.

The router's scores are sigmoids. A bias for each expert takes part in choosing the experts, but not in weighting them.
"""

from collections.abc import Mapping
from typing import Any

from specrace.checkpoints import StoredTensor
from specrace.models import lfm2
from specrace.models.dense import factor, flag
from specrace.models.experts import GGUF_SETTINGS, expert_names, read_moe
from specrace.models.spec import ModelSpec
from specrace.utils.checks import check_int, invalid_value

TENSOR_NAMES = {**lfm2.TENSOR_NAMES, **expert_names("feed_forward.", "w1", "w3", "w2")}
_BIAS_NAMES = {"selection_bias": ("model.layers.{}.feed_forward.expert_bias", "blk.{}.exp_probs_b.bias")}
_DEFAULTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "num_dense_layers": 2}
_DEFAULTS |= {"intermediate_size": 7168, "use_expert_bias": True, "norm_topk_prob": True}
_SIGMOID = 2  # The number of this gating function in a GGUF file.
_REQUIRED = {
    **GGUF_SETTINGS,
    "expert_feed_forward_length": "moe_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "expert_gating_func": "expert_gating_func",
}


def _translate(config: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    if config["expert_gating_func"] != _SIGMOID:
        raise invalid_value("expert_gating_func", config["expert_gating_func"], f"{_SIGMOID}, which stands for sigmoid")
    if config.get("routed_scaling_factor") == 0:  # In llama.cpp, this means no scale.
        config = config | {"routed_scaling_factor": 1}
    return lfm2.translate(config, tensors)


GGUF = lfm2.GGUF._replace(
    architecture="lfm2moe",
    optional={**lfm2.GGUF.optional, **_REQUIRED, "expert_weights_scale": "routed_scaling_factor"},
    required=(*lfm2.GGUF.required, *_REQUIRED, "feed_forward_length"),
    translate=_translate,
)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    spec = lfm2.hybrid_spec(config, TENSOR_NAMES | (_BIAS_NAMES if flag(config, "use_expert_bias") else {}))
    moe = read_moe(config, "moe_intermediate_size")._replace(
        renormalizes=flag(config, "norm_topk_prob"),
        has_sigmoid_scores=True,
        weight_scale=factor(config, "routed_scaling_factor", 1),
    )
    num_dense = check_int("num_dense_layers", config["num_dense_layers"], 0)
    sparse = (layer._replace(intermediate_size=0, moe=moe) for layer in spec.layers[num_dense:])
    return spec._replace(layers=(*spec.layers[:num_dense], *sparse))
