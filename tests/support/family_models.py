"""Tiny random checkpoints of each family, with the tensor names and layouts of the published ones.

They are written without torch, and the same arguments give the same bytes on every machine.
"""

import json

import numpy as np
from support.family_configs import CONV, FAMILY_CONFIGS, FULL, LINEAR, family_config, layer_types, text_config
from support.tiny import random_values, write_tokenizer

__all__ = ["FAMILY_CONFIGS", "family_tensors", "write_family"]

# By multimodal model type: what replaces "model." in the text model's names, its output layer, and a vision tensor.
_WRAPPERS = {
    "qwen3_5": ("model.language_model.", "lm_head.", "model.visual.merger.norm.weight"),
    "qwen3_5_moe": ("model.language_model.", "lm_head.", "model.visual.merger.norm.weight"),
    "gemma3": ("language_model.model.", "language_model.lm_head.", "vision_tower.vision_model.post_layernorm.weight"),
    "gemma4": ("model.language_model.", "lm_head.", "model.vision_tower.encoder.layers.0.input_layernorm.weight"),
    "mistral3": ("language_model.model.", "language_model.lm_head.", "vision_tower.ln_pre.weight"),
}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _mlp(width, inner, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = names
    return {f"{gate}.weight": (inner, width), f"{up}.weight": (inner, width), f"{down}.weight": (width, inner)}


def _fused_experts(count, width, inner):
    return {"experts.gate_up_proj": (count, 2 * inner, width), "experts.down_proj": (count, width, inner)}


def _separate_experts(count, shapes):
    return {f"experts.{expert}.{name}": shape for expert in range(count) for name, shape in shapes.items()}


def _attention(text, is_full):
    family, width, heads = text["model_type"], text["hidden_size"], text["num_attention_heads"]
    head_dim, kv_heads = text.get("head_dim") or width // heads, text["num_key_value_heads"]
    keys_are_values = is_full and text.get("attention_k_eq_v")
    if is_full:
        head_dim = text.get("global_head_dim", head_dim)
    if keys_are_values:
        kv_heads = text["num_global_key_value_heads"]
    queries, keys = heads * head_dim, kv_heads * head_dim
    if family == "phi3":
        return {"qkv_proj.weight": (queries + 2 * keys, width), "o_proj.weight": (width, queries)}

    gates = queries if family.startswith("qwen3_5") else 0
    matrices = {"q": (queries + gates, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    if keys_are_values:
        del matrices["v"]
    shapes = {}
    for name, shape in matrices.items():
        shapes[f"{name}_proj.weight"] = shape
        if text.get("attention_bias") or (family == "qwen2_moe" and name != "o"):
            shapes[f"{name}_proj.bias"] = shape[:1]
    if family.startswith(("qwen3", "gemma")):
        shapes |= {"q_norm.weight": (head_dim,), "k_norm.weight": (head_dim,)}
    if family == "gpt_oss":
        shapes["sinks"] = (heads,)
    return shapes


def _gated_delta(text):
    width, heads = text["hidden_size"], text["linear_num_value_heads"]
    values = heads * text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + values
    return {
        "A_log": (heads,),
        "dt_bias": (heads,),
        "conv1d.weight": (channels, 1, text["linear_conv_kernel_dim"]),
        "in_proj_qkv.weight": (channels, width),
        "in_proj_z.weight": (values, width),
        "in_proj_b.weight": (heads, width),
        "in_proj_a.weight": (heads, width),
        "norm.weight": (text["linear_value_head_dim"],),
        "out_proj.weight": (width, values),
    }


def _granite_experts(text):
    width, inner, count = text["hidden_size"], text["intermediate_size"], text["num_local_experts"]
    shapes = {
        "block_sparse_moe.router.layer.weight": (count, width),
        "block_sparse_moe.input_linear.weight": (count, 2 * inner, width),
        "block_sparse_moe.output_linear.weight": (count, width, inner),
    }
    if shared := text.get("shared_intermediate_size"):
        shapes["shared_mlp.input_linear.weight"] = (2 * shared, width)
        shapes["shared_mlp.output_linear.weight"] = (width, shared)
    return shapes


def _qwen_experts(text, fused):
    width, inner, count = text["hidden_size"], text["moe_intermediate_size"], text["num_experts"]
    shapes = _fused_experts(count, width, inner) if fused else _separate_experts(count, _mlp(width, inner))
    if shared := text.get("shared_expert_intermediate_size"):
        shapes |= _under("shared_expert", _mlp(width, shared)) | {"shared_expert_gate.weight": (1, width)}
    return shapes | {"gate.weight": (count, width)}


def _gpt_oss_experts(text):
    width, inner, count = text["hidden_size"], text["intermediate_size"], text["num_local_experts"]
    shapes = {"router.weight": (count, width), "router.bias": (count,)}
    for name, (rows, columns) in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items():
        shapes[f"experts.{name}_bias"] = (count, rows)
        if "quantization_config" in text:
            shapes[f"experts.{name}_blocks"] = (count, rows, columns // 32, 16)
            shapes[f"experts.{name}_scales"] = (count, rows, columns // 32)
        else:
            shapes[f"experts.{name}"] = (count, columns, rows)
    return shapes


def _gemma_feed_forward(text, index):
    width, inner = text["hidden_size"], text["intermediate_size"]
    if text.get("use_double_wide_mlp") and index >= text["num_hidden_layers"] - text["num_kv_shared_layers"]:
        inner *= 2
    shapes = _under("mlp", _mlp(width, inner))
    norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if text["model_type"] == "gemma4_text":
        shapes["layer_scalar"] = (1,)
    if size := text.get("hidden_size_per_layer_input"):
        shapes |= {"per_layer_input_gate.weight": (size, width), "per_layer_projection.weight": (width, size)}
        norms += ["post_per_layer_input_norm"]
    if text.get("enable_moe_block"):
        count = text["num_experts"]
        shapes |= _fused_experts(count, width, text["moe_intermediate_size"])
        shapes |= _under("router", {"proj.weight": (count, width), "scale": (width,), "per_expert_scale": (count,)})
        norms += ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
    return shapes | {f"{norm}.weight": (width,) for norm in norms}


def _feed_forward(text, index, fused):
    family, width, inner = text["model_type"], text["hidden_size"], text.get("intermediate_size")
    if family.startswith("gemma"):
        return _gemma_feed_forward(text, index)
    if family.startswith("granitemoe"):
        return _granite_experts(text)
    if family == "gpt_oss":
        return _under("mlp", _gpt_oss_experts(text))
    if family == "mixtral":
        count = text["num_local_experts"]
        experts = _separate_experts(count, _mlp(width, inner, ("w1", "w3", "w2")))
        return _under("block_sparse_moe", experts | {"gate.weight": (count, width)})
    if family == "phi3":
        return {"mlp.gate_up_proj.weight": (2 * inner, width), "mlp.down_proj.weight": (width, inner)}
    is_sparse = index not in text.get("mlp_only_layers", ()) and (index + 1) % text.get("decoder_sparse_step", 1) == 0
    return _under("mlp", _qwen_experts(text, fused) if "num_experts" in text and is_sparse else _mlp(width, inner))


def _lfm2_layer(text, index, layer_type):
    width, names = text["hidden_size"], ("w1", "w3", "w2")
    if layer_type == CONV:
        shapes = {"conv.in_proj.weight": (3 * width, width), "conv.out_proj.weight": (width, width)}
        shapes["conv.conv.weight"] = (width, 1, text["conv_L_cache"])
    else:
        head = (text.get("head_dim") or width // text["num_attention_heads"],)
        shapes = _under("self_attn", _attention(text, True) | {f"{part}_layernorm.weight": head for part in "qk"})
        shapes["self_attn.out_proj.weight"] = shapes.pop("self_attn.o_proj.weight")
    network = _mlp(width, text["intermediate_size"], names)
    if (count := text.get("num_experts")) and index >= text["num_dense_layers"]:
        network = _separate_experts(count, _mlp(width, text["moe_intermediate_size"], names))
        network |= {"gate.weight": (count, width)} | ({"expert_bias": (count,)} if text["use_expert_bias"] else {})
    return shapes | _under("feed_forward", network) | {"operator_norm.weight": (width,), "ffn_norm.weight": (width,)}


def _layer(text, index, layer_type, fused):
    if text["model_type"].startswith("lfm2"):
        return _lfm2_layer(text, index, layer_type)
    norms = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (text["hidden_size"],))
    if layer_type == LINEAR:
        mixer = _under("linear_attn", _gated_delta(text))
    else:
        mixer = _under("self_attn", _attention(text, layer_type == FULL))
    return norms | mixer | _feed_forward(text, index, fused)


def tensor_shapes(config):
    """By the names of a text-only checkpoint.

    As published, Gemma 4's layers that share keys and values have unused matrices for them, and Qwen3.5 has a head
    for multi-token prediction.
    """
    text = text_config(config)
    width, vocab_size, num_layers = text["hidden_size"], text["vocab_size"], text["num_hidden_layers"]
    norm = "embedding_norm" if text["model_type"].startswith("lfm2") else "norm"
    shapes = {"model.embed_tokens.weight": (vocab_size, width), f"model.{norm}.weight": (width,)}
    if not text["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab_size, width)
    if size := text.get("hidden_size_per_layer_input"):
        shapes["model.embed_tokens_per_layer.weight"] = (text["vocab_size_per_layer_input"], num_layers * size)
        shapes["model.per_layer_model_projection.weight"] = (num_layers * size, width)
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    for index, layer_type in enumerate(layer_types(text)):
        shapes |= _under(f"model.layers.{index}", _layer(text, index, layer_type, fused=text is not config))
    if text.get("mtp_num_hidden_layers"):
        norms = {f"{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        layer = _under("layers.0", _layer(text, 0, FULL, fused=False))
        shapes |= _under("mtp", {"fc.weight": (width, 2 * width)} | norms | layer)
    return shapes


def is_offset_norm(family, name):
    """Whether the model multiplies by one plus this tensor."""
    return family.startswith(("gemma3", "qwen3_5")) and "norm" in name and "linear_attn" not in name


def _vector(family, name, values):
    if name.endswith("A_log"):  # some heads remember a few tokens, and some a hundred
        return values - 2
    if name.endswith("sinks"):
        return values + 2
    if name.endswith("bias"):
        return 0.25 * values
    if name in ("model.norm.weight", "model.embedding_norm.weight"):
        # Without mixed signs, a model with tied embeddings would repeat its last token.
        return np.copysign(0.7 + 0.3 * np.abs(values), values) - is_offset_norm(family, name)
    if family == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):  # its scores have no other scale
        return 0.55 + 0.1 * values
    if family.startswith("gemma") and ".post_" in name:  # these set the size of what a layer adds
        return 0.6 + 0.15 * values - is_offset_norm(family, name)
    return 1 + 0.2 * values - is_offset_norm(family, name)


def random_tensor(text, name, shape, seed=0, blur=0.0):
    family, values = text["model_type"], random_values(shape, seed, name)
    if name.endswith("_blocks"):
        return np.floor((values / 3**0.5 + 1) * 128).clip(0, 255).astype(np.uint8)
    if name.endswith("_scales"):  # powers of two, with 127 for 1
        return ((123 if "gate_up" in name else 119) + np.round(0.5 * values)).astype(np.uint8)
    if blur:
        values = values + blur * random_values(shape, seed, name, "blur")
    if len(shape) == 1 or name.endswith("bias"):  # every 16-bit type holds these exactly, with or without an added one
        return np.round(_vector(family, name, values) * 64) / 64
    if family == "gpt_oss" and "experts" in name:  # large enough to reach the activation's limit
        return values * ((3.5 if "gate_up" in name else 0.2) / np.sqrt(shape[1]))
    if family.startswith("gemma") and name == "model.embed_tokens.weight":  # it is scaled up by the root of its width
        return values * (1.2 / np.sqrt(shape[-1]))
    return values * (1.5 / np.sqrt(shape[-1]))


def family_tensors(config, seed=0, blur=0.0):
    """By the names of `tensor_shapes`. With a small `blur`, the model is a good draft for the one without."""
    text = text_config(config)
    return {name: random_tensor(text, name, shape, seed, blur) for name, shape in tensor_shapes(config).items()}


def _as_published(config, tensors):
    if "text_config" not in config:
        return tensors
    model, head, vision = _WRAPPERS[config["model_type"]]
    prefixes = {"model": model, "lm_head": head, "mtp": "mtp."}
    renamed = {prefixes[name.partition(".")[0]] + name.partition(".")[2]: values for name, values in tensors.items()}
    return renamed | {vision: np.ones(config["vision_config"]["hidden_size"])}


def _write_safetensors(path, tensors, dtype):
    header, parts, size = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in tensors.items():
        kind = "U8" if values.dtype == np.uint8 else dtype
        stored = values.astype({"U8": "u1", "F16": "<f2"}.get(kind, "<f4"))
        if kind == "BF16":
            stored = (stored.view("<u4") >> 16).astype("<u2")
        header[name] = {"dtype": kind, "shape": stored.shape, "data_offsets": [size, size + stored.nbytes]}
        parts.append(stored.tobytes())
        size += stored.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(b"".join([len(encoded).to_bytes(8, "little"), encoded, *parts]))


def write_family(folder, name, dtype="F32", *, whole_blocks=False, seed=0, blur=0.0, tensors=None, **changes):
    """Write the model `name` of FAMILY_CONFIGS, with `changes` to its text model's config.

    With `whole_blocks`, its sizes are multiples of 256. `tensors` take the place of those from `family_tensors`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = family_config(name, whole_blocks, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    tensors = tensors or family_tensors(config, seed, blur)
    _write_safetensors(folder / "model.safetensors", _as_published(config, tensors), dtype)
    return folder
