"""Tiny random models of many families, built by transformers. Windows are short, so that texts run past them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # the usual 0.02 gives a model that ignores its context
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512}
_WINDOWS = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.5, 2.0, 4.0, 8.0]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}

# By name: the model type, its settings, and the drafts that it should take.
FAMILIES = {
    "llama": ("llama", _LLAMA, "trees"),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 8}, "trees"),
    "qwen2": ("qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "trees"),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16}, "trees"),
    "gemma2": ("gemma2", _LLAMA | _WINDOWS | {"attn_logit_softcapping": 2.0}, "trees"),
    "gemma3": ("gemma3_text", _LLAMA | _WINDOWS, "trees"),
    "gemma4": (
        "gemma4_text",
        _LLAMA
        | _WINDOWS
        | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 16, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
        "trees",
    ),
    "phi3": ("phi3", _LLAMA | {"sliding_window": 8}, "trees"),
    "phi3-longrope": (
        "phi3",
        _LLAMA | {"original_max_position_embeddings": 16, "rope_parameters": _LONG_ROPE},
        "trees",
    ),
    "gpt2": ("gpt2", {"n_positions": 512}, "trees"),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}, "trees"),
    "qwen3-moe": ("qwen3_moe", _LLAMA | _EXPERTS, "trees"),
    "bloom": ("bloom", {}, "chains"),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 8}, "chains"),
    "qwen3.5": (
        "qwen3_5_text",
        _LLAMA | _DELTA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
        "chains",
    ),
    "rwkv": ("rwkv", {"context_length": 512}, "none"),
}


def tiny_model(family, *, blur=0.0, **changes):
    """With a small `blur`, the model is a good draft for the one without."""
    model_type, settings, _ = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | settings | changes)).eval()
    with torch.no_grad():
        for weights in model.parameters():
            weights += blur * torch.randn_like(weights)
    return model


def tiny_multimodal_model():
    text = _COMMON | FAMILIES["gemma3"][1]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 8}, mm_tokens_per_image=4
    )
    return AutoModelForCausalLM.from_config(config).eval()


def greedy_tokens(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()


def random_prompt(length, seed=0):
    return torch.randint(1, 64, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
