"""A GGUF file that we cannot run gets one line that names the cause."""

import struct

import gguf
import pytest
from support.gguf_models import WHOLE_BLOCKS, write_gguf
from support.native import load

from specrace import SpecraceError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def refusal(name, cause):
    with pytest.raises(SpecraceError, match=cause) as caught:
        load(name)
    assert str(name) in str(caught.value)


def test_a_file_cut_anywhere_is_called_truncated(file):
    write_gguf(file)
    data, header_bytes = file.read_bytes(), gguf.GGUFReader(file).data_offset
    for size in [*range(30), *range(30, header_bytes, 41), header_bytes, len(data) // 2, len(data) - 1]:
        file.write_bytes(data[:size])
        refusal(file, r"is truncated or corrupt \(it is shorter than its header says\); download it again")


@pytest.mark.filterwarnings("error")
def test_a_damaged_header_gives_a_model_or_our_error(file):
    write_gguf(file, num_hidden_layers=1)
    data, num_refused = file.read_bytes(), 0
    for place in range(0, gguf.GGUFReader(file).data_offset, 5):
        file.write_bytes(data[:place] + bytes([data[place] ^ (0xFF, 0x01)[place % 2]]) + data[place + 1 :])
        try:
            load(file)
        except SpecraceError:
            num_refused += 1
    assert num_refused > 100


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file .it starts with b'<!DOCTYPE"),
        (b"tjgg\3\0\0\0", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\4\0\0\0", "GGUF version 4"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_a_foreign_file(file, start, cause):
    file.write_bytes(start + bytes(100))
    refusal(file, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "is a LoRA adapter, not a model; merge it"),
        ({"metadata": {"general.type": "imatrix"}}, "'imatrix', not a model"),
        ({"metadata": {"llama.attention.causal": False}}, "unsupported setting llama.attention.causal"),
        ({"metadata": {"prism.hadamard.version": 1}}, "unsupported setting prism.hadamard.version"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 1]}}, r"num_key_value_heads is \[2, 1\]"),
        ({"metadata": {"llama.logit_scale": 0.5}}, "unsupported setting llama.logit_scale"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 0.9}}, "unsupported setting llama.rope.scaling.attn_factor"),
        (
            {"model_type": "qwen2", "metadata": {"qwen2.attention.sliding_window": 8}},
            "unsupported setting qwen2.attention.sliding_window",
        ),
        (
            {"extra": {"rope_freqs.weight": [1] * 6}, "metadata": {"llama.rope.scaling.factor": 2.0}},
            "rope.scaling beside the tensor rope_freqs",
        ),
        ({"extra": {"blk.0.attn_q_norm.weight": [1] * 12}}, "unsupported tensor blk.0.attn_q_norm.weight"),
        ({"metadata": {"general.alignment": 48}}, "general.alignment is not a power of two"),
        ({"metadata": {"nested": [[1], [2]]}}, "a value has the unsupported type 9"),
        ({"extra": {"blk.1.ffn_norm.bias": [1] * 48}}, "unsupported tensor blk.1.ffn_norm.bias"),
        ({"extra": {"blk.7.attn_norm.weight": [1] * 48}}, "unsupported tensor blk.7.attn_norm.weight"),
        ({"extra": {"token_embd.bias": [1] * 64}}, "unsupported tensor token_embd.bias"),
        ({"metadata": {"llama.expert_count": 8}}, "unsupported setting llama.expert_count"),
        ({"metadata": {"llama.block_count": None}}, "lacks the setting llama.block_count"),
        ({"metadata": {"llama.block_count": 3}}, "lacks the tensor blk.2"),
        ({"metadata": {"llama.attention.head_count": 0}}, "in its header, num_attention_heads is 0"),
        ({"metadata": {"llama.feed_forward_length": 96}}, r"where header implies \[96, 48\]"),
        ({"metadata": {"llama.rope.dimension_count": 4}}, "rotary_dim is 4"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "rope_type is 'longrope'"),
        ({"metadata": {"split.count": 2}}, "one of 2 parts"),
        ({"extra": {"rope_freqs.weight": [1, 2]}}, "a list of 6 numbers"),
        ({"extra": {"blk.0.attn_sinks.weight": [1]}}, "unsupported tensor blk.0.attn_sinks"),
        (WHOLE_BLOCKS | {"types": {"attn_k": "Q8_K"}}, "blk.0.attn_k.weight as Q8_K, which is unsupported"),
        (WHOLE_BLOCKS | {"types": {"ffn_up": "IQ1_M"}}, "ffn_up.weight as IQ1_M, which has no kernel .at most 10% of"),
        ({"metadata": {"tokenizer.ggml.model": None}}, "holds no tokenizer; .* --tokenizer"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "tokenizer 't5'; .* --tokenizer"),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "pre-tokenizer 'falcon'; .* --tokenizer"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "pre-tokenizer 'default'; .* --tokenizer"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "damaged tokenizer .* --tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_model(file, changes, cause):
    write_gguf(file, **changes)
    refusal(file, cause)


@pytest.mark.parametrize(("name", "twin"), [(b"blk.1.ffn_up", b"blk.0.ffn_up"), (b"test.key_b", b"test.key_a")])
def test_a_name_that_occurs_twice(file, name, twin):
    write_gguf(file, metadata={"test.key_a": 1, "test.key_b": 2})
    file.write_bytes(file.read_bytes().replace(name, twin))
    refusal(file, "have the same name")


def test_a_length_that_no_header_has_is_not_read(file):
    with file.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**29))
        out.truncate(2**30)
    refusal(file, "corrupt .its header claims more than 256 MB")


def test_a_tensor_type_that_the_package_does_not_know(file):
    write_gguf(file)
    data, field = bytearray(file.read_bytes()), gguf.GGUFReader(file).tensors[0].field
    data[field.offset + sum(part.nbytes for part in field.parts[:4])] = 31  # once Q4_0_4_4
    file.write_bytes(data)
    refusal(file, "unknown type .*31")
