"""A new family takes one file, toy_family.py, and one line in the registry."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from support.gguf_models import metadata_for
from support.native import ISAS, assert_same_bits, load, score, score_text, some_tokens
from support.tiny import CONFIG, random_tensors, write_model

from specrace import Engine, SamplingParams
from specrace.models.families import FAMILIES

# The heads take two blocks of the cache in even layers, and one in odd layers.
TOY = CONFIG | {"model_type": "toy", "attention_scale": 0.25, "head_dim": 40, "num_hidden_layers": 3}
TENSORS = {name: values.astype(np.float32) for name, values in random_tensors(TOY).items()}
TEXT = some_tokens(70)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setitem(FAMILIES, "toy", "toy_family")


def write_safetensors(folder):
    def rename(tensors):
        tensors["tokens.weight"] = tensors.pop("model.embed_tokens.weight")
        for index in range(3):
            tensors[f"blocks.{index}.w1.weight"] = tensors.pop(f"model.layers.{index}.mlp.gate_proj.weight")

    return write_model(folder, dtype="F32", edit=rename, **TOY)


def write_gguf(folder):
    writer = gguf.GGUFWriter(folder / "toy.gguf", "toy")
    for key, value in (metadata_for(TOY) | {"toy.attention.scale": TOY["attention_scale"]}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    for name, values in TENSORS.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]).replace("ffn_gate", "ffn_w1"), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "toy.gguf"


def reference_logits():
    """The toy model in NumPy and float64."""

    def weight(name):
        return TENSORS[name + ".weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + TOY["rms_norm_eps"]) * weight(name)

    def rotated(heads):
        half = heads.shape[2] // 2
        turns = np.exp(1j * np.arange(len(TEXT))[:, None, None] * 10000 ** -(np.arange(half) / half))
        pairs = (heads[..., :half] + 1j * heads[..., half:]) * turns
        return np.concatenate([pairs.real, pairs.imag], axis=2)

    x = weight("model.embed_tokens")[TEXT]
    for index, head_dim in enumerate([40, 20, 40]):
        layer = f"model.layers.{index}."
        normed = norm(x, layer + "input_layernorm")
        q, k, v = ((normed @ weight(f"{layer}self_attn.{n}_proj").T).reshape(len(x), -1, head_dim) for n in "qkv")
        scores = np.einsum("ihd,jhd->hij", rotated(q), rotated(k).repeat(2, axis=1)) * TOY["attention_scale"]
        weights = np.tril(np.exp(scores))
        attended = np.einsum("hij,jhd->ihd", weights / weights.sum(axis=2, keepdims=True), v.repeat(2, axis=1))
        x = x + attended.reshape(len(x), -1) @ weight(layer + "self_attn.o_proj").T
        normed = norm(x, layer + "post_attention_layernorm")
        gate, up = normed @ weight(layer + "mlp.gate_proj").T, normed @ weight(layer + "mlp.up_proj").T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(layer + "mlp.down_proj").T
    return norm(x, "model.norm") @ weight("lm_head").T


@pytest.mark.parametrize("write", [write_safetensors, write_gguf])
def test_it_gives_the_logits_of_its_formulas(tmp_path, write):
    np.testing.assert_allclose(score_text(load(write(tmp_path)), TEXT), reference_logits(), atol=2e-4)


@pytest.mark.parametrize("isa", ISAS)
def test_heads_of_different_sizes_keep_their_bits_when_a_branch_is_kept(tmp_path, isa):
    folder = write_safetensors(tmp_path)
    expected, backend = score_text(load(folder), TEXT), load(folder, isa=isa, threads=2)
    cache = backend.new_cache()
    score(backend, cache, TEXT[:31])
    assert_same_bits(score(backend, cache, [5, TEXT[31], 6, TEXT[32]], [30, 30, 31, 32])[[1, 3]], expected[31:33])
    cache.keep(34)
    assert_same_bits(score(backend, cache, TEXT[33:]), expected[33:])


def test_an_engine_runs_it_and_drafts_with_it(tmp_path):
    folder, params = write_safetensors(tmp_path), SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    plain = Engine(folder, "none", threads=1).generate([1, 2, 3], params)
    drafted = Engine(folder, folder, tree="chain:3", threads=1).generate([1, 2, 3], params)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted_tokens > 0
