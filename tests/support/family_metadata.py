"""The GGUF metadata that llama.cpp's converter writes for each family's config."""

import math

from support.family_configs import FULL, LINEAR, SLIDING, layer_types, text_config

ARCHITECTURES = {
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "ministral3": "mistral3",
    "mistral": "mistral3",
}
# Their RoPE turns neighbouring values of a head, where transformers pairs its two halves.
LLAMA_LIKE = ("llama", "granite", "granitemoe", "smollm3", "mistral3")

# By GGUF key: the config's key. Each is written if the config has it.
_COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_COPIED_FROM_ROPE = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def _qwen3_5(text):
    rope, num_heads = text["rope_parameters"], text["linear_num_value_heads"]
    num_extra = text.get("mtp_num_hidden_layers", 0)
    return {
        "block_count": text["num_hidden_layers"] + num_extra,
        "nextn_predict_layers": num_extra or None,
        "attention.recurrent_layers": [kind == LINEAR for kind in text["layer_types"]] + [False] * num_extra,
        "full_attention_interval": text["full_attention_interval"],
        "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": text["linear_conv_kernel_dim"],
        "ssm.state_size": text["linear_key_head_dim"],
        "ssm.group_count": text["linear_num_key_heads"],
        "ssm.time_step_rank": num_heads,
        "ssm.inner_size": num_heads * text["linear_value_head_dim"],
    }


def _gemma4(text):
    slides = [kind == SLIDING for kind in text["layer_types"]]
    settings = {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": text["num_kv_shared_layers"],
        "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
        "rope.freq_base": float(text["rope_parameters"][FULL]["rope_theta"]),
        "rope.freq_base_swa": float(text["rope_parameters"][SLIDING]["rope_theta"]),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: text["global_head_dim"], f"{key}_swa": text["head_dim"]}
    if heads := text["num_global_key_value_heads"]:
        settings["attention.head_count_kv"] = [text["num_key_value_heads"] if slide else heads for slide in slides]
    if text.get("use_double_wide_mlp"):
        inner, num_shared = text["intermediate_size"], text["num_kv_shared_layers"]
        settings["feed_forward_length"] = [inner] * (len(slides) - num_shared) + [2 * inner] * num_shared
    return settings


def _lfm2(text):
    return {
        "attention.head_count_kv": [text["num_key_value_heads"] * (kind == FULL) for kind in layer_types(text)],
        "attention.layer_norm_rms_epsilon": text["norm_eps"],
        "shortconv.l_cache": text["conv_L_cache"],
        "vocab_size": text["vocab_size"],
        "leading_dense_block_count": text.get("num_dense_layers"),
        "expert_gating_func": 2 if "num_experts" in text else None,
    }


def _phi3(text, head_dim):
    original = text["original_max_position_embeddings"]
    growth = math.log(text["max_position_embeddings"] / original) / math.log(original)
    return {
        "attention.sliding_window": text.get("sliding_window") or 0,
        "rope.dimension_count": int(head_dim * text.get("partial_rotary_factor", 1)),
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": math.sqrt(1 + growth) if text.get("rope_scaling") else None,
    }


def family_metadata(config):
    """The architecture's name and its keys, without the tokenizer's."""
    text = text_config(config)
    architecture = ARCHITECTURES[text["model_type"]]
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    settings = {key: text.get(source) for key, source in _COPIED.items()}
    settings |= {key: rope.get(source) for key, source in _COPIED_FROM_ROPE.items()}
    settings |= {
        "rope.freq_base": float(rope.get("rope_theta") or text.get("rope_theta", 0)),
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "attention.rope_pattern": [bool(turns) for turns in text.get("no_rope_layers", ())] or None,
        "expert_count": text.get("num_local_experts") or text.get("num_experts"),
        "expert_used_count": text.get("num_experts_per_tok") or text.get("top_k_experts"),
        "expert_shared_feed_forward_length": text.get("shared_intermediate_size")
        or text.get("shared_expert_intermediate_size"),
    }
    if architecture in LLAMA_LIKE:
        settings |= {"vocab_size": text["vocab_size"], "rope.dimension_count": head_dim}
    if architecture in ("gemma3", "gemma4", "gpt-oss"):
        settings["attention.sliding_window"] = text["sliding_window"]
    if architecture == "gpt-oss":
        settings["expert_feed_forward_length"] = text["intermediate_size"]
    elif architecture.startswith("qwen35"):
        settings |= _qwen3_5(text)
    elif architecture == "gemma4":
        settings |= _gemma4(text)
    elif architecture.startswith("lfm2"):
        settings |= _lfm2(text)
    elif architecture == "phi3":
        settings |= _phi3(text, head_dim)
    return architecture, {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
