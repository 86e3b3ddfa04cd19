"""Budgets, preemption and large batches change no text."""

import dataclasses
import logging

import pytest
from support.engines import engine_of, visible
from support.tiny import write_model

from specrace import Drafter, Engine, SamplingParams, SpecraceError, TokenTree
from specrace.backends.resources import Device

TARGET_BYTES_PER_TOKEN = 2 * 2 * 2 * 32 * 2  # layers, keys and values, heads, their padded size, and bytes
FOREVER = SamplingParams(seed=1, ignore_eos=True)


def gigabytes(num_tokens):
    return num_tokens * TARGET_BYTES_PER_TOKEN / 1e9


@pytest.mark.parametrize("num_tokens", [150, 400])
@pytest.mark.parametrize("prompt_length", [5, 40])
def test_the_drafter_does_not_change_where_the_budget_ends_a_text(folders, num_tokens, prompt_length):
    options, prompt = {"cache_gb": gigabytes(num_tokens), "threads": 1}, [1] * prompt_length
    plain = Engine(folders["target"], "none", **options).generate(prompt, FOREVER)
    assert plain.finish_reason == "length" and prompt_length + len(plain.token_ids) < 512
    for draft, tree in [(folders["good"], "chain:4"), (folders["good"], "auto"), ("lookup", "dynamic:8")]:
        assert visible(Engine(folders["target"], draft, tree=tree, **options).generate(prompt, FOREVER)) == visible(
            plain
        )


def test_the_default_budget_bounds_a_single_request(target):
    engine = engine_of(dataclasses.replace(target, device=Device("small", lambda: 2 * 300 * TARGET_BYTES_PER_TOKEN)))
    done = engine.generate([1] * 10, FOREVER)
    assert (10 + len(done.token_ids), done.finish_reason) == (204, "length")
    with pytest.raises(SpecraceError, match="maximum context length is 204 tokens in its share of the free memory"):
        engine.generate([1] * 204)
    with pytest.raises(SpecraceError, match="leaves no memory for its KV cache"):
        engine_of(dataclasses.replace(target, device=Device("full", lambda: 0)))


def test_the_draft_model_gives_way_when_both_caches_no_longer_fit(folders):
    engine = Engine(folders["target"], folders["good"], tree="chain:4", cache_gb=gigabytes(400), threads=1)
    done = engine.generate([1], SamplingParams(seed=1, ignore_eos=True, trace=True))
    drafted = [each.position for each in done.trace if len(each.tokens) > 1]
    assert 0 < max(drafted) < len(done.token_ids) / 2


class Recorder(Drafter):
    def __init__(self):
        self.started = []

    def start(self, request):
        self.started.append(request.id)

    def propose(self, requests, budgets):
        return [TokenTree(request.tokens[-1]) for request in requests]


@pytest.mark.parametrize("rule", ["race", "rejection", "block", "spectr"])
def test_preemption_keeps_a_text_that_follows_a_prediction(folders, rule):
    def engine(draft="lookup", **options):
        return Engine(folders["target"], draft, rule=rule, tree="chain:4", threads=1, **options)

    prompts, fields = ["ab", "cd", "ef"], {"temperature": 0.3, "seed": 1, "max_tokens": 150, "ignore_eos": True}
    likely = engine("none").generate_many(prompts, SamplingParams(**fields | {"temperature": 0}))
    each_params = [SamplingParams(prediction=done.text, **fields) for done in likely]
    roomy, tight = (engine(cache_gb=gigabytes(n)).generate_many(prompts, each_params) for n in (4000, 490))
    assert list(map(visible, tight)) == list(map(visible, roomy))

    recorder = Recorder()
    engine(recorder, cache_gb=gigabytes(490)).generate_many(prompts, each_params)
    assert len(recorder.started) > 3  # A request was preempted, and it kept its id.
    assert len(set(recorder.started)) == 3


@pytest.mark.parametrize(("tree", "num_prompts"), [("batch:255", 17), ("fanout:15x15", 40)])
def test_a_step_may_have_more_rows_than_one_call_of_the_kernels(tmp_path, tree, num_prompts):
    target, draft = (write_model(tmp_path / str(blur), vocab_size=320, blur=blur) for blur in (0, 0.1))
    prompts, params = [[first] for first in range(num_prompts)], SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
    done = Engine(target, draft, tree=tree, max_batch=num_prompts, threads=1).generate_many(prompts, params)
    assert list(map(visible, done)) == list(
        map(visible, Engine(target, "none", threads=1).generate_many(prompts, params))
    )
    assert all(each.stats.drafted_tokens >= 240 for each in done)


def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(folders):
    engine = Engine(folders["target"], "none", threads=1)
    for prompt in ("a" * 100_000 + "\ud800", [{"role": "user", "content": "a" * 100_000 + "\ud800"}]):
        with pytest.raises(SpecraceError, match="more than 512 tokens, but this model's maximum context length is 512"):
            engine.generate(prompt)
    # The tokenizer drops characters that it lacks, so this long text fits.
    assert engine.generate("~" * 100_000 + "a", SamplingParams(max_tokens=1)).stats.prompt_tokens == 1


def test_the_models_own_stop_strings_apply(tmp_path):
    engine = Engine(write_model(tmp_path, generation={"stop_strings": ["aaa"]}), "none", threads=1)
    fields = {"logit_bias": {1: 100}, "max_tokens": 5, "stop": "z"}
    assert engine.generate("b", SamplingParams(**fields)).token_ids == [1] * 3
    assert engine.generate("b", SamplingParams(**fields, ignore_eos=True)).token_ids == [1] * 5


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_max_model_len_bounds_the_prompt_and_its_reply(folders, backend):
    if backend != "native":
        pytest.importorskip("transformers")
    whole = Engine(folders["target"], "none", backend=backend, threads=1).generate([1] * 10, FOREVER)
    engine = Engine(folders["target"], "none", backend=backend, max_model_len=40, threads=1)
    done = engine.generate([1] * 10, FOREVER)
    assert (done.token_ids, done.finish_reason) == (whole.token_ids[:30], "length")
    with pytest.raises(SpecraceError, match="maximum context length is 40"):
        engine.generate([1] * 40)


def test_max_model_len_cannot_extend_the_context(folders, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("specrace"), "handlers", [caplog.handler])
    assert len(Engine(folders["target"], "none", max_model_len=600, threads=1).generate([1], FOREVER).token_ids) == 511
    assert "has a context of only 512 tokens" in caplog.text
    for bad in 1, -5, 2.5, "40":
        with pytest.raises(SpecraceError, match="max_model_len"):
            Engine(folders["target"], "none", max_model_len=bad)
