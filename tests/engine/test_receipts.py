"""A receipt verifies wherever the model runs, and any change that changes the text is caught at its first token."""

import copy
import hashlib
import itertools
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.adapters import write_adapter
from support.family_models import write_family
from support.gguf_models import write_gguf
from support.native import some_tokens
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine, SamplingParams, SpecraceError, _native
from specrace.engine.api import core_of
from specrace.engine.verification import Receipt, verify

CHAT = [{"role": "user", "content": "hello"}]
PARAMS = SamplingParams(seed=1, temperature=0.9, top_p=0.95, max_tokens=300, ignore_eos=True, receipt=True)


def engine_for(folder, draft="none", **options):
    return Engine(folder, draft, **{"threads": 1, "device": "cpu"} | options)


def through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


@pytest.fixture(scope="module")
def checker(folders):
    return engine_for(folders["target"])


@pytest.fixture(scope="module")
def done(folders):
    """A reply that was made with drafts, in a batch."""
    replies = engine_for(folders["target"], folders["good"], tree="dynamic:8").generate_many(["a", CHAT, "b"], PARAMS)
    assert replies[1].stats.accepted_tokens and replies[1].stats.shared_calls
    return replies[1]


@pytest.fixture
def receipt(done):
    return through_json(done.receipt)


@pytest.mark.parametrize("isa", _native.supported_isas())
def test_it_verifies_on_every_instruction_set_in_a_few_calls(folders, done, receipt, isa, monkeypatch):
    monkeypatch.setenv("SPECRACE_ISA", isa)
    result = engine_for(folders["target"], threads=2).verify(receipt)
    assert result and (result.outcome, result.prompt) == ("valid", "U:hello\nA:")
    assert (result.completion.text, result.completion.stats.target_calls) == (done.text, 2)


def test_asking_for_one_changes_no_text(checker, done):
    assert checker.generate(CHAT, replace(PARAMS, receipt=False)).token_ids == done.token_ids


@pytest.mark.parametrize("index", [0, 1, 150, 239, 240, 241, 299])
@pytest.mark.parametrize("step", [1, 10**12, -100])
def test_a_changed_token_is_named(checker, receipt, index, step):
    true = receipt["token_ids"][index]
    receipt["token_ids"][index] = (true + 1) % 64 if step == 1 else step
    result = checker.verify(receipt)
    assert not result and (result.outcome, result.index) == ("invalid", index) and f"gives {true} " in result.message


@pytest.mark.parametrize(
    "change",
    [{"seed": 2}, {"temperature": 0.8}, {"top_p": 0.6}, {"max_tokens": 299}, {"max_tokens": 301}, {"top_k": 5}],
)
def test_a_changed_setting_is_caught_where_it_changes_the_text(checker, done, receipt, change):
    (receipt if "seed" in change else receipt["settings"]).update(change)
    other = [*checker.generate(CHAT, replace(PARAMS, **change)).token_ids, None]
    first = next(index for index, token in enumerate([*done.token_ids, None]) if token != other[index])
    assert (checker.verify(receipt).outcome, checker.verify(receipt).index) == ("invalid", first)


@pytest.mark.parametrize(
    ("edit", "index"),
    [
        (lambda receipt: receipt["token_ids"].pop(), 299),
        (lambda receipt: receipt["token_ids"].append(5), 300),
        (lambda receipt: receipt.update(text=receipt["text"] + "."), None),
        (lambda receipt: receipt.update(finish_reason="stop"), None),
    ],
)
def test_so_is_another_ending_or_text(checker, receipt, edit, index):
    edit(receipt)
    assert (checker.verify(receipt).outcome, checker.verify(receipt).index) == ("invalid", index)


@pytest.mark.parametrize("edit", [lambda receipt: receipt["prompt_token_ids"].pop(0), lambda it: it.update(choice=1)])
def test_and_another_prompt_or_choice(checker, receipt, edit):
    edit(receipt)
    assert checker.verify(receipt).outcome == "invalid"


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"ignore_eos": False, "max_tokens": None, "seed": None},
        {"max_tokens": None},
        {"max_tokens": 1},
        {"stop": ["a"], "min_tokens": 30, "include_stop_str_in_output": True},
        {"stop_token_ids": [7], "logprobs": 2, "prompt_logprobs": True, "trace": True},
        {"logit_bias": {3: -math.inf, 4: 2.5, 5: 0}, "repetition_penalty": 1.3, "frequency_penalty": 0.1, "min_p": 0.1},
        {"response_format": {"type": "regex", "regex": "[a-f]{260}X"}},
    ],
)
def test_every_setting_is_in_it(checker, fields):
    assert checker.verify(through_json(checker.generate("hello", replace(PARAMS, **fields)).receipt))


def test_a_reply_that_the_engines_limit_ended_says_so(folders, checker):
    receipt = engine_for(folders["target"], max_model_len=40).generate("hello", PARAMS).receipt
    assert receipt["max_length"] == 40 and checker.verify(receipt)
    assert checker.verify(receipt | {"max_length": None}).index == 35


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2_moe", "gemma3"])
def test_recurrent_and_sliding_models_verify(tmp_path, family):
    engine = engine_for(write_family(tmp_path, family, "BF16", max_position_embeddings=1024))
    receipt = engine.generate(some_tokens(70), replace(PARAMS, max_tokens=260)).receipt
    engine.clear_cache()
    assert engine.verify(receipt)


def test_a_copy_of_the_model_is_the_same_model_and_no_path_is_shown(folders, receipt, tmp_path):
    assert receipt["model"]["name"] == "target" and "/" not in json.dumps(receipt)
    assert engine_for(shutil.copytree(folders["target"], tmp_path / "copy")).verify(receipt)


def test_another_model_or_arithmetic_is_no_forgery(folders, checker, receipt, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    others = [engine_for(folders["good"]), engine_for(folders["target"], weights="q8")]
    others.append(engine_for(folders["target"], chat_template=tmp_path / "t.jinja"))
    assert [other.verify(receipt).outcome for other in others] == ["other_model"] * 3
    assert checker.verify(receipt | {"arithmetic": 1}).outcome == "other_arithmetic"
    assert checker.verify(receipt | {"release": "0.1"})
    assert checker.verify(receipt | {"release": "0.1", "seed": 2}).outcome == "other_release"
    assert engine_for(folders["target"], max_model_len=100).verify(receipt).outcome == "not_checked"


def test_a_single_file_is_known_by_its_own_digest(tmp_path):
    write_gguf(file := tmp_path / "m.gguf")
    receipt = engine_for(file).generate("a", replace(PARAMS, max_tokens=9)).receipt
    assert receipt["model"]["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest() and engine_for(file).verify(
        receipt
    )


def test_an_adapter_and_another_tokenizer_are_parts_of_the_model(folders, checker, tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    write_tokenizer(tokenizer, LETTERS[::-1])
    adapter = write_adapter(tmp_path / "adapter", folders["target"])
    for model, options in (adapter, {}), (folders["target"], {"tokenizer": tokenizer}):
        receipt = engine_for(model, **options).generate("a", replace(PARAMS, max_tokens=9)).receipt
        assert engine_for(model, **options).verify(receipt) and checker.verify(receipt).outcome == "other_model"


def test_one_changed_weight_makes_another_model(folders, receipt, tmp_path):
    weights = shutil.copytree(folders["target"], tmp_path / "copy") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-1000] ^= 1
    weights.write_bytes(data)
    assert engine_for(weights.parent).verify(receipt).outcome == "other_model"


def test_files_that_were_replaced_after_loading_give_no_receipt(tmp_path):
    engine = engine_for(write_model(tmp_path / "a"))
    (write_model(tmp_path / "b", seed=1) / "model.safetensors").replace(tmp_path / "a" / "model.safetensors")
    with pytest.raises(SpecraceError, match="have changed since it was loaded"):
        engine.generate("a", PARAMS)


def test_nor_does_a_link_that_was_moved_to_an_older_model(tmp_path):
    write_model(tmp_path / "b", seed=1)
    (link := tmp_path / "current").symlink_to(write_model(tmp_path / "a"))
    engine = engine_for(link)
    link.unlink()
    link.symlink_to(tmp_path / "b")
    with pytest.raises(SpecraceError, match="have changed since it was loaded"):
        engine.generate("a", PARAMS)


def test_results_come_as_the_receipts_are_read(checker, receipt):
    endless = itertools.repeat((None, Receipt.read(receipt | {"arithmetic": 1})))
    assert next(verify(core_of(checker), endless))[1].outcome == "other_arithmetic"


def test_a_large_models_digest_is_noted_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("specrace.engine.receipts._WORTH_NOTING_BYTES", 0)

    def digest():
        return engine_for(tmp_path).generate("a", replace(PARAMS, max_tokens=1)).receipt["model"]["sha256"]

    write_model(tmp_path)
    first = digest()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert digest() == first
    write_model(tmp_path, seed=1)
    assert digest() != first


def test_only_races_on_our_own_kernels_give_one(folders):
    with pytest.raises(SpecraceError, match="needs rule race"):
        engine_for(folders["target"], folders["good"], rule="rejection").generate("a", PARAMS)
    with pytest.raises(SpecraceError, match="needs the native or the gpu back end"):
        engine_for(folders["target"], backend="transformers").generate("a", PARAMS)


def test_no_damage_to_a_field_passes_or_crashes(checker, receipt):
    receipt = through_json(checker.generate(CHAT, replace(PARAMS, max_tokens=20)).receipt)
    places = [(name,) for name in receipt if name != "release"] + [("settings", "temperature"), ("settings", "x")]
    places.append(("settings", "logit_bias"))
    for *outer, name in places:
        for value in None, "x", -1, 1.5, [], [10**30], {"x": 1}, {"9" * 5000: 1}:
            damaged = copy.deepcopy(receipt)
            (damaged[outer[0]] if outer else damaged)[name] = value
            try:
                assert not checker.verify(damaged) or (name, value) in [
                    ("chat", None),
                    ("temperature", None),
                    ("logit_bias", None),
                ]
            except SpecraceError as error:
                assert "receipt" in str(error)


def test_a_receipt_of_version_1_verifies(checker):
    assert checker.verify(json.loads((Path(__file__).parent / "receipt_v1.json").read_text()))
