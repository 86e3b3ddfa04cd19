"""A draft model reads only the ends of a long prompt, so that it costs little beside the target's prefill."""

import pytest
from support.clock import where_drafting_pays
from support.engines import engine_of, load
from support.native import some_tokens
from support.tiny import write_model

from specrace import SamplingParams

PARAMS = SamplingParams(seed=1, temperature=1, max_tokens=30, ignore_eos=True)
PROMPT = some_tokens(1500)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("long")
    return [load(write_model(root / str(blur), blur=blur, max_position_embeddings=4096)) for blur in (0.0, 0.05)]


@pytest.fixture
def read(models, monkeypatch):
    """This fills with the tokens that go into the draft model."""
    tokens, forward = [], models[1].backend.forward

    def recording(inputs, *args):
        tokens.extend(token for each in inputs for token in each.tokens)
        return forward(inputs, *args)

    monkeypatch.setattr(models[1].backend, "forward", recording)
    return tokens


def generate(models, engine, prompt):
    with where_drafting_pays(engine):
        done = engine.generate(prompt, PARAMS)
    assert done.token_ids == engine_of(models[0]).generate(prompt, PARAMS).token_ids and done.stats.accepted_tokens
    return done.token_ids


def test_it_reads_the_opening_and_the_end_and_then_only_what_is_new(models, read):
    engine = engine_of(*models)
    reply = generate(models, engine, PROMPT)
    assert read[:545] == [*PROMPT[:32], *PROMPT[-512:], reply[0]]
    read.clear()
    generate(models, engine, [*PROMPT, *reply, *PROMPT[:100]])
    assert any(read[start : start + 100] == PROMPT[:100] for start in range(len(reply)))


def test_a_text_with_only_the_same_opening_gets_an_end_of_its_own(models, read):
    engine = engine_of(*models)
    generate(models, engine, PROMPT)
    read.clear()
    generate(models, engine, other := [*PROMPT[:100], *some_tokens(1000, seed=5)])
    assert read[:544] == [*other[:32], *other[-512:]]


@pytest.mark.parametrize(("rule", "tree"), [("race", "chain:2"), ("rejection", "auto")])
def test_it_reads_everything_for_a_fixed_tree_or_another_rule(models, read, rule, tree):
    engine_of(*models, rule, tree).generate(PROMPT, PARAMS)
    assert read[: len(PROMPT)] == PROMPT
