"""Rewrites a header from Ollama's converter as the one that llama.cpp's converter writes for the same model.

Ollama's files have other names for some keys and tensors, hold the vision and audio encoders too, and leave out what
Ollama's engine knows by itself: some settings, the pre-tokenizer and the chat template. The text model's weights have
llama.cpp's norm offsets and order of heads. The facts are from `convert/`, `llama/compat/` and the former
`model/models/` in github.com/ollama/ollama.

A setting is dropped only if its value changes nothing. Any other stays, and is refused by name when the header is read.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints.gguf.blocks import QuantizedRows
from specrace.checkpoints.tensors import RowReader, StoredTensor, View, every_other_row, like, to_floats

_ENCODER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_IMAGE_KEYS = (
    *("image_token_id", "image_token_index", "vision_start_token_id", "vision_end_token_id", "spatial_merge_size"),
    *("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"),
)
_NEUTRAL: dict[str, list[object]] = {
    "norm_top_k_prob": [True],
    "rope.scaling.mscale": [1],
    "ssm.v_head_reordered": [True],
    # For these, the converter writes Go's zero value if the config has none.
    "feed_forward_length": [0],
    "rope.scaling.factor": [0],
    "rope.scaling.type": ["", "default"],
    "rope.scaling.yarn_beta_fast": [0],
    "rope.scaling.yarn_beta_slow": [0],
}
_MTP_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
_EARLY_MXFP4 = "the unknown type 4"  # Ollama took this number before ggml had one for MXFP4.
_NORMAL, _USER_DEFINED = 1, 4  # These are GGUF's token types.


@dataclass
class _Header:
    """The keys of `settings` lack the architecture's prefix, and those of `tokenizer` lack "tokenizer.ggml."."""

    settings: dict[str, Any]
    tokenizer: dict[str, Any]
    tensors: dict[str, StoredTensor]
    template: str | None

    def rename(self, pattern: str, new: str) -> None:
        """Rename the tensors whose names match, unless the new name is taken."""
        for name in list(self.tensors):
            if (renamed := re.sub(pattern, new, name)) not in self.tensors:
                self.tensors[renamed] = self.tensors.pop(name)

    def per_token(self, key: str) -> list[Any]:
        values = self.tokenizer.get(key)
        return values if isinstance(values, list) else []

    def name_pre_tokenizer(self, name: str) -> None:
        if self.tokenizer.get("pre", "default") == "default":
            self.tokenizer["pre"] = name

    def supply_template(self, name: str, marker: str, **constants: int) -> None:
        """Use one of our templates if the file has none, and its vocabulary has the token `marker`."""
        if not self.template and marker in self.per_token("tokens"):
            source = resources.files(__package__).joinpath("templates", f"{name}.jinja").read_text("utf-8")
            self.template = "".join(f"{{% set {key} = {value} %}}" for key, value in constants.items()) + source


def from_ollama(
    metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Return the metadata and the tensors under llama.cpp's conventions. Those of other converters are unchanged."""
    stated = str(metadata.get("general.architecture"))
    architecture = "gpt-oss" if stated == "gptoss" else stated
    if architecture not in _FAMILIES or not _is_from_ollama(stated, metadata, tensors):
        return dict(metadata), dict(tensors)
    others = {key: value for key, value in metadata.items() if not key.startswith((f"{stated}.", "tokenizer.ggml."))}
    header = _Header(
        _under(f"{stated}.", metadata),
        _under("tokenizer.ggml.", metadata),
        {name: tensor for name, tensor in tensors.items() if not name.startswith(_ENCODER_TENSORS)},
        metadata.get("tokenizer.chat_template"),
    )
    settings = header.settings
    if "rope.global.freq_base" in settings and settings.get("final_logit_softcapping") == 30:
        del settings["final_logit_softcapping"]  # The converter that wrote the first key gave Gemma 3 Gemma 2's cap.
    for old, new in _KEY_NAMES.items():
        if old in settings and settings.setdefault(new, settings[old]) == settings[old]:
            del settings[old]
    for key in [key for key, value in settings.items() if key in _IMAGE_KEYS or value in _NEUTRAL.get(key, ())]:
        del settings[key]
    if (experts := header.tensors.get("blk.0.ffn_down_exps.weight")) and experts.shape:
        settings.setdefault("expert_feed_forward_length", experts.shape[-1])
    _fit_vocabulary(header)
    _FAMILIES[architecture](header)
    others |= {"general.architecture": architecture, "tokenizer.chat_template": header.template}
    others |= {f"{architecture}.{key}": value for key, value in settings.items()}
    return others | {f"tokenizer.ggml.{key}": value for key, value in header.tokenizer.items()}, header.tensors


def _is_from_ollama(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> bool:
    """No key names the converter, but llama.cpp's writes none of these, and always names the model."""
    kind = metadata.get("tokenizer.ggml.model")
    return (
        architecture == "gptoss"
        or (architecture == "lfm2" and "output_norm.weight" in tensors)
        or any(f"{architecture}.{key}" in metadata for key in (*_KEY_NAMES, *_IMAGE_KEYS, "ssm.v_head_reordered"))
        or any(name.startswith((*_ENCODER_TENSORS, "mtp.")) for name in tensors)
        or (kind == "gpt2" and "tokenizer.ggml.scores" in metadata and "general.name" not in metadata)
        or (kind, metadata.get("tokenizer.ggml.pre")) == ("llama", "gemma4")
    )


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _fit_vocabulary(header: _Header) -> None:
    """Drop the image tokens that have no row in the embedding, and name the tokens of spare rows by their ids."""
    embedding = header.tensors.get("token_embd.weight")
    for key in "tokens", "scores", "token_type":
        if embedding and embedding.shape and header.per_token(key):
            header.tokenizer[key] = header.per_token(key)[: embedding.shape[0]]
    if "[PAD0]" in (tokens := header.per_token("tokens")):
        first = tokens.index("[PAD0]")
        spare = [
            f"[PAD{at}]" if each == f"[PAD{at - first}]" else each for at, each in enumerate(tokens[first:], first)
        ]
        header.tokenizer["tokens"] = tokens[:first] + spare


def _gemma3(header: _Header) -> None:
    settings, context = header.settings, header.settings.get("context_length")
    for key, value in {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}.items():
        settings.setdefault(key, value)
    # Every model from 4B up scales its RoPE. The first files of those with vision understate their context.
    is_large = "vision.block_count" in settings or (isinstance(context, int) and context > 32768)
    if is_large and "rope.scaling.type" not in settings:
        settings["rope.scaling.type"] = "linear"
        settings.setdefault("rope.scaling.factor", 8.0)
    if header.tokenizer.get("model") == "llama":
        header.tokenizer.setdefault("add_space_prefix", False)
        # The converter calls SentencePiece's user-defined pieces normal, such as "<table>" and runs of newlines. They
        # have the score 0, as does one learnt piece: the best, which comes just before the one with the score -1.
        types, scores = header.per_token("token_type"), header.per_token("scores")
        if len(types) == len(scores) and -1 in scores:
            header.tokenizer["token_type"] = [
                _USER_DEFINED if (kind, score) == (_NORMAL, 0) and following != -1 else kind
                for kind, score, following in zip(types, scores, [*scores[1:], None], strict=True)
            ]
    header.supply_template("gemma3", "<start_of_turn>")


def _gemma4(header: _Header) -> None:
    header.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")
    is_e_model = bool(header.settings.get("embedding_length_per_layer_input"))
    header.supply_template("gemma4", "<|turn>", is_e_model=is_e_model)


def _lfm2(header: _Header) -> None:
    header.rename(r"^output_norm\.", "token_embd_norm.")
    header.name_pre_tokenizer("lfm2")
    if (gate := header.tensors.get("blk.0.ffn_gate.weight")) and gate.shape:
        header.settings["feed_forward_length"] = gate.shape[0]  # Some files state the size before its adjustment.


def _mistral3(header: _Header) -> None:
    settings = header.settings
    context, original = settings.get("context_length"), settings.get("rope.scaling.original_context_length")
    if "rope.scaling.type" not in settings and isinstance(context, int) and isinstance(original, int) and original:
        # The first files of Ministral 3 state only the length from which YaRN stretches the context.
        settings |= {"rope.scaling.type": "yarn", "rope.scaling.factor": context / original}
        settings.setdefault("rope.scaling.yarn_log_multiplier", 1.0)
    header.name_pre_tokenizer("tekken")
    # Mistral numbers its formats: 7 is Small 3.1's, 11 is Small 3.2's, and 13 is that of the models with YaRN.
    version = 7 if "[ARGS]" not in header.per_token("tokens") else 13 if "rope.scaling.type" in settings else 11
    header.supply_template("mistral3", "[SYSTEM_PROMPT]", version=version)


def _gpt_oss(header: _Header) -> None:
    header.settings.setdefault("rope.scaling.type", "yarn")
    header.name_pre_tokenizer("gpt-4o")
    header.supply_template("gpt_oss", "<|channel|>")
    header.rename(r"\.attn_out\.", ".attn_output.")
    header.rename(r"\.ffn_norm\.", ".post_attention_norm.")
    tensors = header.tensors
    for name, tensor in list(tensors.items()):
        if tensor.dtype == _EARLY_MXFP4 and tensor.shape and tensor.shape[-1] % 32 == 0:
            tensor = tensors[name] = _EarlyMxfp4(**like(replace(tensor, dtype="MXFP4")))
        if ".ffn_gate_up_exps." in name:  # The rows of gate and up alternate, as in safetensors.
            del tensors[name]
            for first, role in enumerate(["gate", "up"]):
                tensors[name.replace("gate_up", role)] = every_other_row(tensor, first)


def _qwen3_5(header: _Header) -> None:
    settings, tensors = header.settings, header.tensors
    header.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    counts = settings.get("attention.head_count_kv")
    if isinstance(counts, list) and 0 in counts:
        settings["attention.head_count_kv"] = [count for count in counts if count]
        settings["attention.recurrent_layers"] = [not count for count in counts]
    block = settings.get("block_count")
    if "mtp.fc.weight" in tensors and isinstance(block, int) and "nextn_predict_layers" not in settings:
        settings |= {"block_count": block + 1, "nextn_predict_layers": 1}
        for old, new in _MTP_NAMES.items():
            if tensor := tensors.pop(old, None):
                # The converter adds the offset only where a name ends in "_norm.weight", as in the head's layer.
                tensors[f"blk.{block}.{new}"] = _PlusOne(**like(tensor, dtype="F32")) if "norm" in old else tensor
        header.rename(r"^(mtp\.layers\.0)\.mlp\.experts\.(\d+)\.(\w+)_proj\.", r"\1.ffn_\3.\2.")
        header.rename(r"^mtp\.layers\.0\.", f"blk.{block}.")
    header.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


_FAMILIES: dict[str, Callable[[_Header], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "mistral3": _mistral3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
}


@dataclass(frozen=True)
class _PlusOne(View):
    def row_reader(self) -> RowReader:
        return lambda start, stop: to_floats(self.source.read_rows(start, stop)) + np.float32(1)


@dataclass(frozen=True)
class _EarlyMxfp4(View):
    """A byte holds two neighbouring weights, where ggml's holds two that lie half a block apart."""

    def row_reader(self) -> RowReader:
        return lambda start, stop: _interleave_halves(self.source.read_rows(start, stop))

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        rows = self.source.read_quantized(start, stop)
        return rows._replace(quants=_interleave_halves(rows.quants))


def _interleave_halves(rows: NDArray[Any]) -> NDArray[Any]:
    return rows.reshape(-1, 2, 16).swapaxes(1, 2).reshape(rows.shape)
