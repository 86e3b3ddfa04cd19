"""Bad input names its cause in one line, and nothing leaves the engine unusable."""

import gc
import math

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of
from support.tables import TableBackend, random_table

from specrace import Drafter, Engine, SamplingParams, SpecraceError
from specrace.engine.api import core_of

PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
NUMBERS = ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"]


@pytest.mark.parametrize(
    ("field", "value"),
    [(field, value) for field in NUMBERS for value in (math.nan, math.inf, "0.5", True, 10**400)]
    + [(field, value) for field in ("top_k", "max_tokens", "logprobs") for value in (-1, 1.5, math.nan, "3")]
    + [("temperature", -0.1), ("top_p", 0), ("top_p", 1.1), ("min_p", 1.1), ("repetition_penalty", 0)]
    + [("max_tokens", 0), ("seed", 2**64), ("seed", 0.5), ("ignore_eos", "no"), ("stop", [""]), ("stop", [1])]
    + [("stop", 5), ("stop_token_ids", 5), ("stop_token_ids", [-1]), ("logit_bias", [1]), ("logit_bias", {"1": 1})]
    + [("logit_bias", {1: math.nan}), ("logit_bias", {1: math.inf})],
    ids=lambda value: str(value)[:20],
)
def test_parameters_out_of_range(field, value):
    with pytest.raises(SpecraceError, match=rf"{field}.* it must be"):
        SamplingParams(**{field: value})


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("~~~", {}, "empty once tokenised"),
        ("a" * 512, {}, "512 tokens, but this model.s maximum context length is 512"),
        ([1, 64], {}, "token id in the prompt is 64.*0 to 63"),
        ([-1], {}, "token id in the prompt is -1"),
        ([1, 2.0], {}, "token id in the prompt is 2.0"),
        (["hello"], {}, "token id in the prompt is 'hello'"),
        (None, {}, "must be a string"),
        (b"hello", {}, "must be a string"),
        ([{"content": "hi"}], {}, "role"),
        ("a", {"logit_bias": {64: 1}}, "logit_bias is 64"),
        ("a", {"logit_bias": dict.fromkeys(range(64), -math.inf)}, "bans every token"),
        ("a", {"stop_token_ids": [64]}, "stop_token_ids is 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_are_refused_before_any_work(target, prompt, options, cause):
    engine = engine_of(target)
    with pytest.raises(SpecraceError, match=cause):
        engine.stream(prompt, SamplingParams(**options))
    with pytest.raises(SpecraceError, match=rf"prompts\[1\]: .*{cause}"):
        engine.generate_many(["fine", prompt], [PARAMS, SamplingParams(**options)])


def test_arguments_of_the_wrong_kind(target):
    engine = engine_of(target)
    for call, cause in [
        (lambda: engine.generate("a", {"seed": 1}), "must be a SamplingParams"),
        (lambda: engine.generate("a", chat_template_kwargs={"x": 1}), "template arguments do nothing"),
        (lambda: engine.generate_many("abc"), "must be a list of prompts"),
        (lambda: engine.generate_many(["a", "b"], [PARAMS]), "2 prompts and 1 params"),
    ]:
        with pytest.raises(SpecraceError, match=cause):
            call()
    assert engine.generate_many([]) == []
    assert engine.generate(np.array([1, 2]), PARAMS).token_ids == engine.generate("ab", PARAMS).token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rule": "beam"}, "rule is 'beam'.*race"),
        ({"tree": "chain"}, "tree is 'chain'.*chain:K"),
        ({"tree": "chain:-1"}, "chain:K"),
        ({"tree": "batch:256"}, "0 to 255"),
        ({"tree": 4}, "chain:K"),
        ({"tree": "dynamic:8", "rule": "rejection"}, "would bias"),
        ({"weights": "q2"}, "weights is 'q2'.*q4"),
        ({"draft_weights": None}, "draft_weights is None"),
        ({"backend": "tpu"}, "backend is 'tpu'"),
        ({"threads": 0}, "threads is 0"),
        ({"draft": 3}, "draft is 3"),
    ],
)
def test_bad_engine_options_are_refused_before_the_model_is_looked_for(options, cause):
    with pytest.raises(SpecraceError, match=cause):
        Engine("./no-such-model", **options)


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, {"presence_penalty": 1}, {"logprobs": 1}])
def test_non_finite_logits_fail_only_the_request_that_reaches_them(table_model, rule, value, options):
    model = table_model(lambda text: [0, 9, 0, value if text[-1] == 3 else -99])
    engine = engine_of(model, Oracle([3] * 9), rule, "chain:3")
    with pytest.raises(SpecraceError, match="non-finite logits"):
        engine.generate([1, 3], SamplingParams(**options))
    assert engine.generate([1], SamplingParams(max_tokens=5, seed=0, **options)).token_ids == [1] * 5


class Bookkeeper(Oracle):
    def __init__(self):
        super().__init__([1, 2, 3] * 20)
        self.open = set()

    def start(self, request):
        self.open.add(request.id)

    def finish(self, request):
        self.open.remove(request.id)


def test_an_abandoned_stream_frees_its_request(target):
    drafter = Bookkeeper()
    engine, expected = engine_of(target, drafter, tree="chain:3"), engine_of(target).generate("hello", PARAMS)
    for num_read in range(4):
        stream = engine.stream("hello", PARAMS)
        assert [next(stream).token_id for _ in range(num_read)] == expected.token_ids[:num_read]
        assert len(drafter.open) == min(num_read, 1)
        del stream
        gc.collect()
        assert not drafter.open
        assert engine.generate("hello", PARAMS).token_ids == expected.token_ids


@pytest.mark.parametrize("who", ["target", "draft"])
@pytest.mark.parametrize("num_rows_before", range(0, 40, 3))
def test_an_interrupt_in_any_model_call_leaves_the_engine_sound(table_model, who, num_rows_before):
    tables, countdown = {"target": random_table(8, 1), "draft": random_table(8, 2)}, [-1]

    def interrupted(text, table=tables[who]):
        countdown[0] -= 1
        if countdown[0] == -1:
            raise KeyboardInterrupt
        return table(text)

    expected = engine_of(table_model(tables["target"])).generate([1, 2, 3], PARAMS).token_ids
    tables[who] = interrupted
    engine = engine_of(table_model(tables["target"]), TableBackend(tables["draft"]), tree="chain:3")
    countdown[0] = num_rows_before
    with pytest.raises(KeyboardInterrupt):
        engine.generate_many([[1, 2, 3], [4]], PARAMS)
    assert engine.generate([1, 2, 3], PARAMS).token_ids == expected


@pytest.mark.parametrize("proposal", [None, [], [[1, 2]]])
def test_a_drafter_that_breaks_its_contract_is_named(target, proposal):
    class Broken(Drafter):
        def propose(self, requests, budgets):
            return proposal

    with pytest.raises(SpecraceError, match="one TokenTree per request"):
        engine_of(target, Broken(), tree="chain:2").generate("hello", PARAMS)


def test_a_drafter_that_fails_to_finish_one_request_still_gets_the_others(target):
    class Clumsy(Bookkeeper):
        def finish(self, request):
            super().finish(request)
            raise RuntimeError("dropped it")

    drafter = Clumsy()
    with pytest.raises(RuntimeError, match="dropped it"):
        engine_of(target, drafter, tree="chain:2").generate_many(["a", "b", "c", "d"], PARAMS)
    assert not drafter.open


def test_engines_that_share_a_drafter_give_it_distinct_request_ids(target):
    drafter = Bookkeeper()
    streams = [engine_of(target, drafter).stream("a", PARAMS) for _ in range(2)]
    for stream in streams:
        next(stream)
    assert len(drafter.open) == 2


def test_a_finished_request_keeps_no_noise(target, good):
    engine = engine_of(target, good, tree="chain:8")
    request = core_of(engine).make_request("hello", PARAMS)
    held = [len(request.sampling_state().noise._gumbels) for _ in core_of(engine).stream([request])]
    assert 0 < max(held) <= 8 and held[-1] == 0
