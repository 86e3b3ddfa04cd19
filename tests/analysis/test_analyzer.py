"""What `analyze` finds by replay is what the engine does."""

import dataclasses

import numpy as np
import pytest
from support.engines import engine_of
from support.tables import TableBackend

from specrace import SamplingParams, SpecraceError
from specrace.analysis.analyze import call_times
from specrace.analysis.analyze.analyzer import Analyzer
from specrace.analysis.analyze.findings import Point
from specrace.analysis.intervals import Estimate, ratio
from specrace.speculation.speculative_config import LoadedModels
from specrace.speculation.trees.fixed import batch, chain, fanout

PROMPTS = [[1 + index, 2, 3] for index in range(24)]
PARAMS = SamplingParams(temperature=0.9, top_p=0.95, seed=10, max_tokens=130, ignore_eos=True)
SHORT = dataclasses.replace(PARAMS, max_tokens=40)
FREE = {"race": 0, "rejection": 0}
TREES = [("chain", 1), ("chain", 5), ("batch", 4), ("optimal", 3), ("optimal", 16)]


def analyze(target, drafts, prompts=PROMPTS, params=PARAMS):
    loaded = [LoadedModels(target, name, (backend,)) for name, backend in drafts.items()]
    return Analyzer(loaded, list(enumerate(prompts)), params).run(16, 1, {}, lambda outcome: None)


@pytest.fixture(scope="module")
def analysis(target, draft):
    return analyze(target, {"draft": draft.backend})


def engine_run(target, draft, rule, shape, size, found):
    engine = engine_of(
        target, draft, rule, f"{shape}:{size}", acceptance=found.acceptance if shape == "optimal" else None
    )
    each = [dataclasses.replace(PARAMS, seed=PARAMS.seed + index) for index in range(len(PROMPTS))]
    stats = [done.stats for done in engine.generate_many(PROMPTS, each)]
    return ratio([each.new_tokens - 1 for each in stats], [each.target_calls for each in stats])


@pytest.mark.parametrize(("shape", "size"), TREES)
def test_tokens_per_call_are_exactly_the_engines_under_races(target, draft, analysis, shape, size):
    found = analysis.drafts[0].rules["race"]
    assert found.shapes[shape][size - 1].measured == engine_run(target, draft, "race", shape, size, found)


@pytest.mark.parametrize(("shape", "size"), TREES)
def test_tokens_per_call_agree_with_the_engines_under_rejection(target, draft, analysis, shape, size):
    found = analysis.drafts[0].rules["rejection"]
    replayed, real = found.shapes[shape][size - 1].measured, engine_run(target, draft, "rejection", shape, size, found)
    assert abs(replayed.value - real.value) <= np.hypot(replayed.margin, real.margin) < 0.08 * real.value


def test_the_toy_models_give_their_known_figures(table_model):
    toy, far = (
        TableBackend(lambda text, own=own: np.log(own)) for own in ([0.2, 0.2, 0.3, 0.3], [1e-4, 1e-4, 1e-4, 1])
    )
    params = SamplingParams(temperature=1, seed=0, max_tokens=200)
    target = table_model(lambda text: np.log([0.5, 0.3, 0.15, 0.05]))
    found, other = analyze(target, {"toy": toy, "far": far}, [[1]] * 20, params).drafts
    exact = found.total_variation, found.harmonic_mean_bound, found.race_formula, found.kl_bits
    assert [each.value for each in exact] == pytest.approx([0.4, 0.405714, 0.562834, 0.557205], abs=1e-5)
    for rule, first, bits in ("race", 0.562834, 1.5378), ("rejection", 0.6, 1.5552):
        own = found.rules[rule]
        assert 0 < own.first_guess.margin < 0.03
        assert abs(own.first_guess.value - first) < 1.5 * own.first_guess.margin
        assert abs(own.rank_entropy_bits.value - bits) < 1.5 * own.rank_entropy_bits.margin
        assert len(own.limits) == 16
        for point, limit in zip(own.shapes["optimal"], own.limits, strict=True):
            assert point.measured.value == pytest.approx(point.predicted.value, rel=0.03)
            assert point.predicted.value <= limit.tunstall_bound <= limit.vocabulary_bound
    assert 0 < found.code_bits - found.rules["race"].rank_entropy_bits.value < 0.2
    assert other.rules["race"].first_guess.value == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(
    ("costs", "num_texts", "start"),
    [
        ({"dear": 0.1, "cheap one": 0.01}, 5, "Use --draft 'cheap one'. It should"),
        ({"dear": 0.011, "cheap": 0.01, "useless": 2}, 5, "Use --draft cheap or --draft dear. This sample cannot"),
        ({"dear": 0.1, "cheap": 0.01}, 1, "Use --draft cheap or --draft dear. This sample cannot"),
        ({"dear": 2}, 2, "Use --draft none, or try --draft lookup. No drafter"),
        ({"lookup": 2}, 2, "Use --draft none. No drafter"),
    ],
)
def test_the_recommendation_follows_the_costs(target, draft, monkeypatch, costs, num_texts, start):
    times = {name: call_times.Times({1: 1, 8: 1, 17: 3}, {1: cost}, FREE, FREE) for name, cost in costs.items()}
    monkeypatch.setattr(call_times, "measure", lambda *args: times)
    found = analyze(target, dict.fromkeys(costs, draft.backend), PROMPTS[:num_texts], SHORT)
    assert found.recommendation.startswith(start)
    assert found.best.tree.endswith(":7") or "none" in start


@pytest.mark.parametrize(("calls", "is_tie"), [([12, 36, 60, 24, 48], False), ([60, 12, 24, 48, 36], True)])
def test_drafters_are_compared_text_by_text(analysis, calls, is_tie):
    """The first drafter is 1.2 times as fast in all. It wins on every text, or only on some."""

    def drafter(name, own_calls):
        point = Point(1, Estimate(2, None), None, Estimate(300 / sum(own_calls), None))
        race = dataclasses.replace(analysis.drafts[0].rules["race"], shapes={"chain": [point]}, calls_by_text=own_calls)
        return dataclasses.replace(analysis.drafts[0], name=name, rules={"race": race})

    found = dataclasses.replace(analysis, drafts=[drafter("b", calls), drafter("a", [10, 30, 50, 20, 40])])
    assert found.recommendation.startswith("Use --draft a or --draft b." if is_tie else "Use --draft a.")


def test_a_round_takes_one_target_call_and_a_draft_call_per_depth():
    times = call_times.Times({1: 100, 21: 140}, {1: 3, 5: 7}, FREE | {"rejection": 2}, FREE | {"rejection": 5})
    speed_ups = [times.speed_up(shape, "race", 2) for shape in (chain(4), batch(4), fanout([2, 2, 1]))]
    assert speed_ups == [200 / (108 + 4 * 3), 200 / (108 + 3), 200 / (120 + 3 + 4 + 6)]
    assert times.speed_up(chain(4), "rejection", 2) == 200 / (108 + 4 * (3 + 2) + 2 * 5)


def estimates(found):
    """Yield each estimate of a draft with the least and the most that it can be."""
    yield from ((each, 0, 1) for each in (found.total_variation, found.race_formula, found.harmonic_mean_bound))
    for own in found.rules.values():
        yield from [(own.first_guess, 0, 1), (own.rank_entropy_bits, 0, np.inf)]
        for point in own.shapes["chain"]:
            yield from [
                (point.measured, 1, point.k + 1),
                (point.predicted, 1, point.k + 1),
                (point.speed_up, 0, np.inf),
            ]


def test_a_small_sample_gets_a_warning_and_no_impossible_interval(target, draft, analysis):
    small = analyze(target, {"draft": draft.backend}, PROMPTS[:2], dataclasses.replace(PARAMS, max_tokens=9))
    assert "The sample is small" in small.warning and analysis.warning is None
    assert any(each.margin is None for each, _, _ in estimates(small.drafts[0]))
    assert all(each.margin for each, _, _ in estimates(analysis.drafts[0]))
    for estimate, least, most in estimates(small.drafts[0]):
        value, margin = estimate.value, estimate.margin
        assert least - 1e-9 <= value - (margin or 0) <= value + (margin or 0) <= most + 1e-9


def test_a_few_texts_that_happen_to_agree_claim_no_certainty():
    assert ratio([23, 23], [17, 17]) == Estimate(23 / 17, None)
    assert ratio([23] * 9, [17] * 9) == Estimate(pytest.approx(23 / 17), pytest.approx(0))


def test_a_draft_with_too_short_a_context_is_refused_at_once(target):
    with pytest.raises(SpecraceError, match="may take 133 tokens, but the maximum context length of short is 100"):
        analyze(target, {"short": TableBackend(lambda text: np.zeros(64), max_positions=100)})
