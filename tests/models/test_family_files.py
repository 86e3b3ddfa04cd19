"""What the families' files may hold beside their weights, and what is refused in them."""

import json
import random

import pytest
from support import family_gguf
from support.engines import native_loader
from support.family_configs import FAMILY_CONFIGS, text_config
from support.family_gguf import write_family_gguf
from support.family_models import family_tensors, write_family
from support.native import assert_same_bits, load, score_text, some_tokens
from support.tiny import random_values, write_safetensors

from specrace import SpecraceError
from specrace.backends.native.weights import WeightLoader
from specrace.models.families import UnsupportedModelError, read_spec

TEXT = some_tokens(20)
BAD_VALUES = [None, 0, -1, 1.5, 10**30, "x", True, [], [0], {}, {"a": 1}, {"0": 5}, float("nan")]


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_a_bad_value_in_a_config_gives_a_spec_or_our_error(name):
    config, num_refused = text_config(FAMILY_CONFIGS[name]), 0
    changes = [{key: value} for key in config for value in BAD_VALUES]
    for key, section in config.items():
        if isinstance(section, dict):
            changes += [{key: section | {inner: value}} for inner in section for value in BAD_VALUES]
    for change in changes:
        try:
            read_spec(config | change, name)
        except UnsupportedModelError:
            num_refused += 1
    assert num_refused > len(changes) / 3


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "gemma4_e", "gemma3", "gpt_oss", "phi3_longrope", "ministral3", "lfm2_moe"]
)
def test_a_bad_value_in_a_header_gives_a_loader_or_our_error(tmp_path, name):
    write_family_gguf(file := tmp_path / "model.gguf", name)
    metadata = native_loader(file, "stored").info.checkpoint.metadata
    rng, num_refused = random.Random(0), 0
    for key in (key for key in metadata if not key.startswith(("tokenizer", "general"))):
        write_family_gguf(file, name, metadata={key: rng.choice([None, 0, 1.5, "x", [1], ["x"] * 4])})
        try:
            load(file)
        except SpecraceError:
            num_refused += 1
    assert num_refused > 5


@pytest.mark.parametrize(
    ("name", "part", "cause"),
    [
        (
            "mixtral",
            "1.block_sparse_moe.experts.6.w2.weight",
            "lacks the tensor model.layers.1.block_sparse_moe.experts.6.w2",
        ),
        ("granitemoe", "0.block_sparse_moe.input_linear.weight", "lacks the tensor .*input_linear"),
        ("phi3", "0.self_attn.qkv_proj.weight", "lacks the tensor .*qkv_proj"),
        ("gpt_oss", "1.mlp.experts.down_proj_bias", "lacks the tensor .*down_proj.bias"),
        ("gpt_oss_mxfp4", "0.mlp.experts.down_proj_scales", "down_proj_blocks .* not MXFP4 blocks with scales"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, name, part, cause):
    tensors = family_tensors(FAMILY_CONFIGS[name])
    values = tensors.pop(f"model.layers.{part}")
    with pytest.raises(SpecraceError, match=cause):
        load(write_family(tmp_path, name, tensors=tensors))
    for misshapen in values[1:], values[:0], values[None], values.ravel()[:5]:
        with pytest.raises(SpecraceError, match="shape"):
            load(write_family(tmp_path, name, tensors=tensors | {f"model.layers.{part}": misshapen}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"conv_bias": True}, "conv_bias"),
        ({"conv_L_cache": 9}, "conv_L_cache"),
        ({"layer_types": ["conv", "sliding_attention"] * 2}, "sliding_attention"),
    ],
)
def test_what_lfm2s_kernels_lack_is_named(changes, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        read_spec(FAMILY_CONFIGS["lfm2"] | changes, "model")


def test_ollamas_lfm2_has_another_name_for_its_norm_and_may_misstate_its_networks_size(tmp_path, monkeypatch):
    write_family_gguf(usual := tmp_path / "usual.gguf", "lfm2")
    write_family_gguf(wrong := tmp_path / "wrong.gguf", "lfm2", metadata={"lfm2.feed_forward_length": 120})
    with pytest.raises(SpecraceError, match=r"ffn_gate\.weight has the shape"):
        load(wrong)
    monkeypatch.setitem(family_gguf._MODEL_NAMES, "model.embedding_norm", "output_norm")
    write_family_gguf(ollama := tmp_path / "ollama.gguf", "lfm2", metadata={"lfm2.feed_forward_length": 120})
    assert_same_bits(score_text(load(ollama), TEXT), score_text(load(usual), TEXT))


def test_an_early_mixtral_file_has_tensors_for_each_expert(tmp_path):
    write_family_gguf(early := tmp_path / "early.gguf", "mixtral", joined=False)
    write_family_gguf(stacked := tmp_path / "stacked.gguf", "mixtral")
    assert b"blk.1.ffn_down.6.weight" in early.read_bytes()
    assert_same_bits(score_text(load(early), TEXT), score_text(load(stacked), TEXT))


def test_granite_4_lists_its_key_value_heads_by_layer(tmp_path):
    config = FAMILY_CONFIGS["granite"]
    by_layer = {"granite.attention.head_count_kv": [config["num_key_value_heads"]] * config["num_hidden_layers"]}
    others = {"granite.rope.scaling.finetuned": True, "granite.expert_count": 0, "granite.ssm.conv_kernel": 4}
    write_family_gguf(listed := tmp_path / "listed.gguf", "granite", metadata=by_layer | others)
    write_family_gguf(plain := tmp_path / "plain.gguf", "granite")
    assert_same_bits(score_text(load(listed), TEXT), score_text(load(plain), TEXT))


def test_a_router_in_f32_leaves_a_bf16_file_in_bf16(tmp_path):
    write_family_gguf(file := tmp_path / "model.gguf", "granitemoe", "BF16", whole_blocks=True)
    assert load(file).weight_bytes < 1.02 * file.stat().st_size


@pytest.mark.parametrize(("name", "module"), [("gemma3", "self_attn.v_proj"), ("qwen3_5", "linear_attn.in_proj_z")])
def test_the_adapter_of_a_multimodal_model_is_merged_into_its_text_model(tmp_path, name, module):
    tensors, key = family_tensors(FAMILY_CONFIGS[name]), f"model.layers.1.{module}.weight"
    a, b = random_values((2, tensors[key].shape[1]), "a") / 9, random_values((len(tensors[key]), 2), "b") / 9
    folder = write_family(tmp_path / "adapted", name)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    modules = f"model.language_model.layers.1.{module}", "model.vision_tower.layers.0.q_proj"
    factors = {
        f"base_model.model.{each}.lora_{part}.weight": values
        for each in modules
        for part, values in zip("AB", (a, b), strict=True)
    }
    write_safetensors(folder / "adapter_model.safetensors", factors, "F32")
    merged = write_family(tmp_path / "merged", name, tensors=tensors | {key: tensors[key] + b @ a})
    assert score_text(load(folder), TEXT) == pytest.approx(score_text(load(merged), TEXT), abs=1e-3)


def test_a_large_matrix_is_the_same_when_several_threads_share_it(tmp_path, monkeypatch):
    folder = write_family(tmp_path, "gpt_oss")
    expected = score_text(load(folder), TEXT)
    monkeypatch.setattr("specrace.backends.native.weights._SLICE_WEIGHTS", 1)
    monkeypatch.setitem(WeightLoader.__init__.__kwdefaults__, "slices_per_task", 2)
    assert_same_bits(score_text(load(folder, threads=3), TEXT), expected)
