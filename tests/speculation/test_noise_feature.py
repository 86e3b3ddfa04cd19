"""The acceptance model learns for each source how far to trust the race's noise."""

from unittest import mock

import pytest
from support.engines import engine_of
from support.tables import TableBackend, random_table

from specrace import SamplingParams
from specrace.speculation.drafters import token_recycling
from specrace.speculation.drafters.source import RequestView

TARGET = random_table(24, seed=0, spread=1.5)
BLUR = random_table(24, seed=1, spread=0.3)
PARAMS = SamplingParams(temperature=1, seed=0, max_tokens=500)


def run(table_model, scale):
    """Return how often a draft's one guess is right, and the weight of its noise over that of its logits."""
    draft = TableBackend(lambda text: scale * (TARGET(text) + BLUR(text)))
    engine = engine_of(table_model(TARGET), draft, tree="dynamic:4")
    stats, drafter = engine.generate([1, 2], PARAMS).stats, engine._core._drafter
    weights, (model,) = drafter._acceptance[False].beside_model._weights, drafter._models
    return stats.tokens_per_call, 1 + weights[model.noise] / weights[model.log_odds]


def test_a_draft_that_is_too_sharp_is_corrected(table_model):
    tokens_per_call, ratio = run(table_model, scale=3)
    with mock.patch.object(RequestView, "centred_noise", return_value={}):
        without, _ = run(table_model, scale=3)
    assert ratio == pytest.approx(3, rel=0.3) and tokens_per_call > 1.15 * without


@pytest.mark.parametrize("scale", [1, 0.5])
def test_the_noises_weight_follows_the_drafts_scale(table_model, scale):
    assert run(table_model, scale)[1] == pytest.approx(scale, rel=0.25)


def test_token_recycling_learns_its_own_weight(table_model):
    """It flattens its table at low temperatures, so that the noise counts for too much."""
    engine = engine_of(table_model(random_table(6, seed=0, spread=0.3)), tree="dynamic:4", lookup=True)
    engine.generate([1, 2], SamplingParams(temperature=0.2, seed=0, max_tokens=500))
    weights = engine._core._drafter._acceptance[False].lookup_only._weights
    assert weights[token_recycling._NOISE] < -0.3 * weights[token_recycling._LOG_ODDS] < 0
