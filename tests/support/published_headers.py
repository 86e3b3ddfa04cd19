"""Writes the header of a row of published_headers.toml. The file has no weights, and a stand-in for its vocabulary."""

import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support.family_gguf import add_metadata, stays_f32
from support.tiny import TEMPLATE

_FORK_TYPES = {"IQ4_K": 139, "IQ5_K": 140, "IQ6_K": 141}  # These are ik_llama.cpp's numbers.
_TOKENS = ["a", "b", "ab", "<start_of_turn>", "<|turn>", "<|channel|>"]
_OLLAMAS_NAMES = {
    "gptoss": {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
    "qwen35": {"ssm_dt.bias": "ssm_dt"},
}


def pairs(text):
    """Parse words of the form key=value, whose values are Python expressions."""
    return {key: eval(value) for key, value in re.findall(r"(\S+?)=('[^']*'|\S+)", text)}


def _keys(rows, row):
    inherited = _keys(rows, rows[row["like"]]) if "like" in row else {}
    return inherited | pairs(row.get("completed", "")) | pairs(row.get("keys", ""))


def _mixer(architecture, key, hidden, is_recurrent):
    if is_recurrent and architecture == "lfm2":
        sizes = {"conv": (hidden, key("shortconv.l_cache")), "in_proj": (3 * hidden, hidden), "out_proj": (hidden,) * 2}
        return {f"shortconv.{name}": shape for name, shape in sizes.items()}
    if is_recurrent:
        inner, heads, state = key("ssm.inner_size"), key("ssm.time_step_rank"), key("ssm.state_size")
        channels = inner + 2 * key("ssm.group_count") * state
        shapes = {"attn_qkv": (channels, hidden), "attn_gate": (inner, hidden), "ssm_out": (hidden, inner)}
        shapes |= {"ssm_alpha": (heads, hidden), "ssm_beta": (heads, hidden), "ssm_norm": (state,)}
        return shapes | {"ssm_conv1d": (channels, key("ssm.conv_kernel")), "ssm_a": (heads,), "ssm_dt.bias": (heads,)}
    heads, slides = key("attention.head_count"), key("attention.sliding_window_pattern")
    size = key("attention.key_length_swa" if slides else "attention.key_length") or hidden // heads
    rows = {"attn_q": heads * size * (1 + (architecture == "qwen35")), "attn_k": key("attention.head_count_kv") * size}
    if architecture != "gemma4" or slides or key("embedding_length_per_layer_input"):
        rows["attn_v"] = rows["attn_k"]
    shapes = {name: (count, hidden) for name, count in rows.items()} | {"attn_output": (hidden, heads * size)}
    if architecture in ("qwen2", "gpt-oss"):
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    elif architecture != "llama":
        shapes |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
    return shapes | ({"attn_output.bias": (hidden,), "attn_sinks": (heads,)} if architecture == "gpt-oss" else {})


def _networks(architecture, key, hidden):
    inner, count = key("feed_forward_length"), key("expert_count")
    dense = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if not count:
        return dense
    inner = key("expert_feed_forward_length") or inner
    shapes = {"ffn_gate_inp": (count, hidden), "ffn_down_exps": (count, hidden, inner)}
    if architecture == "gemma4":
        shapes |= {"ffn_gate_up_exps": (count, 2 * inner, hidden), "ffn_down_exps.scale": (count,)}
        vectors = "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        return dense | shapes | dict.fromkeys(vectors, (hidden,))
    shapes |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (count, inner, hidden))
    return shapes | {f"{name}.bias": shape[:-1] for name, shape in shapes.items() if architecture == "gpt-oss"}


def _layer(architecture, keys, index):
    def key(name):
        value = keys.get(name)
        return value[index] if isinstance(value, list) else value

    hidden, is_head = keys["embedding_length"], index == keys["block_count"] - keys.get("nextn_predict_layers", 0)
    period = keys.get("full_attention_interval", 1)
    is_recurrent = not is_head and ((index + 1) % period or not key("attention.head_count_kv"))
    norms = ["attn_norm", "post_attention_norm" if architecture in ("gpt-oss", "qwen35") else "ffn_norm"]
    norms += ["post_attention_norm", "post_ffw_norm"] * architecture.startswith("gemma")
    shapes = _mixer(architecture, key, hidden, is_recurrent) | _networks(architecture, key, hidden)
    if architecture == "gemma4":
        shapes["layer_output_scale"] = (1,)
    if size := keys.get("embedding_length_per_layer_input"):
        shapes |= {"inp_gate": (size, hidden), "proj": (hidden, size), "post_norm": (hidden,)}
    if is_head:
        shapes["nextn.eh_proj"] = (hidden, 2 * hidden)
        norms += ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]
    return shapes | dict.fromkeys(norms, (hidden,))


def _shapes(stated, keys, row):
    architecture, also = stated.replace("gptoss", "gpt-oss"), row.get("also", "").split()
    hidden, count, vocab_size = keys["embedding_length"], keys["block_count"], pairs(row["tokenizer"])["size"]
    shapes = {}
    if "rope_freqs" in also:
        shapes["rope_freqs"] = ((keys.get("rope.dimension_count") or hidden // keys["attention.head_count"]) // 2,)
    shapes |= dict.fromkeys(["token_embd", *["output"] * ("output" in also)], (vocab_size, hidden))
    shapes["token_embd_norm" if architecture == "lfm2" else "output_norm"] = (hidden,)
    if size := keys.get("embedding_length_per_layer_input"):
        shapes |= {"per_layer_token_embd": (vocab_size, count * size), "per_layer_model_proj": (count * size, hidden)}
        shapes["per_layer_proj_norm"] = (size,)
    for index in range(count):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in _layer(architecture, keys, index).items()}
    if "mtp" in also:  # The head's layer is like the model's last.
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in _layer(architecture, keys, count - 1).items()}
        shapes |= {f"mtp.{name}": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc"] = (hidden, 2 * hidden)
    if "encoders" in also:  # These stand for all the other tensors.
        shapes |= {f"v.blk.{at}.attn_q": (1, 256) for at in range(row.get("tensors", len(shapes) + 1) - len(shapes))}
    shapes = {name + ".weight" * (not name.endswith((".bias", ".scale", "_a"))): each for name, each in shapes.items()}
    for old, new in _OLLAMAS_NAMES.get(stated, {}).items() if row["converter"] == "Ollama" else ():
        shapes = {name.replace(old, new): shape for name, shape in shapes.items()}
    assert len(shapes) == row.get("tensors", len(shapes))
    return shapes


def _types(shapes, counts):
    """Give the types with the largest blocks to the largest matrices that they fit, and F32 to the vectors."""
    is_float = {name: stays_f32(name, shape) or "conv." in name for name, shape in shapes.items()}
    if not counts:
        return {name: "F32" if is_float[name] else "Q8_0" for name in shapes}
    names = sorted(shapes, key=lambda name: (is_float[name], shapes[name][-1] % 256 > 0, -math.prod(shapes[name])))
    types = [kind for kind, count in counts.items() for _ in range(count)]
    types.sort(key=lambda kind: (kind == "F32", -_block(kind)[0], _block(kind)[1]))
    return dict(zip(names, types, strict=True))


def _block(kind):
    return gguf.GGML_QUANT_SIZES[Type.Q6_K if kind in _FORK_TYPES else Type[kind]]


def write_header(path, rows, row):
    general, keys = pairs(row["general"]), _keys(rows, row)
    out = gguf.GGUFWriter(path, architecture := general.pop("architecture"))
    add_metadata(out, {f"general.{key}": value for key, value in general.items()})
    add_metadata(out, {f"{architecture}.{key}": value for key, value in keys.items()})
    shapes = _shapes(architecture, keys, row) if keys else {}
    if tokenizer := pairs(row.get("tokenizer", "")):
        stand_in = {"model": tokenizer["model"], "pre": tokenizer.get("pre"), "tokens": _TOKENS, "merges": ["a b"]}
        add_metadata(out, {f"tokenizer.ggml.{key}": value for key, value in stand_in.items()})
        add_metadata(out, {"tokenizer.chat_template": TEMPLATE if tokenizer["template"] else None})
    types = _types(shapes, pairs(row.get("types", "")))
    for name, shape in shapes.items():
        (num_values, num_bytes), kind = _block(types[name]), _FORK_TYPES.get(types[name]) or Type[types[name]]
        out.add_tensor_info(name, shape, np.dtype("i1"), math.prod(shape) // num_values * num_bytes, kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    if "rope_freqs.weight" in shapes:  # It comes first. In Gemma 4, it stops three quarters of the dimensions.
        [size] = shapes["rope_freqs.weight"]
        factors = np.where((np.arange(size) >= size // 4) & (architecture == "gemma4"), 1e30, 1).astype("<f4")
        header = path.read_bytes()
        path.write_bytes(header + bytes(-len(header) % 32) + factors.tobytes())
    return path
