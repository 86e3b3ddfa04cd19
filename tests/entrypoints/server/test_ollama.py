"""Ollama's API, through its official client."""

import json

import httpx
import ollama
import pytest
from support.scripts import write_script
from support.serving import eventually
from support.tiny import LETTERS, TEMPLATE, write_model

from specrace import SamplingParams
from specrace.entrypoints.server.dialects.chat import plain_chat
from specrace.entrypoints.server.dialects.ollama_requests import OllamaChatBody, OllamaGenerateBody
from specrace.entrypoints.server.protocol import parse_body
from specrace.tokenizer.messages import normalize_messages

HELLO = [{"role": "user", "content": "hello"}]
SEEDED = {"seed": 7, "ignore_eos": True, "num_predict": 30}


@pytest.fixture
def connect(start):
    """Start a server in this process, and return the official client of it and a plain one."""

    def connect(*flags, **headers):
        http = start(*flags, "--draft=none")

        def pass_on(request):
            response = http.request(request.method, request.url.path, content=request.content, headers=headers)
            return httpx.Response(response.status_code, content=response.content)

        return ollama.Client("http://127.0.0.1", transport=httpx.MockTransport(pass_on)), http

    return connect


@pytest.fixture
def client(server):
    return ollama.Client(server.root)


def test_a_chat_is_the_same_whole_and_streamed(client, plain):
    expected = plain.generate(HELLO, SamplingParams(seed=7, ignore_eos=True, max_tokens=30))
    whole = client.chat("m:latest", HELLO, options=SEEDED)
    *parts, last = client.chat("m", HELLO, options=SEEDED, stream=True)
    assert whole.message.content == "".join(part.message.content for part in parts) == expected.text
    assert not any(part.done for part in parts) and last.message.content == ""
    for ending in whole, last:
        assert (ending.model, ending.done, ending.done_reason) == ("m", True, "length")
        assert (ending.prompt_eval_count, ending.eval_count) == (expected.stats.prompt_tokens, 30)
        assert min(ending.total_duration, ending.load_duration, ending.prompt_eval_duration, ending.eval_duration) > 0


def test_a_prompt_goes_through_the_template_unless_it_is_raw(client, plain):
    params = SamplingParams(seed=7, ignore_eos=True, max_tokens=30)
    chat = [{"role": "system", "content": "be brief"}, *HELLO]
    assert (
        client.generate("m", "hello", system="be brief", options=SEEDED).response == plain.generate(chat, params).text
    )
    for fields in {"raw": True}, {"template": "{{ .Prompt }}"}:
        parts = client.generate("m", "hello", options=SEEDED, stream=True, **fields)
        assert "".join(part.response for part in parts) == plain.generate("hello", params).text


def test_options_are_applied_and_those_about_hardware_are_passed_over(client, plain):
    sampling = {"seed": 3, "temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.2}
    text = plain.generate(HELLO, SamplingParams(**sampling, repetition_penalty=1.3, min_tokens=30, max_tokens=30)).text
    options = sampling | {"repeat_penalty": 1.3, "repeat_last_n": 64, "min_tokens": 30, "num_predict": 30}
    options |= {"num_ctx": 2048, "num_gpu": 1, "num_thread": 8, "mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1.0}
    assert client.chat("m", HELLO, options=options).message.content == text
    whole = client.chat("m", HELLO, options=SEEDED).message.content
    for no_limit in -1, -2:
        reply = client.chat("m", HELLO, options=SEEDED | {"num_predict": no_limit, "stop": [whole[20:26]]})
        assert (reply.message.content, reply.done_reason) == (whole.partition(whole[20:26])[0], "stop")


def test_every_option_of_the_official_client_is_known():
    options = dict.fromkeys(ollama.Options.model_fields, 1) | {"mirostat": 0, "stop": ["a"]}
    body = parse_body(OllamaChatBody, {"messages": HELLO, "options": options}).translated()
    assert (body.max_tokens, body.stop, body.stream) == (1, ["a"], True)


def test_a_suffix_makes_a_completion():
    body = parse_body(OllamaGenerateBody, {"suffix": "b"})
    assert not body.is_empty and (body.translated().prompt, body.translated().suffix) == ("", "b")


def test_logprobs_are_those_of_the_library(client, plain):
    expected = plain.generate(HELLO, SamplingParams(seed=7, ignore_eos=True, max_tokens=30, logprobs=2)).logprobs
    parts = client.chat("m", HELLO, options=SEEDED, logprobs=True, top_logprobs=2, stream=True)
    given = [entry for part in parts for entry in part.logprobs or ()]
    assert [(entry.token, entry.logprob, [top.token for top in entry.top_logprobs]) for entry in given] == [
        (entry.text, entry.logprob, [top.text for top in entry.top]) for entry in expected
    ]


def test_think_reaches_the_template(client):
    def size(think):
        return client.chat("m", HELLO, think=think, options={"num_predict": 1}).prompt_eval_count

    assert size(None) == size(True) == size("high") == size(False) - 1


def test_thinking_is_set_apart_and_goes_back_into_the_prompt(thinker):
    client = ollama.Client(thinker.root)
    message, generated = client.chat("m", HELLO).message, client.generate("m", "hello")
    assert (message.thinking, message.content) == (generated.thinking, generated.response) == ("a", "b")
    parts = [part.message for part in client.chat("m", HELLO, stream=True)]
    assert ["".join(getattr(part, name) or "" for part in parts) for name in ("thinking", "content")] == ["a", "b"]
    with_thought, without = (
        client.chat("m", [*HELLO, {"role": "assistant", "content": "b", "thinking": thought}, *HELLO])
        for thought in ("ccc", None)
    )
    assert with_thought.prompt_eval_count == without.prompt_eval_count + 3


def test_a_last_message_from_the_assistant_is_continued_within_the_thinking_budget(thinker):
    options = {"temperature": 0, "frequency_penalty": -500, "num_predict": 9}  # The model repeats itself.
    client, begun = ollama.Client(thinker.root), [*HELLO, {"role": "assistant", "content": "<think>"}]
    for budget, thought in (3, "aaa"), (None, "a" * 9):
        assert client.chat("m", begun, options=options | {"thinking_budget": budget}).message.thinking == thought


def test_calls_have_objects_as_arguments_and_formats_are_enforced(connect, tmp_path):
    pieces = ["<tool_call>", '{"name": "add", "arguments": {"a": 1}}', "</tool_call>"]
    client, _ = connect(write_script(tmp_path, pieces, others='{}":,' + LETTERS), "--served-model-name=m")

    def add(a: int):
        """Add one."""

    whole = client.chat("m", HELLO, tools=[add])
    streamed = [
        call for part in client.chat("m", HELLO, tools=[add], stream=True) for call in part.message.tool_calls or ()
    ]
    (call,) = whole.message.tool_calls
    assert (call.function.name, call.function.arguments, whole.done_reason) == ("add", {"a": 1}, "stop")
    assert streamed == [call] and whole.message.content == ""
    history = [*HELLO, whole.message, {"role": "tool", "tool_name": "add", "content": "2"}]
    assert client.chat("m", history, tools=[add]).prompt_eval_count > whole.prompt_eval_count

    schema = {"type": "object", "properties": {"a": {"const": "b"}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(client.chat("m", HELLO, format=schema, options={"seed": 1}).message.content) == {"a": "b"}
    assert client.generate("m", "hello", format="json", options={"num_predict": 1}).response.startswith("{")


def test_a_tool_may_have_the_empty_values_of_go():
    tool = {"type": "", "function": {"name": "f", "parameters": {"type": "", "properties": None}}}
    chat = parse_body(OllamaChatBody, {"messages": HELLO, "tools": [tool]}).translated()
    assert chat.tools == [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def test_a_result_answers_the_call_that_it_names_and_an_old_picture_is_a_placeholder():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgf"]
    results = [{"role": "tool", "tool_name": name, "content": "a"} for name in "gff"]
    given = [{"role": "User", "content": "a", "images": ["aGk="]}, {"role": "assistant", "tool_calls": calls}, *results]
    chat = plain_chat(parse_body(OllamaChatBody, {"messages": given}).translated())
    asked, called, *answers = normalize_messages(chat.messages)
    assert asked == {"role": "user", "content": "[An image was left out here. You cannot see it.]a"}
    assert [answer["tool_call_id"] for answer in answers] == [called["tool_calls"][i]["id"] for i in (1, 0, 2)]


@pytest.mark.parametrize(
    ("fields", "status", "opening"),
    [
        ({"model": "other"}, 404, "there is no such model here; use m"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat is not supported"),
        ({"options": {"temprature": 1}}, 400, "options.temprature is not supported; did you mean temperature?"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 8}}, 400, "repeat_last_n is not supported"),
        ({"options": {"repeat_penalty": 0}}, 400, "repeat_penalty is 0"),
        ({"context": [1]}, 400, "context is not supported"),
        ({"template": "{{ .System }}"}, 400, "template is not supported"),
        ({"raw": True, "system": "a"}, 400, "system has no place"),
        ({"images": [b"a"]}, 400, "images[0] is of type 'image'"),
        ({"messages": [HELLO[0] | {"images": [b"a"]}]}, 400, "messages[0].images[0] is of type 'image'"),
    ],
)
def test_errors_name_their_cause(client, fields, status, opening):
    ask, fields = (client.chat, fields) if "messages" in fields else (client.generate, {"prompt": "a"} | fields)
    with pytest.raises(ollama.ResponseError) as caught:
        ask(**{"model": "m"} | fields)
    assert caught.value.status_code == status and caught.value.error.startswith(opening)


def test_no_request_changes_the_models(client, server):
    for change in client.pull, client.push, client.create, client.delete:
        with pytest.raises(ollama.ResponseError, match="cannot download, make or delete"):
            change("m")
    assert server.error("/api/nothing", None, 404).startswith("there is no route GET /api/nothing")


def test_curl_needs_no_content_type_and_a_web_page_does(server):
    body, form = {"prompt": "a", "options": SEEDED}, {"Content-Type": "application/x-www-form-urlencoded"}
    status, text, headers = server.call("/api/generate", body, form)
    assert (status, headers["Content-Type"]) == (200, "application/x-ndjson")
    assert json.loads(text.splitlines()[-1])["eval_count"] == 30
    for origin, status in ("http://localhost:3000", 415), ("https://example.com", 403), ("null", 403):
        assert server.call("/api/generate", body, form | {"Origin": origin})[0] == status
    assert server.call("/", method="HEAD")[0] == 200


def test_a_stream_keeps_its_client_waiting_and_reports_an_error(connect, tmp_path, monkeypatch):
    monkeypatch.setattr("specrace.entrypoints.server.streaming._KEEP_ALIVE_S", 0)
    monkeypatch.setattr("specrace.entrypoints.server.streaming._TOKEN_BYTES", 10**6)
    client, _ = connect(write_script(tmp_path, ["a"], others=LETTERS[1:], is_endless=True), "--served-model-name=m")
    # The stop string holds the text back, so that there is nothing to send.
    first, *_ = client.chat("m", HELLO, options={"stop": ["a" * 200], "num_predict": 150}, stream=True)
    assert (first.message.content, first.done) == ("", False)
    with pytest.raises(ollama.ResponseError, match="memory for replies is full"):
        list(client.chat("m", HELLO, stream=True))


def test_models_are_listed_shown_loaded_and_closed(connect, tmp_path):
    first, second = write_model(tmp_path / "a"), write_model(tmp_path / "b", max_position_embeddings=300)
    flags = first, second, "--api-key=secret", "--temperature=0.5", "--max-tokens=20"
    client, http = connect(*flags, authorization="Bearer secret")

    def running():
        return {model.model: model.context_length for model in client.ps().models}

    assert [model.model for model in client.list().models] == ["a", "b"] and running() == {"a": 512, "b": 300}
    loaded = client.show("b")
    assert client.generate("b", keep_alive="0s").done_reason == "unload"
    assert client.show("b") == loaded and running() == {"a": 512}
    assert (loaded.modelinfo["general.architecture"], loaded.modelinfo["llama.context_length"]) == ("llama", 300)
    assert (loaded.capabilities, loaded.template) == (["completion", "tools", "thinking"], TEMPLATE)
    assert {"num_ctx 300", "temperature 0.5"} < set(loaded.parameters.splitlines())
    assert client.chat("b", keep_alive="10m").done_reason == "load" and "b" in running()
    for is_raw in False, True:  # The server's limit holds for a client that sends none.
        assert client.generate("b", "a", raw=is_raw, options={"ignore_eos": True}).eval_count == 20
    eventually(lambda: client.chat("b", keep_alive=0) and "b" not in running())

    assert str(tmp_path) not in f"{loaded} {client.list()} {client.ps()}"
    for refused in http.get("/api/tags"), http.get("/api/version"), http.post("/api/chat", json={}):
        assert refused.status_code == 401 and refused.json()["error"].startswith("the API key is missing")
