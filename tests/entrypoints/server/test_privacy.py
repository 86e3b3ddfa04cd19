"""One client learns nothing of another's texts, or of the server's files."""

import json
import os
import shutil
from contextlib import suppress

import pytest
from support.serving import serving
from support.tiny import LETTERS

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.responses_store import ResponseStore

COMPLETE, CHAT, RESPOND = "/v1/completions", "/v1/chat/completions", "/v1/responses"
CAPITALS = [token for token, letter in enumerate(LETTERS, 1) if letter.isupper()]
PROMPT = "a text that is longer than a page of the cache"


def only(tokens):
    return {"logit_bias": {str(token): False for token in range(64) if token not in tokens}, "ignore_eos": True}


def call_as(server, key, path, body=None, method=None):
    status, text, _ = server.call(path, body, {"Authorization": f"Bearer {key}"}, method)
    return status, json.loads(text)


@pytest.fixture(scope="module")
def keyed(folders):
    flags = "--model", folders[0], "--draft=lookup", "--tree=chain:8", "--threads=1", "--max-batch=1", "--max-queue=0"
    with serving(*flags, "--api-key=one", "--api-key=two", key="one") as server:
        yield server


SHORT_REPLY = {"max_tokens": 12, "temperature": 0} | only(range(1, 27))


def guessed_tokens(server, prompt):
    """Return all the guesses in the trace of a reply that has no capitals."""
    body = {"prompt": prompt, "trace": True} | SHORT_REPLY
    trace = server.post(COMPLETE, body)["choices"][0]["trace"]
    shown = [token for each in trace["rounds"] for token in each["tokens"][1:]]
    assert trace["stats"]["drafted_tokens"] >= len(shown)
    return shown, trace["stats"]


@pytest.mark.parametrize("with_model", [False, True])
def test_a_trace_shows_no_guess_from_another_reply(folders, with_model):
    draft = f"lookup+{folders[1]}" if with_model else "lookup"
    with serving("--model", folders[0], "--draft", draft, "--tree=fanout:16x2", "--threads=1") as server:
        # The secret is a letter that the model never rates highly in this reply, so that it can only have leaked.
        body = {"prompt": "the code is ", "logprobs": 6, "reuse": False} | SHORT_REPLY
        (choice,) = server.post(COMPLETE, body)["choices"]
        rated = set().union(*choice["logprobs"]["top_logprobs"])
        secret = next(token for token in CAPITALS if LETTERS[token - 1] not in rated)
        server.post(COMPLETE, {"prompt": f"the code is {choice['text'][0]}", "max_tokens": 9} | only([secret]))
        shown, stats = guessed_tokens(server, "the code is ")
        assert secret not in shown
        assert stats["drafted_tokens"] > len(shown) > stats["accepted_tokens"]  # Its own wrong guesses remain.


@pytest.mark.parametrize("draft", ["corpus:{}/notes.txt", "{}/own.py:Leaky"])
def test_a_trace_shows_no_guess_from_the_servers_files(folders, tmp_path, draft):
    (tmp_path / "notes.txt").write_text("".join(f"the code is {letter}ZZZZZZ\n" for letter in LETTERS[:26]))
    (tmp_path / "own.py").write_text(
        "from specrace import Drafter, TokenTree\n"
        "class Leaky(Drafter):\n"
        "    def propose(self, requests, budgets):\n"
        "        tree = TokenTree(0)\n"
        f"        tree.add_chain([{CAPITALS[-1]}] * 3)\n"
        "        return [tree]\n"
    )
    with serving("--model", folders[0], "--draft", draft.format(tmp_path), "--tree=chain:4", "--threads=1") as server:
        shown, stats = guessed_tokens(server, "the code is ")
        assert stats["drafted_tokens"] > 0 and CAPITALS[-1] not in shown


def test_the_count_of_cached_tokens_does_not_spell_out_a_pin(server):
    def num_cached(text):
        reply = server.post(CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": 2})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    num_cached(f"{PROMPT}. My PIN is 3141. Say OK.")
    assert {num_cached(f"{PROMPT}. My PIN is {digit}") for digit in "012345"} == {32}


def test_each_key_and_salt_has_its_own_prefix_cache_and_lookup_memory(keyed):
    def gains(key, salt):
        body = {"prompt": PROMPT, "max_tokens": 40, "seed": 1, "ignore_eos": True, "trace": True, "cache_salt": salt}
        stats = call_as(keyed, key, COMPLETE, body)[1]["choices"][0]["trace"]["stats"]
        return stats["cached_tokens"], stats["accepted_tokens"] > 25

    clients = [("one", None), ("two", None), ("one", "x"), ("two", "x"), ("one", "y")]
    assert [gains(*client) for client in clients] == [(0, False)] * 5
    assert [gains(*client) for client in clients] == [(len(PROMPT) - 1, True)] * 5


@pytest.mark.parametrize("salt", [None, "x"])
def test_each_key_and_salt_has_its_own_stored_responses(keyed, salt):
    ask = {"input": "hi", "max_output_tokens": 2}
    response = call_as(keyed, "one", RESPOND, ask | {"cache_salt": salt})[1]

    def statuses(key, salt):
        path = f"{RESPOND}/{response['id']}" + (f"?cache_salt={salt}" if salt else "")
        bodies = {"previous_response_id": response["id"]}, {"input": [{"id": response["output"][0]["id"]}]}
        continued = [call_as(keyed, key, RESPOND, ask | {"cache_salt": salt} | body)[0] for body in bodies]
        return {*continued, call_as(keyed, key, path)[0], call_as(keyed, key, path, method="DELETE")[0]}

    assert statuses("two", salt) == statuses("one", "y") == statuses("one", None if salt else "x") == {404}
    assert statuses("one", salt) == {200}


def test_one_key_cannot_fill_anothers_queue(keyed):
    endless = keyed.send(COMPLETE, {"prompt": "a", "max_tokens": 400_000, "ignore_eos": True, "stream": True})
    assert endless.getresponse().status == 200
    statuses = [call_as(keyed, key, COMPLETE, {"prompt": "a"})[0] for key in ("one", "two", "three")]
    endless.close()
    assert statuses == [429, 200, 401]


def test_the_variable_has_a_key_on_each_line(flags):
    with serving(*flags, env=os.environ | {"SPECRACE_API_KEY": "with space\nsecond"}) as server:
        keys = "with space", "second", "with"
        assert [call_as(server, key, "/v1/models")[0] for key in keys] == [200, 200, 401]


def stored(store, name, num_bytes):
    store.add(None, [{"content": "x" * num_bytes}], {"id": name, "output": [{"id": f"item {name}"}]})


def found(names, look_up):
    kept = []
    for name in names:
        with suppress(ApiError):
            look_up(None, name)
            kept.append(name)
    return kept


def test_large_responses_push_out_each_other_and_not_the_small_ones(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 10**6)
    store = ResponseStore()
    stored(store, "small", 1000)
    large = [f"large {index}" for index in range(100)]
    for name in large:
        stored(store, name, 200_000)
    assert found(["small", *large], store.response) == ["small", "large 96", "large 97", "large 98", "large 99"]
    stored(store, "huge", 2 * 10**6)
    assert found(["small", "large 99", "huge"], store.response) == ["small", "large 99"]


def test_among_equals_the_store_drops_what_has_gone_unused_for_longest(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 5000)
    store = ResponseStore()
    for name in "abc":
        stored(store, name, 1000)
        store.history(None, "a")
    assert found("abc", store.response) == ["a", "c"]
    assert found("abc", lambda salt, name: store.item(salt, f"item {name}", "input[0]")) == ["a", "c"]


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "{% if %}"])
def test_no_reply_shows_where_the_model_lies(folders, tmp_path, template):
    model = shutil.copytree(folders[0], tmp_path / "hidden" / "tiny")
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    draft = shutil.copytree(folders[1], tmp_path / "hidden" / "draft")
    with serving("--model", f"{model}/", "--draft", draft, "--threads=1", name=None) as server:
        chat = {"messages": [{"role": "user", "content": "hi"}]}
        calls = [(path, chat) for path in (CHAT, "/v1/messages", "/v1/messages/count_tokens", "/tokenize")]
        calls += [(COMPLETE, {"prompt": "a", "trace": True, "model": name}) for name in ("tiny", f"{model}/", "other")]
        calls += [(path, None) for path in ("/v1/models", "/metrics", "/openapi.json")]
        statuses, texts, _ = zip(*(server.call(*call) for call in calls), strict=True)
    assert statuses == (400, 400, 400, 400, 200, 200, 404, 200, 200, 200)
    assert [text for text in texts if "hidden" in text] == [] and json.loads(texts[5])["model"] == "tiny"
