"""Trained heads are accepted as often here as in the code that trained them. trained/train.py made the tiny models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.tiny import write_tokenizer

from specrace import Engine, SamplingParams
from specrace.backends.native import disk_cache
from specrace.engine.api import core_of
from specrace.speculation.heads import context

TRAINED = Path(__file__).parent / "trained"
EXPECTED = json.loads((TRAINED / "expected.json").read_text())
CHAIN = {"tree": "chain:3", "draft_weights": "stored"}
each_head = pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash"])


@pytest.fixture(scope="module")
def engine_with(tmp_path_factory):
    target = shutil.copytree(TRAINED / "target", tmp_path_factory.mktemp("trained") / "target")
    write_tokenizer(target)

    def make(draft, **options):
        draft = TRAINED / draft if draft in ("eagle3", "dflash") else draft
        return Engine(target, draft, backend="native", threads=1, **options)

    return make


def tokens_per_call(engine):
    """Decode every prompt alone, and check that the reply is the one that transformers gives without a draft."""
    num_tokens = num_calls = 0
    for prompt, expected in zip(EXPECTED["prompts"], EXPECTED["replies"], strict=True):
        engine.clear_cache()
        reply = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=len(expected)))
        assert list(reply.token_ids) == expected
        num_tokens, num_calls = num_tokens + len(expected) - 1, num_calls + reply.stats.target_calls
    return num_tokens / num_calls


def the_references(head):
    return pytest.approx(EXPECTED["tokens_per_call"][head], rel=0.02)


@pytest.fixture(scope="module")
def by_lookup(engine_with):
    return tokens_per_call(engine_with("lookup", **CHAIN))


@each_head
def test_a_chain_is_accepted_as_often_as_the_references_and_far_more_than_lookups(engine_with, by_lookup, head):
    ours = tokens_per_call(engine_with(head, **CHAIN))
    assert ours == the_references(head)
    assert ours > 2 * by_lookup


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_head_that_starts_after_a_prefix_from_the_disk_guesses_as_well(engine_with, tmp_path, monkeypatch, head):
    monkeypatch.setattr(context, "_FRESH_TOKENS", 4)  # These models were trained on short texts.
    monkeypatch.setattr(disk_cache, "_MIN_TOKENS_PER_STATE", 1)
    starts = engine_with("none").generate_many(EXPECTED["prompts"], SamplingParams(temperature=0, max_tokens=44))
    texts = [prompt + start.token_ids for prompt, start in zip(EXPECTED["prompts"], starts, strict=True)]
    params = SamplingParams(temperature=0, max_tokens=24)
    cold, warm = (engine_with(head, cache_dir=tmp_path, **CHAIN).generate_many(texts, params) for _ in range(2))
    assert {each.stats.cached_tokens for each in warm} == {32}
    assert [each.token_ids for each in warm] == [each.token_ids for each in cold]
    accepted_cold, accepted_warm = (sum(each.stats.accepted_tokens for each in run) for run in (cold, warm))
    assert accepted_warm >= accepted_cold > 5 * len(texts)


@each_head
def test_the_defaults_give_the_text_of_plain_decoding(engine_with, head):
    settings = [SamplingParams(temperature=index % 3, seed=index, max_tokens=32) for index in range(6)]
    plain, drafted = (engine_with(draft).generate_many(EXPECTED["prompts"][:6], settings) for draft in (None, head))
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
    assert sum(reply.stats.accepted_tokens for reply in drafted) > 0


def tap_one_layer_early(drafter):
    source = drafter._models[0]
    source.taps = [tap - 1 for tap in source.taps]
    drafter.taps = sorted(source.taps)


def read_states_one_token_late(drafter):
    source, by_position = drafter._models[0], {}
    observe = source.observe

    def observe_late(state, step):
        by_position.update(enumerate(np.array(step.output.hidden), step.start))
        late = np.stack([by_position[max(step.start + row - 1, 0)] for row in range(len(step.tokens))])
        observe(state, step._replace(output=step.output._replace(hidden=late)))

    source.observe = observe_late


@each_head
@pytest.mark.parametrize("plant", [tap_one_layer_early, read_states_one_token_late])
def test_an_off_by_one_keeps_the_text_and_misses_the_references_acceptance(engine_with, head, plant):
    engine = engine_with(head, **CHAIN)
    plant(core_of(engine)._drafter)
    assert tokens_per_call(engine) != the_references(head)
