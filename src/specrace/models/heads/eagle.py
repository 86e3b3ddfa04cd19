"""EAGLE (Li et al. 2024), whose checkpoints also serve EAGLE-2, and EAGLE-3 (Li et al. 2025) in its five dialects."""

from typing import Any

from specrace.models.dense import flag, size, with_attention
from specrace.models.heads.spec import (
    HeadSpec,
    TargetShape,
    llama_layers,
    read_raw_taps,
    read_taps,
    require_equal,
    vocabulary_parts,
)
from specrace.models.shapes import Shapes

_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_EAGLE3_NAMES = {
    "fc": ("fc",),
    "joined_norm": ("input_norm",),
    "embedding_norm": ("midlayer.input_layernorm", "layers.0.input_layernorm"),
    "feature_norm": ("midlayer.hidden_norm", "layers.0.hidden_norm"),
}


def read_eagle(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    """It has neither a norm before its attention nor one at its end."""
    model = llama_layers(config, target, {"fc": ("fc",)})
    require_equal("hidden size", model.hidden_size, target.hidden_size)
    width, layers = model.hidden_size, (model.layers[0]._replace(has_input_norm=False), *model.layers[1:])
    parts: Shapes = {"fc": (width, 2 * width), "embedding": (model.vocab_size, width)}
    return HeadSpec("eagle", model._replace(layers=layers), parts, (target.num_layers,), optional=("embedding",))


def read_eagle3(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    """Its first attention reads a token's embedding and a feature side by side, each through a norm of its own."""
    taps, is_speculators = _taps(config, target), "speculators_model_type" in config
    tap_norms = [f"tap_norm_{index}" for index in range(len(taps) * flag(config, "fc_norm"))]
    names = _EAGLE3_NAMES | {role: (f"fc_norm.{index}",) for index, role in enumerate(tap_norms)}
    model = llama_layers(config, target, names)
    width = model.hidden_size
    require_equal("hidden size", size(config, "target_hidden_size", width), target.hidden_size)
    model = with_attention(model, [0], input_size=2 * width)
    names = dict(model.tensor_names)
    if len(model.layers) == 1:
        names = {
            role: (*dict.fromkeys([*(n.replace("layers.{}", "midlayer") for n in each), *each]),)
            for role, each in names.items()
        }
    model = model._replace(
        layers=(model.layers[0]._replace(has_input_norm=False), *model.layers[1:]), tensor_names=names
    )

    parts, num_draft_tokens = vocabulary_parts(config, model)
    parts |= {"fc": (width, len(taps) * target.hidden_size), "embedding_norm": (width,), "feature_norm": (width,)}
    parts |= dict.fromkeys(tap_norms, (target.hidden_size,))
    if flag(config, "norm_before_fc"):
        parts["joined_norm"] = (len(taps) * target.hidden_size,)
    # For speculators, `norm_output` says what a node's children get. For SpecForge, it says whether there is a norm.
    if is_speculators or config.get("norm_output") is not False:
        parts["final_norm"] = (width,)
    shared = ("embedding",) if num_draft_tokens else ("embedding", "lm_head")
    return HeadSpec(
        "eagle3",
        model,
        parts,
        taps,
        optional=shared if width == target.hidden_size else (),
        num_draft_tokens=num_draft_tokens,
        normed_residual=flag(config, "norm_before_residual"),
        passes_normed=is_speculators and flag(config, "norm_output"),
    )


def _taps(config: dict[str, Any], target: TargetShape) -> tuple[int, ...]:
    """The dialects differ in whether an id names a layer's input or its output."""
    usual = [2, target.num_layers // 2, target.num_layers - 3]
    if config.get("target_layer_ids") is not None:
        return read_taps(config, "target_layer_ids", target, shift=1)
    # Some configs in SpecForge's form name the usual layers by their inputs.
    if config.get(_AUX_LAYERS) in (None, usual):
        return read_raw_taps({"the usual layers": usual}, "the usual layers", target)
    return read_raw_taps(config, _AUX_LAYERS, target, shift="speculators_model_type" not in config)
