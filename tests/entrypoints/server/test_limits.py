"""Huge bodies, silent connections, unread replies and the drain deadline.

Time-outs are shortened by flags, and tests only wait for them to strike, so the clock's speed does not matter.
"""

import contextlib
import http.client
import json
import select
import signal

import pytest
from support.serving import PATIENCE_S, events_in, eventually, serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": "abc", "max_tokens": 400_000, "ignore_eos": True}
MEGABYTES = ENDLESS | {"n": 16, "max_tokens": 200, "logprobs": 20}  # its reply has about two
HALF_HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
HALF_BODY = HALF_HEADERS + b"Content-Type: application/json\r\nContent-Length: 100\r\n\r\n{"


@pytest.fixture(scope="module")
def quick_flags(folders):
    return ["--model", folders[0], "--draft=none", "--threads=1", "--device=cpu"]


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, json.load(response)["error"]


@pytest.mark.parametrize(
    ("make_fields", "cause"),
    [
        (lambda: {"logit_bias": {f"x{index}": "" for index in range(200_000)}}, "at most 1024 items"),
        (lambda: {"logit_bias": [["x", "y"]] * 50_000}, "at most 1024 items"),
        (lambda: {"chat_template_kwargs": {"a": [0] * 100_000}}, "chat_template_kwargs is larger"),
        (lambda: {"tool_choice": {"a": [0] * 100_000}}, "tool_choice is larger"),
        (lambda: {"metadata": {"a": [[]] * 200_000}}, "more than 100000 arrays and objects"),
        (lambda: dict.fromkeys(map(str, range(100_000)), 0), "more than 256 fields"),
    ],
    ids=["biases", "pairs", "variables", "tool_choice", "arrays", "fields"],
)
def test_a_size_is_refused_before_the_contents(server, make_fields, cause):
    assert cause in server.error(CHAT, {"messages": MESSAGES, "max_tokens": 1} | make_fields())["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_limits_hold_in_every_encoding(server, encoding):
    # One byte of this character is a quotation mark in UTF-16 and UTF-32.
    template = '{{"user": "\u2200", "prompt": "a", "max_tokens": 1, "metadata": {}}}'
    assert server.call(COMPLETE, template.format("{}").encode(encoding))[0] == 200
    deep = template.format('{"a": ' + "[" * 99 + "]" * 99 + "}")
    assert "nested deeper" in server.error(COMPLETE, deep.encode(encoding))["message"]


@pytest.mark.parametrize("body", ["[]", '{"seed": ' + "9" * 5000 + "}"], ids=["array", "digits"])
def test_odd_json_is_the_clients_fault(server, body):
    assert "the body" in server.error(COMPLETE, body)["message"]


def test_the_bodies_of_open_requests_are_bounded_together(server):
    size = 4 * 2**20
    almost_whole = HALF_BODY.replace(b"100", b"%d" % size) + b" " * (size - 2)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect(almost_whole)) for _ in range(65)]
        answered, _, _ = select.select(clients, [], [], PATIENCE_S)
        assert response_on(answered[0])[0] == 429
        assert server.call("/health")[0] == 200
    eventually(lambda: server.call(COMPLETE, {"prompt": "a", "user": "u" * 10_000})[0] == 200)


def test_a_trailing_slash_is_served_without_a_redirect(server):
    assert server.call(COMPLETE + "/", {"prompt": "a"})[0] == server.call("/health/")[0] == 200
    status, text, headers = server.call("/openapi.json/?mine", None, {"Host": "localhost:7777"})
    assert status == 404 and "mine" not in text + str(headers) and "7777" not in text + str(headers)


def test_clients_that_fall_silent_are_dropped_and_a_busy_reply_is_not(quick_flags):
    with serving(*quick_flags, "--client-timeout=1", "--max-batch=17") as server:
        waiting = server.send(COMPLETE, ENDLESS)
        clients = [server.connect(data) for data in (b"", HALF_HEADERS, HALF_BODY)]
        answered = server.connect(b"GET /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert response_on(answered)[0] == 404
        answered.sendall(HALF_HEADERS)
        non_reader = server.send(COMPLETE, ENDLESS | {"n": 16, "logprobs": 20, "stream": True})

        assert clients[0].recv(1) == clients[1].recv(1) == answered.recv(1) == b""
        assert response_on(clients[2])[0] == 408
        eventually(lambda: server.metric("replies_total", outcome="cancelled") == 16)
        assert (server.metric("replies_running"), server.metric("unread_bytes")) == (1, 0)
        assert server.notices == []
        for client in (waiting, non_reader, answered, *clients):
            client.close()


def test_silent_connections_cannot_use_up_the_descriptors(quick_flags):
    with (
        serving(*quick_flags, "--client-timeout=1000", max_descriptors=128) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.send(COMPLETE, ENDLESS).close)
        eventually(lambda: server.metric("replies_running") == 1)
        for data in [b"", HALF_BODY] * 100:  # either kind alone is more than the server keeps open
            stack.enter_context(server.connect(data))
        assert server.post(COMPLETE, {"prompt": "abc"})["choices"]
        assert server.metric("replies_running") == 1
        assert server.notices == []


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_notices_what_a_slow_reader_takes(server, stream):
    """At 8 KB a second, a reader takes 480 KB within the time-out. Large buffers in the kernel would hide that."""
    before = server.metric("replies_total", outcome="length")
    with contextlib.closing(server.send(COMPLETE, MEGABYTES | {"stream": stream})) as connection:
        eventually(lambda: server.metric("replies_total", outcome="length") == before + 16)
        unread = eventually(lambda: (count := server.metric("unread_bytes")) > 10**6 and count)
        response = connection.getresponse()
        data = response.read(480_000)
        eventually(lambda: server.metric("unread_bytes") < unread)
        text = (data + response.read()).decode()
    assert "choices" in (events_in(text)[-1] if stream else json.loads(text))


def test_unread_replies_are_bounded_and_the_largest_gives_way(quick_flags):
    def echoed(megabytes):
        """The tokenizer drops "~", so this reply is large and takes no work."""
        return {"prompt": "a" + "~" * int(megabytes * 10**6 / 16), "echo": True, "n": 16, "max_tokens": 1}

    with serving(*quick_flags, "--buffer-mb=2") as server:
        modest = server.send(COMPLETE, echoed(0.8))
        eventually(lambda: server.metric("unread_bytes"))
        greedy = server.send(COMPLETE, MEGABYTES | {"max_tokens": 400_000, "stream": True})
        eventually(lambda: server.metric("replies_total", outcome="cancelled") == 16)
        assert events_in(greedy.getresponse().read().decode())[-1]["error"]["code"] == "buffer_full"
        assert len(json.load(modest.getresponse())["choices"]) == 16

        # Half of a JSON body cannot be followed by an error.
        begun = server.send(COMPLETE, echoed(1.9))
        eventually(lambda: server.metric("unread_bytes"))
        smaller = server.send(COMPLETE, echoed(1.1))
        assert len(json.load(smaller.getresponse())["choices"]) == 16
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            begun.getresponse().read()

        assert server.error(COMPLETE, echoed(3), 503)["code"] == "buffer_full"
        assert server.metric("unread_bytes") == 0 and server.notices == []


def test_a_response_that_would_outgrow_the_memory_for_replies_gets_no_work_beyond_it(quick_flags):
    scored = {"prompt": "abcdefghij" * 100, "echo": True, "logprobs": 20, "max_tokens": 0}
    with serving(*quick_flags, "--buffer-mb=8") as server:
        for body in scored | {"n": 2}, scored | {"prompt": [scored["prompt"]] * 2, "stream": True}, ENDLESS, MEGABYTES:
            error = server.error(COMPLETE, body)
            assert error["code"] == "reply_too_large" and "--buffer-mb is 8" in error["message"]
        assert server.metric("replies_total") == 0
        assert len(server.post(COMPLETE, scored)["choices"][0]["logprobs"]["tokens"]) == 1000

        # This one might have stopped early, so it runs until it reaches the limit.
        unbounded = MEGABYTES | {"max_tokens": 400_000, "stop": "never ever"}
        assert server.error(COMPLETE, unbounded, 503)["code"] == "buffer_full"
        eventually(lambda: server.metric("replies_total", outcome="cancelled") == 16)
        assert server.metric("tokens_total", kind="new") < 100_000


@pytest.mark.parametrize(("drain_s", "signals"), [(0, [signal.SIGTERM]), (1000, [signal.SIGTERM, signal.SIGINT])])
def test_at_the_drain_deadline_open_requests_get_errors_and_the_process_exits(quick_flags, drain_s, signals):
    with serving(*quick_flags, f"--drain-seconds={drain_s}", "--max-batch=17") as server:
        whole = server.send(COMPLETE, ENDLESS)
        unread = server.send(COMPLETE, ENDLESS | {"stream": True, "n": 16, "logprobs": 20})
        eventually(lambda: server.metric("replies_running") == 17)
        queued = server.send(COMPLETE, ENDLESS | {"stream": True})
        uploading, silent = server.connect(HALF_BODY), server.connect()
        eventually(lambda: server.metric("replies_waiting") == 1 and server.metric("unread_bytes"))
        for each in signals:
            server.process.send_signal(each)
            assert silent.recv(1) == b""

        assert server.process.wait(60) == 0
        errors = [events_in(each.getresponse().read().decode())[-1]["error"] for each in (unread, queued)]
        statuses, others = zip(response_on(whole.sock), response_on(uploading), strict=True)
        assert statuses == (503, 503)
        assert [error["code"] for error in [*errors, *others]] == ["server_shutting_down"] * 4
        assert server.notices == []


def test_the_process_exits_although_the_engine_hangs(folders, tmp_path):
    (tmp_path / "own.py").write_text(
        "import sys, threading\n"
        "from specrace import Drafter\n"
        "class Stuck(Drafter):\n"
        "    def propose(self, requests, budgets):\n"
        "        print('stuck', file=sys.stderr, flush=True)\n"
        "        threading.Event().wait()\n"
    )
    drafter = f"{tmp_path}/own.py:Stuck"
    with serving("--model", folders[0], "--draft", drafter, "--tree=chain:2", "--drain-seconds=0") as server:
        connection = server.send(COMPLETE, ENDLESS)
        eventually(lambda: "stuck\n" in server.log)
        server.process.send_signal(signal.SIGTERM)
        assert response_on(connection.sock)[0] == 503
        assert server.process.wait(60) == 0
