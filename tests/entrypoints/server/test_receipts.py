import json

import pytest

from specrace.entrypoints.cli.app import run

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
BODIES = {
    "/v1/chat/completions": CHAT | {"max_tokens": 9},
    "/v1/completions": {"prompt": "U:hi\nA:", "max_tokens": 9},
    "/v1/responses": {"input": "hi", "max_output_tokens": 9},
    "/v1/messages": CHAT | {"max_tokens": 9},
    "/api/chat": CHAT | {"options": {"num_predict": 9}},
}


def receipts_in(text):
    return [json.JSONDecoder().raw_decode(rest)[0] for rest in text.split('"receipt":')[1:]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_api_gives_one_when_asked(server, plain, path, stream):
    body = BODIES[path] | {"stream": stream, "ignore_eos": True}
    assert receipts_in(server.call(path, body)[1]) == []
    (receipt,) = receipts_in(server.call(path, body | {"receipt": True})[1])
    assert plain.verify(receipt).message == "all 9 tokens follow, but a limit on its length cut the reply off"


def test_each_choice_has_its_own(server, plain):
    body = {"prompt": ["a", "b"], "n": 3, "receipt": True, "ignore_eos": True}
    choices = server.post("/v1/completions", body)["choices"]
    assert [plain.verify(choice["receipt"]).completion.text for choice in choices] == [each["text"] for each in choices]


def test_a_request_for_no_reply_gets_none(server):
    assert server.error("/v1/completions", {"prompt": "a", "max_tokens": 0, "receipt": True})["param"] == "receipt"


@pytest.mark.parametrize("path", BODIES)
def test_a_saved_response_is_valid_only_if_its_reply_was_compared(server, folders, path, tmp_path, capsys):
    (file := tmp_path / "saved.json").write_text(
        server.call(path, BODIES[path] | {"receipt": True, "stream": False})[1]
    )
    status = run(["verify", str(file), f"--model={folders[0]}", "--threads=1", "--device=cpu"])
    assert (status, "save the receipt by itself" in capsys.readouterr().out) == (
        (0, False) if "completions" in path else (1, True)
    )
