"""Any history that a client may send renders on any template, and none of it is lost."""

import json
import re
import tracemalloc

import pytest
from support import templates
from support.engines import engine_of
from support.forms import tool

from specrace import SamplingParams, SpecraceError

TOOLS = [tool("f", description="shown_tool"), tool("g")]


def say(role, word, **fields):
    return {"role": role, "content": f"shown_{word}", **fields}


def call(number, arguments=None, **fields):
    arguments = json.dumps({"key": f"shown_argument{number}"}) if arguments is None else arguments
    return {"id": f"call_{number}", "type": "function", "function": {"name": "f", "arguments": arguments}, **fields}


def calls(*each, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(each), **fields}


def result(number, **fields):
    return say("tool", f"result{number}", tool_call_id=f"call_{number}") | fields


SYSTEM, ASK, REPLY, NEXT = say("system", "rule"), say("user", "ask"), say("assistant", "reply"), say("user", "next")
HISTORIES = {
    "our own reply": [SYSTEM, ASK, calls(call(1)), result(1), REPLY, NEXT],
    "text and reasoning beside a call": [ASK, calls(call(1), content="Wait.", reasoning_content="Hm."), result(1)],
    "two calls": [ASK, calls(call(1), call(2)), result(2), result(1)],
    "one of two calls answered": [ASK, calls(call(1), call(2)), result(1), NEXT],
    "a user turn after a result": [ASK, calls(call(1)), result(1), NEXT],
    "an empty call list": [ASK, REPLY | {"tool_calls": []}, NEXT],
    "a call that is not in a list": [ASK, calls() | {"tool_calls": call(1)}, result(1)],
    "no ids": [ASK, calls(call(1, id=None)), result(1, tool_call_id=None)],
    "empty arguments": [ASK, calls(call(1, ""), call(2, "null")), result(1), result(2)],
    "invalid arguments": [
        ASK,
        calls(call(1, '{"key": shown_invalid'), call(2, '["shown_item"]')),
        result(1),
        result(2),
    ],
    "results that are not text": [
        ASK,
        calls(call(1), call(2)),
        result(1, content=None),
        result(2, content=["shown_x"]),
    ],
    "an empty reply": [ASK, {"role": "assistant", "content": None}, NEXT],
    "a refusal": [ASK, {"role": "assistant", "content": None, "refusal": "shown_refusal"}, NEXT],
    "two user turns": [ASK, NEXT],
    "a greeting": [SYSTEM, REPLY, ASK],
    "a later system message": [SYSTEM, ASK, REPLY, say("developer", "later"), NEXT],
    "only a system message": [SYSTEM],
    "a history that was cut short": [SYSTEM, result(1), ASK],
}


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["tools off", "tools on"])
@pytest.mark.parametrize("demand", templates.DEMANDING)
def test_every_history_renders_whole(prompt_of, demand, tools):
    for name, history in HISTORIES.items():
        prompt = prompt_of(templates.DEMANDING[demand], history, tools=tools)
        lost = [word for word in re.findall(r"shown_\w+", json.dumps([history, tools])) if word not in prompt]
        assert (name, lost) == (name, [])
        assert "{'key'" not in prompt


def tagged(number):
    return f'<tool_call>{{"name": "f", "arguments": {{"key": "shown_argument{number}"}}}}</tool_call>'


def test_a_history_is_not_rewritten_for_a_template_that_takes_it(prompt_of):
    history = [ASK, calls(call(1), call(2)), result(1), result(2), NEXT, SYSTEM]
    assert prompt_of(templates.HERMES, history) == (
        f"[user]shown_ask[assistant]{tagged(1)}{tagged(2)}[tool]shown_result1[tool]shown_result2"
        "[user]shown_next[system]shown_rule[assistant]"
    )


def test_each_call_goes_before_its_own_result(prompt_of):
    prompt = prompt_of(templates.LLAMA, [ASK, calls(call(1), call(2)), result(1), result(2)])
    assert re.findall(r"\[\w+\]|\d", prompt) == [
        *("[user]", "[assistant]", "1", "[tool]", "1", "[assistant]", "2", "[tool]", "2", "[assistant]")
    ]


def test_calls_keep_the_models_own_form_when_roles_are_mended(prompt_of):
    prompt = prompt_of(templates.MISTRAL_IDS, HISTORIES["a user turn after a result"])
    assert re.search(
        r"\[TOOL_CALLS\]f\[CALL_ID\]\w{9}\[ARGS\]\{.*\}\[tool\]shown_result1\[assistant\]OK.\[user", prompt
    )


@pytest.mark.parametrize("arguments", ["", " ", "null", "[]", '"{}"', {}])
def test_no_arguments_are_an_empty_object(prompt_of, arguments):
    assert '"arguments": {}}' in prompt_of(templates.HERMES, [ASK, calls(call(1, arguments)), result(1)])


def test_thinking_parts_become_reasoning(prompt_of):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Yes."}]
    template = "{% for m in messages %}({{ m.reasoning_content }}|{{ m.content }}){% endfor %}"
    assert prompt_of(template, [ASK, {"role": "assistant", "content": parts}]) == "(|shown_ask)(Hm.|Yes.)"


def test_a_template_that_refuses_every_form_gives_its_own_reason(prompt_of):
    template = (
        "{% for m in messages %}{{ raise_exception('no ' + m.role) if m.role == 'robot' }}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(SpecraceError, match=r"refuses this chat \(no robot\)"):
        prompt_of(template, [ASK, say("robot", "beep")])


CONTINUE = {"continue_final_message": True}


@pytest.mark.parametrize("prefill", ["It is", "It is ", ""])
def test_the_last_message_can_be_continued(prompt_of, prefill):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}[end]{% endfor %}[assistant]"
    history = [ASK, {"role": "assistant", "content": prefill}]
    assert prompt_of(template, history, CONTINUE) == f"[user]shown_ask[end][assistant]{prefill}"
    with pytest.raises(SpecraceError, match="needs a last message from the assistant"):
        prompt_of(template, [ASK], CONTINUE)


@pytest.mark.parametrize(
    ("family", "prefill", "says", "expected"),
    [
        ("pieces", "It is", "Oslo", (None, " Oslo")),
        ("qwen", "<think>It is", " cold</think>Yes", (" cold", "Yes")),
        ("qwen", "Write", "<think> so", (None, "<think> so")),
    ],
)
def test_a_continued_reply_joins_its_start(model_of, family, prefill, says, expected):
    history = [ASK, {"role": "assistant", "content": prefill}]
    done = engine_of(model_of(family, says=says)).generate(history, SamplingParams(), chat_template_kwargs=CONTINUE)
    assert (done.reasoning, done.content) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) if b < 0 %}{% endfor %}{% endfor %}", "2 seconds"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}many words{% endfor %}{% endfor %}", "characters"),
        ("{{ 'a' * 10**12 }}", "characters"),
        ("{{ 9 ** (9 ** 99) }}", "bits"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set n = namespace(s=[1]) %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "items"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = [n.s, n.s] | join %}{% endfor %}", "char"),
    ],
)
def test_a_template_that_runs_away_is_stopped(prompt_of, template, cause):
    with pytest.raises(SpecraceError, match=f"chat template .* was stopped because .*{cause}"):
        prompt_of(template, [ASK])


@pytest.mark.parametrize("block", ["{% macro m() %}LOOP{% endmacro %}{{ m() }}", "{% set s %}LOOP{% endset %}"])
def test_a_loop_in_a_block_is_stopped_before_its_text_is_built(prompt_of, block):
    template = block.replace("LOOP", "{% for a in range(2000) %}" + "a" * 50_000 + "{% endfor %}")
    with pytest.raises(SpecraceError, match="characters"):
        prompt_of(template, [ASK])
    tracemalloc.start()
    try:
        with pytest.raises(SpecraceError, match="characters"):
            prompt_of(template, [ASK])
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_blocks_and_loops_work_within_the_limits(prompt_of):
    template = (
        "{% set n = namespace(s='') %}{% set n.s %}ab{% endset %}{% filter upper | trim %} {{ n.s }}{% endfilter %}"
        "{% for x in [[1], [2]] recursive %}{{ loop(x) if x is iterable else x ~ loop.length ~ loop.last }}{% endfor %}"
    )
    assert prompt_of(template, [ASK]) == "AB11True21True"
