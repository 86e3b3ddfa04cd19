"""A model's generation settings are applied as transformers applies them, on both back ends, with any drafter."""

import dataclasses
import logging
import math

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of, load, visible
from support.gguf_models import write_gguf
from support.tables import TableBackend
from support.tiny import write_model

import specrace
from specrace import Engine, SamplingParams, SpecraceError
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.host_logits import HostLogits
from specrace.sampling.logit_rules import LogitRules
from specrace.sampling.params import with_defaults
from specrace.sampling.state import SamplingSettings
from specrace.utils.isa import chosen_isa, sampler_kernels

PROMPT = [8, 5, 12, 12, 15]
GREEDY = SamplingParams(temperature=0, max_tokens=40)
# Each case makes its settings from the reply that the model gives without any, so that they change that reply.
RULES = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[0], usual[5], 9999]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": [usual[0], usual[3]]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [[usual[9]], usual[2:5], [0]]},
    "a bad word that starts in the prompt": lambda usual: {"bad_words_ids": [PROMPT[-2:] + usual[:1]]},
    "sequence_bias": lambda usual: {
        "sequence_bias": [[[7], 1.0], [usual[1:3], -9.0], [[7, 7], 0.5], [[7, 9], 5.0]],
        "repetition_penalty": 1.3,
    },
    "no_repeat_ngram_size 1": lambda usual: {"no_repeat_ngram_size": 1},
    "no_repeat_ngram_size 2": lambda usual: {"no_repeat_ngram_size": 2, "sequence_bias": [[[12], 4.0]]},
    "encoder_no_repeat_ngram_size": lambda usual: {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[12], 9.0]]},
    "encoder_repetition_penalty": lambda usual: {"encoder_repetition_penalty": 3.0, "repetition_penalty": 1.2},
    "min_new_tokens": lambda usual: {"min_new_tokens": 11, "sequence_bias": [[[0], 50.0]]},
    "min_length": lambda usual: {"min_length": 14, "sequence_bias": [[[0], 50.0]]},
    "exponential_decay_length_penalty": lambda usual: {"exponential_decay_length_penalty": [6, 1.2]},
    "forced_eos_token_id": lambda usual: {"forced_eos_token_id": 0, "min_new_tokens": 40},
}
CUTOFFS = [
    {"typical_p": 0.5},
    {"epsilon_cutoff": 0.02},
    {"epsilon_cutoff": 0.99},
    {"eta_cutoff": 0.2},
    {"top_h": 0.4},
    {"top_h": 0.9, "top_k": 12, "top_p": 0.97, "min_p": 0.01, "typical_p": 0.8, "eta_cutoff": 0.1},
]


def with_generation(model, **generation):
    return dataclasses.replace(model, generation_config=generation)


@pytest.fixture(scope="module")
def usual(target):
    return engine_of(target).generate(PROMPT, GREEDY).token_ids


@pytest.fixture(scope="module")
def reference(folders):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folders["target"], dtype="float32")


@pytest.fixture(scope="module")
def both_back_ends(tmp_path_factory, reference):
    from specrace.engine.api import core_of

    folder = tmp_path_factory.mktemp("float32")
    reference.save_pretrained(write_model(folder))
    return [
        core_of(Engine(folder, draft="none", backend=name, threads=1)).target for name in ("native", "transformers")
    ]


def generated(reference, prompt, **settings):
    import torch

    return reference.generate(torch.tensor([prompt]), max_new_tokens=40, **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_text_of_transformers_generate(both_back_ends, reference, name):
    usual = generated(reference, PROMPT)
    settings = RULES[name](usual)
    expected = generated(reference, PROMPT, **settings)
    assert expected != generated(reference, PROMPT, **dict(list(settings.items())[1:]))
    for model in both_back_ends:
        assert engine_of(with_generation(model, **settings)).generate(PROMPT, GREEDY).token_ids == expected


def test_a_forced_second_token_delays_what_is_suppressed_at_the_start(both_back_ends, reference):
    settings = {"forced_bos_token_id": 9, "begin_suppress_tokens": generated(reference, [8, 9])[:1]}
    for model in both_back_ends:
        for prompt in [8], [8, 9]:
            done = engine_of(with_generation(model, **settings)).generate(prompt, GREEDY)
            assert done.token_ids == generated(reference, prompt, **settings)


@pytest.mark.parametrize("cutoffs", CUTOFFS, ids=str)
def test_a_cutoff_gives_the_distribution_of_transformers_generate(both_back_ends, reference, cutoffs):
    import torch

    from specrace.backends.base import ForwardInput

    settings = {"do_sample": True, "temperature": 1.2, "top_k": 0, **cutoffs}
    wanted = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    expected = reference.generate(torch.tensor([PROMPT]), **settings, **wanted).scores[0][0].softmax(0).numpy()
    assert 0 < np.count_nonzero(expected) < 50
    for model in both_back_ends:
        state = engine_state(with_generation(model, **settings))
        [(logits, _)] = model.backend.forward([ForwardInput(model.backend.new_cache(), PROMPT, range(-1, 4), [4])])
        np.testing.assert_allclose(logits.probabilities(0, state), expected, rtol=1e-3)
        assert set(logits.gumbel_top_k(0, state, 64)[0]) == set(np.flatnonzero(expected))


def engine_state(model):
    params = with_defaults(SamplingParams(), model.generation_config)
    return SamplingSettings(params, PROMPT, rules=model.logit_rules).state_after([])


@pytest.mark.parametrize("case", [*RULES, *CUTOFFS], ids=str)
def test_no_drafter_changes_the_text(target, good, usual, case):
    model = with_generation(target, **(RULES[case](usual) if isinstance(case, str) else case))
    for temperature, rule in [(0.7, "race"), (0, "race"), (0, "rejection")]:
        params = SamplingParams(temperature=temperature, seed=3, max_tokens=40)
        plain = engine_of(model).generate(PROMPT, params)
        for drafter, tree in [(good, "chain:3"), (Oracle(usual), "chain:6"), (Oracle(plain.token_ids), "chain:6")]:
            done = engine_of(model, drafter, rule, tree).generate(PROMPT, params)
            assert visible(done) == visible(plain)
        assert done.stats.accepted_tokens


def test_an_audit_replays_texts_with_the_models_rules(target, good, usual):
    model = with_generation(target, suppress_tokens=list(range(20, 60)), no_repeat_ngram_size=3, typical_p=0.7)
    assert specrace.audit(engine_of(model, good, tree="chain:3"), ["hello"], num_tokens=400).passed


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_models_penalty_applies_unless_the_caller_gives_one(tmp_path, target, usual, name):
    engine = engine_of(load(write_model(tmp_path, generation={name: 2.0})))
    penalized = engine_of(target).generate(PROMPT, dataclasses.replace(GREEDY, **{name: 2})).token_ids
    assert engine.generate(PROMPT, GREEDY).token_ids == penalized != usual
    assert engine.generate(PROMPT, dataclasses.replace(GREEDY, **{name: 0})).token_ids == usual


def test_a_reply_whose_end_is_forced_was_still_cut_short(target):
    engine = engine_of(with_generation(target, forced_eos_token_id=0))
    done = engine.generate(PROMPT, SamplingParams(temperature=0, max_tokens=3))
    assert (done.token_ids[-1], done.finish_reason) == (0, "length")
    assert 0 not in engine.generate(PROMPT, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)).token_ids


def test_the_callers_min_tokens_replaces_the_models(target):
    engine = engine_of(with_generation(target, min_new_tokens=9))
    for min_tokens, expected in [(0, 9), (2, 2)]:
        done = engine.generate(PROMPT, SamplingParams(logit_bias={0: 99}, min_tokens=min_tokens))
        assert done.token_ids.index(0) == expected


def test_a_ban_gives_way_where_it_would_leave_no_token(table_model):
    model = with_generation(table_model(lambda text: [3, 2, 1]), no_repeat_ngram_size=1)
    assert engine_of(model).generate([0], SamplingParams(temperature=0, max_tokens=4)).token_ids == [1, 2, 0, 0]
    only_one = SamplingParams(max_tokens=2, logit_bias={0: -math.inf, 1: -math.inf})
    assert engine_of(with_generation(model, suppress_tokens=[2])).generate([0], only_one).token_ids == [2, 2]


def test_a_ban_does_not_break_a_schema(target):
    pytest.importorskip("llguidance")
    schema = {"type": "json_schema", "json_schema": {"name": "digits", "schema": {"const": 11111}}}
    engine = engine_of(with_generation(target, no_repeat_ngram_size=2))
    assert engine.generate("hello", SamplingParams(response_format=schema)).text == "11111"


def test_rules_suit_a_draft_with_fewer_tokens(table_model):
    settings = {"suppress_tokens": [3], "sequence_bias": [[[4], 9.0]], "bad_words_ids": [[4, 4]]}
    model = with_generation(table_model(lambda text: [0, 2, 0, 5, 0]), **settings)
    done = engine_of(model, TableBackend(lambda text: [0, 2, 0]), tree="chain:3").generate([0], GREEDY)
    assert done.token_ids == [4, 1] * 20 and done.stats.accepted_tokens


@pytest.mark.parametrize("cutoffs", CUTOFFS, ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_cutoff_does_not_hide_a_logit_that_is_not_finite(cutoffs, bad):
    rules, params = LogitRules.read(cutoffs, []), with_defaults(SamplingParams(), cutoffs)
    logits = HostLogits(np.array([[1, bad, 2]], np.float32), sampler_kernels(chosen_isa()))
    with pytest.raises(NonFiniteLogitsError):
        logits.race(0, SamplingSettings(params, [0], rules=rules).state_after([]))


def test_a_gguf_file_suppresses_tokens(tmp_path):
    write_gguf(tmp_path / "usual.gguf")
    usual = engine_of(load(tmp_path / "usual.gguf")).generate(PROMPT, GREEDY).token_ids
    write_gguf(tmp_path / "new.gguf", metadata={"tokenizer.ggml.suppress_tokens": usual[:2]})
    banned = dataclasses.replace(GREEDY, logit_bias=dict.fromkeys(usual[:2], -math.inf))
    expected = engine_of(load(tmp_path / "usual.gguf")).generate(PROMPT, banned).token_ids
    assert engine_of(load(tmp_path / "new.gguf")).generate(PROMPT, GREEDY).token_ids == expected != usual


@pytest.mark.parametrize(
    ("last_n", "expected"), [(-1, [1, 2, 0, 0, 0]), (0, [0] * 5), (1, [1, 0, 1, 0, 1]), (2, [1, 2, 0, 1, 2])]
)
def test_a_gguf_file_limits_the_window_of_its_penalty(tmp_path, table_model, last_n, expected):
    sampling = {"temp": 0.0, "top_k": -1, "penalty_repeat": 4.0, "penalty_last_n": last_n}
    write_gguf(tmp_path / "a.gguf", metadata={f"general.sampling.{key}": value for key, value in sampling.items()})
    model = with_generation(table_model(lambda text: [3, 2, 1]), **load(tmp_path / "a.gguf").generation_config)
    assert engine_of(model).generate([0], SamplingParams(max_tokens=5)).token_ids == expected


def test_only_what_cannot_be_applied_gets_a_notice(tmp_path, caplog, monkeypatch, usual):
    monkeypatch.setattr(logging.getLogger("specrace"), "handlers", [caplog.handler])
    applied = {name: value for case in RULES.values() for name, value in case(usual).items()} | CUTOFFS[-1]
    Engine(write_model(tmp_path, generation=applied), draft="none", backend="native")
    assert not caplog.text
    write_gguf(tmp_path / "a.gguf", metadata={"general.sampling.mirostat": 2, "general.sampling.xtc_probability": 0.0})
    Engine(tmp_path / "a.gguf", draft="none")
    assert "set mirostat, which is not applied" in caplog.text


def test_config_json_stands_in_for_a_missing_generation_config(tmp_path):
    old_defaults = {"do_sample": False, "top_k": 50, "temperature": 1.0, "bad_words_ids": None, "min_length": 0}
    own = {"suppress_tokens": [3], "repetition_penalty": 1.1}
    assert load(write_model(tmp_path, **old_defaults, **own)).generation_config == own
    assert load(write_model(tmp_path, **own, generation={"top_k": 5})).generation_config == {"top_k": 5}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("suppress_tokens", "abc"),
        ("suppress_tokens", [1.5]),
        ("begin_suppress_tokens", [2**70]),
        ("bad_words_ids", [3]),
        ("bad_words_ids", [[]]),
        ("sequence_bias", [[[1], "up"]]),
        ("sequence_bias", [[1, 2, 3]]),
        ("no_repeat_ngram_size", -2),
        ("exponential_decay_length_penalty", [5]),
        ("typical_p", 7),
    ],
)
def test_a_bad_rule_is_refused_by_name_at_load(tmp_path, name, value):
    with pytest.raises(SpecraceError, match=f"the generation settings of .*{name}"):
        Engine(write_model(tmp_path, generation={name: value}), draft="none", backend="native")
