import itertools

import pytest

from specrace import ToolCall
from specrace.structured.conventions import CallStyle, Thinking
from specrace.structured.form import Form
from specrace.structured.parser import ReplyParser

FUNCTIONS = {"f": {}, "g": {}}
TAGGED = Form(thinking=Thinking.OPTIONAL, functions=FUNCTIONS)
LLAMA = Form(functions=FUNCTIONS, style=CallStyle.LLAMA)
F, G = ToolCall("f", '{"a": 1e999, "b": "}\\"</tool_call>"}'), ToolCall("g", "{}")
F_JSON, G_JSON = f'{{"name": "f", "arguments": {F.arguments}}}', '{"name":"g"}'
LLAMA_JSON = F_JSON.replace("arguments", "parameters")


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parsed(form, pieces):
    parser = ReplyParser(form)
    parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
    content, reasoning, calls = zip(*parts, strict=True)
    return "".join(content), "".join(reasoning), [call for some in calls for call in some]


def all_content(form, text):
    return form, text, (text, "", [])


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            TAGGED,
            f"\n<think>\nso </thin <tool_call>\n</think>\n\nOne <b>.\n{tagged(F_JSON)}\n{tagged(G_JSON)}\n",
            ("One <b>.", "so </thin <tool_call>", [F, G]),
        ),
        (TAGGED, tagged(f"[{F_JSON}, {G_JSON}]"), ("", "", [F, G])),
        (TAGGED, f"Use <tool_call> so: {tagged(G_JSON)} done", ("Use <tool_call> so:done", "", [G])),
        (TAGGED, f"{tagged('{oops}')}\n{tagged(G_JSON)}", (tagged("{oops}"), "", [G])),
        (TAGGED, "<think>cut off </thi", ("", "cut off </thi", [])),
        (Form(thinking=Thinking.BEGUN), "\nhm\n</think>\nyes <think> ", ("yes <think> ", "hm", [])),
        all_content(TAGGED, " <thin ice\n\n"),
        all_content(TAGGED, "Well\n" + tagged(F_JSON)[:-3]),
        all_content(TAGGED, tagged('{"name": "unknown", "arguments": {}}')),
        all_content(TAGGED, tagged('{"name": "f", "arguments": {"a": NaN}}')),
        all_content(TAGGED, tagged('{"name": "f", "arguments": [1]}')),
        all_content(TAGGED, tagged('{"name": "f", "city": "Paris"}')),
        all_content(TAGGED, tagged("[]")),
        (LLAMA, LLAMA_JSON, ("", "", [F])),
        (LLAMA, f'<|python_tag|>{LLAMA_JSON}; {{ "type": "function", "name": "g"}}\n', ("", "", [F, G])),
        all_content(LLAMA, '{"name": "Ada", "age": 36}'),
        all_content(LLAMA, f"Write {LLAMA_JSON}"),
        all_content(LLAMA, LLAMA_JSON[:-1]),
        all_content(LLAMA, "<|python_tag|>print(1)"),
    ],
)
def test_a_reply_parses_the_same_wherever_it_is_cut(form, text, expected):
    places = range(len(text) + 1)
    cuts = [(place,) for place in places] + list(itertools.combinations(places[::5], 2))
    for cut in cuts + [places[::size] for size in range(1, 17)]:
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cut, len(text)])]
        assert parsed(form, pieces) == expected


def test_text_is_held_back_only_while_it_is_in_doubt():
    parser = ReplyParser(TAGGED)
    assert [parser.push(piece).content for piece in ["Hi", " <tool", "box>", "!"]] == ["Hi", "", " <toolbox>", "!"]
    assert parser.push(tagged(G_JSON)).tool_calls == (G,)
    assert ReplyParser(LLAMA).push('{"city').content == '{"city'
