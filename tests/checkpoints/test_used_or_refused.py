"""What a model's files say is used or refused, on both back ends."""

import codecs
import json
import logging

import numpy as np
import pytest
import tokenizers
from support.adapters import write_adapter
from support.gguf_models import write_gguf
from support.tiny import CONFIG, LETTERS, TEMPLATE, random_tensors, write_model, write_safetensors

from specrace import Engine, SamplingParams, SpecraceError

CHAT = [{"role": "user", "content": "hello"}]
PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)


def reply(model, backend, prompt=CHAT):
    return Engine(model, "none", backend=backend, threads=1).generate(prompt, PARAMS).token_ids


def with_tensors(folder, *names):
    return write_model(folder, dtype="F32", edit=lambda tensors: tensors.update(dict.fromkeys(names, np.ones(48))))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.3.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, backend, name):
    with pytest.raises(SpecraceError, match=f"has the tensor {name}, which the model in its config.json does not use"):
        reply(with_tensors(tmp_path, name), backend)


def test_tensors_that_play_no_part_in_the_text_are_passed_over(tmp_path, backend):
    harmless = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.attn.bias", "v_head.summary.weight"]
    harmless += ["visual.blocks.0.norm.weight", "model.vision_tower.norm.weight", "mtp.fc.weight"]
    assert reply(with_tensors(tmp_path / "more", *harmless), backend) == reply(with_tensors(tmp_path / "as"), backend)


def test_layers_for_multi_token_prediction_are_passed_over_if_declared(tmp_path):
    pytest.importorskip("transformers")
    extra = {"model.layers.2.eh_proj.weight": np.ones(48)}
    write_model(tmp_path, dtype="F32", num_nextn_predict_layers=1, edit=lambda tensors: tensors.update(extra))
    assert reply(tmp_path, "transformers") == reply(with_tensors(tmp_path / "plain"), "transformers")


def test_a_model_that_attends_both_ways_is_refused(tmp_path, backend):
    with pytest.raises(SpecraceError, match="causal"):
        reply(write_model(tmp_path, is_causal=False), backend)


@pytest.mark.parametrize(("name", "value"), [("penalty_alpha", 0.6), ("num_beams", 4), ("guidance_scale", 2)])
def test_generation_settings_that_are_not_applied_are_named(tmp_path, caplog, monkeypatch, name, value):
    monkeypatch.setattr(logging.getLogger("specrace"), "handlers", [caplog.handler])
    reply(write_model(tmp_path, generation={"num_beams": 1, "typical_p": 1.0, name: value}), "native")
    assert f"set {name}, which is not applied" in caplog.text


def add_byte_order_marks(folder):
    for path in folder.iterdir():
        if path.suffix != ".safetensors":
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def test_byte_order_marks_are_harmless(tmp_path, backend):
    write_adapter(write_model(tmp_path, num_shards=2, generation={"top_k": 5}), tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')
    (tmp_path / "added_tokens.json").write_text("{}")
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["unk_token"] = "<eos>"  # or a mark in the prompt would be dropped
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    expected = reply(tmp_path, backend)
    add_byte_order_marks(tmp_path)
    assert reply(tmp_path, backend) == expected


def test_a_tokenizer_in_the_older_files_is_read_by_transformers(tmp_path):
    pytest.importorskip("transformers")
    (write_model(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (tmp_path / "vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    add_byte_order_marks(tmp_path)
    assert reply(tmp_path, "transformers", "abba") == reply(tmp_path, "transformers", [3, 2, 1])


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"])
def test_the_steps_in_tokenizer_json_hold_whatever_class_is_named(tmp_path, backend, tokenizer_class):
    tokenizer = tokenizers.Tokenizer.from_file(str(write_model(tmp_path) / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    assert reply(tmp_path, backend, "A b") == reply(tmp_path, backend, [LETTERS.index(each) + 1 for each in "a b"])


def context_length(model, backend):
    params = SamplingParams(seed=1, ignore_eos=True)
    return 30 + len(Engine(model, "none", backend=backend, threads=1).generate([1] * 30, params).token_ids)


YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 24}


@pytest.mark.parametrize(
    ("stated", "scaling", "expected"),
    [(32, YARN, 48), (56, YARN, 56), (20, {"rope_type": "yarn", "factor": 2}, 40), (32, YARN | {"type": "linear"}, 32)],
)
def test_yarn_extends_the_context(tmp_path, backend, stated, scaling, expected):
    write_model(tmp_path, model_type="qwen3", max_position_embeddings=stated, rope_scaling=scaling)
    assert context_length(tmp_path, backend) == expected


def test_yarn_extends_the_context_of_a_gguf_file(tmp_path):
    scaling = {"type": "yarn", "factor": 2.0, "original_context_length": 24}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    write_gguf(tmp_path / "model.gguf", max_position_embeddings=32, metadata=metadata)
    assert context_length(tmp_path / "model.gguf", "native") == 48


def test_yarn_added_to_a_newer_config_keeps_its_rope_theta(tmp_path, backend):
    newer = write_model(tmp_path / "newer", rope_scaling=YARN, rope_parameters={"rope_theta": 5.0})
    older, other = (write_model(tmp_path / str(theta), rope_scaling=YARN, rope_theta=theta) for theta in (5.0, 1e4))
    assert reply(newer, backend) == reply(older, backend) != reply(other, backend)


def edit_header(path, edit):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = edit(json.loads(data[8:end])).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: json.dumps(header | {UP: header[UP.replace("up", "gate")]}),
        lambda header: json.dumps(header | {UP: header[UP] | {"data_offsets": [10**9, 10**9 + 80 * 48 * 2]}}),
        lambda header: json.dumps(header)[:-1] + ", " + json.dumps({UP: header[UP] | {"dtype": "F16"}})[1:],
    ],
    ids=["overlap", "outside", "twice"],
)
def test_a_safetensors_file_with_a_misplaced_or_repeated_tensor_is_refused(tmp_path, backend, edit):
    edit_header(write_model(tmp_path) / "model.safetensors", edit)
    with pytest.raises(SpecraceError, match="truncated or corrupt"):
        reply(tmp_path, backend)


@pytest.mark.parametrize("stale", [0, 1])
def test_a_stale_copy_of_a_tensor_in_another_shard_is_never_used(tmp_path, backend, stale):
    expected, tensors = reply(write_model(tmp_path / "whole"), backend), random_tensors(CONFIG)
    folder, shards = write_model(tmp_path / "shards", num_shards=2), ["model-0.safetensors", "model-1.safetensors"]
    norm = {"model.norm.weight": tensors.pop("model.norm.weight")}
    write_safetensors(folder / shards[1 - stale], tensors, "BF16")
    write_safetensors(folder / shards[stale], norm | {UP: -tensors[UP]}, "BF16")
    index = dict.fromkeys(tensors, shards[1 - stale]) | dict.fromkeys(norm, shards[stale])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    if backend == "native" or stale == 0:
        assert reply(folder, backend) == expected
        del index[UP]
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with pytest.raises(SpecraceError, match=f"has {UP} in both model-0.safetensors and model-1.safetensors"):
        reply(folder, backend)
