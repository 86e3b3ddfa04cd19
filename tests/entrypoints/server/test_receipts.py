import json

import pytest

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
    assert plain.verify(receipt).message == "all 9 tokens follow"


def test_each_choice_has_its_own(server, plain):
    body = {"prompt": ["a", "b"], "n": 3, "receipt": True, "ignore_eos": True}
    choices = server.post("/v1/completions", body)["choices"]
    assert [plain.verify(choice["receipt"]).completion.text for choice in choices] == [each["text"] for each in choices]
