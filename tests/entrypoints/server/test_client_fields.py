"""What clients of OpenAI, vLLM and llama.cpp send: honoured, accepted without effect, or refused by name."""

import json
import math

import pytest
from support.serving import serving

from specrace import SamplingParams

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hello there"}]
SEEDED = {"seed": 7, "temperature": 0.9, "max_tokens": 24}
OVERFLOW = "this model's maximum context length is"


def token_ids(server, fields, path=CHAT):
    prompt = {"messages": MESSAGES} if path == CHAT else {"prompt": "abc"}
    return server.post(path, prompt | SEEDED | {"return_token_ids": True} | fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": 2.0, "max_tokens": 9.0}, {"top_k": 2, "max_tokens": 9}),
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"repeat_penalty": 3, "repetition_penalty": 1, "repeat_last_n": -1}, {"repetition_penalty": 3}),
        ({"repeat_penalty": 3, "repetition_penalty": 3, "repeat_last_n": 500_000}, {"repetition_penalty": 3}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"n_predict": -1, "max_tokens": 3}, {"max_tokens": 3}),
        ({"min_tokens": 5, "logit_bias": {"0": 100}}, {"min_tokens": 5, "logit_bias": {0: 100}}),
        ({"logit_bias": [[5, 100], [6, 50], [5, False]]}, {"logit_bias": {5: -math.inf, 6: 50}}),
        ({"logit_bias": {"5": False, "6": 4}}, {"logit_bias": {5: -math.inf, 6: 4}}),
        ({"logit_bias": [["ab", 3], ["b", 1.5]]}, {"logit_bias": {1: 3, 2: 4.5}}),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, None),
    ],
    ids=str,
)
def test_another_servers_spelling_takes_effect(server, plain, fields, expected):
    variables = fields.get("chat_template_kwargs")
    done = plain.generate(MESSAGES, SamplingParams(**SEEDED | (expected or {})), chat_template_kwargs=variables)
    assert token_ids(server, fields) == done.token_ids != token_ids(server, {})


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_limit_of_minus_one_is_no_limit(server, path, name):
    fields = {"max_tokens": None, "min_tokens": 40, "logit_bias": {"0": 100}}
    assert len(token_ids(server, fields | {name: -1}, path)) == 41


def test_a_completion_without_a_limit_has_16_tokens(server):
    assert len(token_ids(server, {"max_tokens": None, "ignore_eos": True}, COMPLETE)) == 16


def test_seed_minus_one_draws_a_seed_and_reports_it(server):
    body = {"prompt": "abc", "seed": -1, "max_tokens": 30, "ignore_eos": True}
    first, second = server.post(COMPLETE, body), server.post(COMPLETE, body)
    assert first["seed"] != second["seed"] and first["choices"] != second["choices"]
    assert server.post(COMPLETE, body | {"seed": first["seed"]})["choices"] == first["choices"]


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
@pytest.mark.parametrize(
    "fields",
    [
        {"verbosity": "low", "cache_prompt": True, "keep_alive": "5m", "store": True, "metadata": {"a": "b"}},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5.0, "dry_multiplier": 0.0, "dry_base": 1.75, "grammar": ""},
        {"repeat_penalty": 1.0, "repeat_last_n": 64, "top_k": 0, "id_slot": -1, "logit_bias": [], "stop": [""]},
        {"repeat_penalty": 3, "presence_penalty": 2, "repeat_last_n": 0},
        {"use_beam_search": False, "skip_special_tokens": True, "min_tokens": 0, "bad_words": [], "model": ""},
    ],
    ids=["hints", "samplers off", "llama.cpp's defaults", "penalties off", "vLLM's defaults"],
)
def test_hints_and_neutral_values_change_nothing(server, path, fields):
    assert token_ids(server, fields, path) == token_ids(server, {}, path)


def test_reasoning_effort_is_a_hint_for_a_model_without_one(smol):
    replies = [token_ids(smol, {"max_tokens": 3, "reasoning_effort": effort}) for effort in (None, "none", "high")]
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 1}, "temprature is not supported; did you mean temperature?"),
        ({"maxTokens": 1}, "maxTokens is not supported; did you mean max_tokens?"),
        ({"mesages": MESSAGES, "messages": None}, "did you mean messages?"),
        ({"cache_promt": True}, "did you mean cache_prompt?"),
        ({"stream_options": {"include_usag": True}}, "did you mean include_usage?"),
        ({"colour": "mine"}, "colour is not supported; drop it"),
        (
            {"structured_outputs": {"structural_tag": "a"}},
            "structured_outputs.structural_tag is not supported; drop it",
        ),
        ({"typical_p": 0.9}, "typical_p is not supported with this value; drop it, or set it to 1"),
        ({"include_reasoning": False}, "include_reasoning is not supported"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n is not supported with a penalty"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty and repetition_penalty differ"),
        ({"json_schema": {}, "guided_json": {}}, "json_schema and guided_json both"),
        ({"documents": [{"text": "a"}]}, "does not read documents"),
        ({"n_predict": -7}, "n_predict is -7; it must be greater than or equal to -1"),
        ({"top_k": 2.5}, "top_k is 2.5; it must be a whole number"),
        ({"min_p": 2}, "min_p is 2.0; it must be a finite number, at least 0 and at most 1"),
        ({"ignore_eos": 1}, "ignore_eos is 1; it must be true or false"),
        ({"logit_bias": [[1, True]]}, "logit_bias[0][1] is True; it must be a number or be False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_reply_is_refused_by_name(server, fields, cause):
    error = server.error(CHAT, {"messages": MESSAGES} | fields)
    assert cause in error["message"] and error["param"] == next(iter(fields))


def test_a_schema_is_found_wherever_a_client_puts_it(smol):
    schema = {"enum": ["owl"]}
    for fields in [
        {"json_schema": schema},
        {"guided_json": schema, "response_format": {"type": "json_object"}},
        {"structured_outputs": {"json": schema}},
        {"response_format": {"type": "json_object", "schema": schema}},
    ]:
        reply = smol.post(CHAT, {"messages": MESSAGES} | SEEDED | fields)
        assert json.loads(reply["choices"][0]["message"]["content"]) == "owl"


def test_the_final_message_can_be_continued(smol):
    messages = [{"role": "user", "content": "Count to five."}, {"role": "assistant", "content": "one, two, three,"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 1}
    for fields in ({"continue_final_message": True}, {"continue_final_message": True, "add_generation_prompt": False}):
        assert smol.post(CHAT, body | fields)["choices"][0]["message"]["content"] == " four"
    counts = [smol.post(CHAT, body | {"add_generation_prompt": flag})["usage"] for flag in (False, True)]
    assert counts[0]["prompt_tokens"] < counts[1]["prompt_tokens"]


def test_allowed_tools_narrow_a_required_call(smol):
    tools = [{"type": "function", "function": {"name": name}} for name in ("get_time", "roll_die")]
    for allowed in tools:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [allowed]}}
        fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 60}
        reply = smol.client.chat.completions.create(model="m", messages=MESSAGES, temperature=0, **fields)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [allowed["function"]["name"]]


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = SEEDED | {"prompt": "abc", "ignore_eos": True, "return_token_ids": True}
    *pieces, last = server.post(COMPLETE, body | {"stream": True, "stream_options": options})
    count = 0
    for piece in pieces:
        count += len(piece["choices"][0]["token_ids"])
        assert piece["usage"] == {"prompt_tokens": 3, "completion_tokens": count, "total_tokens": 3 + count}
    assert last["usage"]["completion_tokens"] == count == 24


def test_every_overflow_has_its_code_and_the_usual_words(smol, flags):
    def chat(text):
        return {"messages": [{"role": "user", "content": text}]}

    many_tokens, many_chars = "a " * 9000, "a" * 300_000
    errors = [
        *(smol.error(CHAT, chat(text) | {"stream": True}) for text in (many_tokens, many_chars)),
        *(smol.error(COMPLETE, {"prompt": each}) for each in (many_chars, ["a", many_tokens], [1] * 100_000)),
        *(
            smol.error(CHAT, chat("a") | {"prediction": {"type": "content", "content": text}})
            for text in (many_tokens, many_chars)
        ),
    ]
    with serving(*flags, "--cache-gb=0.001") as small:
        errors.append(small.error(COMPLETE, {"prompt": many_tokens}))
    assert [(error["code"], OVERFLOW in error["message"]) for error in errors] == [
        ("context_length_exceeded", True)
    ] * 8
