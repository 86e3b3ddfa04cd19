"""What holds in every dialect: seeds, keys, cancellation, traces, and requests that want no drafts or no reuse."""

import json
import re

import anthropic
import ollama
import pytest
from support.serving import eventually, serving

from specrace import SamplingParams

MESSAGES = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
BODIES = {
    "/v1/chat/completions": lambda limit: {"messages": MESSAGES, "max_tokens": limit},
    "/v1/responses": lambda limit: {"instructions": "be brief", "input": "hello", "max_output_tokens": limit},
    "/v1/messages": lambda limit: {"system": "be brief", "messages": MESSAGES[1:], "max_tokens": limit},
}
SEEDED = {"seed": 7, "ignore_eos": True}
in_each_dialect = pytest.mark.parametrize("path", BODIES)


def traced(server, path, **fields):
    reply = server.post(path, BODIES[path](40) | SEEDED | {"trace": True} | fields)
    return reply.get("trace") or reply["choices"][0]["trace"]


def test_one_seed_gives_one_text_through_the_four_dialects(server, plain):
    expected = plain.generate(MESSAGES, SamplingParams(max_tokens=40, **SEEDED)).text
    chat, responses, messages = (make(40) | {"model": "m", "extra_body": SEEDED} for make in BODIES.values())
    assert server.client.chat.completions.create(**chat).choices[0].message.content == expected
    assert server.client.responses.create(**responses).output_text == expected
    assert server.anthropic.messages.create(**messages).content[0].text == expected
    options = SEEDED | {"num_predict": 40}
    assert ollama.Client(server.root).chat("m", MESSAGES, options=options).message.content == expected


@in_each_dialect
def test_a_request_without_drafts_gets_the_same_tokens_one_call_at_a_time(server, path):
    drafted, undrafted = traced(server, path), traced(server, path, speculative=False)
    assert [token["id"] for token in drafted["tokens"]] == [token["id"] for token in undrafted["tokens"]]
    assert sum(bool(token["source"]) for token in drafted["tokens"]) == drafted["stats"]["accepted_tokens"] > 0
    assert (undrafted["stats"]["drafted_tokens"], len(undrafted["rounds"])) == (0, 39)


def test_a_streamed_trace_has_each_round_once_and_with_its_tokens(server):
    path = "/v1/chat/completions"
    events = server.post(path, BODIES[path](40) | SEEDED | {"trace": True, "stream": True})
    tokens, rounds = (
        [each for event in events for each in event["choices"][0]["trace"][part]] for part in ("tokens", "rounds")
    )
    # The drafter learns between requests, so the sources are compared within this one.
    assert [token.pop("source") for token in tokens] == [None, *(name for each in rounds for name in each["sources"])]
    assert tokens == [{name: token[name] for name in tokens[0]} for token in traced(server, path)["tokens"]]
    ids = [token["id"] for token in tokens]
    assert [token for each in rounds for token in each["output"]] == ids[1:]
    assert all(each["tokens"][0] == ids[each["start"] - 1] for each in rounds)


@in_each_dialect
def test_a_request_without_reuse_neither_gains_from_others_nor_helps_them(folders, path):
    with serving("--model", folders[0], "--draft=lookup", "--tree=chain:8", "--threads=1") as server:

        def gains(reuse):
            stats = traced(server, path, reuse=reuse)["stats"]
            return stats["cached_tokens"], stats["accepted_tokens"]

        cold = gains(False)
        assert cold[0] == 0 and gains(False) == gains(True) == cold
        assert all(warm > before for warm, before in zip(gains(True), cold, strict=True))
        assert gains(False) == cold


@in_each_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request(server, path, stream):
    connection = server.send(path, BODIES[path](400_000) | SEEDED | {"stream": stream})
    eventually(lambda: server.metric("replies_running") == 1)
    connection.close()
    eventually(lambda: server.metric("replies_running") == 0)


def test_the_key_guards_everything_but_the_page_and_is_taken_in_both_headers(flags):
    with serving(*flags, "--api-key=secret", key="secret") as server:
        wrong = {"Authorization": "Bearer wrong"}
        for path in *BODIES, "/v1/messages/count_tokens", "/tokenize", "/detokenize":
            assert server.call(path, {"a": 1}, wrong)[0] == 401
        assert server.call("/v1/responses/resp_1", headers=wrong)[0] == 401
        assert [server.call(path, headers=wrong)[0] for path in ("/", "/page/main.js")] == [200, 200]
        assert server.anthropic.messages.create(model="m", **BODIES["/v1/messages"](1)).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.with_options(api_key="wrong").models.list()
        assert "secret" not in server.log


def test_an_unknown_route_names_itself_and_lists_the_others(server):
    message = server.error("/v1/moderations", {"input": "a"}, 404)["message"]
    assert message.startswith("there is no route POST /v1/moderations;")
    for path, methods in json.loads(server.call("/openapi.json")[1])["paths"].items():
        assert all(f"{method.upper()} {path}" in message for method in methods)
    status, _, headers = server.call("/v1/messages")
    assert (status, headers["Allow"]) == (405, "POST")


def test_each_request_gets_one_line_in_the_log_without_its_text(flags):
    with serving(*flags) as server:
        for path, make in BODIES.items():
            server.post(f"{path}?hello", make(3) | SEEDED | {"reuse": False})
        server.call("/no%0Asuch")
        eventually(lambda: "such" in server.log)
        logged = server.log.partition("The chat page")[2].splitlines()[1:]
    lines = [re.sub(r"^\S+ \S+ | in [\d.]+ s|, \d target calls", "", each) for each in logged]
    counts = "21 prompt tokens (0 cached), 3 new tokens"
    assert lines == [*(f"127.0.0.1 POST {path} 200: {counts}" for path in BODIES), "127.0.0.1 GET /no%0Asuch 404"]


def test_tokenize_and_detokenize_undo_each_other(smol):
    text = "Grüße, 世界 🙂\n<|im_end|>"
    tokens = smol.post("/tokenize", {"prompt": text})["tokens"]
    assert smol.post("/tokenize", {"content": text})["tokens"] == tokens
    assert smol.post("/detokenize", {"tokens": tokens}) == {"prompt": text, "content": text}


def test_tokenize_gives_pieces_and_applies_the_template(server):
    pieces = server.post("/tokenize", {"content": "ab", "with_pieces": True})["tokens"]
    assert pieces == [{"id": 1, "piece": "a"}, {"id": 2, "piece": "b"}]
    reply = server.post("/tokenize", {"messages": MESSAGES, "return_token_strs": True})
    assert ("".join(reply["token_strs"]), reply["count"]) == ("S:be brief\nU:hello\nA:", 21)
    assert "exactly one of" in server.error("/tokenize", {"prompt": "a", "content": "b"})["message"]
    assert "64" in server.error("/detokenize", {"tokens": [1, 64]})["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/responses", {"input": [{"type": "reasoning", "summary": []}]}, "input is empty"),
        ("/v1/responses", {"input": [{"content": "a"}]}, "input[0].role is None; it must be 'user', 'assistant'"),
        ("/v1/messages", {"messages": [{"role": "user"}]}, "messages[0] has no content"),
    ],
)
def test_an_incomplete_message_is_named_in_the_words_of_its_dialect(server, path, body, words):
    assert server.error(path, body)["message"].startswith(words)
