"""What is particular to Gemma 4, gpt-oss, Granite 3, Phi-4-mini, LFM2, SmolLM3 and Mistral's reasoning models."""

import io
import json

import jsonschema
import pytest
from support import templates
from support.engines import engine_of, visible
from support.forms import ARGUMENTS, CHAT, SCHEMA, TOOLS, json_format, tool

from specrace import SamplingParams, SpecraceError, ToolCall
from specrace.engine.core import EngineCore
from specrace.entrypoints.cli import app
from specrace.entrypoints.server.defaults import NO_DEFAULTS
from specrace.entrypoints.server.preparation import _template_variables
from specrace.entrypoints.server.protocol import ChatBody

FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Not {JSON}.<|end|><|start|>assistant"
THOUGHT = "<|channel>thought\nNot {JSON}.<channel|>"
HARMONY_CALL = f"<|channel|>commentary to=functions.weather<|message|>{ARGUMENTS}<|call|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:[1,2],metric:true}<tool_call|>'
STRICT = [tool("weather", parameters=SCHEMA, strict=True)]
CALLED = {
    "role": "assistant",
    "content": "Wait.",
    "reasoning_content": "Hm.",
    "tool_calls": [{"function": {"name": "time", "arguments": "{}"}}],
}
ROUND = [{"role": "user", "content": "When?"}, CALLED, {"role": "tool", "content": "noon"}]


def reply(model, chat=CHAT, variables=None, **fields):
    params = SamplingParams(**{"seed": 0, "max_tokens": 400} | fields)
    return engine_of(model).generate(chat, params, chat_template_kwargs=variables)


@pytest.mark.parametrize(
    ("family", "opening", "reasoning"),
    [
        ("gemma", THOUGHT, "Not {JSON}."),
        ("gemma shown", THOUGHT, "Not {JSON}."),
        ("harmony", ANALYSIS + FINAL, "Not {JSON}."),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>", None),
    ],
)
def test_a_format_is_enforced_after_the_thought(model_of, family, opening, reasoning):
    done = reply(model_of(family, says=opening + '{"city": "<|end|>", "wind": 3}'), response_format=json_format())
    assert (done.reasoning, done.finish_reason) == (reasoning, "stop")
    jsonschema.validate(json.loads(done.content), SCHEMA)


@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"tool_choice": tool("weather")}, {"tools": STRICT}]
)
@pytest.mark.parametrize(
    ("family", "says"), [("gemma", THOUGHT + GEMMA_CALL + "<|tool_response>"), ("harmony", ANALYSIS + HARMONY_CALL)]
)
def test_a_reply_ends_where_it_hands_over_to_the_tool(model_of, family, says, fields):
    done = reply(model_of(family, says=says + "It is sunny."), **{"tools": TOOLS} | fields)
    assert (done.reasoning, done.content, done.tool_calls) == ("Not {JSON}.", "", [ToolCall("weather", ARGUMENTS)])
    assert done.finish_reason == "tool_calls"


@pytest.mark.parametrize("tools", [None, TOOLS, STRICT])
def test_harmony_goes_on_after_a_message_and_ends_at_its_return(model_of, tools):
    done = reply(model_of("harmony", says=f"{ANALYSIS}{FINAL}Sunny.<|return|>More."), tools=tools)
    assert (done.reasoning, done.content, done.finish_reason) == ("Not {JSON}.", "Sunny.", "stop")


@pytest.mark.parametrize(
    ("says", "fields", "content", "num_calls"),
    [
        (" to=be", {}, " to=be", 0),
        (" sunny", {"tools": STRICT}, " sunny", 0),
        (f" here<|end|><|start|>assistant{HARMONY_CALL}", {"tools": STRICT}, " here", 1),
        (f"<|end|><|start|>assistant{HARMONY_CALL}", {"tools": STRICT, "tool_choice": "required"}, "", 1),
    ],
)
def test_a_harmony_message_can_be_continued(model_of, says, fields, content, num_calls):
    chat = [*CHAT, {"role": "assistant", "content": "It is"}]
    done = reply(model_of("harmony", says=says), chat, {"continue_final_message": True}, **fields)
    assert (done.content, len(done.tool_calls)) == (content, num_calls)


@pytest.mark.parametrize(("effort", "shown"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_harmony_gets_the_nearest_effort_that_it_knows(model_of, effort, shown):
    body = ChatBody(model="m", messages=CHAT, reasoning_effort=effort)
    assert _template_variables(body, model_of("harmony").tokenizer, NO_DEFAULTS)["reasoning_effort"] == shown


def test_gemmas_prompt_may_open_or_close_the_thought(model_of):
    done = reply(model_of("gemma", says="So.<channel|>Noon."), ROUND, {"begun": True}, tools=TOOLS)
    assert (done.reasoning, done.content) == ("So.", "Noon.")
    closed, model = {"enable_thinking": False}, model_of("gemma", says=THOUGHT + ARGUMENTS)
    assert reply(model, CHAT, closed).content == ARGUMENTS
    assert reply(model, CHAT, closed, response_format=json_format()).text.startswith("{")


def test_granites_response_tags_are_dropped_only_if_it_was_asked_for_them(model_of):
    done = reply(model_of("granite", says="<think>So.</think><response>Hi</response>"), CHAT, {"thinking": True})
    assert (done.reasoning, done.content) == ("So.", "Hi")
    assert reply(model_of("granite", says="<response>Hi</response>")).content == "<response>Hi</response>"
    template = "Write 'Here is my thought process:' first.{{ messages[0].content }}"
    done = reply(model_of(template, says="Here is my thought process: So.\n\nHere is my response: Hi"))
    assert (done.reasoning, done.content) == ("So.", "Hi")


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_granite_may_open_its_calls_with_hermess_tag(model_of, tools):
    done = reply(
        model_of("granite", says=f'So <tool_call>[{{"name": "weather", "arguments": {ARGUMENTS}}}]'), tools=tools
    )
    assert (done.content, done.tool_calls) == ("So", [ToolCall("weather", ARGUMENTS)])


TIME = '{"name": "time", "arguments": {}}'


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("gemma", "<|channel>thought Hm.\n\nWait.<channel|><|tool_call>call:time{}<tool_call|><|tool_response>noon"),
        (
            "harmony",
            "analysis<|message|>Hm.\n\nWait.<|end|><|start|>assistant to=functions.time<|channel|>commentary"
            "<|message|>{}<|call|><|start|>tool<|message|>noon<|end|><|start|>assistant",
        ),
        ("granite", f"Wait.\n<|tool_call|>[{TIME}][tool_response]noon[assistant]"),
        (
            "phi",
            '<|tool|>[{"name": "time"}]<|/tool|>[user]When?[assistant]'
            f"Wait.\n<|tool_call|>[{TIME}]<|/tool_call|>[tool_response]noon[assistant]",
        ),
        (
            "smollm3",
            '[{"name": "time"}] go in <tool_call>[user]When?[assistant]'
            f"Wait.\n<tool_call>\n{TIME}\n</tool_call>[user]<tool_response>\nnoon\n</tool_response>[assistant]",
        ),
        ("lfm2", "Wait.\n<|tool_call_start|>[time()]<|tool_call_end|>[tool]noon[assistant]"),
        ("lfm2.5", "Wait.<|tool_call_start|>[time()]<|tool_call_end|>[tool]noon[assistant]"),
        (templates.MISTRAL_THINKS, "[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]time[ARGS]{}[tool]noon[assistant]"),
    ],
    ids=lambda value: value[:10],
)
def test_a_tool_round_is_shown_in_the_familys_own_form(prompt_of, family, ending):
    assert prompt_of(family, ROUND, tools=[tool("time")]).endswith(ending)


def test_a_template_that_would_drop_the_results_gets_the_fallback(prompt_of):
    template = templates.GRANITE.replace("m in messages", "m in messages if 'tool' not in m.role")
    assert "The function time returned: noon" in prompt_of(template, ROUND, tools=TOOLS)


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
SHORT = {"type": "string", "minLength": 2, "maxLength": 4}


@pytest.mark.parametrize("family", ["gemma", "gemma shown"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (SHORT, '`a"\n`', 'a"\n'),
        ({"type": "string", "maxLength": 3}, "``", ""),
        ({"type": "string", "pattern": "^[A-C][0-9]$"}, '"B2"', "B2"),
        ({"enum": ["1", 2, None, {"b": ["x"]}]}, "{b:[`x`]}", {"b": ["x"]}),
        ({"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 70}, {"type": "null"}]}, "70", 70),
        ({"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3}, "[`ab`,`cd`]", ["ab", "cd"]),
        ({"type": "array", "prefixItems": [{"const": "a"}], "items": False, "minItems": 1}, '["a"]', ["a"]),
        ({"$ref": "#/$defs/node"}, "{next:{next:{}}}", {"next": {"next": {}}}),
        (
            {"type": "object", "properties": {"z": SHORT, "B": False, "a b": SHORT, "c": SHORT}, "required": ["c"]},
            '{"a b":`ab`,c:`cd`}',
            {"a b": "ab", "c": "cd"},
        ),
    ],
)
def test_every_kind_of_value_is_enforced_in_gemmas_notation(model_of, family, schema, written, value):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], "$defs": {"node": NODE}}
    fields = {"tools": [tool("f", parameters=parameters, strict=True)], "tool_choice": tool("f")}
    says = f"<|tool_call>call:f{{a:{written}}}<tool_call|>".replace("`", '<|"|>')
    assert reply(model_of(family, says=says), **fields).tool_calls == [ToolCall("f", json.dumps({"a": value}))]
    for seed in range(4):
        (call,) = reply(model_of(family), CHAT, {"enable_thinking": False}, seed=seed, **fields).tool_calls
        jsonschema.validate(json.loads(call.arguments), parameters)


def test_gemmas_loose_functions_take_any_arguments_beside_a_strict_one(model_of):
    says = '<|tool_call>call:time{zone:<|"|>UTC<|"|>,x:[1.5,{y:null}]}<tool_call|>' + GEMMA_CALL
    assert reply(model_of("gemma", says=says), tools=[*STRICT, tool("time")]).tool_calls == [
        ToolCall("time", '{"zone": "UTC", "x": [1.5, {"y": null}]}'),
        ToolCall("weather", ARGUMENTS),
    ]
    impossible = tool("f", parameters={"properties": {"a": False}, "required": ["a"]}, strict=True)
    with pytest.raises(SpecraceError, match="tools is not supported"):
        reply(model_of("gemma"), tools=[impossible], tool_choice="required")


def test_gemmas_functions_may_refer_to_different_things_by_one_name(model_of):
    shared = {"properties": {"a": {"$ref": "#/$defs/x"}}, "required": ["a"]}
    tools = [tool(name, parameters=shared | {"$defs": {"x": {"const": n}}}) for n, name in enumerate("fg")]
    model = model_of("gemma", says="<|tool_call>call:g{a:0}<tool_call|>")
    assert reply(model, tools=tools, tool_choice="required").tool_calls == [ToolCall("g", '{"a": 1}')]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('c="ab"', {"c": "ab"}),
        ('"a b"={"next": {}}, c="ab"', {"a b": {"next": {}}, "c": "ab"}),
        ('c="ab", any=[1.5]', {"c": "ab", "any": [1.5]}),
    ],
)
def test_pythonic_arguments_are_enforced_and_may_be_left_out(model_of, written, arguments):
    properties = {"a b": {"$ref": "#/$defs/node"}, "never": False, "c": SHORT, "any": {"maxItems": 1, "type": "array"}}
    parameters = {"type": "object", "properties": properties, "required": ["c"], "$defs": {"node": NODE}}
    fields = {"tools": [tool("f", parameters=parameters, strict=True)], "tool_choice": tool("f")}
    says = f"<|tool_call_start|>[f({written})]<|tool_call_end|>"
    assert reply(model_of("lfm2", says=says), **fields).tool_calls == [ToolCall("f", json.dumps(arguments))]
    (call,) = reply(model_of("lfm2", says="<|tool_call_start|>[f(never=1)]<|tool_call_end|>"), **fields).tool_calls
    jsonschema.validate(json.loads(call.arguments), parameters)


def test_a_loose_pythonic_function_takes_any_arguments_beside_a_strict_one(model_of):
    says = '<|tool_call_start|>[time(zone="UTC", x=[1.5]), time()]<|tool_call_end|>'
    calls = reply(model_of("lfm2", says=says), tools=[*STRICT, tool("time")]).tool_calls
    assert calls == [ToolCall("time", '{"zone": "UTC", "x": [1.5]}'), ToolCall("time", "{}")]


def test_a_required_harmony_call_is_enforced_whatever_is_drafted(model_of):
    target, draft = model_of("harmony"), model_of("harmony", blur=0.3)
    bias = {target.tokenizer.vocabulary.token_id("<|end|>"): 4}  # A random model would think for long.
    for seed in range(4):
        params = SamplingParams(seed=seed, tools=STRICT, tool_choice="required", logit_bias=bias)
        done = engine_of(target).generate(CHAT, params)
        (call,) = done.tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMA)
        assert visible(engine_of(target, draft, tree="dynamic:12", lookup=True).generate(CHAT, params)) == visible(done)


@pytest.mark.parametrize(("family", "says"), [("harmony", f"{ANALYSIS}{FINAL}Sunny."), ("gemma", THOUGHT + "Sunny.")])
def test_the_command_line_prints_the_parts_apart(model_of, monkeypatch, capsys, family, says):
    core = engine_of(model_of(family, says=says))._core
    monkeypatch.setattr(EngineCore, "load", lambda *_: core)
    assert app.run(["generate", "Weather?"]) == 0
    assert capsys.readouterr().out == "Not {JSON}.\n\nSunny.\n"


def test_the_chat_command_keeps_a_thought_out_of_the_next_prompt(model_of, monkeypatch):
    core, prompts = engine_of(model_of("harmony", says=f"{ANALYSIS}{FINAL}Sunny."))._core, []
    make_request = core.make_request
    monkeypatch.setattr(core, "make_request", lambda chat, *rest: prompts.append(chat) or make_request(chat, *rest))
    monkeypatch.setattr(EngineCore, "load", lambda *_: core)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Weather?\nSure?\n")))
    assert app.run(["chat"]) == 0
    assert prompts[1][1] == {"role": "assistant", "content": "Sunny.", "reasoning_content": "Not {JSON}."}
