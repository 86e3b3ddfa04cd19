"""Choosing a draft model, and pairs that differ in their vocabularies."""

import logging

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of, load
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine, SamplingParams
from specrace.speculation import defaults
from specrace.speculation.defaults import small_sibling

PARAMS = SamplingParams(seed=2, max_tokens=41, ignore_eos=True)


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_target_drafting_for_itself_is_always_right(folders, rule):
    for seed in range(25):
        engine = Engine(folders["target"], folders["target"], rule=rule, tree="chain:4", draft_weights="stored")
        stats = engine.generate("hello", SamplingParams(seed=seed, max_tokens=41, ignore_eos=True)).stats
        assert (stats.target_calls, stats.drafted_tokens, stats.accepted_tokens) == (8, 32, 32)


def test_the_draft_model_reads_each_accepted_token_once(table_model):
    def counting(text):
        return [100.0 * (token == text[-1] + 1) for token in range(64)]

    draft = table_model(counting)
    engine_of(table_model(counting), draft, tree="chain:4").generate([1, 2, 3], SamplingParams(max_tokens=11))
    # The prompt; then each round reads the one or two tokens that it has not seen, and three guesses.
    assert draft.backend.rows_per_call == [3, 1, 1, 1, 1, 2, 1, 1, 1]


def test_a_drafter_that_is_never_right_is_reported(target, caplog):
    plain = engine_of(target).generate("hello", PARAMS).token_ids
    engine_of(target, Oracle(plain, [3]), tree="chain:2").generate("hello", PARAMS)
    assert not caplog.records
    engine_of(target, Oracle(plain, range(41)), tree="chain:2").generate("hello", PARAMS)
    assert "guesses was accepted" in caplog.text


@pytest.mark.parametrize(("target_size", "draft_size"), [(64, 72), (72, 64)])
def test_padded_vocabularies_of_one_tokenizer_work(tmp_path, target_size, draft_size):
    model, draft = (
        write_model(tmp_path / "a", vocab_size=target_size),
        write_model(tmp_path / "b", vocab_size=draft_size),
    )
    bias = {70: 3} if target_size > 70 else {}
    params = SamplingParams(seed=1, max_tokens=80, ignore_eos=True, logit_bias=bias, repetition_penalty=1.1)
    done = Engine(model, draft, tree="dynamic:6").generate("hello", params)
    assert done.token_ids == Engine(model, "none").generate("hello", params).token_ids
    assert (70 in done.token_ids) == (target_size > 70)
    assert done.stats.accepted_tokens > 10


def test_a_permuted_vocabulary_of_equal_size_is_translated(folders, tmp_path, caplog):
    def reverse_letters(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name][1:] = tensors[name][:0:-1].copy()

    write_tokenizer(write_model(tmp_path, edit=reverse_letters), LETTERS[::-1])
    with caplog.at_level(logging.INFO, "specrace"):
        engine = Engine(folders["target"], tmp_path, tree="chain:4", draft_weights="stored")
    stats = engine.generate("hello", PARAMS).stats
    assert 0 < stats.accepted_tokens == stats.drafted_tokens and "Translating" in caplog.text


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_draft_with_non_finite_logits_costs_only_speed(target, tmp_path, caplog, rule):
    broken = load(write_model(tmp_path, edit=lambda tensors: tensors["model.norm.weight"].fill(np.nan)), "q8")
    done = engine_of(target, broken, rule, "chain:3").generate("hello", PARAMS)
    assert done.token_ids == engine_of(target, None, rule).generate("hello", PARAMS).token_ids
    assert caplog.text.count("non-finite") == 1


def test_auto_goes_on_without_a_draft_model_and_advises_one_for_a_large_target(folders, caplog, monkeypatch):
    assert Engine(folders["target"]).draft == "lookup" and caplog.text == ""
    monkeypatch.setattr("specrace.engine.loading._MIN_WEIGHTS_FOR_ADVICE", 1000)
    assert Engine(folders["target"]).draft == "lookup"
    assert "--draft" in caplog.text


def test_auto_says_which_sibling_it_picked(folders, monkeypatch, caplog):
    monkeypatch.setattr(defaults, "small_sibling", lambda *args, **kwargs: str(folders["good"]))
    with caplog.at_level(logging.INFO, "specrace"):
        assert Engine(folders["target"]).draft == str(folders["good"])
    assert f"Drafting with {folders['good']}" in caplog.text


@pytest.mark.parametrize("model_type", ["mistral", "llama"])
@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_every_rule_gets_the_sibling(folders, tmp_path, monkeypatch, model_type, rule):
    monkeypatch.setattr(defaults, "small_sibling", lambda *args, **kwargs: str(folders["good"]))
    assert Engine(write_model(tmp_path, model_type=model_type), rule=rule).draft == str(folders["good"])


def test_auto_survives_a_sibling_that_cannot_be_had(folders, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(defaults, "small_sibling", lambda *args, **kwargs: str(tmp_path / "absent"))
    assert Engine(folders["target"]).generate("hello", PARAMS).stats.new_tokens == 41
    assert "there is no folder" in caplog.text


@pytest.mark.parametrize(
    ("model", "chats", "expected"),
    [
        (("llama", 49152, 1.7e9), True, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (("llama", 49152, 1.7e9), False, "HuggingFaceTB/SmolLM2-135M"),
        (("llama", 49152, 135e6), True, None),
        (("llama", 128256, 8e9), True, "meta-llama/Llama-3.2-1B-Instruct"),
        (("qwen2", 152064, 7.6e9), True, "Qwen/Qwen2.5-0.5B-Instruct"),
        (("qwen3", 151936, 8e9), True, "Qwen/Qwen3-0.6B"),
        (("qwen3_moe", 151936, 3.3e9), True, "Qwen/Qwen3-0.6B"),
        (("qwen3_5_moe_text", 248320, 3e9), False, "Qwen/Qwen3.5-0.8B-Base"),
        (("qwen3_5_text", 248320, 1.9e9), True, None),
        (("gemma3", 262208, 4.3e9), True, "google/gemma-3-270m-it"),
        (("gemma4_text", 262144, 31e9), True, "google/gemma-4-E2B-it"),
        (("gemma4_text", 262144, 7.5e9), True, None),
        (("granite", 49159, 2.5e9), True, "ibm-granite/granite-3.1-1b-a400m-instruct"),
        (("granitemoe", 49155, 0.43e9), True, None),
        (("mistral", 131072, 24e9), True, "mistralai/Ministral-3-3B-Instruct-2512-BF16"),
        (("lfm2", 65536, 1.17e9), True, "LiquidAI/LFM2.5-350M"),
        (("lfm2", 65536, 0.74e9), True, None),
        (("lfm2_moe", 128000, 1.7e9), True, None),
        (("mistral", 32768, 7e9), True, None),
    ],
)
def test_siblings_are_found_by_config(model, chats, expected):
    assert small_sibling(*model, chats=chats) == expected
