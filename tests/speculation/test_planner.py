"""The planner on a simulated machine: the clock moves only by what the scripted models say they cost."""

import random
import re
import time

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of
from support.tables import TableBackend

from specrace import Drafter, SamplingParams, TokenTree
from specrace.engine.api import core_of
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Feature
from specrace.speculation.planner.costs import CallCosts, DraftCosts, never_falling

VOCAB = 64
MACHINES = {  # seconds for a target call, by rows
    "memory-bound": lambda rows: 0.06 + 0.0005 * rows + 0.004 * max(rows - 16, 0),
    "compute-bound": lambda rows: 0.04 + 0.015 * rows,
}


class Clock:
    def __init__(self):
        self.now, self.random = 0.0, random.Random(0)

    def spend(self, seconds):
        before = self.now
        self.now += seconds * self.random.uniform(0.9, 1.1)
        self.now += 0.2 * (self.now // 4 - before // 4)  # a stall every four seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def scrambled(text, salt=0):
    """Logits that depend on the position, so that lookup is of no use."""
    return 3 * np.random.default_rng([salt, len(text), text[-1]]).normal(size=VOCAB)


def near(text):
    return scrambled(text) + 0.3 * scrambled(text, salt=1)


def useless(text):
    return scrambled(text, salt=2)


def costing(backend, clock, cost):
    score = backend.forward

    def timed(feeds, vocab_size=None, *, taps=()):
        clock.spend(cost(sum(len(feed.tokens) for feed in feeds)))
        return score(feeds, vocab_size)

    backend.forward = timed
    return backend


@pytest.fixture
def run(table_model, clock):
    """Seconds of decoding, and the results."""

    def run(machine, draft=None, draft_s=0.003, tree="auto", num_tokens=256, batch=1, temperature=0):
        clock.now, model = 0.0, table_model(scrambled)
        costing(model.backend, clock, MACHINES[machine])
        if draft is not None and not isinstance(draft, Drafter):
            draft = costing(TableBackend(draft), clock, lambda rows: draft_s * (1 + 0.03 * rows))
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=num_tokens)
        done = engine_of(model, draft, tree=tree).generate_many([[first] for first in range(batch)], params)
        return max(each.stats.decode_s for each in done), done

    return run


@pytest.mark.parametrize("machine", MACHINES)
def test_auto_keeps_up_with_the_best_fixed_tree(run, machine):
    trees = ["chain:0", "chain:2", "chain:4", "chain:8", "dynamic:3", "dynamic:7", "dynamic:15", "dynamic:31"]
    best_s = min(run(machine, near, tree=tree, num_tokens=600)[0] for tree in trees)
    auto_s, (done,) = run(machine, near, num_tokens=600)
    assert best_s / auto_s > 0.97
    assert "guesses in" in done.stats.plan and "draft model takes" in done.stats.plan


def test_trees_are_wider_where_rows_are_cheaper(run):
    cheap, dear = (run(machine, near)[1][0].stats for machine in MACHINES)
    assert cheap.drafted_tokens / cheap.target_calls > 2 * dear.drafted_tokens / dear.target_calls


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("draft", "draft_s"), [(useless, 0.003), (useless, 0.03), (near, 0.15)])
def test_a_useless_or_slow_draft_model_costs_little(run, machine, draft, draft_s):
    plain_s, (plain,) = run(machine, num_tokens=512)
    auto_s, (done,) = run(machine, draft, draft_s, num_tokens=512)
    assert done.token_ids == plain.token_ids
    assert plain_s / auto_s > 0.95


@pytest.mark.parametrize("batch", [2, 8, 16])
def test_a_batch_is_never_much_slower_than_plain(run, batch):
    plain_s, plain = run("memory-bound", batch=batch, num_tokens=128)
    auto_s, done = run("memory-bound", near, batch=batch, num_tokens=128)
    assert [each.token_ids for each in done] == [each.token_ids for each in plain]
    assert plain_s / auto_s > (2 if batch == 2 else 0.97)


def expert_traffic(rows):
    """A quarter of the experts for each row, and a third of a single row's weights outside them."""
    return (1 + 8 * (1 - 0.75**rows)) / 3


def half_copied(text):
    """Stretches that lookup cannot guess alternate with copies of them."""
    return 9 * np.eye(VOCAB)[text[-70]] if len(text) > 70 and len(text) % 100 >= 70 else scrambled(text)


@pytest.mark.parametrize(("logits", "least"), [(scrambled, 0.97), (half_copied, 1.12)])
def test_with_experts_it_verifies_only_the_trees_that_pay_for_their_first_rows(table_model, clock, logits, least):
    def decode_s(lookup):
        clock.now, model = 0.0, table_model(logits)
        costing(model.backend, clock, lambda rows: 0.03 * expert_traffic(rows) + 0.001 * rows)
        model.backend.relative_weight_reads = expert_traffic
        params = SamplingParams(temperature=0, max_tokens=600, ignore_eos=True)
        return engine_of(model, lookup=lookup).generate([1], params).stats.decode_s

    assert decode_s(lookup=False) / decode_s(lookup=True) > least


def test_a_long_copy_is_drafted_even_after_losses_have_closed_the_gate(table_model, clock):
    model = table_model(half_copied)
    costing(model.backend, clock, MACHINES["compute-bound"])
    engine = engine_of(model, lookup=True)
    core_of(engine)._runner._planner._gate(1).measured_gain = -50
    stats = engine.generate([1], SamplingParams(temperature=0, max_tokens=300, ignore_eos=True)).stats
    assert stats.accepted_tokens > 45  # Three copies have 30 tokens each.
    assert stats.drafted_tokens < 2 * stats.accepted_tokens


class Sleeper(Drafter):
    """Takes as long as a target call, and guesses right only from some position on."""

    def __init__(self, clock, right_from):
        self.clock, self.right_from, self.positions = clock, right_from, []

    def propose(self, requests, budgets):
        self.clock.spend(0.06)
        text, tree = requests[0].tokens, TokenTree(requests[0].tokens[-1])
        self.positions.append(len(text))
        for _ in range(10):
            text += (int(np.argmax(scrambled(text) * (1 if len(text) >= self.right_from else -1))),)
        tree.add_chain(text[-10:])
        return [tree]


def test_it_backs_off_from_a_wrong_drafter_and_says_why(run, clock):
    drafter = Sleeper(clock, right_from=10**6)
    auto_s, (done,) = run("memory-bound", drafter)
    assert 3 < len(drafter.positions) < 10
    assert drafter.positions[-1] > 128  # it still probes
    assert run("memory-bound")[0] / auto_s > 0.95
    assert "decodes plainly" in done.stats.plan


def test_it_comes_back_when_a_drafter_turns_good(run, clock):
    _, (done,) = run("memory-bound", Sleeper(clock, right_from=200), num_tokens=700)
    assert done.stats.accepted_tokens > 330
    assert "decodes plainly" not in done.stats.plan


def test_it_comes_back_when_a_draft_model_turns_good(run):
    _, (done,) = run("memory-bound", lambda text: useless(text) if len(text) < 200 else near(text), num_tokens=700)
    assert done.stats.accepted_tokens > 270


def test_rejection_ignores_the_clock(table_model, clock):
    texts = []
    for draft_s in (0.001, 10):
        draft = costing(TableBackend(near), clock, lambda rows, draft_s=draft_s: draft_s)
        done = engine_of(table_model(scrambled), draft, "rejection").generate(
            [1], SamplingParams(seed=1, max_tokens=60)
        )
        texts.append(done.token_ids)
        assert "chain:4" in done.stats.plan
    assert texts[0] == texts[1]


def test_costs_are_learnt_by_rows_and_context_through_noise_and_drift():
    def true_s(rows, length, base_s):
        return base_s + 0.005 * max(rows - 12, 0) + length * (4e-6 + 3e-7 * rows)

    costs, rng = CallCosts(), random.Random(0)
    costs.observe(1, 1, 100, 30.0)  # the first call stalls
    for call in range(900):
        rows, length, base_s = rng.randint(1, 40), rng.randint(100, 4000), 0.06 if call < 800 else 0.09
        costs.observe(1, rows, length, true_s(rows, length, base_s) * rng.uniform(0.9, 1.1))
    for rows, length in [(1, 100), (12, 100), (32, 100), (1, 4000), (32, 4000)]:
        assert costs.call_s(1, rows, length) == pytest.approx(true_s(rows, length, 0.09), rel=0.12)
    row_costs_s = never_falling(costs.row_costs_s(1, 39, 100))
    assert row_costs_s == sorted(row_costs_s) and len(row_costs_s) == 39
    assert row_costs_s[3] < 0.001 and row_costs_s[25] == pytest.approx(0.005, rel=0.3)


def test_the_acceptance_model_learns_how_often_each_feature_is_right():
    features = Feature(3.0, 0.0, 1.0), Feature(0.0, 0.0, 1.0)
    model, rng = AcceptanceModel(features), random.Random(0)
    evidence = {7: [(features[0], 1)], 9: [(features[1], 1)]}
    for _ in range(2000):
        model.learn(evidence, rng.choices([7, 9, 0], [0.1, 0.6, 0.3])[0])
    assert model.rank(evidence) == ([9, 7], pytest.approx([0.6, 0.1], abs=0.05))


def test_the_plan_claims_no_gain_that_was_not_measured(run):
    _, (done,) = run("memory-bound", Oracle([]), num_tokens=5)
    assert done.stats.drafted_tokens == 0
    (gain,) = re.findall(r"given (\S+) times the speed", done.stats.plan)
    assert float(gain) == pytest.approx(1, abs=0.1)  # the clock's noise


@pytest.mark.parametrize("seed", range(3))
def test_where_every_row_costs_a_call_it_soon_decodes_plainly(run, clock, monkeypatch, seed):
    """As with PyTorch's bf16 on a processor that lacks it."""
    monkeypatch.setitem(MACHINES, "linear", lambda rows: 0.06 + 0.22 * rows)
    clock.random.seed(seed)
    assert run("linear", num_tokens=200)[0] / run("linear", near, 0.06, num_tokens=200)[0] > 0.95


def test_the_first_trees_grow_by_steps_until_their_cost_is_known(run, monkeypatch):
    """With quantised weights and AVX2, two wrong trees of eight rows would use up the gate's measured gain."""
    sizes = []
    monkeypatch.setitem(MACHINES, "recorded", lambda rows: sizes.append(rows) or 0.06 + 0.0001 * rows)
    run("recorded", scrambled, 0.0001)
    first, second, *later = [rows for rows in sizes if rows > 1]
    assert first <= 4 and second <= 7
    assert max(later[:5]) > 10


def test_a_draft_model_that_guessed_wrong_regains_its_expected_coverage_over_rounds_without_calls():
    costs = DraftCosts()
    for _ in range(10):
        costs.observe_outcome(was_right=False)
    assert costs.first_call(1, 1).coverage < 0.3
    for _ in range(200):
        costs.probe(num_uncomputed=500)
    assert costs.first_call(1, 1).coverage > 0.55


def test_one_stall_on_the_first_tree_is_not_taken_for_its_cost(run, monkeypatch):
    usual, stalls = MACHINES["memory-bound"], [0.4]
    monkeypatch.setitem(MACHINES, "slow start", lambda rows: usual(rows) + (stalls.pop() if rows > 1 and stalls else 0))
    assert run("slow start", near)[0] < 1.03 * run("memory-bound", near)[0] + 0.4


def test_what_one_request_earned_is_not_spent_on_a_batch_that_gains_nothing(table_model, clock):
    """Up to five rows cost nothing more, and each further one its full price."""
    model = table_model(scrambled)
    costing(model.backend, clock, lambda rows: 0.105 if rows <= 5 else 0.026 * rows)
    draft = costing(TableBackend(near), clock, lambda rows: 0.006 + 0.0017 * rows)
    engines, params = (engine_of(model), engine_of(model, draft)), SamplingParams(temperature=0, max_tokens=128)
    for batch, least in ((1, 1.5), (8, 0.97), (16, 0.97), (1, 1.5)):
        times_s = []
        for engine in engines:
            clock.now = 0.0
            engine.generate_many([[first] for first in range(batch)], params)
            times_s.append(clock.now)
        assert times_s[0] / times_s[1] > least


class Wrong(Drafter):
    """Takes as long as a target call of a few rows, and never guesses right."""

    def __init__(self, clock):
        self.clock = clock

    def propose(self, requests, budgets):
        self.clock.spend(0.1)
        return [TokenTree(request.tokens[-1]) for request in requests]


@pytest.mark.parametrize(("kind", "least_speed_up"), [("wrong", 0.95), ("good", 1.2)])
@pytest.mark.parametrize("starts_idle", [True, False])
def test_it_learns_while_prompts_are_being_read(table_model, clock, kind, least_speed_up, starts_idle):
    """One reply is written while others arrive without a pause, each wanting a single token."""
    times_s = []
    for draft in (None, Wrong(clock) if kind == "wrong" else TableBackend(near)):
        model = table_model(scrambled)
        costing(model.backend, clock, lambda rows: 0.06 + 0.0005 * rows)
        engine, one_token = engine_of(model, draft), SamplingParams(temperature=0, max_tokens=1)
        if starts_idle:
            engine.generate([1], SamplingParams(temperature=0, max_tokens=3))
        prompts = [[1], *(np.random.default_rng(seed).integers(VOCAB, size=72).tolist() for seed in range(200))]
        done = engine.generate_many(prompts, [SamplingParams(temperature=0, max_tokens=190), *[one_token] * 200])
        times_s.append(done[0].stats.decode_s)
    assert times_s[0] / times_s[1] > least_speed_up


def test_a_likely_tree_that_turns_out_wrong_does_not_shut_out_a_good_draft_model(table_model, clock):
    def logits(text):
        """Every 200 tokens, 60 repeat an earlier passage. Lookup's last and longest tree runs far past its end."""
        return 9.0 * np.eye(VOCAB)[text[-70]] if len(text) % 200 >= 140 else scrambled(text)

    model = table_model(logits)
    costing(model.backend, clock, lambda rows: 0.022 + 0.009 * rows)
    draft = TableBackend(near)
    engine = engine_of(model, costing(draft, clock, lambda rows: 0.0045), lookup=True)
    params = SamplingParams(temperature=0, max_tokens=900, ignore_eos=True)
    assert sum(engine.generate([first], params).stats.plain_calls for first in range(3)) < 300  # of 2,700 tokens
