import json

import jsonschema
import pytest
from support.engines import engine_of, visible
from support.forms import ARGUMENTS, CHAT, SCHEMA, TOOLS, json_format, tool

from specrace import SamplingParams, SpecraceError, ToolCall

WEATHER = ToolCall("weather", ARGUMENTS)
TAGGED = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
CALL_JSON = TAGGED.split("\n")[1]
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
    "<parameter=metric>\ntrue\n</parameter>\n</function>\n</tool_call>"
)
LLAMA = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
GEMMA = '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:[1,2],metric:true}<tool_call|><|tool_response>'
PYTHONIC = '<|tool_call_start|>[weather(city="Paris", days=[1, 2], metric=true)]<|tool_call_end|>'
FINAL = "<|channel|>final<|message|>"
CALLS = [(family, TAGGED) for family in ("smol", "qwen", "special")] + [
    ("llama", LLAMA),
    ("llama", "<|python_tag|>" + LLAMA),
    ("smol", f"<tool_call>[{CALL_JSON}]</tool_call>"),
    ("xml", XML),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    ("mistral ids", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
    ("mistral list", f'[TOOL_CALLS][{CALL_JSON[:-1]}, "id": "a1b2c3d4e"}}]'),
    ("gemma", GEMMA),
    ("gemma shown", GEMMA),
    ("harmony", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"),
    ("harmony without tools", f"{FINAL}<tool_call>[{CALL_JSON}]</tool_call>"),
    ("granite", f"<|tool_call|>[{CALL_JSON}]"),
    ("phi", f"<|tool_call|>[{CALL_JSON}]<|/tool_call|>"),
    ("smollm3", TAGGED),
    ("lfm2", PYTHONIC),
    ("lfm2.5", PYTHONIC),
]
STRICT = [tool("weather", parameters=SCHEMA, strict=True), tool("time")]


def reply(model, **fields):
    """The completion, once it is known to be the sum of its chunks."""
    chunks = list(
        engine_of(model).stream(CHAT, SamplingParams(**{"seed": 0, "tools": TOOLS, "max_tokens": 300} | fields))
    )
    done = chunks[-1].completion
    for part in ("text", "content", "reasoning"):
        assert "".join(getattr(chunk, part) for chunk in chunks) == (getattr(done, part) or "")
    assert [call for chunk in chunks for call in chunk.tool_calls] == done.tool_calls
    return done


@pytest.mark.parametrize(("family", "call"), CALLS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": "required"},
        {"tool_choice": tool("weather")},
        {"tools": STRICT},
        {"response_format": json_format()},
    ],
)
def test_a_call_is_read_in_each_convention(model_of, family, call, fields):
    done = reply(model_of(family, says=call), **fields)
    assert (done.content, done.tool_calls, done.finish_reason) == ("", [WEATHER], "tool_calls")


@pytest.mark.parametrize(
    "family", ["smol", "special", "llama", "xml", "mistral", "mistral ids", "mistral list", "gemma", "lfm2"]
)
def test_a_required_call_is_enforced_whatever_is_drafted(model_of, family):
    target, draft = model_of(family), model_of(family, blur=0.3)
    thinking = target.tokenizer.vocabulary.token_id("[THINK]")  # A random model would think for long.
    bias = {} if thinking is None else {thinking: -100, target.tokenizer.encode("[")[0]: -100}
    for seed in range(3):
        params = SamplingParams(
            seed=seed, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, logit_bias=bias
        )
        done = engine_of(target).generate(CHAT, params, chat_template_kwargs={"enable_thinking": False})
        (call,) = done.tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "weather" else {"const": {}})
        drafting = engine_of(target, draft, tree="dynamic:12", lookup=True)
        assert visible(drafting.generate(CHAT, params, chat_template_kwargs={"enable_thinking": False})) == visible(
            done
        )


@pytest.mark.parametrize(("family", "call"), CALLS)
def test_strict_functions_are_held_to_their_schemas_and_text_stays_free(model_of, family, call):
    wrong = call.replace("[1, 2]", "[1, x]").replace("[1,2]", "[1,x]")
    unchecked = [ToolCall("weather", ARGUMENTS.replace("[1, 2]", '"[1, x]"'))] if family == "xml" else []
    assert reply(model_of(family, says=wrong)).tool_calls == unchecked
    done = reply(model_of(family, says=wrong), tools=STRICT, parallel_tool_calls=False)
    jsonschema.validate(json.loads(done.tool_calls[0].arguments), SCHEMA)
    header = FINAL if "harmony" in family else ""
    done = reply(model_of(family, says=header + "It is <b>sunny</b> {today}."), tools=STRICT)
    assert (done.content, done.finish_reason) == ("It is <b>sunny</b> {today}.", "stop")


def test_with_a_format_too_the_reply_may_be_json(model_of):
    assert reply(model_of(says=ARGUMENTS), response_format=json_format()).content == ARGUMENTS


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"tools": STRICT}])
def test_several_calls_or_only_one(model_of, fields):
    says = f"<think>Both.</think>\n{TAGGED}\n{TAGGED}"
    done = reply(model_of("qwen", says=says), **fields)
    assert (done.reasoning, done.content, done.tool_calls) == ("Both.", "", [WEATHER] * 2)
    done = reply(model_of("qwen", says=says), parallel_tool_calls=False, **fields)
    assert (done.content, done.tool_calls, done.finish_reason) == ("", [WEATHER], "tool_calls")


def test_none_yields_no_calls_and_a_cut_off_call_is_content(model_of):
    done = reply(model_of(says=TAGGED), tool_choice="none")
    assert (done.content, done.tool_calls, done.finish_reason) == (TAGGED, [], "stop")
    done = reply(model_of(says=TAGGED), max_tokens=20)
    assert (done.content, done.tool_calls, done.finish_reason) == (done.text, [], "length")


def test_a_hidden_marker_keeps_its_place_while_a_stop_string_is_in_doubt(model_of):
    done = reply(model_of("special", says="<think>one ST</think>O two"), stop="STOP")
    assert (done.text, done.reasoning, done.content) == ("one STO two", "one ST", "O two")


def test_raw_text_is_not_parsed_and_takes_no_tools(model_of):
    engine = engine_of(model_of("qwen", says="<think>a</think>b"))
    done = engine.generate("Go on", SamplingParams(seed=0))
    assert (done.content, done.reasoning) == ("<think>a</think>b", None)
    with pytest.raises(SpecraceError, match="tools is for chats"):
        engine.stream("Go on", SamplingParams(tools=TOOLS))


def test_a_template_that_knows_tools_gets_them(prompt_of):
    for family in ("qwen", "llama", "xml", "mistral"):
        text = prompt_of(family, CHAT, tools=TOOLS)
        assert json.dumps(TOOLS) in text
        assert "[system]" not in text


def test_other_templates_get_tools_and_history_as_text(prompt_of):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    results = [{"role": "tool", "tool_call_id": "1", "content": each} for each in ("sun", "rain")]
    calls = {"role": "assistant", "tool_calls": [call, call]}
    chat = [{"role": "system", "content": "Be brief."}, *CHAT, calls, *results]
    history = (
        f"[assistant]<tool_call>[{CALL_JSON}, {CALL_JSON}]</tool_call>"
        "[user]The function weather returned: sun\nThe function weather returned: rain\n"
    )
    text = prompt_of("smol", chat, tools=TOOLS)
    assert text.startswith("[system]Be brief.\n\n")
    assert json.dumps(TOOLS) in text
    assert history in text
    assert history in prompt_of("smol", chat)


@pytest.mark.parametrize(("mode", "names"), [("auto", []), ("required", ["time"])])
def test_only_allowed_tools_are_shown_and_called(model_of, prompt_of, mode, names):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("time")]}}
    done = reply(model_of("qwen", says=TAGGED), tool_choice=choice, parallel_tool_calls=False)
    assert [call.name for call in done.tool_calls] == names
    assert json.dumps([tool("time")]) in prompt_of("qwen", CHAT, tools=TOOLS, tool_choice=choice)


def test_the_first_of_a_list_of_calls_is_kept_when_only_one_may_be_made(model_of):
    done = reply(model_of(says=f'<tool_call>[{CALL_JSON}, {{"name": "time"}}]</tool_call>'), parallel_tool_calls=False)
    assert (done.content, done.tool_calls) == ("", [WEATHER])


def test_a_sloppy_call_cannot_get_round_a_strict_schema(model_of):
    says = '{"name": "weather", "arguments": {"city": 5}}'
    assert len(reply(model_of("qwen", says=says)).tool_calls) == 1
    assert reply(model_of("qwen", says=says), tools=STRICT).tool_calls == []


def test_every_kind_of_value_is_enforced_in_xml(model_of):
    properties = {
        "code": {"type": "string", "pattern": "^[A-C][0-9]$"},
        "size": {"enum": ["1", 2, None]},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 5}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "extra": {"type": "boolean"},
    }
    schema = {"properties": properties, "required": list(properties)[:-1], "additionalProperties": False}
    schema["$defs"] = {"place": {**SCHEMA, "properties": SCHEMA["properties"] | {"metric": {"$ref": "#/$defs/yes"}}}}
    schema["$defs"]["yes"] = {"const": True}
    fields = {"tools": [tool("f", parameters=schema, strict=True)], "tool_choice": tool("f")}
    for values, expected in [
        (['"B2"', "1", "a\nb", ARGUMENTS], ["B2", "1", "a\nb", json.loads(ARGUMENTS)]),
        (['"A0"', "2", "null", ARGUMENTS, "false"], ["A0", 2, None, json.loads(ARGUMENTS), False]),
        (["D22", "3", "far too long", "{}", "maybe"], None),
    ]:
        body = "".join(
            f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in zip(properties, values, strict=False)
        )
        (call,) = reply(model_of("xml", says=f"<tool_call>\n<function=f>\n{body}</function>"), **fields).tool_calls
        jsonschema.validate(arguments := json.loads(call.arguments), schema)
        assert expected is None or list(arguments.values()) == expected


def test_xml_names_a_keyword_that_it_cannot_enforce(model_of):
    tools = [tool("f", parameters={"properties": {"a": {}}, "anyOf": [{"required": ["a"]}, {}]}, strict=True)]
    with pytest.raises(SpecraceError, match="#/anyOf in this model's tool calls"):
        reply(model_of("xml"), tools=tools)
