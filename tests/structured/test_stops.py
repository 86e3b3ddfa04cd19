"""Stops apply to the answer: not to a thought, a call or the layout between them."""

import json

import pytest
from support.drafters import Oracle
from support.engines import engine_of, visible
from support.forms import CHAT, json_format, tool

from specrace import SamplingParams, ToolCall

HARMONY = "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>final<|message|>"
THOUGHTS = [
    ("qwen", "<think>\nTHOUGHT\n</think>\n\n", {}),
    ("qwen", "THOUGHT\n</think>\n\n", {"begun": True}),
    ("spelt", "\n<think>THOUGHT</think>\n", {}),
    ("special", "<think>THOUGHT</think>\n", {}),
    ("mistral", "[THINK]THOUGHT[/THINK]", {}),
    ("gemma", "<|channel>thought\nTHOUGHT\n<channel|>", {}),
    ("harmony", HARMONY, {}),
]
ARGUMENTS = '{"text": "Q: a\\nb"}'
CALLS = [
    ("qwen", f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'),
    ("xml", "<tool_call>\n<function=f>\n<parameter=text>\nQ: a\nb\n</parameter>\n</function>\n</tool_call>"),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}"),
    ("llama", f'{{"name": "f", "parameters": {ARGUMENTS}}}'),
    ("gemma", '<|tool_call>call:f{text:<|"|>Q: a\nb<|"|>}<tool_call|>'),
    ("harmony", f"<|channel|>commentary to=functions.f<|message|>{ARGUMENTS}"),
]


def reply(model, variables=None, **fields):
    """Return the completion, which must be the same when it is streamed and drafted."""
    params = SamplingParams(seed=0, max_tokens=300, **fields)
    done = engine_of(model).generate(CHAT, params, chat_template_kwargs=variables)
    drafting = engine_of(model, Oracle([*done.token_ids, 5, 6, 7], ()), tree="chain:7")
    chunks = list(drafting.stream(CHAT, params, chat_template_kwargs=variables))
    assert visible(chunks[-1].completion) == visible(done)
    for part in "text", "content", "reasoning":
        assert "".join(getattr(chunk, part) for chunk in chunks) == (getattr(done, part) or "")
    return done


@pytest.mark.parametrize(("family", "opening", "variables"), THOUGHTS)
def test_a_stop_and_special_tokens_may_be_kept(model_of, family, opening, variables):
    def parts(**fields):
        model = model_of(family, says=opening + "Oslo \nQ: Rome")
        done = reply(model, variables, include_stop_str_in_output=True, **fields)
        assert done.reasoning == "THOUGHT" and done.text.endswith(done.content)
        return done.text.removesuffix(done.content), done.content

    assert parts(stop=["Q:", "THOUGHT"])[1] == "Oslo \nQ:"
    assert parts(stop_token_ids=ids_of(model_of(family), "Q"))[1] == "Oslo \nQ"
    assert parts(skip_special_tokens=False) == (opening, "Oslo \nQ: Rome<eos>")


@pytest.mark.parametrize(("family", "call"), CALLS)
def test_calls_are_read_among_special_tokens_that_are_kept(model_of, family, call):
    done = reply(
        model_of(family, says=call), tools=[tool("f")], skip_special_tokens=False, include_stop_str_in_output=True
    )
    assert (done.text, done.content, done.tool_calls) == (call + "<eos>", "", [ToolCall("f", ARGUMENTS)])


def ids_of(model, *texts):
    return [token for text in texts for token in model.tokenizer.encode_fragment(text)]


@pytest.mark.parametrize("tools", [None, [tool("f")]])
@pytest.mark.parametrize(("family", "opening", "variables"), THOUGHTS)
def test_a_thought_may_quote_a_stop(model_of, family, opening, variables, tools):
    thought = "They ask, Question:\nwhich city?"
    model = model_of(family, says=opening.replace("THOUGHT", thought) + "Oslo. Quest.\nQuestion: And Sweden?")
    whole = reply(model, variables, tools=tools)
    assert visible(reply(model, variables, tools=tools, stop="Sweden? No")) == visible(whole)
    for fields, content, last in [
        ({"stop": ["Question:", "never"]}, "Oslo. Quest.", ":"),
        ({"stop": ["\n"]}, "Oslo. Quest.", "\n"),
        ({"stop_token_ids": ids_of(model, "\n", "\n\n", "?")}, "Oslo. Quest.", "\n"),
    ]:
        done = reply(model, variables, tools=tools, **fields)
        assert (done.reasoning, done.content, done.finish_reason) == (thought, content, "stop")
        assert done.text == whole.text[: whole.text.index("Oslo")] + content + ("\n" if last == ":" else "")
        assert model.tokenizer.token_text(done.token_ids[-1]) == last


@pytest.mark.parametrize(("family", "opening", "variables"), THOUGHTS)
def test_no_stop_matches_markup_or_across_the_end_of_a_thought(model_of, family, opening, variables):
    model = model_of(family, says=opening.replace("THOUGHT", "Hm?") + "Oslo")
    across = [f"?{opening.partition('THOUGHT')[2]}Os", "?Os", "?\n", "\nOs"]
    done = reply(model, variables, stop=[*across, "think", "THINK", "<", "thought", "final", "assistant", "<|end|>"])
    assert (done.reasoning, done.content) == ("Hm?", "Oslo")


@pytest.mark.parametrize("family", ["qwen", "special"])
def test_the_end_of_the_thought_is_a_stop_for_whoever_names_it(model_of, family):
    model = model_of(family, says="<think>Use <tool_call></think>Oslo")
    for fields in {"stop": ["</think>", "<tool_call>"]}, {"stop_token_ids": ids_of(model, "</think>", "<tool_call>")}:
        done = reply(model, tools=[tool("f")], **fields)
        assert (done.reasoning, done.content) == ("Use <tool_call>", "")


def test_a_special_token_stops_a_thought_and_its_spelling_does_not(model_of):
    done = reply(model_of("qwen", says="<think>a<eos>b</think>Oslo"), stop="<eos>", ignore_eos=True)
    assert (done.reasoning, done.finish_reason) == ("a", "stop")
    model = model_of("qwen", says="")
    pieces = ["<think>", "a <e", "os>", "</think>", "Oslo<e", "os>!"]
    done = reply(model_of("qwen", says=ids_of(model, *pieces)), stop="<eos>")
    assert (done.reasoning, done.content) == ("a <eos>", "Oslo")


@pytest.mark.parametrize(("family", "call"), CALLS)
def test_a_stop_never_cuts_a_call(model_of, family, call):
    model = model_of(family, says=call)
    for fields in {"stop": ["Q:", "\n", "}", "f"]}, {"stop_token_ids": ids_of(model, "Q", "\n")}:
        done = reply(model, tools=[tool("f")], **fields)
        assert (done.content, done.tool_calls, done.finish_reason) == ("", [ToolCall("f", ARGUMENTS)], "tool_calls")


def test_a_stop_counts_in_what_only_looked_like_a_call(model_of):
    says = 'So\n{"name": "Q: who", "age": 1} and <tool_call>{"name": "f"}</tool_call>'
    for tools in None, [tool("f")]:
        model = model_of("qwen", says=says)
        for done in reply(model, tools=tools, stop="Q:"), reply(model, tools=tools, stop_token_ids=ids_of(model, "Q")):
            assert (done.text, done.content) == ('So\n{"name": "',) * 2
            assert (done.tool_calls, done.finish_reason) == ([], "stop")


def test_a_stop_that_is_never_met_changes_nothing(model_of):
    model = model_of("gemma", says="<|channel>thought\nA<channel|>One <|channel>thought B<channel|>two Q \n")
    assert visible(reply(model, stop="Q:")) == visible(reply(model))


def test_min_tokens_counts_the_thought(model_of):
    model = model_of("qwen", says="<think>ZZ</think>1Z2Z3Z")
    contents = [reply(model, stop="Z", min_tokens=least).content for least in (0, 5, 6, 8)]
    assert contents == ["1", "1", "1Z2", "1Z2Z3"]


def test_a_raw_prompt_has_no_thought(model_of):
    engine = engine_of(model_of("qwen", says="<think>a Q: b</think>c"))
    assert engine.generate("Go on", SamplingParams(seed=0, stop="Q:")).text == "<think>a "


@pytest.mark.parametrize("strict", [{}, {"strict": True}, {"strict": False}])
def test_a_stop_never_cuts_json_or_a_required_call(model_of, strict):
    model = model_of("qwen", says=f"<think>Hm</think>{ARGUMENTS}")
    stops = {"stop": ["Q:", "</think>", "<tool_call>"], "stop_token_ids": ids_of(model, "Q", "}")}
    for form in json_format({"type": "object"}, **strict), {"type": "json_object"}:
        done = reply(model, response_format=form, **stops)
        assert (json.loads(done.content), done.finish_reason) == ({"text": "Q: a\nb"}, "stop")
    tools = [tool("f", parameters={"type": "object"}, **strict)]
    done = reply(model_of("qwen", says=CALLS[0][1]), tools=tools, tool_choice="required", **stops)
    assert done.tool_calls == [ToolCall("f", ARGUMENTS)]
