"""A stop inside a run of accepted guesses ends the request exactly where plain decoding would."""

import dataclasses
import json
import random

import pytest
from support.drafters import Oracle
from support.engines import engine_of, load, visible
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine, SamplingParams, SpecraceError

SCRIPT = list(range(2, 22))  # "bcdefg..."


@pytest.fixture
def counter(table_model):
    """Continues the alphabet."""
    return table_model(lambda text: [100.0 * (token == text[-1] + 1) for token in range(64)])


def drafting(model):
    return engine_of(model, Oracle(SCRIPT), tree="chain:8")


@pytest.mark.parametrize("index", range(12))
def test_eos_anywhere_in_a_block(counter, index):
    model = dataclasses.replace(counter, eos_token_ids=frozenset({SCRIPT[index], SCRIPT[index + 2], 60}))
    done = drafting(model).generate("a", SamplingParams(logprobs=1))
    assert (done.token_ids, done.text, done.finish_reason) == (SCRIPT[: index + 1], LETTERS[1 : index + 1], "stop")
    assert len(done.logprobs) == done.stats.new_tokens == index + 1
    assert done.stats.target_calls == (index + 8) // 9
    assert drafting(model).generate("a", SamplingParams(max_tokens=20, ignore_eos=True)).token_ids == SCRIPT


@pytest.mark.parametrize("max_tokens", range(1, 11))
@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
def test_a_stop_and_the_limit_in_one_block(counter, kind, max_tokens):
    for index in range(10):
        stop = {"stop": LETTERS[index + 1], "stop_token_ids": [SCRIPT[index]]}[kind]
        params = SamplingParams(max_tokens=max_tokens, logprobs=0, seed=0, **{kind: stop})
        done = drafting(counter).generate("a", params)
        assert visible(done) == visible(engine_of(counter).generate("a", params))
        assert done.token_ids == SCRIPT[: min(index + 1, max_tokens)]
        assert done.text == LETTERS[1 : 1 + min(index, max_tokens)]
        assert done.finish_reason == ("stop" if index < max_tokens else "length")


def test_a_half_finished_stop_string_is_given_back_at_the_end(counter):
    chunks = list(drafting(counter).stream("a", SamplingParams(stop=["deX", "fgh"], max_tokens=6)))
    assert [chunk.text for chunk in chunks] == ["b", "c", "", "", "de", "fg"]
    assert [chunk.completion is not None for chunk in chunks] == [False] * 5 + [True]


@pytest.mark.parametrize("seed", range(40))
def test_random_stops_cut_the_unstopped_text(target, good, seed):
    rng = random.Random(seed)
    free = SamplingParams(seed=seed, max_tokens=rng.randint(1, 60), logit_bias={0: -100}, logprobs=1)
    text = engine_of(target).generate("hello", free).text
    starts = [rng.randrange(60) for _ in range(3)]
    stops = [text[start : start + rng.randint(1, 5)] + rng.choice(["", "", "~"]) or "~" for start in starts]
    params = dataclasses.replace(free, stop=stops)

    engine = engine_of(target, good, tree=rng.choice(["chain:6", "batch:3", "dynamic:12"]))
    chunks = list(engine.stream("hello", params))
    done = chunks[-1].completion
    end, start = min([(text.index(s) + len(s), text.index(s)) for s in stops if s in text], default=(len(text), None))
    assert done.text == "".join(chunk.text for chunk in chunks) == text[:start]
    assert len(done.token_ids) == end
    assert [chunk.token_id for chunk in chunks] == done.token_ids
    assert visible(done) == visible(engine_of(target).generate("hello", params))


@pytest.mark.parametrize("draft_positions", [4, 5, 6, 12, 512])
def test_output_runs_to_the_end_of_the_context_whatever_the_drafts_is(table_model, counter, draft_positions):
    model = table_model(counter.backend.logits_after, max_positions=20)
    draft = table_model(counter.backend.logits_after, max_positions=draft_positions)
    done = engine_of(model, draft, tree="chain:8").generate([1, 2, 3, 4], SamplingParams(max_tokens=10**30))
    assert (done.token_ids, done.finish_reason) == (list(range(5, 21)), "length")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation": {"eos_token_id": [7, 9]}, "eos_token_id": 5}, {7, 9}),
        ({"generation": {}, "eos_token_id": 5}, {5}),
        ({"eos_token_id": None}, {0}),  # the tokenizer's
    ],
)
def test_eos_ids_come_from_the_generation_config_first(tmp_path, files, expected):
    engine = engine_of(load(write_model(tmp_path, **files)))
    results = {token: engine.generate("a", SamplingParams(logit_bias={token: 99}, max_tokens=2)) for token in range(12)}
    assert {token for token, done in results.items() if done.finish_reason == "stop"} == expected


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Return a function that makes a tiny model write the given tokens in turn. Tokens 1 and 2 are special."""
    folder = write_model(tmp_path_factory.mktemp("scripted"))
    write_tokenizer(folder, ["<u>", "<v>", *"<>uvabc\n"])
    decoder = {str(token): {"content": text, "special": True} for token, text in [(1, "<u>"), (2, "<v>")]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "added_tokens_decoder": decoder}))
    engine, ids = Engine(folder, draft="none", threads=1), {"<eos>": 0, "<u>": 1, "<v>": 2}
    ids |= {letter: token for token, letter in enumerate("<>uvabc\n", 3)}

    def write(*tokens, **fields):
        bias = {ids[token]: 900 - 50 * rank for rank, token in enumerate(tokens)}
        params = SamplingParams(temperature=0, logit_bias=bias, presence_penalty=1000, max_tokens=len(tokens), **fields)
        done = engine.generate("a", params)
        return done.text, len(done.token_ids), done.finish_reason

    return write


@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        (["a", "<u>", "b"], "<u>", ("a", 2, "stop")),
        (["a", "<", "u", ">", "b"], "<u>", ("a", 4, "stop")),
        (["a", "\n", "<u>", "b", "c"], "\n<u>b", ("a", 4, "stop")),
        (["a", "\n", "<u>", "c", "b"], "\n<u>b", ("a\ncb", 5, "length")),
        (["a", "<v>", "<u>", "b"], ["<v><u>", "c"], ("a", 3, "stop")),
        (["a", "<v>", "b"], "<u>", ("ab", 3, "length")),
        (["a", "<v>", "b"], ["v", ">"], ("ab", 3, "length")),  # A part of a special token does not name it.
        (["c", "a", "<v>", "b"], "ab", ("c", 4, "stop")),
    ],
)
def test_a_stop_string_may_name_special_tokens(scripted, tokens, stop, expected):
    assert scripted(*tokens, stop=stop) == expected


def test_a_stop_string_ends_a_reply_that_ignores_eos(scripted):
    assert scripted("a", "<eos>", "b", stop="<eos>", ignore_eos=True) == ("a", 2, "stop")


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        (["<eos>", "a", "b", "c"], {}, ("ab", 3, "stop")),
        (["c", "a", "b", "u"], {"stop_token_ids": [9]}, ("ab", 3, "stop")),
        (["<u>", "a", "b", "c"], {"stop": "<u>"}, ("ab", 3, "stop")),
        (["a", "b", "c", "u"], {"stop": ["b", "u"]}, ("abc", 4, "stop")),
    ],
)
def test_nothing_stops_a_reply_before_min_tokens(scripted, tokens, fields, expected):
    assert scripted(*tokens, min_tokens=2, **fields) == expected


@pytest.mark.parametrize("rule", ["race", "rejection"])
@pytest.mark.parametrize("min_tokens", range(1, 9))
def test_min_tokens_holds_at_every_depth_of_a_draft(folders, rule, min_tokens):
    params = SamplingParams(temperature=0, logit_bias={0: 100}, min_tokens=min_tokens)
    done = Engine(folders["target"], folders["good"], rule=rule, tree="chain:4", threads=1).generate("hi", params)
    assert done.token_ids.index(0) == min_tokens
    assert done.token_ids == Engine(folders["target"], "none", threads=1).generate("hi", params).token_ids


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(SpecraceError, match="min_tokens is 5; it must be at most max_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)
