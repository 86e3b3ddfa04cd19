"""The tiny heads of `head_checkpoints` in GGUF files of their own, laid out as llama.cpp's converter does."""

import re

import gguf
import numpy as np
from support.family_configs import SLIDING
from support.family_gguf import add_metadata, gguf_names, rope_tensors
from support.family_metadata import family_metadata
from support.gguf_models import settings_for
from support.head_configs import NUM_TARGET_LAYERS, VOCAB_SIZE, WIDTH

_NAMES = {
    "fc.weight": "fc.weight",
    "d2t": "d2t",
    "hidden_norm.weight": "enc.output_norm.weight",
    "input_norm.weight": "enc.output_norm.weight",
    "layers.0.hidden_norm.weight": "blk.0.attn_norm_2.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    **{f"markov_head.markov_w{number}.weight": f"markov_w{number}.weight" for number in (1, 2)},
    **{f"confidence_head.proj.{part}": f"conf_proj.{part}" for part in ("weight", "bias")},
    **{f"{side}_projection.weight": f"nextn.{side}_projection.weight" for side in ("pre", "post")},
}
_DFLASH_KEYS = {
    **{key: key for key in ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
    "attention.causal": "is_causal",
    "attention.sliding_window": "sliding_window",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "has_confidence_head": "enable_confidence_head",
}


def _name(name, architecture):
    if match := re.fullmatch(r"layers\.(\d+)\.(attention|mlp)_conv\.(.+)", name):
        part = "base" if match[3] == "base_kernel" else "proj.weight"
        return f"blk.{match[1]}.{'ffn' if match[2] == 'mlp' else 'attn'}_conv_{part}"
    whole = name if name.startswith(("model.", "lm_head")) else f"model.{name}"
    return _NAMES.get(name) or gguf_names(whole, architecture, 0)[0]


def _sizes(config):
    rope_theta = config.get("rope_parameters", config)["rope_theta"]
    return settings_for(config) | {"attention.value_length": config["head_dim"], "rope.freq_base": rope_theta}


def _eagle3(config, tensors):
    for name in "layers.0.self_attn.q_proj.weight", "layers.0.self_attn.k_proj.weight":
        halves = tensors[name].reshape(-1, 2, config["head_dim"] // 2, tensors[name].shape[1])
        tensors[name] = halves.swapaxes(1, 2).reshape(tensors[name].shape)
    taps = config.get("eagle_aux_hidden_state_layer_ids", [2, NUM_TARGET_LAYERS // 2, NUM_TARGET_LAYERS - 3])
    own = {"target_layers": taps, "target_hidden_size": WIDTH, "vocab_size": VOCAB_SIZE}
    own |= {key: config.get(key, False) for key in ("norm_before_residual", "norm_before_fc")}
    return _sizes(config) | own | {"rope.dimension_count": config["head_dim"]}


def _dflash(config, tensors):
    taps = config.get("aux_hidden_state_layer_ids") or [tap + 1 for tap in config.get("target_layer_ids", [])]
    own = {key: config.get(config_key) for key, config_key in _DFLASH_KEYS.items()} | {"target_layers": taps or None}
    if config["sliding_window"]:
        own["attention.sliding_window_pattern"] = [kind == SLIDING for kind in config["layer_types"]]
    return _sizes(config) | own | {"sample_from_anchor": config.get("sample_from_anchor")}


def _assistant(config, tensors):
    text = config["text_config"]
    own = {key.split(".", 1)[1]: value for key, value in family_metadata(text)[1].items() if key.startswith("gemma4.")}
    return own | {"embedding_length_out": WIDTH, "nextn_predict_layers": text["num_hidden_layers"]}


_ARCHITECTURES = {"eagle3": ("eagle3", _eagle3), "block": ("dflash", _dflash)}
_ARCHITECTURES["assistant"] = ("gemma4-assistant", _assistant)


def write_head_gguf(path, method, config, tensors, **changes):
    """`changes` are for the architecture's keys, and None removes one."""
    architecture, settings_of = _ARCHITECTURES[method]
    tensors = {name.replace("midlayer", "layers.0"): values for name, values in tensors.items() if name != "t2d"}
    settings = {f"{architecture}.{key}": value for key, value in (settings_of(config, tensors) | changes).items()}
    settings["tokenizer.ggml.tokens"] = [f"t{token}" for token in range(VOCAB_SIZE)]
    if "d2t" in tensors:
        tensors["d2t"] = tensors["d2t"] + np.arange(len(tensors["d2t"]))
    tensors = {_name(name, architecture): values for name, values in tensors.items()}
    out = gguf.GGUFWriter(path, architecture)
    add_metadata(out, settings | {"tokenizer.ggml.mask_token_id": config.get("mask_token_id")})
    for name, values in (tensors | rope_tensors(config.get("text_config", config))).items():
        out.add_tensor(name, np.ascontiguousarray(values))
    return _finish(out, path)


def split_off_mtp_head(whole, path):
    """Write the file that the converter's --mtp makes: all of the model but its ordinary layers."""
    reader = gguf.GGUFReader(whole)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    out = gguf.GGUFWriter(path, architecture := metadata.pop("general.architecture"))
    add_metadata(out, {key: value for key, value in metadata.items() if value != []})
    last = f"blk.{metadata[f'{architecture}.block_count'] - 1}."
    for tensor in reader.tensors:
        if tensor.name.startswith(last) or not tensor.name.startswith("blk."):
            out.add_tensor(tensor.name, tensor.data)
    return _finish(out, path)


def _finish(out, path):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
