"""Every dialect has a thinking budget, under our name and under those of other servers."""

import pytest

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "x"}]
ENDLESS = {"temperature": 0, "frequency_penalty": -500}  # The model repeats what it has written most often.
NAMES = ["thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"]
BEGUN = {"messages": [*QUESTION, {"role": "assistant", "content": "<think>"}], "max_tokens": 9} | ENDLESS


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_takes_the_budget_under_any_name(thinker, name):
    for budget, num_tokens in (0, 0), (3, 3), (-1, 9), (None, 9):
        reply = thinker.post(CHAT, BEGUN | {"continue_final_message": True, name: budget})
        message = reply["choices"][0]["message"]
        assert (message.get("reasoning_content") or "") == "a" * num_tokens
        assert bool(message["content"]) == (num_tokens < 9)
    assert name in str(thinker.error(CHAT, {"messages": QUESTION, name: -2}))


@pytest.mark.parametrize("fields", [{"thinking": {"type": "enabled", "budget_tokens": 3}}, {"thinking_budget": 3}])
def test_messages_take_the_budget(thinker, fields):
    thought, answer = thinker.post("/v1/messages", BEGUN | fields)["content"]
    assert (thought["thinking"], answer["type"]) == ("aaa", "text")


def test_responses_take_the_budget(thinker):
    for budget, kinds in (None, ["reasoning", "message"]), (0, ["message"]):
        response = thinker.client.responses.create(model="m", input="x", extra_body={"thinking_budget": budget})
        assert ([item.type for item in response.output], response.output_text) == (kinds, "b")
