"""What coding agents declare, send and resend by themselves, in the shapes that Claude Code and Codex use."""

import json
import re

import anthropic
import pytest
from support.agents import ANSWER, write_agent_model
from support.scripts import write_script
from support.serving import serving

from specrace.entrypoints.server import limits

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CONTEXT = 3000
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}, "tags": {"uniqueItems": True}}}
BILLING = "x-anthropic-billing-header: cc_version=1.2; cc_entrypoint=cli;"
PICTURES = {
    CHAT: lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    RESPONSES: lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
    MESSAGES: lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
}
in_each_dialect = pytest.mark.parametrize("path", PICTURES)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A model that calls `tool_search`, and answers once it has a result. Any kind of tool may have that name."""
    folder = tmp_path_factory.mktemp("agent")
    write_agent_model(folder, "tool_search", {"input": "owls"}, context=CONTEXT)
    with serving("--model", folder, "--threads=1", "--draft=none") as server:
        yield server


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}


def tool_round(path, *result):
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": list(result)}]
    if path == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
        return [call, user({"type": "tool_result", "tool_use_id": "1", "content": list(result)})]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": list(result)}]


def body_for(path, history):
    return {"input": history, "max_output_tokens": 1} if path == RESPONSES else {"messages": history, "max_tokens": 1}


def prompt_size(server, path, history, **fields):
    usage = server.post(path, body_for(path, history) | {"reuse": False} | fields)["usage"]
    return usage.get("input_tokens") or usage["prompt_tokens"]


def test_claude_code_finishes_a_tool_round(agent):
    fields = {
        "model": "m",
        "system": [text(BILLING), text("You write code.") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [
            {"name": "tool_search", "input_schema": SCHEMA},
            {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True},
            {"name": "web_search", "type": "web_search_20250305", "max_uses": 8},
        ],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,  # This is more than the context.
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "extra_body": {"safeguards": [{"type": "dangerous_tool_use"}]},
    }
    history = [user("Find owls."), {"role": "system", "content": "It rains.", "output_config": {"effort": "max"}}]
    with agent.anthropic.beta.messages.stream(messages=history, **fields) as stream:
        first = stream.get_final_message()
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"input": "owls"})

    found = [{"type": "tool_reference", "tool_name": "later"}, PICTURES[MESSAGES]("AAAA")]
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": found}
    history += [{"role": "assistant", "content": first.content}, user(result), {"role": "system", "content": "Hurry."}]
    with agent.anthropic.beta.messages.stream(messages=history, **fields) as stream:
        last = stream.get_final_message()
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", ANSWER)


FUNCTION = {"type": "function", "name": "tool_search", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /[a-z]+/"}
CUSTOM = {"type": "custom", "name": "tool_search", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}


@pytest.mark.parametrize("is_in_input", [False, True])
@pytest.mark.parametrize(
    ("tool", "call", "output"),
    [
        (FUNCTION, {"type": "function_call", "arguments": '{"input": "owls"}'}, {"type": "function_call_output"}),
        (
            {"type": "namespace", "name": "functions", "description": "", "tools": [CUSTOM]},
            {"type": "custom_tool_call", "input": "owls", "name": "tool_search", "namespace": "functions"},
            {"type": "custom_tool_call_output"},
        ),
        (
            SEARCH,
            {"type": "tool_search_call", "arguments": {"input": "owls"}, "execution": "client"},
            {"type": "tool_search_output", "tools": [FUNCTION | {"name": "found", "defer_loading": True}]},
        ),
    ],
    ids=["function", "custom", "search"],
)
def test_codex_finishes_a_tool_round(agent, tool, call, output, is_in_input):
    tools = [tool, {"type": "web_search", "external_web_access": False}]
    history = [{"role": "developer", "content": "You write code."}, user("Where?"), user("Find owls.")]
    history = [{"type": "additional_tools", "role": "developer", "tools": tools}] * is_in_input + history
    fields = {
        "model": "m",
        "stream": True,
        "tools": [] if is_in_input else tools,
        "reasoning": {"effort": "high", "summary": "auto", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {"thread": "1"}},
    }
    *_, done, ending = agent.client.responses.create(input=history, **fields)
    made = done.item.to_dict()
    assert call.items() <= made.items() and ending.response.output[-1] == done.item

    history += [*ending.response.output, output | {"call_id": made["call_id"], "output": "Two owls."}]
    *_, ending = agent.client.responses.create(input=history, **fields)
    assert (ending.type, ending.response.output_text) == ("response.completed", ANSWER)


def test_a_chat_can_call_a_custom_tool(agent):
    custom = {"name": "tool_search", "format": {"type": "grammar", "grammar": GRAMMAR}}
    fields = {"model": "m", "tools": [{"type": "custom", "custom": custom}]}
    message = agent.client.chat.completions.create(messages=[user("Find owls.")], **fields).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "tool_search", "owls")
    history = [user("Find owls."), message, {"role": "tool", "tool_call_id": call.id, "content": "Two owls."}]
    assert agent.client.chat.completions.create(messages=history, **fields).choices[0].message.content == ANSWER


@in_each_dialect
@pytest.mark.parametrize("place", ["result", "after a result", "answered", "refused", "before a call"])
def test_a_picture_in_a_history_becomes_a_placeholder(server, path, place):
    call, result = tool_round(path, text("b"))

    def with_attachment(part):
        return [user(*result["content"], part)] if path == MESSAGES else [result, user(part)]

    def history(part):
        return {
            "result": [user("a"), *tool_round(path, part)],
            "after a result": [user("a"), call, *with_attachment(part)],
            "answered": [user(part), {"role": "assistant", "content": "a"}, user("b")],
            "refused": [user(part), user("b")],
            "before a call": [user(part), *tool_round(path, text("b"))],
        }[place]

    told = text("[An image was left out here. You cannot see it.]")
    sizes = [prompt_size(server, path, history(part)) for part in (PICTURES[path]("AAAA"), told, text(""))]
    assert sizes[0] == sizes[1] > sizes[2]


@in_each_dialect
@pytest.mark.parametrize("after", [[], [{"role": "system", "content": "a"}], [{"role": "assistant", "content": "a"}]])
def test_a_picture_in_the_users_latest_message_is_refused(server, path, after):
    history = [user("a"), {"role": "assistant", "content": "b"}, user("c", PICTURES[path]("AAAA")), *after]
    message = server.error(path, body_for(path, history))["message"]
    assert re.search(r"(input|messages)\[2\]\.content\[1\] is of type '\w*image\w*'", message)
    assert message.startswith("Could not process image: ") == (path == MESSAGES)  # Claude Code then drops the picture.


@in_each_dialect
def test_a_picture_beside_text_after_a_result_is_the_users_where_results_can_hold_pictures(server, path):
    history = [user("a"), *tool_round(path, text("b")), user("c", PICTURES[path]("AAAA"))]
    status, reply, _ = server.call(path, body_for(path, history))
    assert (status, "not text" in str(reply)) == ((200, False) if path == CHAT else (400, True))


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """Of the characters that are no letters, this model's prompts count only U+FFFD."""
    folder = write_script(tmp_path_factory.mktemp("speller"), ["a"], others="\ufffd")
    (folder / "chat_template.jinja").write_text("a{{ tools | tojson }}{{ messages | tojson }}")
    with serving("--model", folder, "--threads=1", "--draft=none") as server:
        yield server


@in_each_dialect
@pytest.mark.parametrize("place", ["system", "user", "result", "arguments", "description"])
def test_a_lone_surrogate_becomes_a_replacement_character(speller, path, place):
    def size(mark):
        texts = dict.fromkeys(["system", "user", "result", "arguments", "description"], "a") | {
            place: f"a{mark}a{mark}"
        }
        call, result = tool_round(path, text(texts["result"]))
        arguments, function = {"x": texts["arguments"]}, {"name": "f", "description": texts["description"]}
        history = [{"role": "user", "content": texts["user"]}, call, result]
        if path == MESSAGES:
            call["content"][0]["input"] = arguments
            return prompt_size(speller, path, history, system=texts["system"], tools=[function | {"input_schema": {}}])
        if path == RESPONSES:
            call["arguments"] = json.dumps(arguments)
            tools = [{"type": "function"} | function]
            return prompt_size(speller, path, history, instructions=texts["system"], tools=tools)
        call["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
        history.insert(0, {"role": "system", "content": texts["system"]})
        return prompt_size(speller, path, history, tools=[{"type": "function", "function": function}])

    assert size("\ud83d") == size("\ude00") == size("\ufffd") > size("")


def test_a_raw_prompt_with_a_lone_surrogate_is_refused(server):
    assert "surrogate" in server.error("/v1/completions", {"prompt": "a\ud83d"})["message"]


def test_a_response_with_a_lone_surrogate_can_be_streamed_and_continued(speller):
    body = {"input": "a\ud83d", "instructions": "a\ud83d", "max_output_tokens": 1}
    assert speller.call(RESPONSES, body | {"stream": True})[0] == 200
    earlier = speller.post(RESPONSES, body)
    later = speller.post(RESPONSES, body | {"previous_response_id": earlier["id"]})
    assert later["usage"]["input_tokens"] > earlier["usage"]["input_tokens"]


def test_a_chat_leaves_out_a_hosted_tool(agent):
    hosted, function = {"type": "web_search"}, {"type": "function", "function": {"name": "f"}}
    sizes = [prompt_size(agent, CHAT, [user("e")], tools=tools) for tools in ([hosted, function], [function], [hosted])]
    assert sizes[0] == sizes[1] and sizes[2] == prompt_size(agent, RESPONSES, [user("e")], tools=[hosted])
    for fields in {"tools": [hosted], "tool_choice": "required"}, {"tools": [function | {"type": "functoin"}]}:
        assert "tool" in agent.error(CHAT, body_for(CHAT, [user("e")]) | fields)["message"]


def test_an_effort_among_the_templates_arguments_is_mapped_if_the_template_refuses_it(agent):
    def tokens(effort):
        body = {"messages": [user("e")], "chat_template_kwargs": {"reasoning_effort": effort}}
        return agent.post("/tokenize", body)["tokens"]

    assert tokens("high") == tokens("xhigh") != tokens("medium")


@in_each_dialect
def test_resent_pictures_do_not_count_against_the_limit_of_a_body(server, path):
    def history(part):
        return [user("a"), *tool_round(path, part), *tool_round(path, part)]

    large, small = PICTURES[path]("A" * limits.BODY_BYTES), PICTURES[path]("AAAA")
    assert prompt_size(server, path, history(large)) == prompt_size(server, path, history(small))
    assert (
        "without its attachments" in server.error(path, body_for(path, [user("A" * limits.BODY_BYTES)]), 413)["message"]
    )


def test_pictures_are_counted_as_they_are_shown(server):
    for path, counter, field in (CHAT, "/tokenize", "count"), (MESSAGES, f"{MESSAGES}/count_tokens", "input_tokens"):
        history = [user("a"), *tool_round(path, PICTURES[path]("AAAA"))]
        assert server.post(counter, {"messages": history})[field] == prompt_size(server, path, history)


@pytest.mark.parametrize(
    ("path", "name", "is_served"),
    [
        (MESSAGES, "claude-haiku-4-5", True),
        (RESPONSES, "gpt-5.5", True),
        (RESPONSES, "codex-auto-review", True),
        (RESPONSES, "gpt-oss-20b", False),
        (MESSAGES, "gpt-5.5", False),
        (CHAT, "claude-haiku-4-5", False),
    ],
)
def test_an_agents_own_models_mean_the_served_one(server, path, name, is_served):
    status, reply, _ = server.call(path, body_for(path, [user("a")]) | {"model": name})
    assert (status, json.loads(reply).get("model")) == ((200, "m") if is_served else (404, None))


def test_each_client_finds_the_context_length_in_the_list_of_models(agent):
    assert [model.max_input_tokens for model in agent.anthropic.models.list()] == [CONTEXT]
    assert [(model.max_model_len, model.context_length) for model in agent.client.models.list()] == [(CONTEXT, CONTEXT)]
    (entry,) = json.loads(agent.call("/v1/models?client_version=1")[1])["models"]
    assert (entry["slug"], entry["context_window"], entry["input_modalities"]) == ("m", CONTEXT, ["text"])
    assert [level["effort"] for level in entry["supported_reasoning_levels"]] == ["low", "medium", "xhigh"]


def test_an_overflow_is_reported_as_each_agent_expects(agent):
    history = [user("e" * CONTEXT)]
    size = agent.post(f"{MESSAGES}/count_tokens", {"messages": history})["input_tokens"]
    message = agent.error(MESSAGES, body_for(MESSAGES, history) | {"stream": True})["message"]
    assert message.startswith(f"prompt is too long: {size} tokens > {CONTEXT} maximum")
    assert agent.error(RESPONSES, body_for(RESPONSES, history) | {"stream": True})["code"] == "context_length_exceeded"


UNIQUE = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


@pytest.mark.parametrize(
    ("path", "fields", "is_best_effort"),
    [
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": UNIQUE}}}, False),
        (MESSAGES, {"output_format": {"type": "json_schema", "schema": UNIQUE}}, False),
        (CHAT, {"guided_json": UNIQUE}, False),
        (CHAT, {"json_schema": UNIQUE}, False),
        (CHAT, {"structured_outputs": {"json": UNIQUE}}, False),
        (CHAT, {"response_format": {"type": "json_object", "schema": UNIQUE}}, False),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE, "strict": True}}}, False),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE, "strict": None}}}, True),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}}, True),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": UNIQUE, "strict": True}}}, False),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}}, True),
    ],
)
def test_only_openais_form_without_strict_gets_a_best_effort(smol, path, fields, is_best_effort):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 20}
    status, reply, _ = smol.call(path, body_for(path, [user("a")]) | limit | fields)
    assert status == (200 if is_best_effort else 400)
    assert "[1, 1]" in reply if is_best_effort else "uniqueItems" in json.loads(reply)["error"]["message"]


def test_a_required_call_without_strict_is_checked_in_messages_and_not_in_a_chat(smol):
    schema = {"type": "object", "properties": {"x": UNIQUE}, "required": ["x"], "additionalProperties": False}
    body, choice = {"messages": [user("a")], "max_tokens": 60}, {"type": "function", "function": {"name": "f"}}
    forced = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
    assert "uniqueItems" in smol.error(MESSAGES, body | forced)["message"]
    forced = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": choice}
    call, *_ = smol.post(CHAT, body | forced)["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"x": [1, 1]}


def test_a_streamed_message_that_breaks_its_schema_ends_in_an_error(smol):
    fields = {"max_tokens": 20, "output_config": {"format": {"type": "json_schema", "schema": UNIQUE}}}
    with (
        pytest.raises(anthropic.APIStatusError, match="uniqueItems"),
        smol.anthropic.messages.stream(model="m", messages=[user("a")], **fields) as stream,
    ):
        stream.get_final_message()
