"""Schemas, tools and reasoning through the client's own helpers."""

from typing import Literal

import openai
import pydantic

ASK = {"model": "m", "seed": 1, "messages": [{"role": "user", "content": "What is the weather in Paris?"}]}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_warm: bool


def test_a_schema_is_parsed_whole_and_streamed(smol):
    whole = smol.client.chat.completions.parse(**ASK, response_format=Weather).choices[0].message.parsed
    with smol.client.chat.completions.stream(**ASK, response_format=Weather) as stream:
        assert isinstance(whole, Weather) and stream.get_final_completion().choices[0].message.parsed == whole


def test_a_required_call_comes_whole_or_streamed_and_can_be_answered(smol):
    fields = ASK | {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    (choice,) = smol.client.chat.completions.create(**fields, tool_choice="required").choices
    with smol.client.chat.completions.stream(**fields, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Weather")
    assert streamed.function.parsed_arguments == Weather.model_validate_json(call.function.arguments)

    def prompt_tokens(result):
        answer = {"role": "tool", "tool_call_id": call.id, "content": result}
        history = {"messages": [*ASK["messages"], choice.message, answer], "max_tokens": 1}
        return smol.client.chat.completions.create(**fields | history).usage.prompt_tokens

    assert prompt_tokens("warm and dry today") == prompt_tokens("warm") + 3


def test_reasoning_is_set_apart(thinker):
    message = thinker.client.chat.completions.create(**ASK).choices[0].message
    deltas = [each.choices[0].delta for each in thinker.client.chat.completions.create(**ASK, stream=True)]
    assert (message.reasoning_content, message.content) == ("a", "b")
    assert [
        "".join(getattr(each, name, None) or "" for each in deltas) for name in ("reasoning_content", "content")
    ] == ["a", "b"]
