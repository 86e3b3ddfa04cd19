"""At its budget a thought is closed and the answer follows, whatever is drafted."""

import json
import math
import sys
from itertools import chain

import jsonschema
import pytest
from support.drafters import Oracle, Rubbish
from support.engines import engine_of, visible
from support.forms import ARGUMENTS, CHAT, SCHEMA, TOOLS, json_format, tool

from specrace import SamplingParams, SpecraceError, ToolCall

ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
QWEN = "\n</think>\n\n"
GRANITE = "Write 'Here is my thought process:' first.{{ messages[0].content }}"
ESCAPED = r"{{ messages[0].content }}{{ '<think>\n\n</think>\n' if enable_thinking is false }}"
STYLES = [  # A family, its template's arguments, and how its model opens and closes a thought.
    ("qwen", {}, "<think>\n", QWEN),
    ("qwen", {"begun": True}, "", QWEN),
    ("spelt", {}, "\n<think>", QWEN),
    ("special", {}, "<think>", QWEN),
    ("mistral", {}, "[THINK]", "[/THINK]"),
    ("gemma", {}, "<|channel>thought\n", "\n<channel|>"),
    ("harmony", {}, ANALYSIS, NEXT + FINAL),
    (GRANITE, {}, "Here is my thought process:", "\n\nHere is my response:"),
    (ESCAPED, {}, "<think>", "\n</think>\n"),
]
THOUGHT = "ABCDEFG"  # Each letter is a token.


@pytest.fixture
def scripted(model_of):
    """Return a model that wants to write these texts, and their ids. It wants to think on in a text given as a list."""

    def make(family, *texts):
        encode = model_of(family).tokenizer.encode_fragment
        pieces = [encode(text if isinstance(text, str) else text[0]) for text in texts]
        wanted = [
            ids if isinstance(text, str) else encode("Z") * len(ids) for text, ids in zip(texts, pieces, strict=True)
        ]
        return model_of(family, says=list(chain(*wanted))), [*chain(*pieces), 0]

    return make


def reply(model, budget, variables=None, chat=CHAT, draft=None, rule="race", **fields):
    params = SamplingParams(**{"seed": 0, "max_tokens": 150, "thinking_budget": budget} | fields)
    return engine_of(model, draft, rule, "chain:5").generate(chat, params, chat_template_kwargs=variables)


@pytest.mark.parametrize(("family", "variables", "opening", "closing"), STYLES)
def test_the_thought_is_closed_at_every_budget_with_any_drafter(scripted, family, variables, opening, closing):
    for budget in range(len(THOUGHT) + 1):
        start = opening if budget else opening.rstrip()
        model, expected = scripted(family, start, THOUGHT[:budget], [closing], "Oslo")
        done = reply(model, budget, variables, logprobs=1)
        assert (done.token_ids, done.reasoning, done.content) == (expected, THOUGHT[:budget], "Oslo")
        thinking_on = scripted(family, start, THOUGHT[:budget], "Z" * 40)[1]
        for draft in Oracle(expected), Oracle(thinking_on), Rubbish(model.backend.vocab_size):
            assert visible(reply(model, budget, variables, draft=draft, logprobs=1)) == visible(done)


@pytest.mark.parametrize(("family", "variables", "opening", "closing"), STYLES)
def test_a_budget_that_is_not_reached_changes_nothing(scripted, family, variables, opening, closing):
    """The budget runs out within the closing tag if that has several tokens."""
    model, expected = scripted(family, opening, THOUGHT, closing.strip(), "Oslo <think> and so on")
    budget = len(THOUGHT) + (20 if family == GRANITE else 1)
    assert reply(model, budget, variables).token_ids == expected


def test_a_reply_without_a_thought_is_unaffected(model_of):
    for family, chat in ("smol", CHAT), ("qwen", CHAT), ("qwen", "Raw text"):
        model = model_of(family, says=None if family == "smol" else "So <think>ABC" if chat is CHAT else "<think>ABC")
        assert visible(reply(model, 0, chat=chat, max_tokens=20)) == visible(
            reply(model, None, chat=chat, max_tokens=20)
        )


@pytest.mark.parametrize("fields", [{}, {"response_format": json_format()}])
@pytest.mark.parametrize("family", ["qwen", "special"])
def test_a_character_is_not_split(scripted, family, fields):
    for budget in 2, 3, 4, 5:
        model, _ = scripted(family, "<think>A\U0001f600", [QWEN], ARGUMENTS)
        done = reply(model, budget, **fields)
        assert (done.reasoning, done.content) == ("A\U0001f600", ARGUMENTS)


def test_stray_bytes_do_not_keep_a_thought_open(model_of):
    model = model_of("qwen")
    first_byte = model.tokenizer.encode_fragment("é")[0]
    assert "</think>" in reply(model, 1, {"begun": True}, logit_bias={first_byte: 100}, max_tokens=12).text


@pytest.mark.parametrize(
    ("family", "opening", "closing", "fields"),
    [
        ("qwen", "<think>", QWEN, {}),
        ("spelt", "<think>", QWEN, {}),
        ("gemma", "<|channel>thought", "\n<channel|>", {}),
        ("harmony", ANALYSIS, NEXT, {"tools": TOOLS}),
    ],
)
def test_the_model_cannot_open_another_thought(scripted, family, opening, closing, fields):
    model, wanted = scripted(family, opening, "AB", [closing], opening, "CDE")
    done = reply(model, 2, **fields)
    assert done.reasoning == "AB"
    assert "".join(map(model.tokenizer.token_text, done.token_ids)).count(opening) == 1
    assert visible(reply(model, 2, draft=Oracle(wanted), **fields)) == visible(done)


@pytest.mark.parametrize(
    ("family", "first", "closing"),
    [
        ("gemma", "<|channel>thought\nAB<channel|>So <|channel>thought\n", "\n<channel|>"),
        ("harmony", f"{ANALYSIS}AB{NEXT}{ANALYSIS}", NEXT + FINAL),
    ],
)
def test_the_thoughts_of_a_reply_share_the_budget(scripted, family, first, closing):
    model, expected = scripted(family, first, "C", [closing], "Oslo")
    assert reply(model, 3).token_ids == expected


@pytest.mark.parametrize(("family", "variables", "opening", "closing"), STYLES)
def test_a_format_follows_the_closed_thought(scripted, family, variables, opening, closing):
    model, _ = scripted(family, opening, "ABC", [closing], '{"city": "<think>", "wind": 3}')
    done = reply(model, 3, variables, response_format=json_format())
    assert done.reasoning == "ABC"
    jsonschema.validate(json.loads(done.content), SCHEMA)
    drafted = reply(model, 3, variables, draft=Rubbish(model.backend.vocab_size), response_format=json_format())
    assert visible(drafted) == visible(done)


@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"tools": [tool("weather", parameters=SCHEMA, strict=True)]}]
)
@pytest.mark.parametrize(
    ("family", "opening", "closing", "call"),
    [
        ("mistral", "[THINK]", "[/THINK]", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
        ("harmony", ANALYSIS, NEXT, f"<|channel|>commentary to=functions.weather<|message|>{ARGUMENTS}<|call|>"),
    ],
)
def test_a_call_follows_the_closed_thought(scripted, family, opening, closing, call, fields):
    done = reply(scripted(family, opening, "ABC", [closing], call)[0], 3, **{"tools": TOOLS} | fields)
    assert (done.reasoning, done.tool_calls) == ("ABC", [ToolCall("weather", ARGUMENTS)])


def test_a_call_in_harmonys_analysis_channel_is_no_thought(scripted):
    model, _ = scripted("harmony", f" to=functions.weather{ANALYSIS}{ARGUMENTS}<|call|>")
    assert reply(model, 0, tools=TOOLS).tool_calls == [ToolCall("weather", ARGUMENTS)]


def test_a_prefilled_thought_gets_the_whole_budget(scripted):
    chat, variables = [*CHAT, {"role": "assistant", "content": "<think>Well"}], {"continue_final_message": True}
    model, expected = scripted("qwen", "AB", [QWEN], "Oslo")
    assert reply(model, 2, variables, chat).token_ids == expected


def test_stops_and_limits_apply_around_the_closing_tokens(scripted):
    model, expected = scripted("qwen", "<think>", "AB", [QWEN], "Oslo\nBergen")
    (line_break,), (tag,) = map(model.tokenizer.encode_fragment, ["\n", "</think>"])
    assert reply(model, 2, stop="\n").content == "Oslo"
    assert reply(model, 2, stop_token_ids=[line_break], min_tokens=6).content == "Oslo"
    assert reply(model, 2, stop="</think>").token_ids == expected[:5]
    cut = reply(model, 2, max_tokens=4)
    assert (cut.token_ids, cut.finish_reason) == (expected[:4], "length")
    assert reply(model, 2, logit_bias={tag: -100}).token_ids == expected
    assert reply(model, 2, logit_bias={line_break: -math.inf}).text.startswith("<think>AB</think>")
    with pytest.raises(SpecraceError, match=r"logit_bias bans .* the end of a thought"):
        reply(model, 2, logit_bias={tag: -math.inf})


@pytest.mark.parametrize("rule", ["race", "rejection", "block", "spectr"])
def test_every_rule_keeps_the_budget_with_a_draft_model(model_of, rule):
    model, draft = model_of("qwen"), model_of("qwen", blur=0.3)
    letters = dict.fromkeys(model.tokenizer.encode_fragment(THOUGHT), 30)
    for seed in range(6):
        fields = {"seed": seed, "logit_bias": letters, "max_tokens": 12}
        done = reply(model, seed, {"begun": True}, draft=draft, rule=rule, **fields)
        assert done.text.index(QWEN) == len(done.reasoning) == seed
        assert rule != "race" or visible(done) == visible(reply(model, seed, {"begun": True}, **fields))


def test_lookup_guesses_the_closing_tokens_and_no_extra_is_needed(scripted, monkeypatch):
    for name in "llguidance", "jsonschema", "specrace.structured.compiler":
        monkeypatch.setitem(sys.modules, name, None)
    model, expected = scripted("harmony", ANALYSIS, "AB", [NEXT + FINAL], "Oslo")
    chunks = list(engine_of(model, tree="chain:5", lookup=True).stream(CHAT, SamplingParams(thinking_budget=2)))
    assert [chunk.token_id for chunk in chunks] == expected
    assert "grammar" in {chunk.source for chunk in chunks}
