"""The routes, through OpenAI's own client, against the library's plain decoding."""

import json
import math

import openai
import pytest
from support.serving import serving

from specrace import SamplingParams
from specrace.engine.api import core_of
from specrace.entrypoints.server import limits

CHAT = [{"role": "user", "content": "hello there"}]
SEEDED = {"model": "m", "seed": 7, "temperature": 0.9, "max_tokens": 24}
IDS = {"return_token_ids": True}


def params(**changes):
    return SamplingParams(**{"seed": 7, "temperature": 0.9, "max_tokens": 24} | changes)


def test_a_chat_is_the_librarys_text(server, plain):
    done, reply = plain.generate(CHAT, params()), server.client.chat.completions.create(messages=CHAT, **SEEDED)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason, reply.seed) == (done.text, done.finish_reason, 7)
    assert (usage.prompt_tokens, usage.completion_tokens) == (done.stats.prompt_tokens, len(done.token_ids))


@pytest.mark.parametrize(
    ("fields", "extra", "expected"),
    [
        ({"frequency_penalty": 2, "presence_penalty": -1}, {}, {"frequency_penalty": 2, "presence_penalty": -1}),
        ({"logit_bias": {"5": 4, "0": -100}}, {"min_p": 0.1}, {"logit_bias": {5: 4, 0: -100}, "min_p": 0.1}),
        ({"top_p": 0.5}, {"top_k": 3, "repetition_penalty": 2}, {"top_p": 0.5, "top_k": 3, "repetition_penalty": 2}),
        ({"max_completion_tokens": 3, "stop": None, "user": "u"}, {"top_k": -1}, {"max_tokens": 3}),
        (
            {"stop": [f"unseen{n}" for n in range(34)] + list("abcdefghijklmnopqrstuvwxyz .,:")},
            {},
            {"stop": list("abcdefghijklmnopqrstuvwxyz .,:")},
        ),
    ],
)
def test_sampling_fields_take_effect(server, plain, fields, extra, expected):
    reply = server.client.chat.completions.create(messages=CHAT, **SEEDED | fields, extra_body=extra | IDS)
    assert reply.choices[0].token_ids == plain.generate(CHAT, params(**expected)).token_ids
    assert reply.choices[0].token_ids != plain.generate(CHAT, params()).token_ids


def test_parts_roles_and_template_variables(server, plain):
    parts = [{"type": "text", "text": "hello "}, {"type": "text", "text": "there"}]
    messages = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    variables = {"enable_thinking": False}
    done = plain.generate([{"role": "system", "content": "be brief"}, *CHAT], params(), chat_template_kwargs=variables)
    for fields in ({"chat_template_kwargs": variables}, {"reasoning_effort": "none"}):
        reply = server.client.chat.completions.create(messages=messages, **SEEDED, extra_body=fields)
        assert reply.choices[0].message.content == done.text


def test_a_drawn_seed_is_reported_and_repeats_all_choices(server):
    first = server.client.chat.completions.create(model="m", messages=CHAT, n=3, max_tokens=20)
    again = server.client.chat.completions.create(model="m", messages=CHAT, n=3, max_tokens=20, seed=first.seed)
    assert first.choices == again.choices and len({choice.message.content for choice in first.choices}) == 3


def test_every_response_and_chunk_has_the_fingerprint(server, plain):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    for path, prompt in ("/v1/chat/completions", {"messages": CHAT}), ("/v1/completions", {"prompt": "a"}):
        replies = [server.post(path, SEEDED | prompt), *server.post(path, SEEDED | prompt | streamed)]
        assert {reply["system_fingerprint"] for reply in replies} == {core_of(plain).fingerprint}


def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = SEEDED | {"messages": CHAT, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**fields)
    *pieces, last = server.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len(whole.choices) == 2
    for choice in whole.choices:
        own = [piece.choices[0] for piece in pieces if piece.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry.model_dump() for each in own for entry in each.logprobs.content]
        assert streamed == [entry.model_dump() for entry in choice.logprobs.content]
        assert own[0].delta.role == "assistant" and len(own) < len(streamed)  # so guesses were accepted


def test_a_stop_inside_a_round_trims_everything_alike(server, plain):
    text = plain.generate(CHAT, params(ignore_eos=True)).text
    for start in range(4, 12):
        done = plain.generate(CHAT, params(stop=text[start : start + 2], logprobs=0))
        reply = server.client.chat.completions.create(
            messages=CHAT, **SEEDED, stop=text[start : start + 2], logprobs=True
        )
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (done.text, len(done.token_ids))
        assert [each.logprob for each in reply.choices[0].logprobs.content] == [each.logprob for each in done.logprobs]


@pytest.mark.parametrize("prompts", [["abc", "hello"], [[1, 2, 3], [8, 5, 12, 12, 15]]], ids=["texts", "ids"])
def test_completions_take_lists_of_prompts(server, plain, prompts):
    reply = server.client.completions.create(prompt=prompts, n=2, **SEEDED)
    expected = [done.text for done in plain.generate_many(["abc", "hello"], params())]
    assert [choice.text for choice in reply.choices[::2]] == expected and reply.usage.prompt_tokens == 8
    assert server.client.completions.create(prompt=prompts[0], **SEEDED).choices[0].text == expected[0]


def test_echo_scores_the_prompt_as_generating_it_did(server, plain):
    done = plain.generate([1, 2], params(max_tokens=300, ignore_eos=True, logprobs=1, logit_bias={0: -math.inf}))
    text, path = [1, 2, *done.token_ids], "/v1/completions"
    for _ in range(2):  # the second time, the prompt is in the cache
        # The client's types lack the null that OpenAI itself gives for the first token.
        body = json.loads(server.call(path, {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 0})[1])
        table = body["choices"][0]["logprobs"]
        assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
        assert table["token_logprobs"][2:] == [each.logprob for each in done.logprobs]
        assert [max(top.values()) for top in table["top_logprobs"][2:]] == [
            each.top[0].logprob for each in done.logprobs
        ]
        assert (body["choices"][0]["text"], table["text_offset"]) == ("ab" + done.text, list(range(302)))
        assert body["usage"]["completion_tokens"] == 0
    events = server.call(path, SEEDED | {"prompt": "abc", "echo": True, "stream": True})[1].split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    streamed = "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events[:-2])
    assert streamed == "abc" + plain.generate("abc", params()).text


def test_a_prediction_saves_calls_and_is_counted(flags, plain):
    fields = SEEDED | {"messages": CHAT, "max_tokens": 120, "logit_bias": {"0": -100}, "seed": 99}
    text = plain.generate(CHAT, params(max_tokens=120, logit_bias={0: -100}, seed=99)).text
    prediction = {"type": "content", "content": text[:60] + "55555" + text[60:]}
    with serving(*flags, "--draft=lookup", "--tree=dynamic:15") as server:
        reply = server.client.chat.completions.create(**fields, prediction=prediction)
        assert server.metric("tokens_per_target_call_count") < 30
    counts = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (120, 5)


def test_a_follow_up_turn_reads_only_what_is_new(server):
    def turn(messages):
        return server.client.chat.completions.create(messages=messages, **SEEDED, logit_bias={"0": -100})

    opening = [{"role": "user", "content": "a long question " * 40}]
    first = turn(opening)
    turn([{"role": "user", "content": "somebody else"}])
    second = turn([*opening, {"role": "assistant", "content": first.choices[0].message.content}, *CHAT])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    assert server.call("/health")[0] == 200
    names = ("tokens_per_target_call_sum", "first_token_seconds_count", "reply_seconds_count")
    before = [server.metric(name) for name in names]
    usage = server.client.chat.completions.create(messages=CHAT, **SEEDED).usage
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [
        usage.completion_tokens - 1,
        1,
        1,
    ]
    accepted = [server.metric("rounds_accepted_total", depth=depth) for depth in "12"]
    assert server.metric("rounds_guessed_total", depth="1") > accepted[0] > accepted[1] > 0


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": "hot"}, "temperature is 'hot'; it must be a number"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"seed": 2**70}, "seed is"),
        ({"n": limits.CHOICES + 1}, "n is 129; it must be less than or equal to 128"),
        ({"stop": ["x"] * (limits.STOPS + 1)}, "at most 64 items"),
        ({"stop": "x" * 1000}, "at most 256 characters"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"logit_bias": {"999": 1}}, "token id in logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias's key is 'x'"),
        ({"messages": []}, "messages is []; it must have at least 1 item"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            "not text",
        ),
        ({"messages": [{"role": "user", "content": "a" * 500_000}]}, "the prompt has"),
        (
            {"messages": [*CHAT, {"role": "assistant", "content": "", "function_call": {"name": "f"}}]},
            "has function_call",
        ),
        ({"chat_template_kwargs": {"documents": []}}, "does not read documents"),
        ({"prediction": {"type": "content", "content": "a" * 500_001}}, "prediction is longer"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"draft": "/some/folder"}, "draft is not supported"),
        ({"modalities": ["audio"]}, "modalities[0] is 'audio'; it must be 'text'"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "x" * 70_000}}}},
            "larger than",
        ),
        ({"metadata": nested(limits.NESTING)}, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_a_400_that_names_it(server, fields, cause, stream):
    status, text, _ = server.call("/v1/chat/completions", {"messages": CHAT, "stream": stream} | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["/v1/completions", {"prompt": "a", "best_of": 2}], 400),
        (["/v1/completions", {"prompt": "a", "suffix": "b"}], 400),
        (["/v1/completions", {"prompt": ["a"] * 20, "n": 10}], 400),
        (["/v1/completions", {"prompt": []}], 400),
        (["/v1/completions", {"prompt": [64]}], 400),
        (["/v1/completions", '{"prompt": "a", "temperature": NaN}'], 400),
        (["/v1/completions", '{"prompt": '], 400),
        (["/v1/completions", b"\xff\xfe\xfd"], 400),
        (["/v1/completions", "[" * 100_000], 400),
        (["/v1/completions", '{"prompt": "a"}', {"Content-Type": "text/plain"}], 415),
        (["/v1/completions", "{}", {"Content-Length": str(limits.BODY_BYTES + 1)}], 413),
        (["/v1/completions", iter([b" " * limits.BODY_BYTES, b"{}"])], 413),
        (["/v1/completions"], 405),
        (["/v1/embeddings", {"input": "a"}], 404),
    ],
)
def test_other_failures_have_the_same_shape(server, arguments, expected):
    status, text, _ = server.call(*arguments)
    assert status == expected and json.loads(text)["error"]["message"]


def test_brackets_in_a_string_are_no_nesting(server):
    assert server.call("/v1/completions", {"prompt": 'a\\"' + "[" * 200, "user": "\\", "max_tokens": 1})[0] == 200


def test_a_request_cannot_name_another_model(server, folders):
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.chat.completions.create(model=str(folders[1]), messages=CHAT)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
