"""Whole sequences follow the target's exact law under every rule, and the test that says so catches planted bugs."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats
from support.drafters import Oracle
from support.engines import engine_of, load
from support.tables import TableBackend, random_table
from support.tiny import write_model

from specrace import SamplingParams
from specrace.backends.base import ForwardInput
from specrace.sampling.host_logits import HostLogits
from specrace.sampling.state import SamplingSettings
from specrace.speculation.rules.rejection import Rejection
from specrace.speculation.rules.verifier import Race, RuleVerifier, verifier_for
from specrace.speculation.tree import DraftTree, Sample
from specrace.utils.isa import chosen_isa, sampler_kernels

PROMPT = [1, 2]
SETTINGS = {
    "temperature": {"temperature": 0.7},
    "top_k": {"temperature": 1.3, "top_k": 2},
    "top_p": {"temperature": 1.0, "top_p": 0.75},
}
FALSE_ALARM_RATE = 1e-4  # per test; the seeds are fixed, so a pass stays a pass
TARGET, DRAFT = random_table(4, seed=1), random_table(4, seed=2)


def next_token_law(logits, temperature, top_k=0, top_p=1.0):
    weights = np.exp((np.array(logits, float) - max(logits)) / temperature)
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    mass_ahead = np.cumsum(weights[order]) - weights[order]
    weights[order[mass_ahead >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


def sequence_law(logits_after, length, setting):
    law = {(): 1.0}
    for _ in range(length):
        law = {
            (*text, token): chance * step
            for text, chance in law.items()
            for token, step in enumerate(next_token_law(logits_after((*PROMPT, *text)), **setting))
            if step > 0
        }
    return law


def p_value(samples, law):
    counts = Counter(samples)
    if not counts.keys() <= law.keys():
        return 0.0
    observed = np.array([counts[outcome] for outcome in law])
    expected = np.array(list(law.values())) * len(samples)
    rare = expected < 5
    if rare.any():
        observed, expected = (np.append(each[~rare], each[rare].sum()) for each in (observed, expected))
    return stats.chisquare(observed, expected).pvalue


def fit(engine, setting, logits_after=TARGET, num_samples=5000, length=4):
    params = [SamplingParams(seed=seed, max_tokens=length, ignore_eos=True, **setting) for seed in range(num_samples)]
    done = engine.generate_many([PROMPT] * num_samples, params)
    assert 0 < sum(each.stats.accepted_tokens for each in done) < sum(each.stats.drafted_tokens for each in done)
    return p_value([tuple(each.token_ids) for each in done], sequence_law(logits_after, length, setting))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    ("rule", "tree"),
    [
        *itertools.product(["race", "rejection"], ["chain:2", "batch:3"]),
        *[("race", "dynamic:4"), ("block", "chain:3"), ("spectr", "fanout:3x1")],
    ],
)
def test_sequences_follow_the_targets_law(table_model, rule, tree, setting):
    assert fit(engine_of(table_model(TARGET), TableBackend(DRAFT), rule, tree), SETTINGS[setting]) > FALSE_ALARM_RATE


def test_rejection_is_exact_for_fixed_guesses(table_model):
    engine = engine_of(table_model(TARGET), Oracle([0, 1, 2, 3]), "rejection", "chain:3")
    assert fit(engine, SETTINGS["temperature"]) > FALSE_ALARM_RATE


@pytest.mark.parametrize("draft_vocab_size", [3, 6])
def test_rejection_is_exact_when_vocabularies_differ_in_size(table_model, draft_vocab_size):
    engine = engine_of(table_model(TARGET), TableBackend(random_table(draft_vocab_size, 5)), "rejection", "batch:2")
    assert fit(engine, SETTINGS["temperature"]) > FALSE_ALARM_RATE


def test_a_bf16_draft_does_not_bias_an_fp32_target(tmp_path):
    model, draft = load(write_model(tmp_path / "a", dtype="F32")), load(write_model(tmp_path / "b", blur=0.3))

    def logits_after(text):
        feed = ForwardInput(model.backend.new_cache(), text, range(-1, len(text) - 1), [len(text) - 1])
        return model.backend.forward([feed])[0].logits.row(0).copy()

    setting = {"temperature": 1.0, "top_k": 4, "top_p": 0.8}
    assert fit(engine_of(model, draft, "rejection", "chain:2"), setting, logits_after) > FALSE_ALARM_RATE


class ReportsRawDraftProbabilities(RuleVerifier):
    def candidates(self, draft, row, draw, node, count, *, with_chances):
        raw = next_token_law(draft.row(row), 1.0).astype(np.float32)
        return super().candidates(draft, row, draw, node, count, with_chances=with_chances)._replace(distribution=raw)


class ReusesTheDraftsNoise(Rejection):
    def next_token(self, node):
        token, draw = super().next_token(node), node._state
        if token in node.guesses or not node.guesses:
            return token
        noise = draw.noise.stream("draft", draw.round_position, node._index)
        gumbel = noise.gumbel(draw.position, len(node.target), sampler_kernels(chosen_isa()))
        return int(np.argmax(np.maximum(node.target - node.draft(0), 0) * np.exp(gumbel)))


class RedrawsAfterAMismatch(Race):
    def verify(self, tree, target, draw):
        for node, token in super().verify(tree, target, draw):
            if token not in tree.children[node]:
                token = target.race(node, draw.after(tree.path(node))._replace(noise=draw.noise.stream("again")))
            yield node, token


@pytest.mark.parametrize(
    ("rule", "setting"),
    [
        (ReportsRawDraftProbabilities(Rejection(), "raw"), "top_k"),
        (ReportsRawDraftProbabilities(Rejection(), "raw"), "top_p"),
        (RedrawsAfterAMismatch(), "temperature"),
    ],
)
def test_planted_bugs_fail(table_model, rule, setting):
    assert fit(engine_of(table_model(TARGET), TableBackend(DRAFT), rule, "chain:2"), SETTINGS[setting]) < 1e-9


@pytest.mark.parametrize(("rule", "is_sound"), [(Rejection(), True), (ReusesTheDraftsNoise(), False)])
def test_reused_noise_fails(table_model, rule, is_sound):
    # The bug shows only where the residual holds several tokens, to which the draft gives very different chances.
    def target(text):
        return np.log([0.02, 0.33, 0.65])

    engine = engine_of(table_model(target), TableBackend(lambda text: np.log([0.5, 0.01, 0.49])), rule, "chain:2")
    result = fit(engine, {"temperature": 1.0}, target)
    assert result > FALSE_ALARM_RATE if is_sound else result < 1e-9


def one_step(rule, target, draft, num_candidates, num_seeds):
    """Each seed's first token, and the share of them that were guessed."""
    kernels, rule = sampler_kernels(chosen_isa()), verifier_for(rule)
    draft_logits = HostLogits(np.log([draft], dtype=np.float32), kernels)
    target_logits = HostLogits(np.log([target], dtype=np.float32), kernels)
    sampling = SamplingSettings(SamplingParams(temperature=1, seed=0), PROMPT)
    tokens, num_guessed = [], 0
    for seed in range(num_seeds):
        draw, tree = sampling.state_after([])._replace(noise=sampling.noise.for_request(seed, PROMPT)), DraftTree(0)
        guesses, _, distribution = rule.candidates(draft_logits, 0, draw, 0, num_candidates, with_chances=False)
        tree.samples[0] = Sample(guesses, distribution)
        for guess in guesses:
            tree.add(0, guess)
        _, token = next(rule.verify(tree, target_logits, draw))
        tokens.append(token)
        num_guessed += token in guesses
    return tokens, num_guessed / num_seeds


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_one_token_follows_the_target_against_a_distant_draft(rule):
    tokens, _ = one_step(rule, [0.1, 0.6, 0.3], [0.7, 0.02, 0.28], 1, 130_000)
    assert p_value(tokens, {0: 0.1, 1: 0.6, 2: 0.3}) > FALSE_ALARM_RATE


@pytest.mark.parametrize(
    ("rule", "num_candidates", "exact"),
    [("rejection", 1, 0.6), ("rejection", 3, 0.905714), ("race", 1, 0.562834), ("race", 3, 0.964957)],
)
def test_acceptance_matches_its_exact_value(rule, num_candidates, exact):
    _, share = one_step(rule, [0.5, 0.3, 0.15, 0.05], [0.2, 0.2, 0.3, 0.3], num_candidates, 10_000)
    assert share == pytest.approx(exact, abs=4 * (exact * (1 - exact) / 10_000) ** 0.5)
