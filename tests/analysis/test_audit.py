"""The audit passes sound engines, catches planted faults, and keeps its stated false-alarm rate and power."""

import numpy as np
import pytest
from support.clock import where_drafting_pays
from support.drafters import Oracle, Rubbish
from support.engines import engine_of
from support.head_checkpoints import write_pair
from support.tables import TableBackend, TableCache, random_table
from support.tiny import write_model

from specrace import Engine, SamplingParams, SpecraceError, audit
from specrace.analysis.audit import POWER, GoodnessOfFitTest
from specrace.speculation.rules.rejection import Rejection
from specrace.speculation.rules.verifier import Race

PROMPTS = [[1, 2], [3]]
PARAMS = SamplingParams(temperature=1, seed=0, max_tokens=100)
TARGET = random_table(12, seed=1, spread=1.5)
DRAFT = random_table(12, seed=2, spread=1.2, like=TARGET)


class TrustsAll(Rejection):
    def next_token(self, node):
        return node.guesses[0] if node.guesses else super().next_token(node)


@pytest.mark.parametrize(
    ("rule", "tree"), [("race", "auto"), ("rejection", "fanout:2x2"), ("block", "chain:4"), ("spectr", "fanout:3x1")]
)
def test_sound_rules_pass(target, draft, rule, tree):
    with where_drafting_pays(engine_of(target, draft, rule, tree)) as engine:
        result = audit(engine, PROMPTS, SamplingParams(top_p=0.9, seed=0), num_tokens=1500)
    assert result.passed and result.num_tokens == 1500 and result.num_accepted > 0
    assert result.forks == ([] if rule == "race" else None)
    assert [0 < fit.detectable_share < 0.5 for fit in result.fits] == [True, True]


@pytest.mark.parametrize(("rule", "is_sound"), [("rejection", True), ("block", True), (TrustsAll(), False)])
def test_the_sampled_guesses_of_a_head_raise_no_false_alarm(tmp_path, rule, is_sound):
    engine = Engine(*write_pair(tmp_path, "dflash"), rule=rule, threads=1)
    result = audit(engine, PROMPTS, PARAMS, num_tokens=300)
    assert result.passed == is_sound and result.num_accepted > 30


def test_each_of_several_draft_models_gets_its_own_test(target, draft, tmp_path):
    other = write_model(tmp_path / "other", blur=0.5)
    engine = Engine(target.name, f"lookup+{draft.name}+{other}", tree="dynamic:6", threads=1)
    result = audit(engine, PROMPTS, SamplingParams(seed=0), num_tokens=600)
    assert result.passed and result.forks == [] and result.num_accepted > 0
    _, near, far = result.fits
    assert [near.rival, far.rival] == [f"the distribution of draft model {number}" for number in (1, 2)]
    assert far.detectable_share < near.detectable_share  # A leak from a draft that differs more is easier to see.


def test_greedy_texts_are_compared_under_any_rule_and_drafter(target):
    result = audit(engine_of(target, Rubbish(), "block"), PROMPTS, SamplingParams(temperature=0), num_tokens=200)
    assert (result.passed, result.forks, result.p_value) == (True, [], None)


class Lenient(Rejection):
    def next_token(self, node):
        if node.guesses and node.flip(2 * node.target[node.guesses[0]] / node.draft(0)[node.guesses[0]]):
            return node.guesses[0]
        return node.choose(
            np.maximum(node.target - node.draft(0), 0) + 1e-9 * node.target if node.guesses else node.target
        )


class ForgetsTheResidual(Rejection):
    def next_token(self, node):
        token = super().next_token(node)
        return token if token in node.guesses else node.choose(node.target)


class Cools(Rejection):
    def next_token(self, node):
        node.target = node.target**1.25 / (node.target**1.25).sum()
        return super().next_token(node)


@pytest.mark.parametrize("rule", [Lenient(), ForgetsTheResidual(), Cools()], ids=lambda rule: type(rule).__name__)
def test_a_biased_rule_fails_the_fit(table_model, rule):
    engine = engine_of(table_model(TARGET), TableBackend(DRAFT), rule, "chain:4")
    result = audit(engine, PROMPTS, PARAMS, num_tokens=4096)
    assert not result.passed and result.p_value < 1e-4 and not result.impossible_tokens


@pytest.mark.parametrize("drafter", ["lookup", "own"])
@pytest.mark.parametrize(("rule", "is_sound"), [("rejection", True), ("block", True), (Lenient(), False)])
def test_a_leak_from_fixed_guesses_fails_the_fit(table_model, drafter, rule, is_sound):
    draft = Oracle([index % 12 for index in range(100)]) if drafter == "own" else None
    engine = engine_of(table_model(TARGET), draft, rule, "chain:3", lookup=draft is None)
    result = audit(engine, PROMPTS, PARAMS)
    assert result.passed == is_sound and result.num_accepted > 100
    assert [fit.rival for fit in result.fits if fit.p_value < 1e-4][-1:] == ([] if is_sound else ["the first guess"])


def test_an_engine_that_guesses_nothing_gets_no_verdict(target, draft):
    with pytest.raises(SpecraceError, match="no speculation to audit"):
        audit(engine_of(target, draft, tree="chain:0"), PROMPTS, num_tokens=20)


def test_a_token_outside_the_nucleus_fails_at_once(table_model):
    class Trusts(Rejection):
        def next_token(self, node):
            return node.guesses[0] if node.guesses else node.choose(node.target)

    engine = engine_of(table_model(TARGET), TableBackend(DRAFT), Trusts(), "chain:2")
    result = audit(engine, PROMPTS, SamplingParams(top_k=2, seed=0), num_tokens=30)
    assert not result.passed and result.impossible_tokens


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_fork_is_found_with_its_position_and_margin(table_model, temperature):
    class SlipsOnce(Race):
        def verify(self, tree, target, state):
            for node, token in super().verify(tree, target, state):
                here = state.after(tree.path(node))
                if len(state.output) + len(here.path) == 7:
                    noise = 0 if temperature == 0 else here.noise.gumbel(here.position, 12, target._kernels)
                    scores = target.row(node) + temperature * noise
                    second, first = np.argsort(scores)[-2:].tolist()
                    slips.append((7, second, first, pytest.approx(scores[first] - scores[second], abs=1e-4)))
                    yield node, second
                    return
                yield node, token

    slips, engine = [], engine_of(table_model(TARGET), TableBackend(DRAFT), SlipsOnce(), "chain:3")
    result = audit(engine, PROMPTS, SamplingParams(temperature=temperature, seed=5, max_tokens=20), num_tokens=40)
    assert not result.passed
    assert [(fork.position, fork.token_id, fork.plain_token_id, fork.margin) for fork in result.forks] == slips
    assert [(fork.prompt_index, fork.seed) for fork in result.forks] == [(0, 5), (1, 6)]


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_cache_that_keeps_the_wrong_branch_fails(table_model, monkeypatch, rule):
    def keep_the_first_slots(self, slot):
        tokens = [text[-1] for text in self.texts[: len(self.texts[slot])]]
        self.texts = [tuple(tokens[: length + 1]) for length in range(len(tokens))]

    monkeypatch.setattr(TableCache, "keep", keep_the_first_slots)
    engine = engine_of(table_model(TARGET), TableBackend(DRAFT), rule, "batch:4")
    assert not audit(engine, PROMPTS, PARAMS).passed


def fit_with_fault(share, seed, false_alarm_rate):
    """Of 150 tokens, a share come from the rival."""
    rng = np.random.default_rng(seed)
    test, distributions = GoodnessOfFitTest("rival", rng), np.random.default_rng(0).dirichlet(np.ones(6), (150, 2))
    for target, rival in distributions:
        token = np.searchsorted(np.cumsum(rival if rng.random() < share else target), rng.random())
        test.add(token, target, rival, -rival / target)
    return test.result(false_alarm_rate)


def test_false_alarms_and_power_are_as_stated():
    assert 4 <= sum(fit_with_fault(0, seed, 0.1).p_value <= 0.1 for seed in range(300)) <= 30
    share = fit_with_fault(0, 0, 0.1).detectable_share
    assert sum(fit_with_fault(share, seed, 0.1).p_value <= 0.1 for seed in range(200)) >= POWER * 200
    assert sum(fit_with_fault(share / 2, seed, 0.1).p_value <= 0.1 for seed in range(100)) < POWER * 100


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"prompts": []}, "no prompts"),
        ({"prompts": "hello"}, "a list of prompts"),
        ({"prompts": [[1], [999]]}, r"prompts\[1\]"),
        ({"params": SamplingParams(max_tokens=1)}, "never guessed"),
        ({"num_tokens": 0}, "num_tokens"),
        ({"false_alarm_rate": 0}, "false_alarm_rate"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(target, arguments, reason):
    with pytest.raises(SpecraceError, match=reason):
        audit(engine_of(target), **{"prompts": PROMPTS} | arguments)
