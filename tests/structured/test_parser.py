"""What each family's replies mean, sloppy ones included, wherever the stream of tokens cuts them."""

import itertools
import json

import jsonschema
import pytest
from support.engines import engine_of
from support.forms import CHAT, tool

from specrace import SamplingParams, SpecraceError, ToolCall
from specrace.structured.chat_prompt import render_chat
from specrace.structured.cursor import Cursor
from specrace.structured.output_parser import HarmonyParser, OutputParser
from specrace.structured.output_spec import output_spec

TYPED = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "o": {"$ref": "#/$defs/o"},
    "e": {"enum": ["1", 2]},
}
TOOLS = [tool("f"), tool("g"), tool("h", parameters={"properties": TYPED, "$defs": {"o": {"type": "object"}}})]
F, G = ToolCall("f", '{"a": 1e999, "b": "}\\"</tool_call>"}'), ToolCall("g", "{}")
F_JSON, G_JSON = f'{{"name": "f", "arguments": {F.arguments}}}', '{"name":"g"}'
LLAMA_JSON = F_JSON.replace("arguments", "parameters")


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


def gemma(body):
    """A backtick stands for the string delimiter."""
    return f"<|tool_call>call:{body}<tool_call|>".replace("`", '<|"|>')


def pythonic(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


def channels(*messages):
    """Each message is a header, a bar and a body."""
    return "<|end|><|start|>assistant".join("<|channel|>" + each.replace("|", "<|message|>", 1) for each in messages)


def h(**arguments):
    return ToolCall("h", json.dumps(arguments))


def all_content(family, text):
    return family, text, (text, "", [])


def only(family, text, *calls):
    return family, text, ("", "", list(calls))


CASES = [
    (
        "qwen",
        f"\n<think>\nso </thin <tool_call>\n</think>\n\nOne <b>.\n{tagged(F_JSON)}\n{tagged(G_JSON)}\n",
        ("One <b>.", "so </thin <tool_call>", [F, G]),
    ),
    only("qwen", tagged(f"[{F_JSON}, {G_JSON}]"), F, G),
    ("qwen", f"Use <tool_call> so: {tagged(G_JSON)} done", ("Use <tool_call> so:done", "", [G])),
    ("qwen", f"{tagged('{oops}')}\n{tagged(G_JSON)}", (tagged("{oops}"), "", [G])),
    ("qwen", "<think>cut off </thi", ("", "cut off </thi", [])),
    all_content("qwen", " <thin ice\n\n"),
    all_content("qwen", "Well\n" + tagged(F_JSON)[:-15]),
    all_content("qwen", tagged('{"name": "unknown", "arguments": {}}')),
    all_content("qwen", tagged('{"name": "f", "arguments": {"a": NaN}}')),
    all_content("qwen", tagged('{"name": "f", "arguments": [1]}')),
    all_content("qwen", tagged('{"name": "f", "city": "Paris"}')),
    all_content("qwen", tagged("[]")),
    all_content("qwen", f"You could write {F_JSON} or [this](link).\n```python\nx = {{}}\n```"),
    all_content("qwen", '{"name": "f", "description": "It is a tool.", "parameters": {}}'),
    all_content("qwen", 'My tools:\n[{"name": "g", "id": 3}]'),
    all_content("mistral", '{"name": "g"}'),
    # The model was sloppy around a complete call.
    ("qwen", f"Well\n<tool_call>\n{F_JSON}", ("Well", "", [F])),
    only("qwen", f"<tool_call>{F_JSON}\n<tool_call><tool_call>{G_JSON}</tool_call></tool_call>", F, G),
    ("qwen", f"So {F_JSON}\n</tool_call>", ("So", "", [F])),
    ("qwen", f"Here:\n```json\n{F_JSON}\n```\nDone.", ("Here:Done.", "", [F])),
    only("qwen", tagged(f"```\n{F_JSON}\n```"), F),
    only("qwen", tagged(f"{F_JSON}}}\n{G_JSON}"), F, G),
    only("qwen", tagged(f"[{F_JSON}, {G_JSON},"), F, G),
    only("qwen", tagged(f"{{{F_JSON}}}"), F),
    ("qwen", tagged(f"{G_JSON} I hope."), ("I hope.", "", [G])),
    only(
        "qwen", tagged('{"id": "1", "function": {"name": "f", "arguments": "{\\"a\\": 1}"}}'), ToolCall("f", '{"a": 1}')
    ),
    only("qwen", tagged('{"name": "f", "arguments": {"a": "x,]\ny",},}'), ToolCall("f", '{"a": "x,]\\ny"}')),
    ("qwen", f"<think>I will.\n{tagged(F_JSON)}\n{tagged(G_JSON)}", ("", "I will.", [F, G])),
    ("qwen", f"<think>I will.\n{tagged(G_JSON)}\n</think>\n", ("", "I will.", [G])),
    ("qwen", f"<think>{tagged(G_JSON)} or not</think>No.", ("No.", f"{tagged(G_JSON)} or not", [])),
    ("qwen", f"<think>{tagged(G_JSON)}</think>{tagged(F_JSON)}", ("", tagged(G_JSON), [F])),
    only("llama", LLAMA_JSON, F),
    only("llama", f'<|python_tag|>{LLAMA_JSON}; {{ "type": "function", "name": "g"}}\n', F, G),
    ("llama", f"I will look.\n\n{LLAMA_JSON}", ("I will look.", "", [F])),
    all_content("llama", '{"name": "Ada", "age": 36}'),
    all_content("llama", f"Write {LLAMA_JSON}"),
    all_content("llama", LLAMA_JSON[:-1]),
    ("xml", f"Sure.\n\n{tagged(xml('h', s=12, n=12))}\n{tagged(xml('g'))}", ("Sure.", "", [h(s="12", n=12), G])),
    only(
        "xml", tagged(xml("h", b="True", maybe="None", o="{'a': [1]}", e=1)), h(b=True, maybe=None, o={"a": [1]}, e="1")
    ),
    only("xml", tagged(xml("h", s='\n "a"\n</parameter> b\n', n="x")), h(s='\n "a"\n</parameter> b\n', n="x")),
    only("xml", tagged(xml("h", s='"a"', maybe="5", other="[5]")), h(s='"a"', maybe="5", other=[5])),
    ("xml", f"Sure: {xml('h', s='')}\n</tool_call>", ("Sure:", "", [h(s="")])),
    only("xml", tagged("<function=h>\n<parameter=s>\na\n<parameter=n>1</parameter>"), h(s="a", n=1)),
    only("xml", tagged(xml("h", s="a\n</function>\nb")), h(s="a\n</function>\nb")),
    only("xml", tagged("<function=h>\n<parameter=s>\na\n</function>"), h(s="a")),
    only("xml", tagged(xml("h", x="1, 2", y="5 # five", z="0x10")), h(x="1, 2", y="5 # five", z="0x10")),
    only("xml", tagged(xml("h", o=r"{'a': '\ud800'}")), h(o={"a": "\ud800"})),
    ("xml", tagged(xml("g") + xml("unknown")), (xml("unknown"), "", [G])),
    only("xml", tagged(F_JSON), F),
    all_content("xml", "<tool_call>\n<function=h>\n<parameter=s>\na\n</parameter>\n"),
    all_content("xml", tagged(xml("unknown"))),
    (
        "mistral",
        f"[THINK]Hm [x].[/THINK]So[TOOL_CALLS]f[ARGS]{F.arguments}[TOOL_CALLS]g[ARGS]{{}}",
        ("So", "Hm [x].", [F, G]),
    ),
    only("mistral", f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{F.arguments}", F),
    only("mistral", f'[TOOL_CALLS] [{F_JSON[:-1]}, "id": "a1b2c3d4e"}}, {G_JSON}]', F, G),
    only("mistral", "[TOOL_CALLS]g{}", G),
    only("mistral", f"[{F_JSON}]", F),
    all_content("mistral", "[1] and [TOOL"),
    (
        "gemma",
        f"<|channel>thought\nHm <b>.\n<channel|>So {gemma('h{n:-1,s:`a,}<tool_call|>`}')}{gemma('g{}')}",
        ("So", "Hm <b>.", [h(n=-1, s="a,}<tool_call|>"), G]),
    ),
    only("gemma", gemma('h{o:{a:[`"\n\\`,{},[],1.5],`b c`:None}}'), h(o={"a": ['"\n\\', {}, [], 1.5], "b c": None})),
    only("gemma", gemma('h{ "s": "a\\"b", b: true, e: ``,}'), h(s='a"b', b=True, e="")),
    ("gemma", f"<|channel>thought\nI will.{gemma('g{}')}", ("", "I will.", [G])),
    only("gemma", "<|tool_call>call:g{}", G),
    ("gemma", "Yes. <|channel>thought\n<channel|>", ("Yes.", "", [])),
    ("gemma", "<|channel>thought\nA<channel|>One<channel|><|channel>thought B<channel|>!", ("One!", "AB", [])),
    all_content("gemma", gemma("unknown{}")),
    all_content("gemma", gemma("h{s:bare words}")),
    all_content("gemma", gemma("h{s:`cut off")),
    all_content("gemma", "a <|chan and <b>"),
    ("harmony", channels("analysis|Hm <b>.", "final| It is to=be. "), (" It is to=be. ", "Hm <b>.", [])),
    ("harmony", channels("analysis|A", "analysis|B", "commentary|C", "final|D"), ("C\n\nD", "A\n\nB", [])),
    ("harmony", channels("analysis|A", "commentary|C", f"commentary to=functions.f|{F.arguments}"), ("C", "A", [F])),
    only("harmony", " to=functions.g" + channels("analysis code|{}"), G),
    only("harmony", channels("commentary to=g|"), G),
    only("harmony", channels('commentary to=functions.h|{"s": "<|end|>"}', "commentary to=g|{}"), h(s="<|end|>"), G),
    ("harmony", "<|channel|>commentary to=assistant" + channels("analysis|A") + channels("final|B"), ("B", "A", [])),
    ("harmony", channels("analysis to=python|print(1)"), ("to=python print(1)", "", [])),
    ("harmony", channels('commentary to=functions.f|{"a": '), ('to=functions.f {"a": ', "", [])),
    ("harmony", channels("analysis|A", "fin"), ("", "A", [])),
    all_content("harmony", "tomorrow <|en"),
    ("granite", f"So<|tool_call|>[{F_JSON}, {G_JSON}]", ("So", "", [F, G])),
    only("granite", f"<tool_call>[{F_JSON}]", F),
    only("phi", f"<|tool_call|>{F_JSON}<|/tool_call|><|tool_call|>[{G_JSON}]<|/tool_call|>", F, G),
    only("phi", f"[{F_JSON}]<|/tool_call|>", F),
    all_content("phi", "[1] and <|tool"),
    ("lfm2", "So" + pythonic("""[f(a=1e999, b='}"</tool_call>'), g()]""") + "Wait.", ("SoWait.", "", [F, G])),
    only(
        "lfm2", pythonic("[h(b=True, maybe=None, o={'k': (1, false,)},)]"), h(b=True, maybe=None, o={"k": [1, False]})
    ),
    only("lfm2.5", pythonic(r"[h(s='it\'s\n\\\d" + "\n<|tool_call_end|>)')]"), h(s="it's\n\\\\d\n<|tool_call_end|>)")),
    only("lfm2", pythonic(r'[h("a b"="\x41")]'), ToolCall("h", r'{"a b": "\u0041"}')),
    only("lfm2", pythonic(r"[h(a='\U000e0001')]"), ToolCall("h", r'{"a": "\udb40\udc01"}')),
    only("lfm2.5", pythonic("g()"), G),
    only("lfm2.5", "<|tool_call_start|>[g()]", G),
    *(all_content("lfm2.5", pythonic(body)) for body in ("[]", "[other()]", "[g(1)]", "[g(a=b)]", "[g(a='x)]", "[g(")),
    all_content("lfm2", "[g()] and <|tool"),
]


@pytest.mark.parametrize(("family", "text", "expected"), CASES)
def test_a_reply_has_these_parts(model_of, family, text, expected):
    done = engine_of(model_of(family, says=text)).generate(CHAT, SamplingParams(seed=0, tools=TOOLS))
    assert (done.content, done.reasoning or "", done.tool_calls) == expected
    assert done.finish_reason == ("tool_calls" if done.tool_calls else "stop")


@pytest.mark.parametrize(("family", "text", "expected"), CASES)
def test_a_reply_parses_the_same_wherever_it_is_cut(model_of, family, text, expected):
    tokenizer = model_of(family).tokenizer
    spec = output_spec(SamplingParams(tools=TOOLS), render_chat(tokenizer.chat_template, CHAT, TOOLS, None), tokenizer)
    places = range(len(text) + 1)
    cuts = [(place,) for place in places] + list(itertools.combinations(places[::5], 2))
    for cut in cuts + [places[::size] for size in range(1, 17)]:
        parser = HarmonyParser(spec) if spec.is_harmony else OutputParser(spec)
        parts = [parser.push(text[start:end]) for start, end in itertools.pairwise([0, *cut, len(text)])]
        content, reasoning, calls = zip(*parts, parser.push("", is_last=True), strict=True)
        assert ("".join(content), "".join(reasoning), list(itertools.chain(*calls))) == expected


def test_a_long_call_is_not_read_again_at_every_token(model_of, monkeypatch):
    call, reads, read = h(o={"rows": [{"s": '"}\\'}] * 40}), [], Cursor.read_json_object
    monkeypatch.setattr(Cursor, "read_json_object", lambda cursor: reads.append(1) or read(cursor))
    text = tagged(f'{{"name": "h", "arguments": {call.arguments}}}')
    params = SamplingParams(seed=0, tools=TOOLS, parallel_tool_calls=False)
    done = engine_of(model_of("qwen", says=text + " and more")).generate(CHAT, params)
    assert (done.text, done.tool_calls) == (text, [call])
    assert len(reads) < 10 < len(done.token_ids) / 20


def required_xml_call(model_of, schema, says, **fields):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    tools = [tool("h", parameters=parameters, **fields)]
    params = SamplingParams(seed=0, max_tokens=120, tools=tools, tool_choice=tool("h"))
    return engine_of(model_of("xml", says=says)).generate(CHAT, params)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 5, "maximum": 9}]}, "3"),
        ({"type": ["string", "array"], "maxLength": 3, "maxItems": 0}, "[1]"),
        ({"type": "string", "enum": ["x", None]}, "null"),
    ],
)
def test_a_value_that_the_xml_grammar_allows_is_read_as_one_that_fits(model_of, schema, value):
    (call,) = required_xml_call(model_of, schema, tagged(xml("h", a=value))).tool_calls
    jsonschema.validate(json.loads(call.arguments)["a"], schema)


def test_the_xml_grammar_ends_an_empty_value_where_the_parser_does(model_of):
    text = tagged("<function=h>\n<parameter=a>\n</parameter>\n</function>")
    done = required_xml_call(model_of, {"type": "string"}, text)
    assert (done.text, done.tool_calls) == (text, [h(a="")])
    for says in (text, tagged(xml("h", a=""))):
        assert h(a="") not in required_xml_call(model_of, {"type": "string", "minLength": 1}, says).tool_calls
    assert required_xml_call(model_of, {"type": "string", "minLength": 1}, tagged(xml("h", a=1))).tool_calls == [
        h(a="1")
    ]
    for least in (3, 10, 50):
        schema = {"type": "string", "minLength": least, "maxLength": 2000}
        assert h(a="12") not in required_xml_call(model_of, schema, tagged(xml("h", a=12))).tool_calls
    with pytest.raises(SpecraceError, match="no value fits the required parameter 'a'"):
        required_xml_call(model_of, {"enum": []}, text, strict=True)


def test_a_call_that_is_quoted_in_a_response_format_is_content(model_of):
    text = json.dumps({"example": "<tool_call><function=g></function></tool_call>"})
    params = SamplingParams(seed=0, tools=TOOLS, response_format={"type": "json_object"})
    done = engine_of(model_of("xml", says=text)).generate(CHAT, params)
    assert (done.content, done.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("stop", "content"), [("<tool_call>", "Hi"), ("<tool_call>ab", "Hi"), ("<tool_call>ax", "Hi<tool_call>abc")]
)
@pytest.mark.parametrize("family", ["qwen", "special"])
def test_a_marker_in_a_stop_string_is_cut_off_with_it(model_of, family, stop, content):
    engine = engine_of(model_of(family, says="Hi<tool_call>abc"))
    assert engine.generate(CHAT, SamplingParams(seed=0, tools=TOOLS, stop=stop)).content == content


def test_a_thought_that_the_template_began_ends_once(model_of):
    engine = engine_of(model_of("qwen", says="\nhm\n</think>\nyes <think> "))
    done = engine.generate(CHAT, SamplingParams(seed=0), chat_template_kwargs={"begun": True})
    assert (done.content, done.reasoning) == ("yes <think> ", "hm")


@pytest.mark.parametrize(
    ("family", "says", "pieces"),
    [("qwen", "Hi <tob!", ["H", "i", " <tob", "!"]), ("llama", '{"cx!', ['{"c', "x", "!"])],
)
def test_text_is_held_back_only_while_it_is_in_doubt(model_of, family, says, pieces):
    chunks = engine_of(model_of(family, says=says)).stream(CHAT, SamplingParams(seed=0, tools=TOOLS))
    assert [chunk.content for chunk in chunks if chunk.content] == pieces
