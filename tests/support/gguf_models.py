"""Tiny random models as GGUF files, laid out as llama.cpp's converter does."""

import hashlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support.tiny import CONFIG, LETTERS, TEMPLATE, random_tensors

WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 77}
# Where a block has its fp16 factors (or MXFP4's exponent), and a size for them that keeps the weights near 0.1.
FACTORS = {
    "Q8_0": ([0], 1e-3),
    "Q4_0": ([0], 2e-2),
    "Q4_1": ([0, 2], 1e-2),
    "Q5_0": ([0], 1e-2),
    "Q5_1": ([0, 2], 5e-3),
    "Q2_K": ([80, 82], 5e-3),
    "Q3_K": ([108], 2e-3),
    "Q4_K": ([0, 2], 3e-4),
    "Q5_K": ([0, 2], 2e-4),
    "Q6_K": ([208], 1e-4),
    "IQ4_NL": ([0], 1e-3),
    "IQ4_XS": ([0], 1e-4),
    "MXFP4": ([0], 2**-6),
    "IQ3_S": ([0], 5e-4),
    "IQ3_XXS": ([0], 5e-4),
    "IQ2_S": ([0], 2e-3),
    "IQ2_XS": ([0], 2e-3),
    "IQ2_XXS": ([0], 2e-3),
}
CONVERTED = {
    "IQ1_S": ([0], 1e-2),
    "TQ1_0": ([52], 1e-1),
    "TQ2_0": ([64], 1e-1),
    "NVFP4": ([], 0),
}  # They have no kernels.


def random_blocks(dtype, shape, key):
    """Random bytes, so that every level and multiplier occurs. The gguf package cannot make K-quants from values."""
    byte_shape = gguf.quant_shape_to_byte_shape(shape, Type[dtype])
    data = np.frombuffer(hashlib.shake_128(key.encode()).digest(int(np.prod(byte_shape))), np.uint8).copy()
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[Type[dtype]][1])
    places, size = (FACTORS | CONVERTED).get(dtype, ([], 0))
    if dtype == "NVFP4":  # A block starts with four scales in E4M3.
        blocks[:, :4] %= 24
    for place in places:
        if dtype == "MXFP4":
            blocks[:, place] = 128 + int(np.log2(size)) - blocks[:, place] % 4
            continue
        factors = blocks[:, place].view(np.int8) * (size / 100)
        blocks[:, place : place + 2] = factors.astype("<f2")[:, None].view(np.uint8)
    return data.reshape(byte_shape)


def stored_as(dtype, name, values):
    if dtype not in ("F32", "F16", "BF16"):
        return random_blocks(dtype, values.shape, name)
    return gguf.quantize(values.astype(np.float32), Type[dtype])


def settings_for(config):
    """Return the keys that every architecture has, without its prefix."""
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_theta"),
    }


def metadata_for(config):
    spare = [f"[PAD{token_id}]" for token_id in range(1 + len(LETTERS), config["vocab_size"])]
    return {f"{config['model_type']}.{key}": value for key, value in settings_for(config).items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": ["<eos>", *LETTERS.replace(" ", "Ġ").replace("\n", "Ċ"), *spare],
        "tokenizer.ggml.token_type": [3] + [1] * len(LETTERS) + [5] * len(spare),
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }


def write_gguf(path, dtype="F32", *, types=(), metadata=(), extra=(), writer=(), without=None, **changes):
    """Write the model that `write_model` would, and return its tensors' values under their Hugging Face names.

    Matrices are of `dtype`, unless a key of `types` is in their GGUF name. A `metadata` value of None removes the key.
    `without` says which tensors to leave out of the file.
    """
    config = CONFIG | changes
    out = gguf.GGUFWriter(path, config["model_type"], **dict(writer))
    for key, value in (metadata_for(config) | dict(metadata)).items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names, written = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"]), {}
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, values in random_tensors(config).items():
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = next((kind for part, kind in dict(types).items() if part in gguf_name), dtype)
        if values.ndim == 1:  # stored as float32, but from a 16-bit model, so that any twin can hold them too
            kind, values = "F32", np.round(values * 128) / 128
        data = stored_as(kind, name, values)
        written[name] = (
            gguf.dequantize(data, Type[kind]) if kind in (*FACTORS, *CONVERTED, "F32", "F16", "BF16") else None
        )
        if config["model_type"] == "llama" and (num_heads := heads.get(name.split(".")[-2])):
            data = data[np.arange(len(data)).reshape(num_heads, 2, -1).swapaxes(1, 2).reshape(-1)]
        if without is None or not without(name):
            out.add_tensor(gguf_name, data, raw_dtype=Type[kind])
    for name, values in dict(extra).items():
        out.add_tensor(name, np.asarray(values, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return written
