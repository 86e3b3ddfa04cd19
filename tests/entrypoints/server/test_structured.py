"""Schemas, tools and reasoning through the client's own helpers."""

import json
from typing import Literal

import openai
import pydantic
from support.serving import serving
from support.tiny import LETTERS, write_model, write_tokenizer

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


def test_reasoning_is_set_apart(tmp_path):
    write_tokenizer(write_model(tmp_path), ["<think>", "</think>", *LETTERS[:-2]])
    settings = {"eos_token": "<eos>", "chat_template": "{{ messages[0].content }}"}
    settings["added_tokens_decoder"] = {"1": {"content": "<think>"}, "2": {"content": "</think>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    # Each token is wanted once, in this order: <think>, a, </think>, b, and the end.
    script = ASK | {"logit_bias": {"1": 100, "3": 80, "2": 60, "4": 40, "0": 20}, "presence_penalty": 200}
    with serving("--model", tmp_path, "--threads=1") as server:
        message = server.client.chat.completions.create(**script).choices[0].message
        deltas = [each.choices[0].delta for each in server.client.chat.completions.create(**script, stream=True)]
    assert (message.reasoning_content, message.content) == ("a", "b")
    assert [
        "".join(getattr(each, name, None) or "" for each in deltas) for name in ("reasoning_content", "content")
    ] == ["a", "b"]
