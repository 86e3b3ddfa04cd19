"""The tiny models of `family_models` as GGUF files, laid out as llama.cpp's converter does."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support.family_configs import FAMILY_CONFIGS, FULL, family_config, text_config
from support.family_metadata import LLAMA_LIKE, family_metadata
from support.family_models import family_tensors, is_offset_norm
from support.gguf_models import metadata_for, stored_as

_WITHOUT_GGUF_FORM = (
    "qwen3_moe_mixed",  # llama.cpp has no dense layers among sparse ones, and always normalises the top weights
    "qwen3_5_text",  # it takes linear attention's keys and values to be of one size
    "gemma3_scaled",  # the file has neither the pattern of windows nor the scale of the scores
    "lfm2_moe_scaled",  # the file always has selection biases, and normalises the top weights
    "ministral",  # the file has no window
)
GGUF_FAMILIES = [name for name in FAMILY_CONFIGS if name not in _WITHOUT_GGUF_FORM]

# By the checkpoint's name, without ".weight" or ".bias". Two names split the tensor's rows into halves.
_MODEL_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    # Experts
    **dict.fromkeys(["mlp.gate", "mlp.router", "router.proj"], "ffn_gate_inp"),
    **dict.fromkeys(["block_sparse_moe.gate", "block_sparse_moe.router.layer"], "ffn_gate_inp"),
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
    "block_sparse_moe.input_linear": "ffn_gate_exps ffn_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Qwen3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    # LFM2
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{f"feed_forward.w{number}": f"ffn_{part}" for number, part in enumerate(("gate", "down", "up"), 1)},
    **{f"feed_forward.experts.w{number}": f"ffn_{part}_exps" for number, part in enumerate(("gate", "down", "up"), 1)},
    "feed_forward.gate": "ffn_gate_inp",
    # Gemma
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{number}": f"post_ffw_norm{number}" for number in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
}
_WHOLE_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# Recent converters join these matrices of a dense Qwen3.5. Files from before have them apart.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
# The types differ among matrices that share their inputs, as in Unsloth's files.
MIXED = {"attn_k.": "BF16", "attn_v.": "Q6_K", "attn_output": "IQ4_NL", "ssm_beta": "F16", "ffn_gate_exps": "IQ4_XS"}
MIXED |= {
    "ffn_up_exps": "BF16",
    "ffn_down_exps": "MXFP4",
    "ffn_gate_shexp": "Q8_0",
    "ffn_up.": "F16",
    "inp_gate": "F32",
}


def gguf_names(name, architecture, num_layers):
    """One name, or two for a tensor that is split. Each expert's matrix gives the name of the stack."""
    match = re.fullmatch(r"(model|mtp)\.layers\.(\d+)\.(.+)", name)
    index, part = (int(match[2]), match[3]) if match else (0, name)
    block = f"blk.{index + num_layers * name.startswith('mtp')}"
    if part in _WHOLE_NAMES:
        return [f"{block}.{_WHOLE_NAMES[part]}"]
    stem = re.sub(r"\.\d+|\.weight$|[._]bias$|_blocks$", "", part)
    suffix = "bias" if name.endswith("bias") else "weight"
    if stem in _MODEL_NAMES:
        return [f"{_MODEL_NAMES[stem]}.{suffix}"]
    second_norm = "post_attention_norm" if architecture.startswith(("gemma", "qwen35", "gpt-oss")) else "ffn_norm"
    stems = second_norm if stem == "post_attention_layernorm" else _LAYER_NAMES[stem]
    return [f"{block}.{stem}.{suffix}" for stem in stems.split()]


def _transposed_order(size, outer, inner):
    """The indices that swap the first two axes of `size` values in the shape [outer, inner, rest]."""
    return np.arange(size).reshape(outer, inner, -1).swapaxes(0, 1).reshape(-1)


def _tile_value_heads(text, name, values):
    """A checkpoint keeps the value heads of one key head together. The file cycles through the key heads."""
    key_heads = text["linear_num_key_heads"]
    axis = 1 if "out_proj" in name else 0
    start = 2 * key_heads * text["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    order = _transposed_order(values.shape[axis] - start, key_heads, text["linear_num_value_heads"] // key_heads)
    return values.take([*range(start), *(start + order)], axis)


def _rearranged(text, architecture, name, values):
    heads = {"q_proj": text["num_attention_heads"], "k_proj": text["num_key_value_heads"]}
    if architecture in LLAMA_LIKE and (count := heads.get(name.split(".")[-2])):
        return values[np.arange(len(values)).reshape(count, 2, -1).swapaxes(1, 2).reshape(-1)]
    if "linear_attn" in name and "norm" not in name:
        return _tile_value_heads(text, name, values[:, 0] if "conv1d" in name else values)
    if "conv.conv" in name:
        return values[:, 0]
    if architecture == "gpt-oss" and "experts" in name:
        values = values.swapaxes(1, 2) if name.endswith("proj") else values
        return np.concatenate([values[:, 0::2], values[:, 1::2]], 1) if "gate_up" in name else values
    return values


def lay_out(text, architecture, tensors, joined):
    """By GGUF name. This only moves values, so it can also lay out their indices."""
    laid_out, stacks = {}, {}
    for name, values in tensors.items():
        names = gguf_names(name, architecture, text["num_hidden_layers"])
        moved = _rearranged(text, architecture, name, values)
        if (expert := re.search(r"experts(\.\d+)", name)) and not joined:
            laid_out[names[0].replace("_exps", expert[1])] = moved
        elif expert:
            stacks.setdefault(names[0], []).append(moved)
        else:
            laid_out |= dict(zip(names, np.split(moved, len(names), int("gate_exps" in names[0])), strict=True))
    if joined and architecture == "qwen35":
        for block in [name.removesuffix("ssm_a") for name in laid_out if name.endswith("ssm_a")]:
            for whole, halves in _JOINED.items():
                laid_out[f"{block}{whole}.weight"] = np.vstack([laid_out.pop(f"{block}{n}.weight") for n in halves])
    return laid_out | {name: np.stack(experts) for name, experts in stacks.items()}


def convert_values(text, name, tensors):
    values = tensors[name]
    if name.endswith("_blocks"):  # a GGUF block is its scale, then 16 bytes that hold values i and i + 16
        codes = np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], 32)
        scales = tensors[name.replace("_blocks", "_scales")][..., None]
        return np.concatenate([scales, codes[..., :16] | codes[..., 16:] << 4], -1).reshape(*values.shape[:2], -1)
    return -np.exp(values) if name.endswith("A_log") else values + is_offset_norm(text["model_type"], name)


def rope_tensors(text):
    """What each frequency is divided by."""
    if text["model_type"] == "gemma4_text":
        num_pairs = text["global_head_dim"] // 2
        num_turned = int(num_pairs * text["rope_parameters"][FULL]["partial_rotary_factor"])
        return {"rope_freqs.weight": np.float32([1] * num_turned + [1e30] * (num_pairs - num_turned))}
    rope = text.get("rope_scaling") or {}
    kinds = ("long", "short") if "long_factor" in rope else ()
    return {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in kinds}


def stays_f32(name, shape):
    parts = "ffn_gate_inp", "ssm_conv1d", "shortconv.conv"
    return len(shape) == 1 or not name.endswith(".weight") or any(part in name for part in parts)


def add_metadata(out, metadata):
    for key, value in metadata.items():
        if value is not None:  # llama.cpp wants single integers unsigned
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            out.add_key_value(key, value, kind)


def write_family_gguf(path, name, dtype="F32", types=(), whole_blocks=False, *, joined=True, metadata=(), **changes):
    """Write the model that `write_family` would, and return the `tensors` with which it writes the file's exact twin.

    Matrices are of `dtype`, unless a key of `types` is in their GGUF name. Quantised ones hold random blocks, and need
    `whole_blocks`. Routers stay F32, and the experts of an MXFP4 checkpoint stay MXFP4. Without `joined`, a dense
    Qwen3.5 or a Mixtral has the older layout. A `metadata` value of None removes the key.
    """
    config = family_config(name, whole_blocks, **changes)
    text, tensors = text_config(config), family_tensors(config)
    architecture, settings = family_metadata(config)
    settings |= {key: value for key, value in metadata_for(text).items() if key.startswith("tokenizer.")}
    out = gguf.GGUFWriter(path, architecture)
    add_metadata(out, settings | dict(metadata))

    converted = {key: convert_values(text, key, tensors) for key in tensors if not key.endswith("_scales")}
    starts = np.cumsum([0, *(values.size for values in converted.values())])
    indices = {key: np.arange(*starts[at : at + 2]).reshape(converted[key].shape) for at, key in enumerate(converted)}
    places, stored = lay_out(text, architecture, indices, joined), np.full(starts[-1], np.nan)
    for key, values in (rope_tensors(text) | lay_out(text, architecture, converted, joined)).items():
        if values.dtype == np.uint8:
            out.add_tensor(key, np.ascontiguousarray(values), raw_dtype=Type.MXFP4)
        elif stays_f32(key, values.shape):
            out.add_tensor(key, np.ascontiguousarray(values, np.float32))
        else:
            kind = next((kind for part, kind in dict(types).items() if part in key), dtype)
            data = stored_as(kind, key, np.ascontiguousarray(values))
            out.add_tensor(key, data, raw_dtype=Type[kind])
            stored[places[key]] = gguf.dequantize(data, Type[kind])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return tensors | {key: stored[where] for key, where in indices.items() if not np.isnan(stored[where.flat[0]])}
