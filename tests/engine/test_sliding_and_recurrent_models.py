"""Models with a recurrent state or sliding windows keep the promise, through drafts, reuse and preemption."""

import pytest
from support.engines import engine_of, load, visible
from support.family_models import write_family
from support.native import some_tokens
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine, SamplingParams
from specrace.backends.token_cache import TokenCache, cache_bytes, whole_pages
from specrace.engine.api import core_of
from specrace.engine.scheduler import Scheduler

PARAMS = SamplingParams(seed=3, temperature=0.7, max_tokens=40, ignore_eos=True, logprobs=1)
LONG = {"max_position_embeddings": 4096}


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe", "lfm2_moe", "gemma3", "gemma4_e", "gpt_oss"])
def models(request, tmp_path_factory):
    """A target, and a draft of the same family that often agrees with it."""
    folder = tmp_path_factory.mktemp("models")
    return [load(write_family(folder / str(blur), request.param, "BF16", blur=blur, **LONG)) for blur in (0, 0.1)]


def cold(models, prompt, params=PARAMS):
    return engine_of(models[0], reuse=False).generate(prompt, params)


@pytest.mark.parametrize("tree", ["chain:4", "fanout:3x2x2", "dynamic:15"])
def test_drafts_change_no_text(models, tree):
    prompt = some_tokens(300)
    done = engine_of(*models, tree=tree, lookup=True).generate(prompt, PARAMS)
    assert 0 < done.stats.accepted_tokens < done.stats.drafted_tokens
    assert visible(done) == visible(cold(models, prompt))


@pytest.mark.parametrize("num_rewritten", [None, 0, 5, 15])
def test_a_second_turn_reuses_the_first_even_if_its_template_rewrites_the_reply(models, num_rewritten):
    engine, first = engine_of(*models, tree="chain:3"), [token or 1 for token in some_tokens(600)]
    reply = engine.generate(first, PARAMS).token_ids
    # Such a template drops the reply's reasoning, and with it the last tokens of the first prompt.
    shared = [*first, *reply[:-1]] if num_rewritten is None else first[: len(first) - num_rewritten]
    second = [*shared, *range(64, 77)]
    done = engine.generate(second, PARAMS)
    assert done.stats.cached_tokens == (576 if num_rewritten else len(shared))
    assert visible(done) == visible(cold(models, second))


@pytest.mark.parametrize(("length", "num_replies"), [(200, 2), (75, 1)], ids=["asked twice", "a short last chunk"])
def test_the_end_of_a_prompt_stays_reusable(models, length, num_replies):
    engine, first = engine_of(models[0]), some_tokens(length)
    other = engine.stream([70, 71], PARAMS)
    next(other)  # Beside a request that decodes, a prompt is read 72 tokens at a time.
    for _ in range(num_replies):
        engine.generate(first, PARAMS)
    second = [*first[:-5], *range(64, 77)]
    done = engine.generate(second, PARAMS)
    assert done.stats.cached_tokens == whole_pages(length - 5)
    assert visible(done) == visible(cold(models, second))


@pytest.mark.parametrize(("num_shared", "least_reused"), [(1990, 1984), (1800, 1440), (1000, 480), (100, 0)])
def test_an_earlier_prefix_is_reused_from_the_nearest_snapshot(models, num_shared, least_reused):
    engine, first = engine_of(models[0]), some_tokens(2000)
    engine.generate(first, PARAMS)
    second = [*first[:num_shared], 70, 71]
    done = engine.generate(second, PARAMS)
    assert least_reused <= done.stats.cached_tokens <= num_shared
    assert visible(done) == visible(cold(models, second))


@pytest.mark.parametrize("num_shared", [100, 1000, 1320])
def test_a_snapshot_is_kept_where_requests_part(models, num_shared):
    engine, system = engine_of(*models, tree="chain:3"), some_tokens(num_shared)
    prompts = [[*system, 70 + index, *some_tokens(1200, seed=index + 1)] for index in range(4)]
    dones = [engine.generate(prompt, PARAMS) for prompt in prompts]
    assert [done.stats.cached_tokens for done in dones[2:]] == [whole_pages(num_shared)] * 2
    assert visible(dones[3]) == visible(cold(models, prompts[3]))


def test_prompts_that_arrive_together_share_all_the_pages_of_their_opening(models):
    prompts = [[*some_tokens(700), 70 + index, *some_tokens(500, seed=index + 1)] for index in range(3)]
    dones = engine_of(models[0]).generate_many(prompts, PARAMS)
    assert [done.stats.cached_tokens for done in dones] == [0, 672, 672]
    assert visible(dones[2]) == visible(cold(models, prompts[2]))


def test_the_second_chat_already_reuses_the_system_prompt(models):
    (end_of_turn,) = models[0].chat_eos_token_ids
    engine, system = engine_of(models[0]), [token + 1 for token in some_tokens(1000)]
    chats = [[*system, end_of_turn, 70 + index, *system, *system] for index in range(2)]
    assert [engine.generate(chat, PARAMS).stats.cached_tokens for chat in chats] == [0, 992]


def test_preemption_changes_no_text(models, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, request: preempted.append(preempt(self, request)))
    prompts, params = (
        [some_tokens(20, seed=seed) for seed in range(3)],
        SamplingParams(seed=1, max_tokens=150, ignore_eos=True),
    )
    num_bytes = 2 * cache_bytes(models[0].backend.cache_size, 200) * 2  # This holds two short texts in both models.
    done = engine_of(*models, tree="chain:3", cache_gb=num_bytes / 1e9).generate_many(prompts, params)
    assert preempted
    assert list(map(visible, done)) == [visible(cold(models, prompt, params)) for prompt in prompts]


def test_the_budget_covers_a_cache_with_its_snapshots(models):
    backend, text = models[0].backend, some_tokens(1500)
    cache = TokenCache(backend)
    while len(cache.computed) < len(text) - 1:
        backend.forward([cache.prefill_input(text)])
        cache.commit(text)
    size = backend.cache_size
    # They all share the pages of full attention.
    own = sum(each.num_bytes - size.per_token * len(each) for each in [cache.cache, *cache._snapshots[:-1]])
    assert len(cache._snapshots) == 4
    assert own + size.per_token * len(text) <= cache_bytes(size, len(text) + 96)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text"])
def test_a_sliding_or_recurrent_draft_with_another_tokenizer_changes_no_text(tmp_path, name):
    target, draft = write_model(tmp_path / "target"), write_family(tmp_path / "draft", name)
    write_tokenizer(draft, LETTERS[::-1])
    engine, first = Engine(target, draft, tree="fanout:2x2", threads=1), some_tokens(300)
    assert type(core_of(engine).models.backends[1]).__name__ == "TranslatedBackend"
    for prompt in first, [*first[:295], 1, 2], [*first[:260], 3]:
        done = engine.generate(prompt, PARAMS)
        assert done.stats.drafted_tokens > 0
        assert visible(done) == visible(Engine(target, "none", threads=1).generate(prompt, PARAMS))
