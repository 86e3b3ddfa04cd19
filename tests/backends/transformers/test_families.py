"""Every kind of model gives the text of transformers' own `generate`, whatever is drafted."""

import logging

import pytest
import torch
from support.clock import where_drafting_pays
from support.drafters import Oracle, Rubbish
from support.engines import engine_of
from support.families import FAMILIES, greedy_tokens, random_prompt, tiny_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.base import ForwardInput
from specrace.engine.api import core_of

PROMPTS = [random_prompt(length, seed=length) for length in (5, 8, 20)]
GREEDY = SamplingParams(temperature=0, max_tokens=28)
SAMPLED = SamplingParams(temperature=0.9, top_p=0.95, seed=3, max_tokens=28)
DRAFTING = [family for family, (_, _, drafts) in FAMILIES.items() if drafts != "none"]


def loaded(family, **changes):
    return core_of(Engine(tiny_model(family, **changes), "none")).target


def outputs(engine, params):
    return [done.token_ids for done in engine.generate_many(PROMPTS, params)]


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_decoding_equals_generate(family):
    model = tiny_model(family)
    engine = Engine(model, "none")
    assert core_of(engine).target.backend.draft_support == FAMILIES[family][2]
    expected = [greedy_tokens(model, prompt, 28) for prompt in PROMPTS]
    assert len({token for text in expected for token in text}) > 8
    assert outputs(engine, GREEDY) == expected


@pytest.mark.parametrize("family", DRAFTING)
def test_drafts_change_no_text(family):
    target, draft = loaded(family), loaded(family, blur=0.01)
    for params, tree in ((GREEDY, "dynamic:12"), (SAMPLED, "fanout:2x2x1")):
        dones = engine_of(target, draft, tree=tree, lookup=tree == "dynamic:12").generate_many(PROMPTS, params)
        assert [done.token_ids for done in dones] == outputs(engine_of(target), params)
        assert all(0 < done.stats.accepted_tokens < done.stats.drafted_tokens for done in dones)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "phi3-longrope", "bloom", "qwen3.5"])
def test_long_chains_are_rolled_back_past_a_window(family):
    target = loaded(family)
    plain = engine_of(target).generate(PROMPTS[0], SAMPLED).token_ids
    for drafter, tree in ((Oracle(plain, wrong_at={4, 5, 19}), "chain:12"), (Rubbish(), "dynamic:20")):
        done = engine_of(target, drafter, tree=tree).generate(PROMPTS[0], SAMPLED)
        assert done.token_ids == plain and done.stats.accepted_tokens < done.stats.drafted_tokens


@pytest.mark.parametrize("family", ["gemma4", "phi3-longrope", "gpt-neo", "qwen3.5", "rwkv"])
def test_any_batch_of_trees_gets_the_right_logits_even_where_it_is_slow(family):
    model, text = tiny_model(family), random_prompt(14)
    backend = core_of(Engine(model, "none")).target.backend
    cache = backend.new_cache()
    backend.forward([ForwardInput(cache, text, range(-1, 13), [])])
    clone = cache.fork()
    clone.trim(3)
    tree = ForwardInput(cache, [1, 2, 3, 4, 5, 6], [13, 14, 15, 14, 17, 10], range(6))
    (of_tree, _), (of_clone, _) = backend.forward([tree, ForwardInput(clone, [7], [2], [0])])
    paths = [[*text, *path] for path in ([1], [1, 2], [1, 2, 3], [1, 4], [1, 4, 5])] + [[*text[:11], 6], [*text[:3], 7]]
    for row, path in zip([*map(of_tree.row, range(6)), of_clone.row(0)], paths, strict=True):
        with torch.no_grad():
            assert row == pytest.approx(model(torch.tensor([path])).logits[0, -1].numpy(), abs=2e-4)


def test_a_ragged_batch_of_trees_takes_one_call():
    model, calls = tiny_model("gemma3"), []
    engine = Engine(model, tiny_model("gemma3", blur=0.01), tree="fanout:3x2")
    model.register_forward_hook(lambda *_: calls.append(1))
    dones = engine.generate_many(PROMPTS, GREEDY)
    assert len(calls) == 1 + max(done.stats.target_calls for done in dones)


@pytest.mark.parametrize("tree", ["auto", "dynamic:6", "fanout:3x2", "optimal:5"])
def test_a_recurrent_model_gets_chains_and_computes_nothing_twice(tree):
    target, draft, first_positions = tiny_model("qwen3.5"), tiny_model("qwen3.5", blur=0.01), []
    engine = Engine(target, draft, tree=tree)
    for model in (target, draft):
        model.register_forward_pre_hook(
            lambda _, __, kwargs: first_positions.append(int(kwargs["position_ids"][0, 0])), with_kwargs=True
        )
    with where_drafting_pays(engine):
        done = engine.generate([1, 2, 3] * 4, SamplingParams(temperature=0, max_tokens=40, trace=True))
    assert done.trace and all(each.parents == [0, *range(len(each.tokens) - 1)] for each in done.trace)
    assert done.stats.accepted_tokens and first_positions.count(0) == 2


@pytest.mark.parametrize("family", ["mistral", "qwen3.5", "rwkv"])
def test_the_last_text_is_reused_as_far_as_the_state_allows(family):
    model = tiny_model(family)
    engine = Engine(model, "lookup", tree="dynamic:6")
    longer = PROMPTS[2] + engine.generate(PROMPTS[2], GREEDY).token_ids + [9, 9]
    for prompt, num_cached in ((longer, {"mistral": 47, "qwen3.5": 47}), (longer[:30], {"mistral": len(PROMPTS[2])})):
        done = engine.generate(prompt, GREEDY)
        assert (done.token_ids, done.stats.cached_tokens) == (
            greedy_tokens(model, prompt, 28),
            num_cached.get(family, 0),
        )


def test_a_model_that_cannot_roll_back_decodes_plainly_and_says_why(caplog):
    with caplog.at_level(logging.WARNING, "specrace"):
        engine = Engine(tiny_model("rwkv"), tiny_model("llama"), tree="chain:3")
    stats = engine.generate(PROMPTS[0], GREEDY).stats
    assert (engine.draft, stats.drafted_tokens) == ("none", 0)
    assert "cannot be rolled back" in stats.plan and "cannot be rolled back" in caplog.text


def test_a_model_that_mishandles_trees_without_an_error_gets_chains():
    model = tiny_model("llama")

    def by_slot(_, args, kwargs):
        positions = kwargs["position_ids"]
        return args, kwargs | {"position_ids": positions[:, :1] + torch.arange(positions.shape[1])}

    model.register_forward_pre_hook(by_slot, with_kwargs=True)
    target = core_of(Engine(model, "none")).target
    assert (target.backend.draft_support, target.why_no_trees) == ("chains", "its logits came out wrong in a trial")


def test_a_window_that_the_architecture_ignores_is_left_to_the_model():
    model = tiny_model("llama", sliding_window=8)
    engine = Engine(model, "none")
    assert "sliding window that its masks do not apply" in core_of(engine).target.why_no_trees
    assert engine.generate(PROMPTS[2], GREEDY).token_ids == greedy_tokens(model, PROMPTS[2], 28)


@pytest.mark.parametrize("window", [2, 8])
def test_a_subclass_in_another_module_keeps_its_window_and_its_trees(window):
    model = tiny_model("mistral", sliding_window=window)
    model.model.__class__ = type("Decoder", (type(model.model),), {"__module__": "support.families"})
    assert (
        core_of(Engine(model, "none")).target.backend.draft_support == "trees" and model.config.sliding_window == window
    )


def test_a_window_that_varies_by_layer_is_left_to_the_model():
    model = tiny_model("llama", sliding_window=16, per_layer_config={0: {"sliding_window": 12}})
    target = core_of(Engine(model, "none")).target
    assert target.backend.draft_support == "chains" and "per-layer attribute" in target.why_no_trees


def test_hidden_states_with_several_vectors_for_each_token_are_refused():
    def two_streams(_, __, output):
        output.hidden_states = [None if each is None else torch.stack([each] * 2, 2) for each in output.hidden_states]

    backend = core_of(Engine(model := tiny_model("llama"), "none")).target.backend
    model.register_forward_hook(two_streams)
    with pytest.raises(SpecraceError, match="not one vector for each token"):
        backend.forward([ForwardInput(backend.new_cache(), [1, 2], [-1, 0], [])], taps=[1])


def test_the_pool_grows_and_reuses_its_columns():
    model, prompts = tiny_model("llama"), [random_prompt(300, seed) for seed in range(3)]
    engine = Engine(model, "lookup", tree="dynamic:8")
    pool, capacities = core_of(engine).target.backend._runner._pool, []
    for _ in range(3):
        assert [done.token_ids for done in engine.generate_many(prompts, GREEDY)] == [
            greedy_tokens(model, prompt, 28) for prompt in prompts
        ]
        capacities.append(pool.capacity)
    assert 900 < capacities[1] == capacities[2] < 2000


def test_a_borrowed_model_is_handed_back_as_it_was():
    model = tiny_model("gpt2", resid_pdrop=0.5)
    expected = greedy_tokens(model, PROMPTS[0], 28)
    model.train()
    assert Engine(model, "lookup", tree="dynamic:6").generate(PROMPTS[0], GREEDY).token_ids == expected
    assert all(each.training for each in model.modules()) and model.config._attn_implementation == "sdpa"


def test_few_calls_walk_the_caches_for_free_columns(monkeypatch):
    from specrace.backends.transformers.trees import KVPool, PoolCache

    pool, walks, find = KVPool(), [], KVPool._find_free_columns
    monkeypatch.setattr(KVPool, "_find_free_columns", lambda *arguments: walks.append(1) or find(*arguments))
    caches = []
    for _ in range(1000):
        caches.append(cache := PoolCache(pool))
        cache.extend([1, 2, 3], [-1, 0, 0])
        cache.allocate_columns()
        cache.keep(2)
    assert len({column for cache in caches for column in cache.columns}) == 2000
    assert len(walks) < 30 and pool.capacity < 3300
