"""Many clients at once, rude ones among them, and the process's own life."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.serving import eventually, serving
from support.tiny import SMOL_135M, write_model

from specrace import SamplingParams
from specrace.entrypoints.cli.app import run

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "abc", "max_tokens": 400_000, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer"}}}
SCHEMA |= {"required": ["colour", "count"], "additionalProperties": False}


def test_32_mixed_requests_each_equal_their_solo_reply(smol):
    def body(index):
        messages = [{"role": "user", "content": f"Describe {index} apples."}]
        own = [
            {"temperature": 0},
            {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5},
            {
                "temperature": 0.7,
                "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
            },
            {"temperature": 1.2, "top_k": 20, "n": 2},
            {"stream": True, "max_tokens": 5000, "ignore_eos": True},
            {"temperature": "warm"},
        ][index % 6]
        return {"messages": messages, "seed": index, "max_tokens": 14, "return_token_ids": True} | own

    def outcome(index, server=smol):
        if body(index).get("stream"):
            connection = server.send(CHAT, body(index))
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: {")
            return connection.close()
        status, text, _ = server.call(CHAT, body(index))
        assert status == (400 if index % 6 == 5 else 200)
        return [choice["token_ids"] for choice in json.loads(text).get("choices", [])]

    with ThreadPoolExecutor(32) as threads:
        together = list(threads.map(outcome, range(32)))
    with serving("--model", SMOL_135M, "--weights=q8", "--device=cpu", "--draft=none", "--no-reuse") as idle:
        assert together == [outcome(index, idle) for index in range(32)]
    eventually(lambda: smol.metric("replies_total", outcome="cancelled") == 5)
    assert "apples" not in smol.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_work(server, stream):
    before = server.metric("replies_total", outcome="cancelled")
    connection = server.send(COMPLETE, ENDLESS | {"stream": stream, "n": 2})
    eventually(lambda: server.metric("replies_running") == 2)
    connection.close()
    eventually(lambda: server.metric("replies_total", outcome="cancelled") == before + 2)
    assert server.metric("replies_running") == 0


def test_a_reader_that_takes_nothing_holds_nobody_up(server, plain):
    before = server.metric("replies_total", outcome="length")
    # That is more than the sockets' buffers hold.
    flood = ENDLESS | {"stream": True, "n": 16, "max_tokens": 500, "logprobs": 20}
    connection = server.send(COMPLETE, flood)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    eventually(lambda: server.metric("replies_total", outcome="length") == before + 16)
    reply = server.client.completions.create(model="m", prompt="abc", seed=1, max_tokens=9)
    assert reply.choices[0].text == plain.generate("abc", SamplingParams(seed=1, max_tokens=9)).text
    connection.close()


def test_a_full_queue_turns_requests_away_and_a_waiting_one_can_leave(flags):
    with serving(*flags, "--max-batch=1", "--max-queue=1") as server:
        running = server.send(COMPLETE, ENDLESS)
        eventually(lambda: server.metric("replies_running") == 1)
        waiting = server.send(COMPLETE, ENDLESS | {"stream": True})
        eventually(lambda: server.metric("replies_waiting") == 1)
        with pytest.raises(openai.RateLimitError) as caught:
            server.client.completions.create(model="m", prompt="abc")
        assert caught.value.response.headers["Retry-After"] == "1"
        assert server.metric("requests_turned_away_total") == 1

        waiting.close()
        eventually(lambda: server.metric("replies_waiting") == 0)
        queued = server.send(COMPLETE, {"prompt": "abc"})
        running.close()
        assert queued.getresponse().status == 200


def test_sigterm_finishes_open_requests_and_takes_no_more(flags):
    with serving(*flags, "--max-batch=1") as server:
        blocking = server.send(COMPLETE, ENDLESS)
        eventually(lambda: server.metric("replies_running") == 1)
        queued = server.send(COMPLETE, ENDLESS | {"max_tokens": 50})
        eventually(lambda: server.metric("replies_waiting") == 1)
        server.process.send_signal(signal.SIGTERM)

        def is_refused():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        eventually(is_refused)
        blocking.close()
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 50
        assert server.process.wait(60) == 0


def test_the_key_cors_and_no_reuse(flags, server):
    page = "http://localhost:3000"
    preflight = {"Origin": page, "Access-Control-Request-Method": "POST", "Authorization": ""}
    assert "Access-Control-Allow-Origin" not in server.call(CHAT, None, preflight, "OPTIONS")[2]
    with serving(
        *flags, "--allow-origin", page, "--no-reuse", key="s3", env=os.environ | {"SPECRACE_API_KEY": "s3"}
    ) as own:
        assert own.call(CHAT, None, preflight, "OPTIONS")[2]["Access-Control-Allow-Origin"] == page
        assert own.call(CHAT, None, preflight | {"Origin": "http://localhost:1"}, "OPTIONS")[0] == 400
        for wrong in ("", "Bearer", "Bearer s", "Bearer s33", "Basic s3", "Bearer \xe9"):
            statuses = [
                own.call(path, None, {"Authorization": wrong})[0] for path in ("/v1/models", "/metrics", "/health")
            ]
            assert statuses == [401, 401, 200]
        for _ in range(2):
            usage = own.client.completions.create(model="m", prompt="a secret " * 20).usage
            assert usage.prompt_tokens_details.cached_tokens == 0


def test_a_failing_request_fails_alone(tmp_path):
    (tmp_path / "own.py").write_text(
        "from specrace import Drafter, TokenTree\n"
        "class Picky(Drafter):\n"
        "    def propose(self, requests, budgets):\n"
        "        if any(request.tokens[0] == 57 for request in requests):  # the Z of the role\n"
        "            raise ValueError('a ' + 'secret')\n"
        "        return [TokenTree(request.tokens[-1]) for request in requests]\n"
    )
    model = write_model(tmp_path / "model", max_position_embeddings=500_000)
    with serving("--model", model, "--draft", f"{tmp_path}/own.py:Picky", "--tree=chain:2", "--threads=1") as server:
        neighbour = server.send(COMPLETE, ENDLESS)
        eventually(lambda: server.metric("replies_running") == 1)
        fields = {"model": "m", "messages": [{"role": "zed", "content": "hi"}], "extra_body": {"ignore_eos": True}}
        with pytest.raises(openai.InternalServerError):
            server.client.chat.completions.create(**fields)
        with pytest.raises(openai.APIError, match="its log says where"):
            for _ in server.client.chat.completions.create(**fields, stream=True):
                pass
        eventually(lambda: server.metric("replies_running") == 1)
        assert server.metric("replies_total") == server.metric("replies_total", outcome="error") == 2
        assert "ValueError" in server.log and "a secret" not in server.log
        neighbour.close()


def test_a_port_in_use_is_reported_before_any_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(["serve", "--model", "./missing", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
