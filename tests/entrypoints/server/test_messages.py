"""Anthropic's Messages API, through Anthropic's client."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest

SEEDED = {"seed": 1, "ignore_eos": True}
ASK = {"model": "m", "max_tokens": 12, "messages": [{"role": "user", "content": "hello"}], "extra_body": SEEDED}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
WEATHER = {"model": "m", "max_tokens": 100, "messages": [QUESTION], "extra_body": {"seed": 1}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_warm: bool


TOOL = {"name": "weather", "description": "Look it up.", "input_schema": Weather.model_json_schema(), "strict": True}


def count(server, messages, **fields):
    return server.anthropic.messages.count_tokens(model="m", messages=messages, **fields).input_tokens


def test_a_stream_builds_the_whole_message(server):
    whole = server.anthropic.messages.create(**ASK, system="be brief")
    with server.anthropic.messages.stream(**ASK, system="be brief") as stream:
        assert "".join(stream.text_stream) == whole.content[0].text != ""
        streamed = stream.get_final_message()
    for message in whole, streamed:
        usage = message.usage
        assert (message.stop_reason, usage.output_tokens) == ("max_tokens", 12)
        assert usage.input_tokens + usage.cache_read_input_tokens == len("S:be brief\nU:hello\nA:")
    assert streamed.usage.cache_read_input_tokens > 0


def test_tokens_are_counted_without_the_billing_note(server):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cc_version=1", "be brief")]
    system[1]["cache_control"] = {"type": "ephemeral"}
    assert count(server, ASK["messages"], system=system) == len("S:be brief\nU:hello\nA:")


def test_a_stop_sequence_is_named(server):
    text = server.anthropic.messages.create(**ASK).content[0].text
    message = server.anthropic.messages.create(**ASK, stop_sequences=["never", text[4:7]])
    assert (message.content[0].text, message.stop_reason) == (text[: text.index(text[4:7])], "stop_sequence")
    assert message.stop_sequence == text[4:7]


def test_a_last_message_from_the_assistant_is_continued(server):
    assert count(server, [*ASK["messages"], {"role": "assistant", "content": "well"}]) == len("U:hello\nA:well")


def test_structured_output_is_parsed(smol):
    assert isinstance(smol.anthropic.messages.parse(**WEATHER, output_format=Weather).parsed_output, Weather)


def test_a_tool_use_comes_whole_or_streamed_and_can_be_answered(smol):
    fields = WEATHER | {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    message = smol.anthropic.messages.create(**fields)
    with smol.anthropic.messages.stream(**fields) as stream:
        (streamed,) = stream.get_final_message().content
    (use,) = message.content
    assert (message.stop_reason, use.name, use.input) == ("tool_use", "weather", streamed.input)
    Weather.model_validate(use.input)

    def prompt_tokens(content, **flags):
        result = {"type": "tool_result", "tool_use_id": use.id, "content": content} | flags
        history = [QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        return count(smol, history, tools=[TOOL])

    assert prompt_tokens([{"type": "text", "text": "warm and dry today"}]) == prompt_tokens("warm") + 3
    assert prompt_tokens("warm", is_error=True) == prompt_tokens("Error: warm")


def test_thinking_is_a_block_of_its_own_and_goes_back_to_the_template(thinker):
    question = {"role": "user", "content": "x"}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    with thinker.anthropic.messages.stream(model="m", max_tokens=9, messages=[question], thinking=thinking) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].text, message.stop_reason) == ("a", "b", "end_turn")
    assert count(thinker, [question, {"role": "assistant", "content": message.content}, question]) == len("xabx:")


def test_thinking_can_be_switched_off(server):
    assert count(server, ASK["messages"], thinking={"type": "disabled"}) == len("U:hello\nNA:")
    assert count(server, ASK["messages"], thinking={"type": "adaptive"}) == len("U:hello\nA:")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0] is of type 'image'"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "Could not process PDF: messages[0].content[0] is of"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "among the tools"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "a" * 500_001}]}, "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, words):
    status, text, _ = server.call("/v1/messages", {"messages": ASK["messages"], "max_tokens": 1} | fields)
    body = json.loads(text)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_another_model_is_not_found(server):
    with pytest.raises(anthropic.NotFoundError, match="use m") as caught:
        server.anthropic.messages.create(**ASK | {"model": "claude"})
    assert caught.value.body["error"]["type"] == "not_found_error"
