"""The fields that evaluation and rollout code sends to vLLM."""

import pytest
from support.tiny import LETTERS

from specrace import SamplingParams

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPT = [3, 4, 5, 6, 7, 8, 9]
ASK = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 4, "seed": 1}
A, B = LETTERS[:2]


@pytest.mark.parametrize(("kind", "value"), [("choice", [A + B]), ("regex", A + B), ("grammar", f'root ::= "{A}{B}"')])
def test_each_spelling_of_a_format(server, kind, value):
    spellings = [{"structured_outputs": {kind: value}}, {f"guided_{kind}": value}]
    spellings += [{"response_format": {"type": kind, kind: value}}, *[{"grammar": value}] * (kind == "grammar")]
    for fields in spellings:
        assert server.post(CHAT, ASK | fields)["choices"][0]["message"]["content"] == A + B
    assert "both set" in server.error(CHAT, ASK | spellings[0] | spellings[1])["message"]
    assert "none of" in server.error(CHAT, ASK | {"structured_outputs": {kind: None}})["message"]


def test_flags_give_defaults(start, flags, tmp_path):
    (grammar := tmp_path / "a.gbnf").write_text(f'root ::= "{B}{A}"')
    assert "give only one" in start(*flags, "--choice", A, "--regex", B)
    for given in ["--choice", B + A], ["--regex", B + A], ["--grammar", grammar]:
        client = start(*flags, *given)
        for fields, text in ({}, B + A), ({"guided_choice": [A]}, A):
            assert client.post(CHAT, json=ASK | fields).json()["choices"][0]["message"]["content"] == text


def test_the_prompt_of_a_completion_is_scored(server, plain):
    scored = plain.generate(PROMPT, SamplingParams(max_tokens=1, logprobs=3, prompt_logprobs=True)).prompt_logprobs
    body = {"prompt": PROMPT, "max_tokens": 3, "prompt_logprobs": 3, "logprobs": 0, "return_token_ids": True, "n": 2}
    for choice in server.post(COMPLETE, body | {"return_tokens_as_token_ids": True})["choices"]:
        first, *positions = choice["prompt_logprobs"]
        assert first is None and choice["prompt_token_ids"] == PROMPT
        for position, own in zip(positions, scored, strict=True):
            expected = {
                str(token.token_id): {"logprob": token.logprob, "rank": rank, "decoded_token": token.text}
                for rank, token in [(own.rank, own), *enumerate(own.top, 1)]
            }
            assert position == expected and next(iter(position)) == str(own.token_id)
        names = [f"token_id:{token}" for token in choice["token_ids"]]
        assert (
            choice["logprobs"]["tokens"]
            == names
            == [name for top in choice["logprobs"]["top_logprobs"] for name in top]
        )
    too_much = body | {"prompt": PROMPT * 100, "n": 128, "prompt_logprobs": 20}
    assert server.error(COMPLETE, too_much)["code"] == "reply_too_large"


def test_a_chat_tells_of_its_prompt_once(server):
    body = ASK | {"prompt_logprobs": 0, "return_token_ids": True, "n": 2}
    whole, (first, *rest) = server.post(CHAT, body), server.post(CHAT, body | {"stream": True})
    assert [int(*position) for position in whole["prompt_logprobs"][1:]] == whole["prompt_token_ids"][1:]
    assert len(whole["prompt_token_ids"]) == whole["usage"]["prompt_tokens"] and whole["choices"][0]["logprobs"] is None
    for name in "prompt_token_ids", "prompt_logprobs":
        assert first[name] == whole[name] and not any(name in event for event in rest)


@pytest.mark.parametrize("length", [20, 100])
def test_128_choices_share_one_prefill(server, length):
    before = server.metric("tokens_total", kind="cached")
    body = {"prompt": (PROMPT * 20)[:length], "n": 128, "max_tokens": 3, "cache_salt": f"rollout {length}"}
    assert len(server.post(COMPLETE, body)["choices"]) == 128
    assert server.metric("tokens_total", kind="cached") - before == 127 * (length - 1)
