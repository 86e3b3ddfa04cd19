"""Random bodies rarely get past the first check, so these start from good ones, and spoil one value at a time."""

import pytest

ODD_VALUES = [None, True, -1, 1e300, "", "\ud800", [], [None], {}, {"type": "text"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TEXT = {"type": "text", "text": "a"}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a"}
RESPONSE = {
    "input": [
        {"type": "message", "role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "name": "f", "namespace": "n", "call_id": "1", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
        {"type": "custom_tool_call", "name": "c", "input": "a"},
        {"type": "tool_search_output", "tools": [{"type": "custom", "name": "c", "format": GRAMMAR}]},
        {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "x"}]}},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "a"}]},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "n__f"}]},
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "max_output_tokens": 1,
}
CALL = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, CALL]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True}]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}}]},
        {"role": "user", "content": [{"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}]},
    ],
    "tools": [{"name": "f", "description": "a", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["a"],
    "max_tokens": 1,
}
CHAT = {
    "messages": [
        {"role": "system", "content": [TEXT]},
        {"role": "user", "content": [{"type": "image_url"}]},
        {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "c", "input": "a"}}]},
        {"role": "tool", "content": [{"type": "file", "file": "a"}]},
    ],
    "tools": [{"type": "custom", "custom": {"name": "c"}}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"type": "custom", "custom": {"name": "c"}}]}},
    "max_tokens": 1,
}
OLLAMA_CHAT = {
    "messages": [
        {"role": "user", "content": "a", "images": ["aGk="]},
        {"role": "assistant", "thinking": "a", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "tool_name": "f", "tool_call_id": "1"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "think": "low",
    "options": {"num_predict": 1, "stop": ["a"], "repeat_last_n": 64},
    "stream": False,
}
OLLAMA_PROMPT = {"prompt": "a", "system": "", "raw": True, "format": "", "logprobs": True, "keep_alive": 1}
BODIES = {
    "/api/chat": OLLAMA_CHAT,
    "/api/generate": OLLAMA_PROMPT | {"stream": False},
    "/api/show": {"model": "m"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSE,
    "/v1/messages": MESSAGE,
    "/tokenize": {"messages": [{"role": "user", "content": [TEXT]}], "chat_template_kwargs": {"a": "b"}},
    "/detokenize": {"tokens": [1]},
}


def spoiled(value):
    """Yield copies in which one value, at any depth, is replaced."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for replacement in (*ODD_VALUES, *spoiled(value[key])):
            copy = value.copy()
            copy[key] = replacement
            yield copy


@pytest.mark.parametrize("path", BODIES)
def test_one_odd_value_is_served_or_refused(thinker, path):
    thinker.post(path, BODIES[path])
    assert [body for body in spoiled(BODIES[path]) if thinker.call(path, body)[0] not in (200, 400, 404)] == []
