"""Rewrites a file from llama.cpp's converter as Ollama's converter writes the same model."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support.family_gguf import add_metadata

from specrace.checkpoints.gguf.header import read_header
from specrace.checkpoints.layout import Folder

_ENCODERS = {"v.blk.0.attn_out.weight": (4, 4), "v.post_layernorm.bias": (4,), "mm.mm_soft_emb_norm.weight": (4,)}
_MTP = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


def _floats(values):
    return Type.F32, np.ascontiguousarray(values, np.float32).view(np.uint8)


def _renamed(mapping, pattern, new):
    return {re.sub(pattern, new, name): value for name, value in mapping.items()}


def _gemma3(keys, tensors, early):
    """With `early`, a text model has the first names of its RoPE bases, and a cap on its logits that is a mistake."""
    base, local_base = keys.pop("rope.freq_base"), keys.pop("rope.freq_base_swa", 1e4)
    if keys.pop("rope.scaling.type", None):  # A model with vision states no RoPE settings, nor its norms' epsilon.
        assert (base, local_base, keys.pop("rope.scaling.factor")) == (1e6, 1e4, 8)
        assert keys.pop("attention.layer_norm_rms_epsilon") == 1e-6
        return keys | {"vision.block_count": 1, "mm.tokens_per_image": 256}, tensors | _encoders()
    own = {"rope.global.freq_base": base, "final_logit_softcapping": 30.0} if early else {"rope.freq_base": base}
    return keys | own | {"rope.local.freq_base": local_base}, tensors


def _gemma4(keys, tensors, early):
    if early:
        keys.pop("expert_feed_forward_length", None)
        tensors = _renamed(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    audio = {name: _floats([1]) for name in ("a.blk.0.ln1.weight", "model.vision_tower.std_bias")}
    return keys | {"vision.block_count": 1, "audio.block_count": 1}, tensors | _encoders() | audio


def _mistral3(keys, tensors, early):
    """With `early`, a file has no key for YaRN but the original length. Later ones have zeros if there is no YaRN."""
    keys = _renamed(keys, "yarn_log_multiplier", "mscale_all_dim")
    keys = _renamed(_renamed(keys, "yarn_", ""), "attention.temperature_scale", "rope.scaling_beta")
    if early:
        keys = {key: value for key, value in keys.items() if not re.match(r"rope\.scaling\.(?!original)", key)}
    elif "rope.scaling.type" in keys:
        keys["rope.scaling.mscale"] = 1.0
    else:
        keys |= {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")} | {"rope.scaling.type": ""}
    image = {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False, "vision.block_count": 1}
    return keys | image, tensors | _encoders()


def _gpt_oss(keys, tensors, early):
    """With `early`, matrices are fused as in OpenAI's files, and MXFP4 has their order and the type number 4."""
    unstated = r"expert_feed_forward_length|rope\.scaling\.(type|yarn_.+)"
    keys = {key: value for key, value in keys.items() if not re.fullmatch(unstated, key)}
    for old, new in ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm"):
        tensors = _renamed(tensors, old, new)
    for name in list(tensors) if early else ():
        if ".attn_q." in name:
            parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = parts[0][0], np.concatenate([data for _, data in parts])
        elif "ffn_gate_exps" in name:
            (kind, gate), (_, up) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            rows = [each.reshape(len(each), keys["feed_forward_length"], -1) for each in (gate, up)]
            tensors[name.replace("gate", "gate_up")] = kind, np.stack(rows, 2).reshape(len(gate), -1, *gate.shape[2:])
    for name, (kind, data) in tensors.items():
        if early and kind == Type.MXFP4:
            blocks = data.reshape(-1, 17)
            codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
            tensors[name] = 4, np.hstack([blocks[:, :1], codes[:, 0::2] | codes[:, 1::2] << 4]).reshape(data.shape)
    return keys, tensors


def _qwen3_5(keys, tensors, early):
    """With `early`, the MTP head has the checkpoint's names, and three of its norms lack the offset."""
    sections = keys["rope.dimension_sections"][:3]
    keys |= dict.fromkeys(["rope.dimension_sections", "rope.mrope_section", "mrope_sections"], sections)
    keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "image_token_id": 70}
    keys |= {"vision_start_token_id": 71, "vision_end_token_id": 72, "vision.block_count": 1}
    keys |= {"feed_forward_length": 0, "norm_top_k_prob": True} if "expert_count" in keys else {}
    is_recurrent = keys.pop("attention.recurrent_layers")
    if not early:
        return keys, tensors
    block = keys["block_count"] = keys["block_count"] - keys.pop("nextn_predict_layers", 0)
    keys["attention.head_count_kv"] = [0 if each else keys["attention.head_count_kv"] for each in is_recurrent[:block]]
    del keys["full_attention_interval"]
    tensors = _renamed(_renamed(tensors, "ssm_dt.bias", "ssm_dt"), rf"^blk\.{block}\.", "mtp.layers.0.")
    for name, (kind, data) in list(tensors.items()):
        if match := re.fullmatch(r"mtp\.layers\.0\.nextn\.(\w+)\.weight", name):
            tensors[name] = _floats(data.view(np.float32) - 1) if "norm" in name else (kind, data)
            tensors[f"mtp.{_MTP[match[1]]}.weight"] = tensors.pop(name)
        elif match := re.fullmatch(r"mtp\.layers\.0\.ffn_(\w+)_exps\.weight", name):
            for index, matrix in enumerate(tensors.pop(name)[1]):
                tensors[f"mtp.layers.0.mlp.experts.{index}.{match[1]}_proj.weight"] = kind, matrix
    return keys, tensors | _encoders()


def _lfm2(keys, tensors, early):
    """With `early`, a file states the networks' size before its adjustment."""
    return keys | ({"feed_forward_length": 1000} if early else {}), _renamed(tensors, "token_embd_norm", "output_norm")


def _encoders():
    return {name: _floats(np.ones(shape)) for name, shape in _ENCODERS.items()}


_FAMILIES = {"gemma3": _gemma3, "gemma4": _gemma4, "mistral3": _mistral3, "gpt-oss": _gpt_oss}
_FAMILIES |= {"qwen35": _qwen3_5, "qwen35moe": _qwen3_5, "lfm2": _lfm2}


def rewrite_for_ollama(source, path, *, early=False, metadata=()):
    """Write the file `source` to `path`. A `metadata` value of None removes the key."""
    stated, stored = read_header(Folder.listed("", source.parent), source.name)
    architecture, tensors = stated.pop("general.architecture"), {}
    for each in stored:  # A tensor is its type and its bytes, in the tensor's shape.
        shape = gguf.quant_shape_to_byte_shape(each.shape, Type[each.dtype])
        data = np.fromfile(source, np.uint8, np.prod(shape), offset=each.offset_bytes)
        tensors[each.name] = Type[each.dtype], data.reshape(shape)
    keys = {key.removeprefix(f"{architecture}."): stated[key] for key in stated if key.startswith(f"{architecture}.")}
    keys, tensors = _FAMILIES[architecture](keys, tensors, early)

    out = gguf.GGUFWriter(path, architecture := architecture.replace("-", ""))
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    keys |= {key: value for key, value in stated.items() if key.startswith("tokenizer.ggml.")}
    add_metadata(out, keys | dict(metadata))
    for name, (kind, data) in tensors.items():
        shape = gguf.quant_shape_from_byte_shape(data.shape, Type.MXFP4 if kind == 4 else kind)
        out.add_tensor(name, np.ascontiguousarray(data).view(np.int8), raw_shape=shape, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
