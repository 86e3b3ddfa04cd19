"""OpenAI's Responses API, through OpenAI's client."""

from typing import Literal

import openai
import pydantic
import pytest
from support.serving import eventually

PATH = "/v1/responses"
ASK = {"model": "m", "input": "hello", "max_output_tokens": 12, "extra_body": {"seed": 1, "ignore_eos": True}}
WEATHER = {"model": "m", "input": "What is the weather in Paris?", "extra_body": {"seed": 1}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_warm: bool


TOOL = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema(), "strict": True}


def test_a_stream_builds_the_whole_response_from_numbered_events(server):
    whole = server.client.responses.create(**ASK)
    with server.client.responses.stream(**ASK) as stream:
        events = list(stream)
    kinds = [event.type.removeprefix("response.") for event in events]
    assert list(dict.fromkeys(kinds)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert deltas == events[-1].response.output_text == whole.output_text != ""
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len("U:hello\nA:"), 12)


def test_a_previous_response_stands_for_its_conversation_without_its_instructions(server):
    first = server.client.responses.create(**ASK, instructions="be brief")
    again = ASK | {"input": "more"}
    chained = server.client.responses.create(**again, previous_response_id=first.id)
    for answer in first.output[0], {"type": "item_reference", "id": first.output[0].id}:
        history = [{"role": "user", "content": "hello"}, answer, {"role": "user", "content": "more"}]
        spelled_out = server.client.responses.create(**ASK | {"input": history})
        assert (spelled_out.output_text, spelled_out.usage.input_tokens) == (
            chained.output_text,
            chained.usage.input_tokens,
        )
    assert chained.output_text != server.client.responses.create(**again).output_text


def test_a_response_can_be_fetched_until_it_is_deleted(server):
    responses = server.client.responses
    stored, unstored = responses.create(**ASK), responses.create(**ASK, store=False)
    assert responses.retrieve(stored.id) == stored
    responses.delete(stored.id)
    for response in stored, unstored:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(response.id)
        with pytest.raises(openai.NotFoundError, match="send the whole conversation") as caught:
            responses.create(**ASK, previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"
    assert server.call(f"/v1/responses/{stored.id}/input_items")[0] == 404
    eventually(lambda: "input_items" in server.log)
    assert stored.id not in server.log


def test_structured_output_is_parsed_whole_and_streamed(smol):
    whole = smol.client.responses.parse(**WEATHER, text_format=Weather).output_parsed
    with smol.client.responses.stream(**WEATHER, text_format=Weather) as stream:
        assert isinstance(whole, Weather) and stream.get_final_response().output_parsed == whole


def test_a_function_call_comes_whole_or_streamed_and_can_be_answered(smol):
    fields = WEATHER | {"tools": [TOOL], "parallel_tool_calls": False}
    response = smol.client.responses.create(**fields, tool_choice={"type": "function", "name": "weather"})
    with smol.client.responses.stream(**fields, tool_choice={"type": "function", "name": "weather"}) as stream:
        (streamed,) = stream.get_final_response().output
    (call,) = response.output
    assert (call.type, call.name, call.arguments) == ("function_call", "weather", streamed.arguments)
    Weather.model_validate_json(call.arguments)

    def prompt_tokens(output):
        answer = [{"type": "function_call_output", "call_id": call.call_id, "output": output}]
        later = fields | {"input": answer, "previous_response_id": response.id, "max_output_tokens": 1}
        return smol.client.responses.create(**later).usage.input_tokens

    assert prompt_tokens("warm and dry today") == prompt_tokens("warm") + 3 > response.usage.input_tokens


def test_a_call_names_its_namespace(smol):
    tools = [{"type": "namespace", "name": "sky", "description": "The sky.", "tools": [TOOL]}]
    (call,) = smol.client.responses.create(
        **WEATHER, tools=tools, tool_choice="required", parallel_tool_calls=False
    ).output
    assert (call.namespace, call.name) == ("sky", "weather")


def test_reasoning_is_an_item_of_its_own_and_goes_back_to_the_template(thinker):
    with thinker.client.responses.stream(model="m", input="x") as stream:
        deltas = [(event.type, event.delta) for event in stream if event.type.endswith(".delta")]
        response = stream.get_final_response()
    assert deltas == [("response.reasoning_text.delta", "a"), ("response.output_text.delta", "b")]
    assert [(item.type, item.content[0].text) for item in response.output] == [("reasoning", "a"), ("message", "b")]
    later = thinker.client.responses.create(model="m", input="y", previous_response_id=response.id)
    assert later.usage.input_tokens == len("xaby:")


def test_metadata_up_to_openais_limits_is_kept(server):
    metadata = {f"{index:064}": "v" * 512 for index in range(16)}
    response = server.client.responses.create(**ASK, metadata=metadata)
    assert server.client.responses.retrieve(response.id).metadata == metadata


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "'computer_call'"),
        ({"input": [{"role": "user", "content": "a"}, {"type": "compaction_trigger"}]}, "input[1]", "summary"),
        ({"tools": [TOOL, TOOL]}, "tools", "two that are named weather"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "a")}, "metadata", "at most 16"),
        ({"metadata": {"k" * 65: "a"}}, "metadata", "at most 64"),
        ({"metadata": {"k": "a" * 513}}, "metadata", "at most 512"),
        ({"metadata": {"k": ["a"]}}, "metadata", "string"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"background": True}, "background", "background"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_output_token": 1}, "max_output_token", "max_output_tokens"),
        ({"input": []}, "input", "input is empty"),
        ({"temperature": -1}, "temperature", "temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param, words):
    error = server.error(PATH, {"input": "hello"} | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


def test_content_may_be_a_string_and_a_summary_is_read_only_without_content(server):
    def ask(item):
        return server.client.responses.create(**ASK | {"input": [item, {"role": "user", "content": "hello"}]})

    with pytest.raises(openai.BadRequestError, match="content is 1; it must be a string or a list"):
        ask({"role": "user", "content": 1})
    with pytest.raises(openai.BadRequestError, match=r"input\[0\]\.summary is 1"):
        ask({"type": "reasoning", "summary": 1})
    assert ask({"type": "reasoning", "summary": 1, "content": "a thought"}).output_text
