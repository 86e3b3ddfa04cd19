"""Translates a GGUF file's metadata into what config.json and generation_config.json would say.

Values are only renamed here. They are checked later, in the same place as those of the JSON files.

Every key of the file's architecture is read, known to be harmless, or refused by name. A key may be missing only if
llama.cpp defines what its absence means, and no model of the family that fits the other keys contradicts that.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from specrace.checkpoints.tensors import StoredTensor
from specrace.errors import SpecraceError, errors_about
from specrace.utils.checks import check_int

_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ORIGINAL_LENGTH = "rope.scaling.original_context_length"
_ROPE_SCALING = {
    "rope.scale_linear": "factor",  # Early files use this key.
    "rope.scaling.factor": "factor",
    _ORIGINAL_LENGTH: "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_OTHER_COMMON_KEYS = (
    *("attention.head_count_kv", "attention.key_length", "attention.sliding_window", "nextn_predict_layers"),
    *("rope.freq_base", "rope.dimension_count", "rope.scaling.type"),
)
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# These keys, and those that start with one that ends in a dot, play no part in the logits of a text.
_HARMLESS = (
    *("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon", "pooling_type", "classifier."),
    *("vision.", "audio.", "mm.", "deepstack_mapping", "n_deepstack_layers"),
)
# A family that does not read one of these keys accepts it only with a value that changes nothing.
_NEUTRAL: dict[str, list[object]] = {
    "attention.causal": [True],
    "attention.clamp_kqv": [0],
    "attention.max_alibi_bias": [0],
    "attention.scale": [0],
    "attention.shared_kv_layers": [0],
    "attention.temperature_scale": [0],
    "attn_logit_softcapping": [0],
    "embedding_scale": [0, 1],
    "expert_count": [0],
    "expert_feed_forward_length": [0],
    "expert_gating_func": [0, 1],
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_shared_count": [0],
    "expert_shared_feed_forward_length": [0],
    "expert_used_count": [0],
    "expert_weights_norm": [True],
    "expert_weights_scale": [0, 1],
    "final_logit_softcapping": [0],
    "leading_dense_block_count": [0],
    "logit_scale": [0, 1],
    "residual_scale": [0, 1],
    "rope.scaling.attn_factor": [1],
    "rope.scaling.yarn_ext_factor": [-1, 1],
    "rope.scaling.yarn_log_multiplier": [0],
    "tensor_data_layout": ["Meta AI original pth", "reference"],
    "use_parallel_residual": [False],
}
# Likewise, it accepts one of these only if it repeats the other key's value.
_SAME_AS = {
    "attention.head_dim": "attention.key_length",
    "attention.value_length": "attention.key_length",
    "attention.value_length_swa": "attention.key_length_swa",
    "rope.dimension_count_swa": "attention.key_length_swa",
    "rope.freq_base_swa": "rope.freq_base",
}
# No other program reads a setting that lacks the architecture's prefix. The last stands for weights that expect
# activations which a fork of llama.cpp rotates.
_FOREIGN_PREFIXES = ("attention.", "rope.", "prism.hadamard.")
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "general.sampling.penalty_last_n": "penalty_last_n",
    "general.sampling.mirostat": "mirostat",
    "general.sampling.xtc_probability": "xtc_probability",
    "general.sampling.sequence": "sampler_sequence",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
_OLLAMA_PARAMS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "mirostat")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "stop": "stop_strings",
}
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_last_n": 64}
_CONTROL = 3  # This is GGUF's token type.
_END_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


class GgufLayout(NamedTuple):
    """How llama.cpp's converter writes the models of one family.

    Attributes:
        architecture: The file's `general.architecture`.
        end_tokens: The tokens that end a turn or a text if the vocabulary has them. Most files name only one.
        interleaved: Whether the converter interleaves the two halves of each query and key head.
        settings: The family's own metadata keys, without the architecture's prefix, and the config key for each. A file
            belongs to the family only if it sets them all, which tells apart families that share an architecture.
        optional: More such keys, which do not decide the family.
        required: The keys that a file must have, beside those that every family needs.
        required_past: Keys that a file must have if its context is longer than the length beside each.
        required_with_yarn: Keys that a file must have if it uses YaRN.
        required_without_yarn: Keys that a file must have if it does not.
        harmless: The keys that play no part in this family's logits. One that ends in a dot is a prefix.
        translate: Finishes the config where renaming is not enough. It also gets the file's tensors.
        may_lack_embedding: Whether the file may be a draft head that uses its target's.
    """

    architecture: str
    end_tokens: Collection[str] = ()
    interleaved: bool = False
    settings: Mapping[str, str] = {}
    optional: Mapping[str, str] = {}
    required: tuple[str, ...] = ()
    required_past: Mapping[str, int] = {}
    required_with_yarn: tuple[str, ...] = ()
    required_without_yarn: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ()
    translate: Callable[[dict[str, Any], Mapping[str, StoredTensor]], dict[str, Any]] = lambda config, _: config
    may_lack_embedding: bool = False


def model_config(
    name: str, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], layouts: Mapping[str, GgufLayout]
) -> dict[str, Any]:
    """Return a config whose `model_type` is a key of `layouts`, and which says `from_gguf`."""
    prefix = f"{metadata.get('general.architecture')}."
    stated = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    model_type = _model_type(name, metadata, stated, layouts)
    layout = layouts[model_type]
    if foreign := next((key for key in metadata if key.startswith(_FOREIGN_PREFIXES)), None):
        raise _unsupported(name, foreign)
    if "expert_feed_forward_length" in stated and "feed_forward_length" not in layout.required:
        # A model without dense networks need not state their size.
        stated.setdefault("feed_forward_length", stated["expert_feed_forward_length"])
    has_long_rope = any(tensor in tensors for tensor in ROPE_TENSORS[1:])
    if unread := next(_unread_keys(stated, layout, has_long_rope=has_long_rope), None):
        raise _unsupported(name, prefix + unread)
    required = _required_keys(stated, layout, has_long_rope=has_long_rope)
    if missing := next((key for key in required if key not in stated), None):
        raise SpecraceError(f"{name} lacks the setting {prefix}{missing}; convert the model to GGUF again")
    own_keys = {**layout.settings, **layout.optional}
    own_config = {config_key: stated.pop(key) for key, config_key in own_keys.items() if key in stated}
    scaling = _rope_scaling(name, prefix, stated, tensors)
    window, context = stated.get("attention.sliding_window"), stated["context_length"]
    if window and not (isinstance(window, int) and isinstance(context, int) and window >= context):
        raise _unsupported(name, f"{prefix}attention.sliding_window")  # The file does not say in which layers.
    embedding = tensors.get("token_embd.weight")
    is_whole = layout.may_lack_embedding if embedding is None else len(embedding.shape) == 2
    if not is_whole:
        raise SpecraceError(f"{name} lacks the matrix token_embd.weight; use a file that holds a whole model")

    config = _renamed(stated, _REQUIRED) | {
        "model_type": model_type,
        "from_gguf": True,
        "vocab_size": stated.get("vocab_size") if embedding is None else embedding.shape[0],
        "num_key_value_heads": _common_value(stated.get("attention.head_count_kv")),
        "head_dim": stated.get("attention.key_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_theta": stated.get("rope.freq_base", 10000),
        "rope_scaling": scaling,
        "rotary_dim": stated.get("rope.dimension_count"),
        "eos_token_id": _end_token_ids(metadata, layout.end_tokens) or None,
    }
    with errors_about(f"the header of {name}"):
        num_blocks = check_int("block_count", stated["block_count"], 1)
        if num_draft_layers := check_int("nextn_predict_layers", stated.get("nextn_predict_layers", 0), 0):
            # The last blocks are a head for multi-token prediction. Lists by layer count them too.
            count = config["num_hidden_layers"] = num_blocks - num_draft_layers
            own_config = {key: each[:count] if isinstance(each, list) else each for key, each in own_config.items()}
        return layout.translate(config | own_config, tensors)


def _required_keys(stated: Mapping[str, Any], layout: GgufLayout, *, has_long_rope: bool) -> Iterator[str]:
    """Yield the keys that the family always needs, and those that the file's other keys call for."""
    yield from (*_REQUIRED, *layout.required)
    context, kind = stated.get("context_length"), stated.get("rope.scaling.type")
    yield from (key for key, length in layout.required_past.items() if isinstance(context, int) and context > length)
    if has_long_rope:
        yield from (_ORIGINAL_LENGTH, "rope.scaling.attn_factor")
    elif "rope.scaling.factor" in stated and _ORIGINAL_LENGTH in stated:
        yield "rope.scaling.type"  # It would default to linear, which has no use for an original length.
    if kind in ("linear", "yarn") and "rope.scale_linear" not in stated:
        yield "rope.scaling.factor"
    yield from (_ORIGINAL_LENGTH, *layout.required_with_yarn) if kind == "yarn" else layout.required_without_yarn


def _unread_keys(stated: Mapping[str, Any], layout: GgufLayout, *, has_long_rope: bool) -> Iterator[str]:
    """Yield the keys that may change the logits, and that nothing reads."""
    harmless = (*_HARMLESS, *layout.harmless)
    known = {*_REQUIRED, *_ROPE_SCALING, *_OTHER_COMMON_KEYS, *layout.settings, *layout.optional, *harmless}
    known |= {"rope.scaling.attn_factor"} if has_long_rope else set()
    prefixes = tuple(key for key in harmless if key.endswith("."))
    implied = dict(stated)
    with suppress(KeyError, TypeError, ZeroDivisionError):  # The checks of these two keys come later.
        implied.setdefault("attention.key_length", stated["embedding_length"] // stated["attention.head_count"])
    for key, value in stated.items():
        is_neutral = value in _NEUTRAL.get(key, ()) or (key in _SAME_AS and value == implied.get(_SAME_AS[key]))
        if not (key in known or key.startswith(prefixes) or is_neutral):
            yield key


def _rope_scaling(
    name: str, prefix: str, stated: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> dict[str, Any] | None:
    """Some scalings are stored as tensors, with a factor for each frequency."""
    listed, long, short = (tensors[each].read_floats().tolist() if each in tensors else None for each in ROPE_TENSORS)
    scaling, kind = _renamed(stated, _ROPE_SCALING), stated.get("rope.scaling.type", "linear")
    is_scaled = kind != "none" and (scaling.get("factor") or kind != "linear")
    if listed is long is short is None:
        return scaling | {"rope_type": kind} if is_scaled else None
    tensor = next(each for each in ROPE_TENSORS if each in tensors).removesuffix(".weight")
    if is_scaled and (kind, scaling.get("factor")) != ("linear", 1) and not (kind == "longrope" and listed is None):
        raise _unsupported(name, f"{prefix}rope.scaling beside the tensor {tensor}")
    if long is short is None:
        return {"rope_type": "listed", "factors": listed}
    if listed is not None:
        raise _unsupported(name, f"{tensor} beside the factors of LongRoPE")
    factors = {"long_factor": long, "short_factor": short}
    return scaling | factors | {"rope_type": "longrope", "attention_factor": stated.get("rope.scaling.attn_factor", 1)}


def generation_config(metadata: Mapping[str, Any], ollama_params: Mapping[str, Any] | None = None) -> dict[str, Any]:
    config = _renamed(metadata, _SAMPLING)
    if ollama_params is not None:
        config = _OLLAMA_DEFAULTS | config | _renamed(ollama_params, _OLLAMA_PARAMS)
    if config.get("penalty_last_n") == 0:  # In llama.cpp, an empty window turns the penalty off.
        config.pop("repetition_penalty", None)
    if isinstance(top_k := config.get("top_k"), int) and top_k < 0:
        config["top_k"] = 0
    return config


def control_token_id(metadata: Mapping[str, Any], text: object) -> int | None:
    with suppress(KeyError, ValueError, IndexError, TypeError, AttributeError):  # The tokenizer reports a bad list.
        token_id: int = metadata["tokenizer.ggml.tokens"].index(text)
        return token_id if metadata["tokenizer.ggml.token_type"][token_id] == _CONTROL else None
    return None


def _unsupported(name: str, setting: str) -> SpecraceError:
    remedy = "use the model's safetensors files, or a GGUF file that llama.cpp's converter made"
    return SpecraceError(f"{name} has the unsupported setting {setting}; {remedy}")


def _model_type(
    name: str, metadata: Mapping[str, Any], stated: Mapping[str, Any], layouts: Mapping[str, GgufLayout]
) -> str:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind == "adapter" or "adapter.type" in metadata:
        raise SpecraceError(
            f"{name} is a LoRA adapter, not a model; merge it into its base with llama.cpp's llama-export-lora, "
            "or give the PEFT folder that it was made from"
        )
    if kind != "model":
        raise SpecraceError(f"{name} is of the type {kind!r}, not a model; use a file that holds a whole model")
    same = {model_type: each for model_type, each in layouts.items() if each.architecture == architecture}
    fitting = [model_type for model_type, each in same.items() if all(map(stated.get, each.settings))]
    if not fitting:
        remedy = f"use a model of one of the types {', '.join(layouts)}"
        raise SpecraceError(f"{name} has the unsupported architecture {architecture!r}; {remedy}")
    return max(fitting, key=lambda model_type: len(layouts[model_type].settings))


def _end_token_ids(metadata: Mapping[str, Any], texts: Collection[str]) -> list[Any]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    by_text = [tokens.index(text) for text in texts if text in tokens] if isinstance(tokens, list) else []
    listed = metadata.get("tokenizer.ggml.eos_token_ids")  # Ollama's converter writes it.
    named = [metadata[key] for key in _END_KEYS if key in metadata] + (listed if isinstance(listed, list) else [])
    return named + by_text


def _common_value(value: object) -> object:
    """Some files list a setting by layer, although it is the same in all."""
    return value[0] if isinstance(value, list) and value and all(each == value[0] for each in value) else value


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {new: values[old] for old, new in names.items() if old in values}
