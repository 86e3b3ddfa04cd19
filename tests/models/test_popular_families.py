"""Llama, Mistral, Qwen2 and Qwen3 take no more memory than the other families would."""

import pytest
from support.gguf_models import WHOLE_BLOCKS, write_gguf
from support.native import load, score, some_tokens
from support.tiny import write_model, write_safetensors

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_sliding_layers_free_their_old_pages(tmp_path, family):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    backend = load(write_model(tmp_path, model_type=family, **window))
    cache, sizes = backend.new_cache(), []
    for token in some_tokens(320):
        score(backend, cache, [token])
        cache.keep(len(cache) - 1)
        sizes.append(cache.num_bytes)
    assert 0 < sizes[319] == sizes[31]  # Both lengths fill their last page.


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_of_two_float_types_are_not_widened(tmp_path, family):
    tensors = {}
    config = WHOLE_BLOCKS | {"model_type": family}
    plain = write_model(tmp_path / "plain", dtype="F16", **config)
    mixed = write_model(tmp_path / "mixed", dtype="BF16", num_shards=2, edit=tensors.update, **config)
    write_safetensors(mixed / "model-1.safetensors", dict(list(tensors.items())[1::2]), "F16")
    assert load(mixed).weight_bytes < 1.1 * load(plain).weight_bytes


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])  # Mistral's files say "llama".
def test_a_float_matrix_among_quantised_ones_does_not_widen_its_neighbours(tmp_path, family):
    file, types = tmp_path / "model.gguf", {"attn_k.": "F16", "ffn_up": "F16"}
    write_gguf(file, "Q4_K", types=types, **WHOLE_BLOCKS | {"model_type": family})
    assert load(file).weight_bytes < 1.1 * file.stat().st_size
