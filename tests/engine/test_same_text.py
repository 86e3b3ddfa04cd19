"""The promise: under races, nothing about drafting or batching changes a token."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clock import where_drafting_pays
from support.drafters import Oracle, Rubbish
from support.engines import engine_of, load, visible
from support.tiny import write_model

from specrace import Engine, SamplingParams

TREES = ["auto", "chain:0", "chain:1", "chain:5", "batch:1", "batch:6", "dynamic:1", "dynamic:7", "dynamic:40"]
PROMPTS = ["a", "hello there", "the quick brown fox jumps over the lazy dog. " * 7, [5, 6, 7]]
LONG = SamplingParams(seed=3, max_tokens=48, ignore_eos=True)


def long(**changes):
    return dataclasses.replace(LONG, **changes)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("draft", ["good", "bad", "rubbish"])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_any_drafter_and_tree_give_plain_tokens(folders, target, temperature, draft, tree, threads):
    params = long(temperature=temperature)
    plain = [engine_of(target).generate(prompt, params).token_ids for prompt in PROMPTS]
    engine = Engine(folders["target"], folders.get(draft) or Rubbish(), tree=tree, threads=threads)
    with where_drafting_pays(engine):
        together = engine.generate_many(PROMPTS, params)
        engine.clear_cache()  # or lookup would remember the replies, and never guess wrong
        alone = [engine.generate(prompt, params) for prompt in PROMPTS]
    for results in (alone, together):
        assert [each.token_ids for each in results] == plain
        assert any(each.stats.accepted_tokens < each.stats.drafted_tokens for each in results) == (tree != "chain:0")
        if draft == "good" and tree != "chain:0":
            assert all(0 < each.stats.accepted_tokens < each.stats.drafted_tokens for each in results)


@pytest.mark.parametrize(("dtype", "weights"), [("F32", "stored"), ("F16", "stored"), ("BF16", "q8"), ("BF16", "q4")])
def test_the_promise_holds_for_each_weight_format(tmp_path, good, dtype, weights):
    model = load(write_model(tmp_path, dtype=dtype), weights)
    for params in (long(temperature=0, logprobs=2), long(temperature=1, logprobs=2)):
        drafted = engine_of(model, good, tree="dynamic:9").generate("hello", params)
        assert visible(drafted) == visible(engine_of(model).generate("hello", params))
        assert drafted.stats.accepted_tokens > 0


@pytest.mark.parametrize("wrong_at", range(1, 8))
def test_a_wrong_guess_at_any_depth_is_corrected(target, wrong_at):
    plain = engine_of(target).generate("hello", LONG).token_ids
    chunks = list(engine_of(target, Oracle(plain, [wrong_at]), tree="chain:7").stream("hello", LONG))
    assert [chunk.token_id for chunk in chunks] == plain
    assert [chunk.drafted for chunk in chunks[: wrong_at + 1]] == [False] + [True] * (wrong_at - 1) + [False]


@pytest.mark.parametrize("num_prompt_tokens", [5, 8, 20])
def test_rollback_holds_past_a_sliding_window(tmp_path, num_prompt_tokens):
    options = {"model_type": "mistral", "sliding_window": 8}
    model, draft = load(write_model(tmp_path / "a", **options)), load(write_model(tmp_path / "b", blur=0.05, **options))
    prompt, params = list(range(1, num_prompt_tokens + 1)), long(max_tokens=64)
    plain = engine_of(model).generate(prompt, params).token_ids
    for tree in [f"chain:{length}" for length in range(1, 13)] + ["dynamic:12"]:
        done = engine_of(model, draft, tree=tree).generate(prompt, params)
        assert done.token_ids == plain and 0 < done.stats.accepted_tokens < done.stats.drafted_tokens


def test_sampled_texts_vary_by_seed_and_equal_plain_seed_by_seed(target):
    texts = set()
    for seed in range(50):
        params = long(temperature=1, seed=seed, max_tokens=16)
        plain = engine_of(target).generate("hello", params)
        drafted = engine_of(target, Oracle(plain.token_ids), tree="chain:4").generate("hello", params)
        assert (drafted.text, drafted.stats.accepted_tokens) == (plain.text, 12)
        texts.add(plain.text)
    assert len(texts) == 50


def test_a_seed_gives_one_text_across_drafters_and_processes(folders, target, good):
    seeds = [0, 42, 2**63 - 1]
    program = (
        "import sys; from specrace import *; engine = Engine(*sys.argv[1:], tree='dynamic:5');"
        f"print([engine.generate('hello', SamplingParams(seed=seed, max_tokens=20)).token_ids for seed in {seeds}])"
    )
    command = [sys.executable, "-c", program, folders["target"], folders["bad"]]
    elsewhere = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for engine in (engine_of(target), engine_of(target, good, tree="chain:3")):
        here = [engine.generate("hello", SamplingParams(seed=seed, max_tokens=20)).token_ids for seed in seeds]
        assert f"{here}\n" == elsewhere


@pytest.mark.parametrize(("rule", "tree"), [("race", "dynamic:6"), ("rejection", "auto")])
def test_neighbours_and_earlier_requests_do_not_change_a_text(target, good, rule, tree):
    alone = engine_of(target, good, rule, tree).generate("hello", LONG)
    engine = engine_of(target, good, rule, tree)
    neighbours = [long(temperature=0), long(top_k=2), LONG, long(seed=4)] * 6  # more than run at once
    together = engine.generate_many(["hello", "hi", "hello", "hello you"] * 6, neighbours)
    repeats = [*together[2::4], engine.generate("hello", LONG)]
    assert [each.token_ids for each in repeats] == [alone.token_ids] * 7
    assert all(each.stats.accepted_tokens for each in repeats)


def test_ragged_requests_end_where_they_would_alone(target, good):
    params = SamplingParams(seed=1, max_tokens=200)
    alone = [engine_of(target).generate(prompt, params) for prompt in PROMPTS]
    together = engine_of(target, good, tree="dynamic:5").generate_many(PROMPTS, params)
    assert list(map(visible, together)) == list(map(visible, alone))
    assert len({len(each.token_ids) for each in alone}) > 2
    assert any(each.finish_reason == "stop" for each in alone) and any(each.stats.accepted_tokens for each in together)


def test_interleaved_streams_and_threads_share_an_engine(target, good):
    engine = engine_of(target, good, tree="dynamic:6")
    plain = [engine_of(target).generate(prompt, LONG).token_ids for prompt in PROMPTS]
    by_position = zip(*(engine.stream(prompt, LONG) for prompt in PROMPTS), strict=True)
    assert [[chunk.token_id for chunk in chunks] for chunks in zip(*by_position, strict=True)] == plain
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: engine.generate(prompt, LONG).token_ids, PROMPTS * 4)) == plain * 4


def test_a_follow_up_reads_only_what_is_new_and_says_the_same(target, good):
    engine = engine_of(target, good, tree="chain:3")
    prompt = list(range(1, 60))
    history = prompt + engine.generate(prompt, LONG).token_ids
    for follow_up, num_cached in [([*history, 7, 8], len(history) - 1), ([*history[:70], 9], 64), ([63, 1], 0)]:
        warm = engine.generate(follow_up, LONG)
        assert warm.stats.cached_tokens == num_cached
        assert warm.token_ids == engine_of(target).generate(follow_up, LONG).token_ids
    engine.clear_cache()
    assert engine.generate([63, 1], LONG).stats.cached_tokens == 0


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_higher_limit_only_continues_a_text(target, good, rule):
    with where_drafting_pays(engine_of(target, good, rule)) as engine:
        for seed in range(20):
            short, longer = (engine.generate("hello", long(seed=seed, max_tokens=limit)) for limit in (10, 20))
            assert short.token_ids == longer.token_ids[:10]
            assert short.stats.accepted_tokens and longer.stats.accepted_tokens
