"""DFlash, which guesses a block of tokens in one pass, and DSpark, which adds a bias from each guess's predecessor."""

from typing import Any

from specrace.models.dense import factor, flag, size, with_attention
from specrace.models.heads.spec import (
    HeadSpec,
    TargetShape,
    llama_layers,
    read_raw_taps,
    read_taps,
    require_equal,
    vocabulary_parts,
)
from specrace.models.spec import MAX_SIZE, AttentionSpec, ModelSpec
from specrace.utils.checks import check_choice, check_int

_NAMES = {
    "fc": ("fc",),
    "feature_norm": ("hidden_norm",),
    "markov_embedding": ("markov_head.markov_w1",),
    "markov_output": ("markov_head.markov_w2",),
}
_MAX_BLOCK_SIZE = 64


def read_dflash(config: dict[str, Any], target: TargetShape, *, is_dspark: bool) -> HeadSpec:
    """Every row of DSpark's block guesses the token after its own. DFlash's masks guess their own, as a rule."""
    model = _with_block_attention(llama_layers(config, target, _NAMES), config)
    width, taps = model.hidden_size, _taps(config, target, len(model.layers))
    require_equal("hidden size", width, target.hidden_size)
    parts, num_draft_tokens = vocabulary_parts(config, model)
    parts |= {"fc": (width, len(taps) * width), "feature_norm": (width,), "final_norm": (width,)}
    if config.get("markov_rank"):
        check_choice("markov_head_type", config.get("markov_head_type", "vanilla"), ["vanilla"])
        rank = size(config, "markov_rank")
        parts |= {"markov_embedding": (model.vocab_size, rank), "markov_output": (parts["lm_head"][0], rank)}
    model = model._replace(
        embedding_scale=factor(config, "input_embedding_scale", 1),
        logit_scale=factor(config, "output_multiplier", 1),
        logit_cap=factor(config, "final_logit_softcapping", 0) if config.get("final_logit_softcapping") else 0,
    )
    first_guessing_row = 0 if flag({"sample_from_anchor": is_dspark} | config, "sample_from_anchor") else 1
    usual_size = 8 if "speculators_model_type" in config else 16
    return HeadSpec(
        "dspark" if is_dspark else "dflash",
        model,
        parts,
        taps,
        optional=("embedding",) if num_draft_tokens else ("embedding", "lm_head"),
        num_draft_tokens=num_draft_tokens,
        block_size=check_int(
            "block_size", config.get("block_size", usual_size), 1 + first_guessing_row, _MAX_BLOCK_SIZE
        ),
        mask_token=check_int("mask_token_id", config.get("mask_token_id"), 0, model.vocab_size - 1),
        first_guessing_row=first_guessing_row,
    )


def _with_block_attention(model: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    """Unless the config says otherwise, full layers see the whole block, and sliding ones are causal."""
    is_speculators = "speculators_model_type" in config
    for index, layer in enumerate(model.layers):
        assert isinstance(layer.mixer, AttentionSpec)
        is_causal = layer.mixer.window < MAX_SIZE and not flag(config, "sliding_window_non_causal")
        if config.get("is_causal") is not None:
            is_causal = flag(config, "is_causal")
        model = with_attention(model, [index], sees_whole_block=not is_causal, has_block_window=is_speculators)
    return model


def _taps(config: dict[str, Any], target: TargetShape, num_layers: int) -> tuple[int, ...]:
    if config.get("aux_hidden_state_layer_ids") is not None:
        return read_raw_taps(config, "aux_hidden_state_layer_ids", target)
    if config.get("target_layer_ids") is None:
        spread = [round(1 + index * (target.num_layers - 4) / max(num_layers - 1, 1)) for index in range(num_layers)]
        config = {"target_layer_ids": spread if num_layers > 1 else [target.num_layers // 2]}
    return read_taps(config, "target_layer_ids", target, shift=1)
