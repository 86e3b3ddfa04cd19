"""Which rules go with which shapes, optimal trees in the engine, users' own rules, and traces."""

import json

import pytest
from support.clock import where_drafting_pays
from support.engines import engine_of, visible
from support.tables import TableBackend, random_table

from specrace import Engine, Rule, SamplingParams, SpecraceError

PROMPT = [1, 2, 3]
FITTING = [("block", "chain:3"), ("block", "auto"), ("spectr", "fanout:3x2"), ("rejection", "optimal:6")]


def params(**changes):
    return SamplingParams(**{"temperature": 0.9, "seed": 3, "max_tokens": 40, "ignore_eos": True} | changes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rule": "block", "tree": "batch:2"}, "branches"),
        ({"rule": "block", "tree": "optimal:4"}, "branches"),
        ({"rule": "block", "tree": [(1,), (1, 1), (1, 2)]}, "branches"),
        ({"rule": "block", "tree": "dynamic:4"}, "bias"),
        ({"rule": "spectr", "tree": "dynamic:4"}, "bias"),
        ({"rule": "spectr", "tree": "optimal:4"}, "guesses repeat"),
        ({"rule": Rule}, "an instance of Rule"),
        ({"tree": "fanout:16x16"}, "at most 255"),
        ({"tree": "fanout:4x0"}, "such as fanout:4x2x2"),
        ({"tree": "fanout:"}, "such as fanout:4x2x2"),
        ({"tree": "optimal:256"}, "0 to 255"),
        ({"tree": [(1, 1)]}, r"its parent \(1,\)"),
        ({"tree": [(1,), (3,)]}, r"its earlier sibling \(2,\)"),
        ({"tree": [(0,)]}, "from 1 up"),
        ({"tree": [4, 2]}, r"such as \(2, 1\)"),
        ({"tree": "chain:3", "acceptance": [0.5]}, "use tree optimal:K"),
        ({"tree": "optimal:3", "acceptance": [0.7, 0.7]}, "adds up to 1.4"),
        ({"tree": "optimal:3", "acceptance": [float("nan")]}, "finite"),
        ({"tree": "optimal:3", "acceptance": []}, "each rank's probability"),
        ({"tree": "optimal:3", "acceptance": "missing.json"}, "cannot read missing.json"),
    ],
    ids=str,
)
def test_a_misfit_is_refused_before_any_model_is_looked_for(options, reason):
    with pytest.raises(SpecraceError, match=reason):
        Engine("no/such-model", **options)


@pytest.mark.parametrize(("rule", "tree"), FITTING)
def test_greedy_text_is_the_plain_text(target, good, rule, tree):
    done = engine_of(target, good, rule, tree).generate(PROMPT, params(temperature=0))
    assert visible(done) == visible(engine_of(target).generate(PROMPT, params(temperature=0)))
    assert done.stats.accepted_tokens > 10


@pytest.mark.parametrize(("rule", "tree"), FITTING)
def test_a_seed_repeats_whatever_the_batch_the_limit_and_earlier_requests(target, good, rule, tree):
    alone = engine_of(target, good, rule, tree).generate(PROMPT, params()).token_ids
    busy = engine_of(target, good, rule, tree)
    each = [params(temperature=1.5), params(), params(max_tokens=7)]
    _, batched, short = busy.generate_many([[5], PROMPT, PROMPT], each)
    assert (batched.token_ids, short.token_ids) == (alone, alone[:7])


@pytest.mark.parametrize("tree", ["optimal:9", "optimal:0", "fanout:4x2x2", [(1,), (2,), (2, 1)]], ids=str)
def test_races_keep_the_text_with_these_shapes_too(target, good, tree):
    done = engine_of(target, good, "race", tree).generate(PROMPT, params())
    assert visible(done) == visible(engine_of(target).generate(PROMPT, params()))


@pytest.mark.parametrize(("rule", "tree"), [*FITTING, ("rejection", "fanout:4x2x2")])
def test_probabilities_that_underflow_do_no_harm(target, good, rule, tree):
    done = engine_of(target, good, rule, tree).generate(PROMPT, params(temperature=1e-5))
    assert done.token_ids == engine_of(target).generate(PROMPT, params(temperature=0)).token_ids


def first_parents(engine, **changes):
    return engine.generate(PROMPT, params(trace=True, **changes)).trace[0].parents


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_calibration_goes_deep_for_a_good_draft_and_wide_for_a_poor_one(table_model, rule):
    table = random_table(64, seed=1, spread=3)
    sure = engine_of(table_model(table), TableBackend(table), rule, "optimal:4")
    lost = engine_of(table_model(table), TableBackend(random_table(64, seed=2, spread=3)), rule, "optimal:4")
    assert first_parents(sure) == [0, 0, 1, 2, 3]
    assert first_parents(lost) == [0, 0, 0, 0, 0]


def test_calibration_follows_the_temperature(table_model):
    table = random_table(64, seed=1, spread=3)
    engine = engine_of(table_model(table), TableBackend(lambda text: -table(text)), tree="optimal:4")
    assert first_parents(engine, temperature=0) == [0, 0, 0, 0, 0]
    assert first_parents(engine, temperature=1000) == [0, 0, 1, 2, 3]


def analysis(tmp_path, by_draft, **changes):
    drafts = [{"name": name, "rules": {"race": {"acceptance": values}}} for name, values in by_draft.items()]
    document = {"format": "specrace-analysis", "format_version": 1, "drafts": drafts} | changes
    (tmp_path / "analysis.json").write_text(json.dumps(document), encoding="utf-16")
    return tmp_path / "analysis.json"


def test_a_given_distribution_decides_the_tree(target, good, tmp_path):
    file = analysis(tmp_path, {"other": [0.1, 0.1, 0.1], "test": [0.9, 0.05]})
    assert first_parents(engine_of(target, good, tree="optimal:3", acceptance=file)) == [0, 0, 1, 2]
    assert first_parents(engine_of(target, good, tree="optimal:3", acceptance=[0.35, 0.05, 0.6])) == [0, 0, 0, 0]


def test_another_drafts_analysis_is_used_with_a_warning(target, good, tmp_path, caplog):
    engine = engine_of(target, good, tree="optimal:3", acceptance=analysis(tmp_path, {"moved": [0.9, 0.05]}))
    assert first_parents(engine) == [0, 0, 1, 2]
    assert "was made with draft moved, not test" in caplog.text


@pytest.mark.parametrize(
    ("by_draft", "changes", "rule", "reason"),
    [
        ({"a": [0.5], "b": [0.5]}, {}, "race", "does not cover draft test; use one of a, b"),
        ({"a": [0.5]}, {}, "rejection", "no acceptance distribution for rule rejection"),
        ({"a": [0.5]}, {"format_version": 3}, "race", "upgrade specrace"),
        ({"a": [0.5]}, {"format": None}, "race", "not an analysis"),
        ({"a": [0.5]}, {"drafts": 3}, "race", "no acceptance distribution"),
        ({"a": ["x"]}, {}, "race", "finite number"),
    ],
)
def test_an_unusable_analysis_is_refused(target, good, tmp_path, by_draft, changes, rule, reason):
    with pytest.raises(SpecraceError, match=reason):
        engine_of(target, good, rule, "optimal:3", acceptance=analysis(tmp_path, by_draft, **changes))


@pytest.mark.parametrize(
    ("verify", "reason"),
    [
        (lambda root: [], "gave no token"),
        (lambda root: None, "a list or a generator"),
        (lambda root: 5, "a list or a generator"),
        (lambda root: [64], "from 0 to 63"),
        (lambda root: [0.5], "whole number"),
        (lambda root: [min({0, 1} - {*root.guesses}), 5], "went on after a token that was not guessed"),
        (lambda root: [root.choose(root.target * 0)], "all zero"),
    ],
)
def test_a_rule_that_breaks_the_contract_is_told_how(target, good, verify, reason):
    rule = type("Broken", (Rule,), {"verify": staticmethod(verify)})()
    with pytest.raises(SpecraceError, match=reason):
        engine_of(target, good, rule, "chain:2").generate(PROMPT, params())


@pytest.mark.parametrize(("rule", "tree"), [("race", "auto"), ("spectr", "fanout:3x2")])
def test_a_trace_accounts_for_every_round(target, good, rule, tree):
    with where_drafting_pays(engine_of(target, good, rule, tree)) as engine:
        done = engine.generate(PROMPT, params(trace=True))
    assert 0 < done.stats.accepted_tokens < done.stats.drafted_tokens
    text, position = PROMPT + done.token_ids, len(PROMPT) + 1
    for each in done.trace:
        assert (each.position, each.tokens[0]) == (position, text[position - 1])
        assert each.output == text[position : position + len(each.output)]
        children, node = {pair: n for n, pair in enumerate(zip(each.parents, each.tokens, strict=True)) if n}, 0
        for token in each.output[:-1]:
            node = children[node, token]
        position += len(each.output)
    assert (position, len(done.trace)) == (len(text), done.stats.target_calls)
    assert sum(len(each.tokens) - 1 for each in done.trace) == done.stats.drafted_tokens
    assert sum(each.elapsed_s for each in done.trace) == pytest.approx(done.stats.decode_s)
    assert engine.generate(PROMPT, params()).trace is None
