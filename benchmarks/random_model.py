"""Write a GGUF file with random weights in a published model's shapes, to time a model without downloading it.

    PYTHONPATH=tests python benchmarks/random_model.py tests/models/published/Qwen--Qwen3.5-2B.json qwen-Q4_K_M.gguf \\
        --vocabulary llama.cpp/models/ggml-vocab-qwen35.gguf --template TEMPLATE.jinja

Its types are about those of Q4_K_M: Q6_K for the embeddings and for every other layer's values and `down`, else Q4_K.
Its text is nonsense, so it shows what a call costs, and nothing about drafts. The layout is that of the tests' tiny
models, so the config must state its sizes and not leave them to transformers' defaults. Without --vocabulary, the
tokenizer is also theirs, padded with unused tokens.
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from support import family_gguf, family_metadata, family_models, gguf_models  # type: ignore[import-not-found]

Type = gguf.GGMLQuantizationType


def tokenizer_metadata(path: Path, vocab_size: int) -> dict[str, Any]:
    """The tokenizer of another GGUF file, padded with unused tokens."""
    fields = gguf.GGUFReader(path).fields
    metadata = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
    spare = range(len(metadata["tokenizer.ggml.tokens"]), vocab_size)
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{token_id}]" for token_id in spare]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(spare)
    if "tokenizer.ggml.scores" in metadata:
        metadata["tokenizer.ggml.scores"] += [0.0] * len(spare)
    return metadata


def synthetic_tokenizer(vocab_size: int) -> dict[str, Any]:
    metadata = gguf_models.metadata_for(gguf_models.CONFIG | {"vocab_size": vocab_size})
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}


def type_of(name: str, shape: tuple[int, ...], *, is_bf16: bool) -> Type:
    if family_gguf.stays_f32(name, shape) or shape[-1] % 256:
        return Type.F32
    if is_bf16:
        return Type.BF16
    is_sensitive = re.search(r"token_embd|^output|[02468]\.(attn_v|ffn_down)", name)
    return Type.Q6_K if is_sensitive else Type.Q4_K


def random_blocks(shape: tuple[int, ...], kind: Type, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return random quants and multipliers, with factors that about keep the variance of the matrix's input."""
    blocks = rng.integers(256, size=(math.prod(shape) // 256, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    deviation = shape[-1] ** -0.5
    if kind == Type.Q4_K:
        blocks[:, :4] = np.array([deviation / 260, 7.5 * deviation / 260], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([deviation / 1400], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def random_bf16(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.uint16]:
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= (12 / shape[-1]) ** 0.5
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def write_random_gguf(
    path: Path, config: dict[str, Any], tokenizer: dict[str, Any] | None = None, *, is_bf16: bool = False
) -> None:
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    text = config.get("text_config", config)
    if text["model_type"] == "llama":
        architecture, metadata = "llama", gguf_models.metadata_for(text)
    else:
        architecture, metadata = family_metadata.family_metadata(config)
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    metadata |= tokenizer or synthetic_tokenizer(text["vocab_size"])
    out = gguf.GGUFWriter(path, architecture)
    family_gguf.add_metadata(out, metadata)

    # Vectors get their values here. Matrices are only shapes until they are written.
    tensors = {}
    for name, shape in family_models.tensor_shapes(config).items():
        if len(shape) == 1:
            tensors[name] = family_gguf.convert_values(
                text, name, {name: family_models.random_tensor(text, name, shape)}
            )
        else:
            tensors[name] = np.broadcast_to(np.int8(0), shape)
    tensors = family_gguf.rope_tensors(text) | family_gguf.lay_out(text, architecture, tensors, joined=True)
    for name, values in tensors.items():
        kind = type_of(name, values.shape, is_bf16=is_bf16)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        out.add_tensor_info(name, values.shape, np.dtype(np.float32), values.size // block_size * block_bytes, kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    rng = np.random.default_rng(0)
    for name, values in tensors.items():
        if values.ndim == 1:
            out.write_tensor_data(values.astype(np.float32))
        elif (kind := type_of(name, values.shape, is_bf16=is_bf16)) == Type.F32:
            out.write_tensor_data(rng.normal(0, values.shape[-1] ** -0.5, values.shape).astype(np.float32))
        elif kind == Type.BF16:
            out.write_tensor_data(random_bf16(values.shape, rng))
        else:
            out.write_tensor_data(random_blocks(values.shape, kind, rng))
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocabulary", type=Path, help="a GGUF file whose tokenizer to take")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the tokenizer's")
    args = parser.parse_args()

    config = json.loads(args.config.read_text())
    vocab_size = config.get("text_config", config)["vocab_size"]
    tokenizer = tokenizer_metadata(args.vocabulary, vocab_size) if args.vocabulary else synthetic_tokenizer(vocab_size)
    if args.template:
        tokenizer["tokenizer.chat_template"] = args.template.read_text()
    write_random_gguf(args.output, config, tokenizer)


if __name__ == "__main__":
    main()
