"""A reply may be held to a choice, a regular expression or a grammar."""

import re

import pytest
from support.drafters import Oracle
from support.engines import engine_of, visible
from support.forms import CHAT, tool

from specrace import SamplingParams, SpecraceError

FORMS = [  # Each has a pattern for the texts that it allows.
    ("choice", ["yes", "no", 'a" | /.*/\x7f', "<eos>", "🦊"], r'yes|no|a" \| /\.\*/\x7f|<eos>|🦊'),
    ("regex", r"^\d{1,3}/ \| /<eos>$", r"[0-9]{1,3}/ \| /<eos>"),
    ("grammar", 'root ::= "(" root ")" | thought\nthought ::= "\\u00e9ab" [\\u0030-\\u0039]', r"\(*éab[0-9]\)*"),
    ("grammar", 'start: TEXT ("," TEXT)?\nTEXT: /[A-C]{2}/', r"[A-C]{2}(,[A-C]{2})?"),
]


def reply(model, kind, value, draft=None, prompt=CHAT, **fields):
    params = SamplingParams(**{"seed": 0, "max_tokens": 200} | fields, response_format={"type": kind, kind: value})
    return engine_of(model, draft, tree="chain:5").generate(prompt, params)


@pytest.mark.parametrize(("kind", "value", "pattern"), FORMS)
def test_the_content_fits_and_is_the_same_with_any_drafter(model_of, kind, value, pattern):
    model, texts = model_of("smol"), set()
    for seed in range(8):
        fields = {"seed": seed, "temperature": 3, "prompt": CHAT if seed % 2 else "Hi"}
        done = reply(model, kind, value, **fields)
        assert re.fullmatch(pattern, done.content) and done.finish_reason == "stop"
        for draft in model_of("smol", blur=1), Oracle([*done.token_ids, 5, 6], ()):
            assert visible(reply(model, kind, value, draft, **fields)) == visible(done)
        texts.add(done.content)
    assert len(texts) > 2


@pytest.mark.parametrize(("kind", "value", "pattern"), FORMS[:3])
@pytest.mark.parametrize(
    ("family", "opening"), [("qwen", "<think>"), ("special", "<think>"), ("harmony", "<|channel|>analysis<|message|>")]
)
def test_it_follows_a_thought_that_a_budget_closes(model_of, family, opening, kind, value, pattern):
    done = reply(model_of(family, says=opening + "ZZZZZ"), kind, value, thinking_budget=3)
    assert done.reasoning == "ZZZ" and re.fullmatch(pattern, done.content)


@pytest.mark.parametrize("wanted", ["no", "not", "not sure", '{"name": "f"}'])
@pytest.mark.parametrize("fields", [{}, {"ignore_eos": True, "skip_special_tokens": False}, {"tools": [tool("f")]}])
def test_a_choice_may_start_another(model_of, wanted, fields):
    done = reply(
        model_of("qwen", says=wanted), "choice", ["not sure", "no", "not", '{"name": "f"}'], stop="o", **fields
    )
    assert (done.content, done.finish_reason) == (wanted, "stop")


def test_a_stop_ends_a_pattern(model_of):
    assert reply(model_of(says="AB.CD"), "regex", ".*", stop=".").content == "AB"


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("choice", [], "response_format.choice is"),
        ("choice", ["a", ""], r"response_format.choice\[1\] is"),
        ("choice", ["a" * 100_000], "too large"),
        ("regex", None, "response_format.regex is"),
        ("regex", "a" * 100_001, "too large"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", "a\\", "lone backslash"),
        ("regex", r"[^\s\S]", "no text fits it"),
        ("regex", "(?i)" + r"[\S]" * 20_000, "too complex"),
        ("grammar", 'root ::= "a" other', "'other' not found"),
        ("grammar", "start: thought", 'unknown name: "thought"'),
        ("grammar", 'start: "a" <[0]>', "names a token"),
        ("grammar", 'start: "a" <eos>', "names a token"),
        ("grammar", 'start: "a" b "c"\nb[max_tokens=3]: /.*/', "not supported with max_tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_one_is_refused(model_of, kind, value, message):
    with pytest.raises(SpecraceError, match=message):
        reply(model_of("qwen"), kind, value)
