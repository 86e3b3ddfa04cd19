"""The very chat that each dialect's request becomes."""

import pytest

from specrace.entrypoints.server.dialects import messages, responses
from specrace.entrypoints.server.dialects.chat import plain_chat
from specrace.entrypoints.server.protocol import ChatBody, parse_body
from specrace.tokenizer.messages import normalize_messages

HELLO = {"role": "user", "content": "hello"}
BILLING = "x-anthropic-billing-header: cc_version=1; cch=2;"


def chat(**fields):
    return plain_chat(parse_body(ChatBody, fields))


def message(**fields):
    return plain_chat(messages.translate(parse_body(messages.MessagesBody, fields)).body)


def response(**fields):
    body = parse_body(responses.ResponsesBody, fields | {"store": False})
    return plain_chat(responses.translate(body, None).body)


def said(body):
    return [(entry["role"], entry.get("content")) for entry in normalize_messages(body.messages)]


def offered(body):
    return {tool["function"]["name"]: tool["function"].get("description") for tool in body.tools}


def texts(*words):
    return [{"type": "text", "text": text} for text in words]


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        (f"{BILLING}\nBe brief.\n\nBe kind.", "Be brief.\n\nBe kind."),
        (f"{BILLING}\r\nBe brief.", "Be brief."),
        (texts(BILLING, "Be brief."), "Be brief."),
        (texts(f"{BILLING}\nBe brief."), "Be brief."),
        (f"Explain this:\n{BILLING}", f"Explain this:\n{BILLING}"),
        (BILLING, None),
        (texts(BILLING), None),
    ],
)
def test_only_the_billing_line_of_a_system_prompt_is_dropped(system, kept):
    question = {"role": "user", "content": f"{BILLING}\nWhat is it?"}
    history = [{"role": "system", "content": system}, question]
    bodies = [message(system=system, messages=[question]), message(messages=history)]
    bodies += [chat(messages=history), response(input=history)]
    bodies += [response(instructions=system, input=[question])] if isinstance(system, str) else []
    expected = [("system", kept)] * bool(kept) + [("user", question["content"])]
    assert list(map(said, bodies)) == [expected] * len(bodies)


def test_the_salt_reaches_the_chat():
    bodies = message(messages=[HELLO], cache_salt="mine"), response(input="a", cache_salt="mine")
    assert [body.cache_salt for body in bodies] == ["mine", "mine"]


def test_blocks_that_wrap_text_are_read_even_in_the_latest_message():
    blocks = [
        {"type": "compaction", "content": "So far. "},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One."}},
        {"type": "search_result", "title": "Owls", "source": "a book", "content": texts("Two.")},
        *texts("Why?"),
    ]
    assert said(message(messages=[{"role": "user", "content": blocks}])) == [
        ("user", "So far. Notes\nOne.\n\nOwls\na book\nTwo.\n\nWhy?")
    ]


def test_what_other_servers_left_in_a_history_becomes_a_placeholder():
    def told(what):
        return f"[{what} was left out here. You cannot see it.]"

    for kind in "web_search_call", "compaction", "computer_call_output", "not_invented_yet":
        assert said(response(input=[HELLO, {"type": kind}]))[1] == ("user", told(f"An item of type {kind}"))
    searched = {"role": "assistant", "content": [{"type": "server_tool_use"}, *texts("Yes.")]}
    assert said(message(messages=[HELLO, searched, HELLO]))[1][1] == told("An item of type server_tool_use") + "Yes."
    attached = {"role": "user", "content": [{"type": "file", "file": {}}, {"type": "input_audio", "input_audio": {}}]}
    spoken = {"role": "assistant", "audio": {"id": "a"}}
    assert [text for _, text in said(chat(messages=[attached, spoken, HELLO]))[:2]] == [
        told("A file") + told("A recording"),
        told("A recording"),
    ]


def test_a_result_that_lists_files_is_no_attachment():
    result = {"role": "tool", "content": [{"type": "file", "name": "a.txt"}]}
    assert said(chat(messages=[HELLO, result]))[1] == ("tool", '[{"type": "file", "name": "a.txt"}]')


def test_one_agents_message_to_another_is_read():
    content = [{"type": "input_text", "text": "Task: "}, {"type": "encrypted_content", "encrypted_content": "look"}]
    assert said(response(input=[{"type": "agent_message", "content": content}])) == [("user", "Task: look")]


def test_the_model_is_told_when_every_tool_was_left_out():
    hosted, own = {"type": "web_search", "name": "web_search"}, {"name": "f", "input_schema": {}}
    for body in message(messages=[HELLO], tools=[hosted]), response(input=[HELLO], tools=[hosted]):
        assert body.tools == [] and said(body)[0][1].startswith("No tools are available")
    body = message(messages=[HELLO], tools=[hosted, own])
    assert (said(body), list(offered(body))) == ([("user", "hello")], ["f"])


def test_system_messages_change_the_tools_and_the_effort_and_may_expire():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool}]}

    def tool(name):
        return {"name": name, "input_schema": {}}

    def reminder(text):
        return {"role": "system", "content": text, "clear_at": "next_user_message"}

    history = [HELLO, reminder("old"), change("removal", name="a"), change("removal", name="b"), HELLO, reminder("new")]
    history += [change("addition", name="b"), change("addition", type="tool_definition", definition=tool("c"))]
    history += [{"role": "system", "output_config": {"effort": "low"}}]
    body = message(messages=history, tools=[tool("a"), tool("b")], output_config={"effort": "high"})
    assert (list(offered(body)), body.reasoning_effort) == (["b", "c"], "low")
    assert said(body) == [("user", "hello"), ("user", "hello"), ("system", "new")]


def test_items_change_the_tools_the_effort_and_the_format():
    def function(name):
        return {"type": "function", "name": name}

    def update(**fields):
        return {"type": "configuration_update"} | fields

    def settings(*items):
        return response(input=[HELLO, *items], tools=[function("a"), space])

    space = {"type": "namespace", "name": "n", "description": "About.", "tools": [function("b"), function("c")]}
    assert offered(settings()) == {"a": None, "n__b": "About.", "n__c": None}
    removal = update(tools={"remove": [{"type": "namespace", "name": "n"}], "add": [{"definition": function("d")}]})
    assert list(offered(settings(removal))) == ["a", "d"]
    replacement = update(tools={"replace": [{"reference": function("c") | {"namespace": "n"}}]})
    assert list(offered(settings(removal, replacement))) == ["n__c"]
    found = settings({"type": "tool_search_output", "call_id": "1", "tools": [function("e")]})
    assert "e" in offered(found) and said(found)[1] == ("tool", "These tools are available: e.")
    body = settings(update(reasoning={"effort": "low"}), update(text={"format": {"type": "json_object"}}))
    assert (body.reasoning_effort, body.response_format, len(said(body))) == ("low", {"type": "json_object"}, 1)


def test_a_custom_tool_shows_its_grammar_and_can_be_chosen():
    grammar = {"syntax": "regex", "definition": "a+"}
    tool = {"name": "patch", "description": "Edits."}
    bodies = [
        response(
            input="a",
            tools=[{"type": "custom", "format": {"type": "grammar"} | grammar} | tool],
            tool_choice={"type": "custom", "name": "patch"},
        ),
        chat(
            messages=[HELLO],
            tools=[{"type": "custom", "custom": tool | {"format": {"type": "grammar", "grammar": grammar}}}],
            tool_choice={"type": "custom", "custom": {"name": "patch"}},
        ),
    ]
    for body in bodies:
        assert offered(body) == {"patch": "Edits.\n\nThe argument input must follow this regex grammar:\na+"}
        assert body.tool_choice == {"type": "function", "function": {"name": "patch"}}
