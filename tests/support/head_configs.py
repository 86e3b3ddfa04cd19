"""A tiny target and config.json for each kind of draft head, spelt as its publisher spells it."""

from typing import NamedTuple

from support.family_configs import FAMILY_CONFIGS, FULL, SLIDING, text_config

VOCAB_SIZE, WIDTH, NUM_TARGET_LAYERS = 77, 72, 10
MASK_TOKEN = 70

_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "intermediate_size": 88, "num_attention_heads": 6}
# These are arguments of `tiny.write_model`. Any other target is a name in FAMILY_CONFIGS.
TARGETS = {
    "llama": _SIZES | {"num_hidden_layers": NUM_TARGET_LAYERS, "rope_theta": 900.0},
    "qwen3": _SIZES
    | {"num_hidden_layers": NUM_TARGET_LAYERS, "rope_theta": 900.0, "model_type": "qwen3", "head_dim": 20},
}


class Kind(NamedTuple):
    method: str  # It names the set of tensors.
    target: str
    config: dict | None = None  # An MTP head is inside its target, and has no config of its own.
    file: str = "model.safetensors"
    own: tuple[str, ...] = ()  # These are the head's optional tensors.


# A head's sizes and RoPE differ from its target's, so that one read from the wrong config shows.
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 104,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_OLD_ROPE = {"rope_theta": 300.0, "rope_scaling": None}
_NEW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
_WIDE_HEADS = {"head_dim": 28, "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": False}
_REDUCED = {"draft_vocab_size": 53}
_EMBEDDING, _OUTPUT, _VOCABULARY = ("embed_tokens",), ("lm_head",), ("lm_head", "d2t")
_PICKLE = "pytorch_model.bin"


def _qwen3(architecture, *layer_types, **more):
    layers = {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}
    window = {"use_sliding_window": SLIDING in layer_types, "sliding_window": 7 if SLIDING in layer_types else None}
    return _LLAMA | _WIDE_HEADS | {"architectures": [architecture], "model_type": "qwen3"} | layers | window | more


def _llama_eagle3(architecture, **more):
    return _LLAMA | _WIDE_HEADS | _OLD_ROPE | _REDUCED | {"architectures": [architecture]} | more


def _speculators(algorithm, architecture, layer, **more):
    settings = {
        "algorithm": algorithm,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
        "verifier": {"name_or_path": "tiny/target", "architectures": []},
    }
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": settings,
        "transformer_layer_config": {
            key: value for key, value in (layer | _NEW_ROPE).items() if key != "architectures"
        },
        "target_hidden_size": None,
        "draft_vocab_size": VOCAB_SIZE,
    } | more


def _speculators_eagle3(layer, **more):
    return _speculators("eagle3", "Eagle3DraftModel", layer, **more)


def _speculators_block(algorithm, architecture, *layer_types, **more):
    block = {"block_size": 5, "mask_token_id": MASK_TOKEN, "aux_hidden_state_layer_ids": [1, 4, 9]}
    return _speculators(algorithm, architecture, _qwen3("", *layer_types), **block | more)


def _dflash(*layer_types, settings, **more):
    block = {"num_target_layers": NUM_TARGET_LAYERS, "dflash_config": {"mask_token_id": MASK_TOKEN} | settings}
    return _qwen3("DFlashDraftModel", *layer_types, **_OLD_ROPE | block | more)


def _dflash2(*layer_types, settings, **more):
    sizes = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 16}
    return _dflash(*layer_types, settings=sizes | settings, architectures=["DFlash2DraftModel"], **more)


def _dspark(**more):
    block = {"block_size": 3, "mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 3, 5, 8], "num_anchors": 16}
    return _qwen3("Qwen3DSparkModel", FULL, FULL, num_target_layers=NUM_TARGET_LAYERS, **_NEW_ROPE | block | more)


def _assistant(target, *, ordered):
    layers = {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    sizes = {"hidden_size": 44, "intermediate_size": 60, "num_attention_heads": 4, "use_double_wide_mlp": False}
    unused = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": ordered,
        "num_centroids": 11,
        "centroid_intermediate_top_k": 4,
        "tie_word_embeddings": True,
        "text_config": text_config(FAMILY_CONFIGS[target]) | layers | sizes | unused | {"architectures": None},
    }
    return Kind("assistant", target, config)


_MARKOV = {"markov_rank": 12, "markov_head_type": "vanilla"}
_CONFIDENCE = {"enable_confidence_head": True, "confidence_head_with_markov": True}
_SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.75, "final_logit_softcapping": 4.0}
_DEEPSPEC_EAGLE3 = {"target_layer_ids": [0, 2, 4, 6, 8], "ttt_length": 7, "step_loss_decay": 0.8}
_MEDUSA = {"base_model_name_or_path": "tiny/target", "medusa_num_heads": 2, "medusa_num_layers": 1}
_PARD = _qwen3("Qwen3ForCausalLM", FULL, FULL, hidden_size=40, pard_token=MASK_TOKEN, spd_type="pard", **_OLD_ROPE)

KINDS = {
    "mtp": Kind("mtp", "qwen3_5"),
    "mtp_moe": Kind("mtp", "qwen3_5_moe"),
    "mtp_gguf": Kind("mtp", "qwen3_5", file="model.gguf"),
    "mtp_moe_gguf": Kind("mtp", "qwen3_5_moe", file="model.gguf"),
    "assistant": _assistant("gemma4_e", ordered=False),
    "assistant_ordered": _assistant("gemma4_e", ordered=True),
    "assistant_keys_as_values": _assistant("gemma4_text", ordered=False),
    "eagle3": Kind("eagle3", "llama", _LLAMA | _REDUCED, _PICKLE, _VOCABULARY),
    "eagle3_narrow": Kind(
        "eagle3",
        "llama",
        _LLAMA | {"rope_theta": 300.0, "hidden_size": 60, "target_hidden_size": WIDTH, "draft_vocab_size": VOCAB_SIZE},
        own=_VOCABULARY + _EMBEDDING,
    ),
    "eagle3_angelslim": Kind(
        "eagle3", "qwen3", _llama_eagle3("Eagle3LlamaForCausalLM", tie_word_embeddings=True), own=_VOCABULARY
    ),
    "eagle3_specforge": Kind(
        "eagle3",
        "qwen3",
        _llama_eagle3("LlamaForCausalLMEagle3", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 5, 8]}),
        own=_VOCABULARY,
    ),
    "eagle3_specforge_fc_norm": Kind(
        "eagle3", "llama", _llama_eagle3("LlamaForCausalLMEagle3", fc_norm=True, norm_output=True), own=_VOCABULARY
    ),
    "eagle3_speculators": Kind(
        "eagle3",
        "qwen3",
        _speculators_eagle3(_LLAMA | _WIDE_HEADS, norm_before_residual=True, **_REDUCED),
        own=_VOCABULARY + _EMBEDDING,
    ),
    "eagle3_speculators_input_norm": Kind(
        "eagle3",
        "llama",
        _speculators_eagle3(_LLAMA | _WIDE_HEADS, norm_before_fc=True, eagle_aux_hidden_state_layer_ids=[1, 4, 9]),
        own=_OUTPUT,
    ),
    "eagle3_speculators_norm_output": Kind(
        "eagle3",
        "qwen3",
        _speculators_eagle3(
            _qwen3("", FULL, FULL), fc_norm=True, norm_output=True, eagle_aux_hidden_state_layer_ids=[3, 8], **_REDUCED
        ),
        own=_VOCABULARY,
    ),
    "eagle3_deepspec": Kind(
        "eagle3",
        "qwen3",
        _qwen3("Qwen3Eagle3Model", FULL, num_target_layers=NUM_TARGET_LAYERS, **_NEW_ROPE | _DEEPSPEC_EAGLE3),
        own=_OUTPUT + _EMBEDDING,
    ),
    "eagle": Kind("eagle", "llama", _LLAMA, _PICKLE, _EMBEDDING),
    "eagle_qkv_bias": Kind(
        "eagle",
        "llama",
        _LLAMA
        | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
        | {"rope_theta": 300.0, "qkv_bias": True, "bias": False},
        _PICKLE,
        _EMBEDDING,
    ),
    "dflash": Kind("block", "qwen3", _dflash(FULL, FULL, settings={"target_layer_ids": [0, 4, 8]}, block_size=6)),
    "dflash_sliding": Kind("block", "qwen3", _dflash(SLIDING, SLIDING, FULL, settings=_SCALES | {"block_size": 5})),
    "dflash_not_causal": Kind("block", "llama", _dflash(SLIDING, settings={}, block_size=9, is_causal=False)),
    "dflash_speculators": Kind(
        "block", "qwen3", _speculators_block("dflash", "DFlashDraftModel", FULL, FULL, **_REDUCED), own=_VOCABULARY
    ),
    "dflash_speculators_sliding": Kind(
        "block", "qwen3", _speculators_block("dflash", "DFlashDraftModel", SLIDING, FULL, sample_from_anchor=True)
    ),
    "dflash2": Kind("block", "qwen3", _dflash2(FULL, FULL, settings={"target_layer_ids": [0, 4, 8], "block_size": 6})),
    "dflash2_sliding": Kind(
        "block",
        "qwen3",
        _dflash2(
            SLIDING,
            FULL,
            settings=_SCALES
            | {"target_layer_ids": [2, 7], "block_size": 4, "conv_kernel_size": 3, "selector_top_k": 5},
            is_causal=False,
        ),
    ),
    "dspark": Kind("block", "qwen3", _dspark(**_MARKOV | _CONFIDENCE), own=_OUTPUT + _EMBEDDING),
    "dspark_rank_0": Kind(
        "block", "qwen3", _dspark(markov_rank=0, enable_confidence_head=False), own=_OUTPUT + _EMBEDDING
    ),
    "dspark_speculators": Kind(
        "block",
        "qwen3",
        _speculators_block("dspark", "DSparkDraftModel", FULL, FULL, **_MARKOV | _CONFIDENCE | _REDUCED),
        own=_VOCABULARY,
    ),
    "medusa": Kind("medusa", "llama", _MEDUSA, "medusa_lm_head.pt"),
    "pard": Kind("pard", "qwen3", _PARD),
}
# These are the same heads in GGUF files of their own.
_IN_GGUF = ["assistant_keys_as_values", "eagle3_speculators", "eagle3_speculators_input_norm", "dflash_sliding"]
KINDS |= {f"{name}_gguf": KINDS[name]._replace(file="head.gguf") for name in [*_IN_GGUF, "dflash2_sliding"]}
# The converter has another default than speculators for this key, which real configs state.
KINDS["dspark_speculators_gguf"] = Kind(
    "block", "qwen3", KINDS["dspark_speculators"].config | {"sample_from_anchor": True}, "head.gguf", _VOCABULARY
)
KINDS["mtp_gguf_apart"] = Kind("mtp", "qwen3_5", file="head.gguf")
