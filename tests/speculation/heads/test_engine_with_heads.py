"""Heads keep the promise, and guess alike however their text came about: a mix-up there would only cost speed."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from support.clock import where_drafting_pays
from support.engines import visible
from support.enumeration import exact_law
from support.head_checkpoints import write_pair
from support.head_configs import VOCAB_SIZE
from support.native import some_tokens

from specrace import SamplingParams
from specrace.config import EngineConfig
from specrace.engine.api import core_of, engine_over
from specrace.engine.budget import CacheBudget
from specrace.engine.core import EngineCore
from specrace.engine.scheduler import Scheduler
from specrace.speculation.drafters import vocabulary_subset
from specrace.speculation.planner.planner import Planner
from specrace.speculation.speculative_config import LoadedModels

KINDS = [
    "mtp_moe_gguf",
    "assistant_ordered",
    "eagle3_specforge",
    "dflash_sliding",
    "dflash2_sliding_gguf",
    "dspark",
    "medusa",
    "pard",
]
PARAMS = SamplingParams(seed=3, temperature=1.5, max_tokens=24, ignore_eos=True, logprobs=1)
PROMPTS = [[5], some_tokens(9), some_tokens(300, seed=1), [3, 4, 5] * 12]


@pytest.fixture(scope="module", params=[*KINDS, "layers"])
def models(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("pair")
    if kind == "medusa":
        pytest.importorskip("torch")
    # A head that drops just one cluster or token always has one of the two tokens that the test of the law allows.
    changes = {"centroid_intermediate_top_k": 10} if kind == "assistant_ordered" else {}
    changes |= {"selector_top_k": VOCAB_SIZE - 1} if kind == "dflash2_sliding_gguf" else {}
    target, draft = write_pair(folder, "mtp" if kind == "layers" else kind, **changes)
    return EngineCore.load(
        EngineConfig(model=target, draft="layers:2" if kind == "layers" else draft, threads=1)
    ).models


def engine_with(models, **options):
    return engine_over(EngineCore(models, EngineConfig(**options)))


def plain(models, prompt, params=PARAMS):
    return engine_with(LoadedModels(models.target)).generate(prompt, params)


def record_roots(engine):
    """Return a dict that fills with the draft's logits after each text that was the root of a round."""
    source, recorded = core_of(engine)._drafter._models[0], {}
    expand = source.expand

    def recording(frontiers):
        results = expand(frontiers)
        for frontier, logits in zip(frontiers, results, strict=True):
            if frontier.nodes[0] == 0:
                recorded[frontier.text] = logits.row(source.rows(frontier)[0]).tobytes()
        return results

    source.expand = recording
    return recorded


def assert_as_if_fresh(models, recorded):
    assert len(recorded) > 3
    for text in list(recorded)[:: len(recorded) // 4]:
        engine = engine_with(models, tree="chain:1")
        fresh = record_roots(engine)
        engine.generate(
            text[:-1], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logit_bias={text[-1]: 100})
        )
        assert fresh[text] == recorded[text]


@pytest.mark.parametrize("tree", ["auto", "chain:12", "dynamic:20"])
def test_the_text_is_that_of_plain_decoding(models, tree):
    engine = engine_with(models, tree=tree)
    with where_drafting_pays(engine):
        for params in PARAMS, dataclasses.replace(PARAMS, temperature=0):
            results = engine.generate_many(PROMPTS, params)
            assert list(map(visible, results)) == [visible(plain(models, prompt, params)) for prompt in PROMPTS]
            assert sum(each.stats.drafted_tokens for each in results) > 20
            assert params.temperature == 0 or sum(each.stats.accepted_tokens for each in results) > 10


def test_a_batch_with_lookup_in_its_trees_changes_no_guess(models):
    engine = engine_with(models)
    recorded = record_roots(engine)
    with where_drafting_pays(engine):
        engine.generate_many(PROMPTS, dataclasses.replace(PARAMS, temperature=0.3))
    assert_as_if_fresh(models, recorded)


def test_plain_rounds_change_no_guess(models, monkeypatch):
    turns, plan = itertools.cycle([True, True, *[False] * 19, True, False]), Planner.plan
    engine = engine_with(models, tree="chain:3")
    recorded = record_roots(engine)
    with monkeypatch.context() as patch:
        patch.setattr(Planner, "plan", lambda *args: plan(*args) if next(turns) else None)
        assert engine.generate(PROMPTS[1], dataclasses.replace(PARAMS, max_tokens=90)).stats.plain_calls > 40
    assert_as_if_fresh(models, recorded)


def test_a_reused_prefix_changes_no_guess(models):
    prompt = some_tokens(60)  # Its last turn ends after 45 tokens.
    history = prompt + plain(models, prompt).token_ids
    for follow_up in [*history, 7, 8], [*history[:-1], 9, 9], [*prompt[:46], 9], prompt:
        engine = engine_with(models, tree="chain:3")
        engine.generate(prompt, PARAMS)
        recorded = record_roots(engine)
        done = engine.generate(follow_up, dataclasses.replace(PARAMS, max_tokens=24))
        assert done.stats.cached_tokens >= len(follow_up) - 4
        assert_as_if_fresh(models, recorded)


@pytest.mark.parametrize("is_together", [False, True])
def test_a_system_prompt_is_reused_with_a_head(models, is_together):
    system, other = ([token or 1 for token in some_tokens(length, seed=length)] for length in (200, 250))
    chats, engine = [[*system, 0, first, *other] for first in (1, 2)], engine_with(models, tree="chain:3")
    dones = engine.generate_many(chats, PARAMS) if is_together else [engine.generate(chat, PARAMS) for chat in chats]
    assert 160 <= dones[1].stats.cached_tokens <= 192


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_prefix_from_the_disk_changes_no_text(models, tmp_path, rule):
    prompt, options = some_tokens(400), {"rule": rule, "tree": "chain:3"}
    engine_with(models, cache_dir=tmp_path, **options).generate(prompt, PARAMS)
    engine, reused = engine_with(models, cache_dir=tmp_path, **options), []
    # The later texts go on from where a head started late, and from before that.
    for text in prompt, [*prompt, 7, 8], [*prompt[:250], 9]:
        done = engine.generate(text, PARAMS)
        assert visible(done) == visible(engine_with(models, **options).generate(text, PARAMS))
        assert done.stats.drafted_tokens > 0
        reused.append(done.stats.cached_tokens)
    assert reused[1] >= 396 and (rule != "race" or reused[0] >= 224)


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_preemption_changes_no_guess_and_no_text(models, monkeypatch, rule):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, request: preempted.append(preempt(self, request)))
    prompts, params = [some_tokens(20, seed=seed) for seed in range(3)], dataclasses.replace(PARAMS, max_tokens=130)
    engine = engine_with(models, rule=rule, tree="chain:2", cache_gb=2 * CacheBudget(models, None).bytes_for(200) / 1e9)
    recorded = record_roots(engine)
    results = engine.generate_many(prompts, params)
    alone = [engine_with(models, rule=rule, tree="chain:2").generate(prompt, params) for prompt in prompts]
    assert preempted and list(map(visible, results)) == list(map(visible, alone))
    assert_as_if_fresh(models, recorded)


def test_a_grammar_gives_the_plain_text(models):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer", "minimum": 10**12}}}
    params = SamplingParams(seed=1, temperature=1.5, max_tokens=30, response_format=form)
    done = engine_with(models, tree="dynamic:8").generate("hello", params)
    assert done.text == plain(models, "hello", params).text and done.stats.accepted_tokens


def test_a_text_can_fill_the_context(models, monkeypatch):
    monkeypatch.setattr(models.target.backend, "max_positions", 30)
    done = engine_with(models, tree="chain:5").generate(PROMPTS[1], PARAMS)
    assert visible(done) == visible(plain(models, PROMPTS[1])) and len(done.token_ids) == 21


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_the_joint_law_is_the_targets(models, monkeypatch, rule):
    def law_of(engine):
        return exact_law(lambda: tuple(engine.generate([3, 4], params).token_ids))

    monkeypatch.setattr(models.target.backend, "max_positions", 6)
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=4, ignore_eos=True, logit_bias={1: 100, 2: 100})
    drafted = law_of(engine_with(models, rule=rule, tree="chain:2"))
    expected = law_of(engine_with(LoadedModels(models.target)))
    assert len(expected) > 8
    assert all(math.isclose(drafted.get(text, 0), expected.get(text, 0), abs_tol=1e-5) for text in drafted | expected)


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dspark"])
def test_a_large_vocabulary_is_cut_to_common_tokens_and_those_of_the_text(tmp_path, monkeypatch, kind):
    target, draft = write_pair(tmp_path, kind)
    models = EngineCore.load(EngineConfig(model=target, draft=draft, threads=1)).models

    def root_logits(text):
        engine = engine_with(models, tree="chain:1")
        recorded = record_roots(engine)
        engine.generate(text[:-1], SamplingParams(temperature=0, max_tokens=3, logit_bias={text[-1]: 100}))
        return np.frombuffer(recorded[tuple(text)], np.float32)

    texts = {(1, 2, 3): [range(32)], (1, 70, 3): [range(32), range(64, VOCAB_SIZE)], (1, 2, 40): [range(64)]}
    whole = {text: root_logits(text) for text in texts}
    monkeypatch.setattr(vocabulary_subset, "NUM_COMMON_TOKENS", 32)
    monkeypatch.setattr(vocabulary_subset.string, "printable", "")
    for text, ranges in texts.items():
        is_scored = np.isin(np.arange(VOCAB_SIZE), list(itertools.chain(*ranges)))
        np.testing.assert_array_equal(root_logits(text), np.where(is_scored, whole[text], -np.inf))


@pytest.mark.parametrize("kind", ["eagle3_specforge", "assistant_ordered"])
def test_a_full_batch_of_wide_trees_has_more_rows_than_one_native_call(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Scheduler, "recover", lambda self, requests, error: pytest.fail(repr(error)))
    target, draft = write_pair(tmp_path, kind)
    models = EngineCore.load(EngineConfig(model=target, draft=draft, threads=1)).models
    prompts, params = [[1 + index % 70] for index in range(230)], dataclasses.replace(PARAMS, max_tokens=4)
    results = engine_with(models, tree="fanout:18x1", max_batch=256).generate_many(prompts, params)
    assert sum(each.stats.drafted_tokens >= 36 for each in results) * 18 > 4096
    alone = engine_with(models, tree="fanout:18x1").generate(prompts[-1], params)
    assert (visible(results[-1]), results[-1].stats.accepted_tokens) == (visible(alone), alone.stats.accepted_tokens)


def test_splitting_a_batch_among_calls_changes_no_guess(models, monkeypatch):
    engine = engine_with(models, tree="fanout:3x2")
    recorded = record_roots(engine)
    monkeypatch.setattr("specrace.backends.native.head_ops.MAX_ROWS", 17)
    engine.generate_many([some_tokens(4, seed=seed) for seed in range(9)], dataclasses.replace(PARAMS, max_tokens=8))
    monkeypatch.undo()
    assert_as_if_fresh(models, recorded)
