"""Write a bf16 GGUF with random weights in a published model's shapes, to time a model without downloading it.

    PYTHONPATH=tests python benchmarks/random_model.py tests/models/published/Qwen--Qwen3.5-2B.json qwen-bf16.gguf \\
        --vocabulary llama.cpp/models/ggml-vocab-qwen35.gguf --template TEMPLATE.jinja
    llama-quantize qwen-bf16.gguf qwen-Q4_K_M.gguf Q4_K_M

Its text is nonsense, so it shows what a call costs, and nothing about drafts. The layout is that of the tests' tiny
models, so the config must state its sizes and not leave them to transformers' defaults.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from support import family_gguf, family_metadata, family_models  # type: ignore[import-not-found]

CHUNK_SIZE = 2**22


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


def random_bf16(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.uint16]:
    """The bits of a matrix that keeps its input's variance. It is made in chunks, since some take gigabytes."""
    bits = np.empty(shape, np.uint16)
    for start in range(0, bits.size, CHUNK_SIZE):
        chunk = bits.reshape(-1)[start : start + CHUNK_SIZE]
        values = (rng.random(chunk.size, np.float32) - 0.5) * (12 / shape[-1]) ** 0.5
        chunk[:] = values.view(np.uint32) >> 16
    return bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocabulary", type=Path, required=True, help="a GGUF file whose tokenizer to take")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of that file's")
    args = parser.parse_args()

    config = json.loads(args.config.read_text())
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    architecture, metadata = family_metadata.family_metadata(config)
    metadata |= tokenizer_metadata(args.vocabulary, text["vocab_size"])
    if args.template:
        metadata["tokenizer.chat_template"] = args.template.read_text()
    out = gguf.GGUFWriter(args.output, architecture)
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
        if family_gguf.stays_f32(name, values.shape):
            out.add_tensor_info(name, values.shape, np.dtype(np.float32), 4 * values.size)
        else:
            out.add_tensor_info(
                name, values.shape, np.dtype(np.uint16), 2 * values.size, gguf.GGMLQuantizationType.BF16
            )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    rng = np.random.default_rng(0)
    for name, values in tensors.items():
        if values.ndim == 1:
            out.write_tensor_data(values.astype(np.float32))
        elif family_gguf.stays_f32(name, values.shape):
            out.write_tensor_data(rng.normal(0, values.shape[-1] ** -0.5, values.shape).astype(np.float32))
        else:
            out.write_tensor_data(random_bf16(values.shape, rng))
    out.close()


if __name__ == "__main__":
    main()
