"""A tiny config.json for each model family, spelt as its publisher spells it."""

from support.tiny import EOS

SLIDING, FULL, LINEAR, CONV = "sliding_attention", "full_attention", "linear_attention", "conv"

_COMMON = {
    "vocab_size": 77,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_GRANITE = {
    "rope_theta": 1500.0,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.171875,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.625,
    "logits_scaling": 0.75,
}
_LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 44}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_QWEN3_MOE = _QWEN_EXPERTS | {"head_dim": 20, "rope_theta": 3000.0, "decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "full_attention_interval": 4,
    "head_dim": 40,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 700.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 2, 1],
    },
}
_QWEN3_5_MOE = _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 52}
_ALTERNATING = {"layer_types": [LINEAR, FULL] * 2, "full_attention_interval": 2, "mtp_num_hidden_layers": 0}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "head_dim": 20, "sliding_window": 9}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 20,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 300.0,
}
_GEMMA4 = _GEMMA | {
    "pad_token_id": EOS,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "global_head_dim": 40,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 77,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
}
_GEMMA4_E = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 28,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 44}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 1.0}
_GPT_OSS = _LOCAL_EXPERTS | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 9,
    "head_dim": 20,
    "attention_bias": True,
    "swiglu_limit": 7.0,
    "rope_theta": 1500.0,
    "rope_scaling": _YARN | {"truncate": False},
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_MINISTRAL3 = {
    "head_dim": 20,
    "sliding_window": None,
    "rope_parameters": _YARN
    | {"type": "yarn", "rope_theta": 1500.0, "factor": 32.0, "original_max_position_embeddings": 16, "beta_fast": 2.0}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25},
}
_LFM2 = {"num_hidden_layers": 4, "norm_eps": 2**-10, "conv_L_cache": 3, "conv_bias": False, "tie_word_embeddings": True}
# transformers turns these into the common intermediate size.
_LFM2_BLOCK = {"block_ff_dim": 120, "block_ffn_dim_multiplier": 1.05, "block_multiple_of": 8}
_LFM2_MOE = _LFM2 | _QWEN_EXPERTS | {"layer_types": [CONV, CONV, FULL, CONV], "num_dense_layers": 1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
_SIGLIP = _VISION | {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 8}
_PIXTRAL = _VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 8, "head_dim": 8}


def _long_rope(num_pairs):
    return {
        "type": "longrope",
        "short_factor": [1 + pair / 16 for pair in range(num_pairs)],
        "long_factor": [1.25 + pair / 2 for pair in range(num_pairs)],
    }


def _text(model_type, class_name, settings, **more):
    return {"architectures": [f"{class_name}ForCausalLM"], "model_type": model_type} | _COMMON | settings | more


def _multimodal(model_type, class_name, vision, text_type, settings, **more):
    text = {"model_type": text_type} | _COMMON | settings | more
    return {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision,
    }


FAMILY_CONFIGS = {
    "granite": _text("granite", "Granite", _GRANITE),
    "granitemoe": _text("granitemoe", "GraniteMoe", _GRANITE | _LOCAL_EXPERTS),
    "granitemoeshared": _text(
        "granitemoeshared", "GraniteMoeShared", _GRANITE | _LOCAL_EXPERTS, shared_intermediate_size=52
    ),
    "mixtral": _text("mixtral", "Mixtral", _LOCAL_EXPERTS, num_experts_per_tok=2, rope_theta=2000.0),
    "qwen2_moe": _text(
        "qwen2_moe",
        "Qwen2Moe",
        _QWEN_EXPERTS,
        shared_expert_intermediate_size=52,
        norm_topk_prob=False,
        rope_theta=3000.0,
        sliding_window=9,
        use_sliding_window=False,
    ),
    "qwen3_moe": _text("qwen3_moe", "Qwen3Moe", _QWEN3_MOE, norm_topk_prob=True),
    "qwen3_moe_mixed": _text(
        "qwen3_moe", "Qwen3Moe", _QWEN3_MOE, norm_topk_prob=False, num_hidden_layers=3, mlp_only_layers=[1]
    ),
    "qwen3_5": _multimodal("qwen3_5", "Qwen3_5", _QWEN_VISION, "qwen3_5_text", _QWEN3_5, tie_word_embeddings=True),
    "qwen3_5_text": _text(
        "qwen3_5_text", "Qwen3_5", _QWEN3_5 | _ALTERNATING, linear_key_head_dim=12, linear_conv_kernel_dim=3
    ),
    # The multimodal one has its experts in two fused tensors, and the text one has three matrices for each expert.
    "qwen3_5_moe": _multimodal("qwen3_5_moe", "Qwen3_5Moe", _QWEN_VISION, "qwen3_5_moe_text", _QWEN3_5_MOE),
    "qwen3_5_moe_text": _text("qwen3_5_moe_text", "Qwen3_5Moe", _QWEN3_5_MOE | _ALTERNATING, linear_num_value_heads=2),
    "gemma3_text": _text("gemma3_text", "Gemma3", _GEMMA3, sliding_window_pattern=6, num_key_value_heads=1),
    "gemma3_scaled": _text(
        "gemma3_text",
        "Gemma3",
        _GEMMA3,
        num_hidden_layers=3,
        sliding_window_pattern=2,
        query_pre_attn_scalar=12,
        final_logit_softcapping=6.0,
    ),
    "gemma3": _multimodal(
        "gemma3",
        "Gemma3",
        _SIGLIP,
        "gemma3_text",
        _GEMMA3,
        sliding_window=40,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    | {"mm_tokens_per_image": 4},
    "gemma4_text": _text("gemma4_text", "Gemma4", _GEMMA4),
    "gemma4_e": _multimodal("gemma4", "Gemma4", _VISION, "gemma4_text", _GEMMA4_E),
    "gemma4_moe": _multimodal("gemma4", "Gemma4", _VISION, "gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS, sliding_window=40),
    "gpt_oss": _text("gpt_oss", "GptOss", _GPT_OSS),
    "gpt_oss_mxfp4": _text(
        "gpt_oss", "GptOss", _GPT_OSS, hidden_size=96, intermediate_size=160, quantization_config=_MXFP4
    ),
    "lfm2": _text("lfm2", "Lfm2", _LFM2 | _LFM2_BLOCK, full_attn_idxs=[2], rope_theta=3000.0),
    "lfm2_moe": _text(
        "lfm2_moe",
        "Lfm2Moe",
        _LFM2_MOE,
        use_expert_bias=True,
        rope_parameters={"rope_type": "default", "rope_theta": 700.0},
    ),
    "lfm2_moe_scaled": _text(
        "lfm2_moe",
        "Lfm2Moe",
        _LFM2_MOE | {"num_hidden_layers": 2, "layer_types": [FULL, CONV], "num_dense_layers": 0, "conv_L_cache": 5},
        use_expert_bias=False,
        norm_topk_prob=False,
        routed_scaling_factor=0.75,
        tie_word_embeddings=False,
    ),
    "phi3": _text("phi3", "Phi3", {"rope_theta": 900.0, "sliding_window": 40, "original_max_position_embeddings": 512}),
    "phi3_longrope": _text(
        "phi3",
        "Phi3",
        {"num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True, "rope_theta": 900.0},
        partial_rotary_factor=0.75,
        original_max_position_embeddings=16,
        rope_scaling=_long_rope(9),
    ),
    "smollm3": _text(
        "smollm3",
        "SmolLM3",
        {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1], "no_rope_layer_interval": 4},
        rope_theta=5000.0,
        tie_word_embeddings=True,
    ),
    "ministral": _text(
        "ministral",
        "Ministral",
        {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, SLIDING], "sliding_window": 9},
        head_dim=20,
        rope_theta=5000.0,
    ),
    "ministral3": _text("ministral3", "Ministral3", _MINISTRAL3),
    "mistral3": _multimodal(
        "mistral3", "Mistral3", _PIXTRAL, "mistral", {"head_dim": 20, "rope_theta": 5000.0, "sliding_window": None}
    ),
    "mistral3_ministral3": _multimodal(
        "mistral3", "Mistral3", _PIXTRAL, "ministral3", _MINISTRAL3, tie_word_embeddings=True
    ),
}

# With these sizes, every matrix has rows of whole 256-value blocks. A family takes those that it has.
_WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "block_multiple_of": 256,
    "moe_intermediate_size": 256,
    "shared_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "hidden_size_per_layer_input": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "global_head_dim": 128,
    "query_pre_attn_scalar": 64,
    "attention_multiplier": 0.078125,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 4,
    "num_local_experts": 4,
}


def text_config(config):
    return config.get("text_config", config)


def layer_types(text):
    """None stands for a type that the config does not list."""
    layers = range(text["num_hidden_layers"])
    if "full_attn_idxs" in text:
        return [FULL if index in text["full_attn_idxs"] else CONV for index in layers]
    return text.get("layer_types", [None for _ in layers])


def family_config(name, whole_blocks=False, **changes):
    """The config of FAMILY_CONFIGS, with `changes` to its text model."""
    config = FAMILY_CONFIGS[name]
    text = dict(text_config(config))
    if whole_blocks:
        text |= {key: size for key, size in _WHOLE_BLOCKS.items() if text.get(key)}
        if name == "phi3_longrope":
            text["rope_scaling"] = _long_rope(24)
    text |= changes
    if "text_config" not in config:
        return text
    return config | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
