"""From a GGUF file's metadata to what config.json and generation_config.json would say.

Values are only renamed here. They are checked where the JSON files' are.
"""

from collections.abc import Mapping
from typing import Any

from specrace.checkpoints.gguf.tensors import GgufTensor
from specrace.errors import SpecraceError

_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE_SCALING = {
    "rope.scale_linear": "factor",  # in early files
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Settings that change the logits and that our decoder lacks, each with the values that turn it off.
_UNSUPPORTED: dict[str, list[object]] = {
    "attention.causal": [True],
    "attention.clamp_kqv": [0],
    "attention.max_alibi_bias": [0],
    "attention.scale": [0],
    "attention.sliding_window_pattern": [],
    "attention.temperature_scale": [0],
    "attn_logit_softcapping": [0],
    "embedding_scale": [0, 1],
    "final_logit_softcapping": [0],
    "logit_scale": [0, 1],
    "residual_scale": [0, 1],
    "rope.dimension_sections": [],
    "rope.scaling.attn_factor": [1],
    "rope.scaling.yarn_ext_factor": [-1, 1],
    "rope.scaling.yarn_log_multiplier": [0],
    "use_parallel_residual": [False],
}
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_END_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# A generation_config.json lists several tokens that end a turn or a text, but most files keep the id of only one.
_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_QWEN_END_TOKENS = ("<|im_end|>", "<|endoftext|>")


def model_config(name: str, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    """`tensors` are under the file's own names. They show what the metadata leaves out."""
    family = _family(name, metadata)
    stated = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    if stated.get("expert_count"):
        raise SpecraceError(f"{name} is a mixture of experts; use a dense Llama, Mistral, Qwen2 or Qwen3 model")
    if lacking := [f"{family}.{key}" for key in _REQUIRED if key not in stated]:
        raise SpecraceError(f"{name} lacks the setting {lacking[0]}; convert the model to GGUF again")
    for key, neutral_values in _UNSUPPORTED.items():
        if key in stated and stated[key] not in neutral_values:
            raise _unsupported(name, f"{family}.{key}")
    embedding = tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise SpecraceError(f"{name} lacks the matrix token_embd.weight; use a file that holds a whole model")

    config = _renamed(stated, _REQUIRED) | {
        "model_type": family,
        "vocab_size": embedding.shape[0],
        "num_key_value_heads": stated.get("attention.head_count_kv"),
        "head_dim": stated.get("attention.key_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_theta": stated.get("rope.freq_base", 10000),
        "rotary_dim": stated.get("rope.dimension_count"),
        "eos_token_id": _end_token_ids(family, metadata) or None,
    }
    scaling, kind = _renamed(stated, _ROPE_SCALING), stated.get("rope.scaling.type", "linear")
    if kind != "none" and (scaling.get("factor") or kind != "linear"):
        config["rope_scaling"] = scaling | {"rope_type": kind}
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, worked out for each frequency
        if "rope_scaling" in config and (kind, scaling.get("factor")) != ("linear", 1):
            raise _unsupported(name, f"{family}.rope.scaling beside the tensor rope_freqs")
        config["rope_scaling"] = {"rope_type": "listed", "factors": tensors["rope_freqs.weight"].read_floats().tolist()}
    if window := stated.get("attention.sliding_window"):
        if family == "llama":
            config |= {"model_type": "mistral", "sliding_window": window}
        elif not _covers_context(window, stated["context_length"]):
            raise _unsupported(name, f"{family}.attention.sliding_window")  # the file does not say in which layers
    return config


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return _renamed(metadata, _SAMPLING)


def _covers_context(window: object, context_length: object) -> bool:
    return isinstance(window, int) and isinstance(context_length, int) and window >= context_length


def _unsupported(name: str, setting: str) -> SpecraceError:
    return SpecraceError(f"{name} has the unsupported setting {setting}; use the model's safetensors files")


def _family(name: str, metadata: Mapping[str, Any]) -> str:
    family, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind == "adapter" or "adapter.type" in metadata:
        raise SpecraceError(
            f"{name} is a LoRA adapter, not a model; merge it into its base with llama.cpp's llama-export-lora, "
            "or give the PEFT folder that it was made from"
        )
    if kind != "model":
        raise SpecraceError(f"{name} is of the type {kind!r}, not a model; use a file that holds a whole model")
    if family not in _ARCHITECTURES:
        raise SpecraceError(
            f"{name} has the unsupported architecture {family!r}; use a Llama, Mistral, Qwen2 or Qwen3 model"
        )
    return str(family)


def _end_token_ids(family: str, metadata: Mapping[str, Any]) -> list[Any]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    texts = _END_TOKENS if family == "llama" else _QWEN_END_TOKENS
    by_text = [tokens.index(text) for text in texts if text in tokens] if isinstance(tokens, list) else []
    return [metadata[key] for key in _END_KEYS if key in metadata] + by_text


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {new: values[old] for old, new in names.items() if old in values}
