"""Chats: the same ids as transformers, and a clear error for whatever can't be rendered."""

import copy
from datetime import datetime

import pytest

from specrace.errors import SpecraceError
from specrace.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich <3", "at": 12}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b>Été</b> & 'more'"}}]
CHATS = [
    HELLO,
    [{"role": "user", "content": ""}],
    [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": "Count:\n  1, 2 🙂 <|im_end </s", "name": None},
        {"role": "assistant", "content": " 3 ", "tool_calls": None},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "reasoning": "I need a tool.", "tool_calls": [CALL]},
        {"role": "tool", "content": "rain"},
    ],
]


@pytest.fixture
def with_template(edited):
    return lambda template: Tokenizer(edited("qwen3", chat_template=template), "tiny")


def test_ids_equal_transformers(family, load, load_oracle):
    tokenizer, oracle = load(family), load_oracle(family)
    assert tokenizer.has_chat_template == (oracle.chat_template is not None)
    for messages in CHATS if tokenizer.has_chat_template else []:
        for kwargs in [{}, {"enable_thinking": False}, {"tools": TOOLS}, {"add_generation_prompt": False}]:
            expected = oracle.apply_chat_template(messages, **{"add_generation_prompt": True, **kwargs})
            assert tokenizer.encode_chat(messages, kwargs) == expected["input_ids"]


def test_openai_forms_equal_the_plain_ones_and_are_not_modified(load):
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich <3","at":12}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    before = copy.deepcopy(messages)
    plain = [*HELLO, {"role": "assistant", "tool_calls": [CALL]}]
    assert load("qwen3").encode_chat(messages) == load("qwen3").encode_chat(plain)
    assert messages == before


def test_template_files_come_before_the_config(edited):
    files = {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}
    tokenizer = Tokenizer(edited("qwen3", files), "tiny")
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode("plain")
    assert tokenizer.encode_chat(HELLO, {"tools": TOOLS}) == tokenizer.encode("tools")


def test_a_processors_template_serves_if_the_tokenizer_has_none(edited):
    folder = edited("qwen3", {"chat_template.json": '{"chat_template": "theirs"}'})
    assert Tokenizer(folder, "tiny").chat_template.render(HELLO, {}) != "theirs"
    (folder / "tokenizer_config.json").write_text("{}")
    assert Tokenizer(folder, "tiny").chat_template.render(HELLO, {}) == "theirs"


def test_the_config_may_name_several_templates(with_template):
    tokenizer = with_template([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}])
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode("plain")
    assert tokenizer.encode_chat(HELLO, {"tools": TOOLS}) == tokenizer.encode("tools")


def test_the_clock_can_be_fixed(with_template):
    tokenizer = with_template("{{ strftime_now('%Y-%m-%d') }}")
    tokenizer.use_clock(lambda: datetime(2001, 2, 3))
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode("2001-02-03")


@pytest.mark.parametrize(
    ("template", "is_used"),
    [
        ("{% if think is defined %}yes{% endif %}", True),
        ("{% set think = think | default(true) %}{{ think }}", True),
        ("{% generation %}{{ think }}{% endgeneration %}", True),
        ("{# think #}think {{ 'think' }} {{ messages[0].think }}", False),
        ("{% set think = true %}{{ think }}", False),
        (None, False),
    ],
)
def test_template_uses_only_what_it_reads(template, is_used, with_template):
    assert with_template(template).template_uses("think") == is_used


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "tiny has no chat template; pass a string, or --raw"),
        ("{{ raise_exception('Roles must\nalternate') }}", r"refuses this chat \(Roles must alternate\)"),
        ("\n{% if %}", "syntax error in line 2.*--raw"),
        ("{{ messages.append(1) }}", "sandbox"),
        ("{{ messages.__class__.__name__ }}", "sandbox"),
        ("{{ namespace(_hidden=1) }}", "sandbox"),
        ("{% set state = namespace() %}{% set state._hidden = 1 %}", "sandbox"),
        ("{{ dict.clear(messages[0]) }}", "failed"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
    ],
)
def test_a_failing_template_is_explained_and_leaves_raw_text_working(template, message, with_template, load):
    tokenizer = with_template(template)
    with pytest.raises(SpecraceError, match=message):
        tokenizer.encode_chat(HELLO)
    assert tokenizer.encode("Hello") == load("qwen3").encode("Hello")


@pytest.mark.parametrize(
    ("messages", "kwargs", "message"),
    [
        ([], None, "one or more messages"),
        (HELLO[0], None, "one or more messages"),
        ([*HELLO, "Hello"], None, r"messages\[1\] has no role"),
        ([{"role": 1, "content": "Hello"}], None, "has no role"),
        ([{"role": "user", "content": None}], None, "has no content"),
        ([{"role": "user", "content": 5}], None, "is not text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "is not text"),
        ([{"role": "user", "content": b"Hello"}], None, "not JSON data.*bytes"),
        ([{"role": "assistant", "tool_calls": "weather"}], None, "tool_calls"),
        (HELLO, {"messages": []}, "would replace the chat"),
        (HELLO, {"tools": [print]}, "not JSON data"),
        (HELLO, ["enable_thinking"], "pass a dict"),
    ],
)
def test_bad_input_is_refused(messages, kwargs, message, load):
    with pytest.raises(SpecraceError, match=message):
        load("qwen3").encode_chat(messages, kwargs)
