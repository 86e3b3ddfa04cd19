"""Tiny random checkpoints, written without torch. The same arguments give the same bytes on every machine."""

import hashlib
import json

import numpy as np
import tokenizers

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

EOS = 0
LETTERS = "abcdefghijklmnopqrstuvwxyz .,:\nABCDEFGHIJKLMNOPQRSTUVWXYZ012345"  # tokens 1 to 63
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] | upper }}:{{ message.content }}\n{% endfor %}"
    "{% if enable_thinking is false %}N{% endif %}A:"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS,
}


def write_tokenizer(folder, letters=LETTERS):
    """One token per letter, after EOS."""
    vocabulary = {token: index for index, token in enumerate(["<eos>", *letters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": TEMPLATE}))


def random_values(shape, *key):
    """Uniform with variance 1. NumPy's generators may change between versions; a hash does not."""
    data = hashlib.shake_128(repr(key).encode()).digest(2 * int(np.prod(shape)))
    return np.frombuffer(data, "<i2").reshape(shape) * (3**0.5 / 2**15)


def tensor_shapes(config):
    width, hidden, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head_dim = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    network = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}

    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, shape in attention.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (family == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in network.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def random_tensors(config, seed=0, blur=0.0):
    """With a small `blur`, the model is a good draft for the one without."""
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        values = random_values(shape, seed, name) + blur * random_values(shape, seed, name, "blur")
        if len(shape) == 2:
            tensors[name] = values * (1.5 / np.sqrt(shape[1]))
        else:
            tensors[name] = 0.2 * values + name.endswith("weight")
    return tensors


def write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = np.asarray(values, {"F16": "<f2", "F64": "<f8"}.get(dtype, "<f4"))
        if dtype == "BF16":
            stored = (stored.view("<u4") >> 16).astype("<u2")
        header[name] = {"dtype": dtype, "shape": stored.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_model(folder, *, dtype="BF16", seed=0, blur=0.0, edit=None, num_shards=1, generation=None, **changes):
    """Write a model whose config is CONFIG with `changes`. `edit` may alter the dict of tensors first."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    if config["model_type"] == "qwen3":
        config.setdefault("head_dim", 16)
    (folder / "config.json").write_text(json.dumps(config))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder)

    tensors = random_tensors(config, seed, blur)
    if edit is not None:
        edit(tensors)
    if num_shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    files = {name: f"model-{index % num_shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in files if files[name] == file}, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
