"""How llama.cpp's converter writes a head in a file of its own.

Each layout turns the header into the config that the head would have beside safetensors weights.
"""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import gemma4
from specrace.models.dense import FULL, SLIDING, per_layer
from specrace.models.spec import Tensors
from specrace.utils.checks import check_int, invalid_value


def _own_layers(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Only the tensors tell whether the layers are Qwen3's, and how many tokens the output layer has."""
    num_tokens = next(iter(tensors["d2t"].shape), 0) if "d2t" in tensors else None
    layer_type = "qwen3" if "blk.0.attn_q_norm.weight" in tensors else "llama"
    return config | {"transformer_layer_config": {"model_type": layer_type}, "draft_vocab_size": num_tokens}


def _eagle3(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """The taps name the inputs of layers, as in the dialect of speculators."""
    return _own_layers(config, tensors) | {"speculators_model_type": "eagle3"}


def _dflash(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """One architecture serves DFlash, DFlash 2 and DSpark. Its taps name the inputs of layers."""
    config = _own_layers(config, tensors)
    if not isinstance(taps := config.pop("target_layers", []), list):
        raise invalid_value("target_layers", taps, "a list of layers")
    config["target_layer_ids"] = [check_int("each of target_layers", tap, 0) - 1 for tap in taps] or None
    if config.get("sliding_window"):
        config["layer_types"] = [SLIDING if slides else FULL for slides in per_layer(config, "sliding_window_pattern")]
    if "markov_w1.weight" in tensors:
        return config | {"architectures": ["DSpark"], "markov_rank": (0, *tensors["markov_w1.weight"].shape)[-1]}
    return config | {"architectures": ["DFlash2" if "selector_top_k" in config else "DFlash"]}


def _assistant(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """The converter drops the clusters of tokens."""
    return config | {"text_config": gemma4.GGUF.translate(config, tensors)}


def _unchanged(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


HEAD_LAYOUTS = {
    "eagle3": GgufLayout(
        "eagle3",
        interleaved=True,
        optional=_unchanged("target_hidden_size", "norm_before_residual", "norm_before_fc")
        | {"target_layers": "eagle_aux_hidden_state_layer_ids"},
        required=("target_layers",),
        translate=_eagle3,
        may_lack_embedding=True,
    ),
    "dflash": GgufLayout(
        "dflash",
        optional={
            **_unchanged("target_layers", "block_size", "sample_from_anchor"),
            **_unchanged("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
            "attention.causal": "is_causal",
            "attention.sliding_window": "sliding_window",
            "attention.sliding_window_pattern": "sliding_window_pattern",
            "embedding_scale": "input_embedding_scale",
            "logit_scale": "output_multiplier",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        required=("block_size",),
        harmless=("has_confidence_head", "rope.dimension_sections"),  # A text has the same position in each section.
        translate=_dflash,
        may_lack_embedding=True,
    ),
    "gemma4_assistant": gemma4.GGUF._replace(
        architecture="gemma4-assistant",
        optional={
            **gemma4.GGUF.optional,
            "embedding_length_out": "backbone_hidden_size",
            "nextn_predict_layers": "num_assistant_layers",  # It counts all the layers, so none may be set apart.
        },
        required=(*gemma4.GGUF.required, "embedding_length_out"),
        translate=_assistant,
    ),
}
