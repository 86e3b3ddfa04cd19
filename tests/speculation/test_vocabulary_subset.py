"""With a large vocabulary, a draft model scores only common tokens and those of the text."""

import numpy as np
import pytest
from support.clock import where_drafting_pays
from support.engines import engine_of, load
from support.native import assert_same_bits, make_input, score_text
from support.tiny import write_model

from specrace import SamplingParams
from specrace.speculation.drafters import vocabulary_subset

VOCAB_SIZE = 120
PARAMS = SamplingParams(seed=1, temperature=1, max_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("subset")
    return [load(write_model(root / str(blur), blur=blur, vocab_size=VOCAB_SIZE)) for blur in (0.0, 0.05)]


@pytest.fixture
def scored(models, monkeypatch):
    """This fills with the panels that the draft model is asked for. Only the first panel counts as common."""
    monkeypatch.setattr(vocabulary_subset, "NUM_COMMON_TOKENS", 32)
    monkeypatch.setattr(vocabulary_subset.string, "printable", "")
    calls, forward_panels = [], models[1].backend.forward_panels

    def recording(inputs, vocab_size, panels):
        calls.append(panels.tolist())
        return forward_panels(inputs, vocab_size, panels)

    monkeypatch.setattr(models[1].backend, "forward_panels", recording)
    return calls


def test_chosen_panels_keep_their_logits_and_the_others_get_no_chance(models):
    backend, text = models[1].backend, [1, 2, 3]
    whole, panels = score_text(backend, text), np.array([0, 3, 4], np.int32)  # The model has no fifth panel.
    (output,) = backend.forward_panels([make_input(backend.new_cache(), text)], VOCAB_SIZE, panels)
    expected = np.where(np.isin(np.arange(VOCAB_SIZE) // 32, panels), whole, -np.inf)
    assert_same_bits(np.array([output.logits.row(row) for row in range(3)]), expected)


def test_the_subset_follows_the_text_and_never_changes_it(models, scored):
    engine = engine_of(*models)
    with where_drafting_pays(engine):
        done = engine.generate([1, 100], PARAMS)
    assert done.token_ids == engine_of(models[0]).generate([1, 100], PARAMS).token_ids and done.stats.accepted_tokens
    assert scored[0] == sorted({0, 3, *(token // 32 for token in done.token_ids[:2])})


@pytest.mark.parametrize("options", [{"rule": "rejection"}, {"tree": "chain:3"}])
def test_other_rules_and_fixed_trees_get_the_whole_vocabulary(models, scored, options):
    assert engine_of(*models, **options).generate([1, 100], PARAMS).stats.accepted_tokens
    assert not scored
