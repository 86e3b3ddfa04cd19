"""What the mixtures of experts have in common: their config keys, and most of their tensor names."""

from collections.abc import Mapping
from typing import Any

from specrace.models.dense import size
from specrace.models.spec import ModelSpec, MoeSpec, TensorNames

_MAX_EXPERTS = 2**17  # This limits all the layers' experts together.
GGUF_SETTINGS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}


def expert_names(block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> TensorNames:
    """Return the names of experts in the module `block` of a layer, whether each has its own tensors or not.

    The first GGUF files of Mixtral have a tensor for each expert too.
    """
    experts = f"model.layers.{{}}.{block}experts"
    return {
        "router": (f"model.layers.{{}}.{block}gate", "blk.{}.ffn_gate_inp"),
        "expert_gate": (f"{experts}.{{}}.{gate}", "blk.{}.ffn_gate.{}", "blk.{}.ffn_gate_exps"),
        "expert_up": (f"{experts}.{{}}.{up}", "blk.{}.ffn_up.{}", "blk.{}.ffn_up_exps"),
        "expert_down": (f"{experts}.{{}}.{down}", f"{experts}.down_proj", "blk.{}.ffn_down.{}", "blk.{}.ffn_down_exps"),
        "expert_gate+expert_up": (f"{experts}.gate_up_proj", "blk.{}.ffn_gate_up_exps"),
    }


def read_moe(config: Mapping[str, Any], size_key: str, per_token_key: str = "num_experts_per_tok") -> MoeSpec:
    """transformers saves the number of experts under either of two keys."""
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count = size(config, count_key, most=_MAX_EXPERTS // size(config, "num_hidden_layers"))
    return MoeSpec(count, size(config, per_token_key, most=count), size(config, size_key))


def with_experts(spec: ModelSpec, moe: MoeSpec) -> ModelSpec:
    """Put the mixture in place of every layer's dense network."""
    return spec._replace(layers=tuple(layer._replace(intermediate_size=0, moe=moe) for layer in spec.layers))
