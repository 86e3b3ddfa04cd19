import dataclasses
import json
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from support.drafters import Oracle, Rubbish
from support.engines import engine_of, load, visible
from support.forms import ARGUMENTS, CHAT, SCHEMA, TOOLS, json_format, tool
from support.tables import TableBackend
from support.tiny import SMOL_135M

from specrace import Rule, SamplingParams, SpecraceError, audit
from specrace.backends.base import ForwardOutput

PARAMS = SamplingParams(seed=1, response_format=json_format(), max_tokens=150)
SETTINGS = [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"min_p": 0.2, "repetition_penalty": 1.3, "logprobs": 2}]


def with_schema(schema, **changes):
    return dataclasses.replace(PARAMS, response_format=json_format(schema), **changes)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("family", ["smol", "pieces"])
def test_a_seed_gives_the_same_valid_text_with_any_drafter(model_of, family, settings):
    target, draft = model_of(family), model_of(family, blur=0.3)
    each_params = [dataclasses.replace(PARAMS, seed=seed, **settings) for seed in range(3)]
    plain = [engine_of(target).generate(CHAT, params) for params in each_params]
    for done in plain:
        jsonschema.validate(json.loads(done.content), SCHEMA)
        assert done.finish_reason == "stop"
    for engine in [
        engine_of(target, lookup=True, tree="dynamic:8"),
        engine_of(target, draft, tree="dynamic:12", lookup=True),
        engine_of(target, draft, tree="chain:5"),
        engine_of(target, draft, tree="batch:4"),
        engine_of(target, Rubbish(target.backend.vocab_size), tree="dynamic:30"),
    ]:
        assert list(map(visible, engine.generate_many([CHAT] * 3, each_params))) == list(map(visible, plain))


@pytest.mark.parametrize("rule", ["race", "rejection", "block", "spectr"])
def test_guesses_that_are_illegal_or_past_the_end_do_no_harm(model_of, rule):
    target, params = model_of(), dataclasses.replace(PARAMS, temperature=0, ignore_eos=True)
    plain = engine_of(target).generate(CHAT, params)
    assert plain.finish_reason == "stop"
    for wrong_at in [(), (3,), range(1, 99, 4)]:
        oracle = Oracle([*plain.token_ids, 0, 5, 0, 7], wrong_at)
        done = engine_of(target, oracle, rule, "chain:7").generate(CHAT, params)
        assert visible(done) == visible(plain)
        assert done.stats.accepted_tokens > 5


@pytest.mark.parametrize(("rule", "tree"), [("rejection", "batch:2"), ("block", "chain:3"), ("spectr", "batch:2")])
def test_the_other_rules_keep_the_masked_distribution(model_of, rule, tree):
    def model(chances):
        base = model_of()
        row = np.full(base.backend.vocab_size, 3.0)  # without the mask, nearly all weight is elsewhere
        row[[base.tokenizer.encode(digit)[0] for digit in "123"]] = np.log(chances)
        return dataclasses.replace(base, backend=TableBackend(lambda text: row))

    engine = engine_of(model([0.1, 0.6, 0.3]), model([0.7, 0.1, 0.2]), rule, tree)
    params = with_schema({"type": "string", "pattern": "^[123]{100}$"})
    text = "".join(engine.generate("a", dataclasses.replace(params, seed=seed)).text[1:-1] for seed in range(6))
    assert [text.count(digit) / 600 for digit in "123"] == pytest.approx([0.1, 0.6, 0.3], abs=0.07)


def test_a_rule_that_keeps_an_illegal_guess_does_not_pass_for_the_end(model_of):
    class Lenient(Rule):
        def verify(self, root):
            return root.guesses[:1] or [root.choose(root.target)]

    with pytest.raises(SpecraceError, match="which the grammar forbids"):
        engine_of(model_of(), Oracle([1] * 9), Lenient(), "chain:2").generate(CHAT, PARAMS)


def test_forced_text_is_drafted_for_free(model_of):
    keys = ["temperature_outside", "is_it_raining_now", "will_it_snow_later"]
    schema = {**SCHEMA, "properties": {key: {"type": "boolean"} for key in keys}, "required": keys}
    engine = engine_of(model_of(), lookup=True, tree="dynamic:16")
    free = engine.generate(CHAT, SamplingParams(seed=1, max_tokens=60, ignore_eos=True))
    assert free.stats.tokens_per_call < 1.5
    assert engine.generate(CHAT, with_schema(schema)).stats.tokens_per_call > 5


@pytest.mark.parametrize("family", ["spelt", "qwen", "special"])
@pytest.mark.parametrize(
    ("variables", "opening", "reasoning"),
    [
        ({}, "<think>\nNot {JSON}.\n</think>\n\n", "Not {JSON}."),
        ({}, "", None),
        ({"begun": True}, "Not {JSON}.</think>", "Not {JSON}."),
        ({"enable_thinking": False}, "", None),
    ],
)
def test_the_grammar_starts_after_any_thinking(model_of, family, variables, opening, reasoning):
    engine = engine_of(model_of(family, says=opening + '{"city": "Paris", "wind": 3}'))
    done = engine.generate(CHAT, PARAMS, chat_template_kwargs=variables)
    assert done.reasoning == reasoning
    jsonschema.validate(json.loads(done.content), SCHEMA)
    assert done.content.startswith('{"city": "Paris"')


def test_a_template_that_closes_the_thought_leaves_no_room_for_another(model_of):
    engine = engine_of(model_of("qwen", says="<think>hm</think>" + ARGUMENTS))
    assert engine.generate(CHAT, PARAMS, chat_template_kwargs={"enable_thinking": False}).text.startswith("{")


def test_json_object_and_text(model_of):
    for kind, says, start in [
        ("json_object", '{"a": [1]}', '{"a": [1]}'),
        ("json_object", "[", "{"),
        ("text", "[", "["),
    ]:
        params = SamplingParams(response_format={"type": kind}, max_tokens=20, seed=0)
        assert engine_of(model_of(says=says)).generate("Go on", params).content.startswith(start)


def test_a_value_may_spell_a_special_token_and_a_model_may_lack_eos(model_of):
    model = dataclasses.replace(model_of(), eos_token_ids=frozenset())
    done = engine_of(model).generate(CHAT, with_schema({"const": ["<eos>", "é🌍"]}))
    assert (json.loads(done.text), done.finish_reason) == (["<eos>", "é🌍"], "stop")


def test_banning_all_that_is_allowed_is_not_taken_for_damage(model_of, caplog):
    target = model_of()
    bias = {target.tokenizer.encode("Z")[0]: -math.inf}
    engine = engine_of(target, model_of(blur=0.3), tree="chain:6")
    with pytest.raises(SpecraceError, match="logit_bias bans every token that the grammar allows"):
        engine.generate(CHAT, with_schema({"const": "abcZdef"}, logit_bias=bias))
    assert caplog.text == ""


def test_a_draft_that_lacks_the_allowed_tokens_is_not_taken_for_damaged(model_of, caplog):
    target = model_of()
    row = np.where(np.arange(target.backend.vocab_size) == 1, 0, -np.inf)
    done = engine_of(target, TableBackend(lambda text: row), tree="chain:3").generate(
        CHAT, with_schema({"const": "abc"})
    )
    assert (done.text, caplog.text) == ('"abc"', "")


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_mask_is_applied_on_a_device_too(model_of, settings):
    torch = pytest.importorskip("torch")
    from specrace.backends.transformers.device_logits import DeviceSampler

    target, params = model_of(), dataclasses.replace(PARAMS, **settings)
    expected, sampler = engine_of(target).generate(CHAT, params), DeviceSampler(torch.device("cpu"), compile=False)
    on_host = target.backend.forward
    target.backend.forward = lambda feeds, taps: [
        ForwardOutput(sampler.logits(torch.from_numpy(each.logits._rows))) for each in on_host(feeds)
    ]
    assert engine_of(target).generate(CHAT, params).token_ids == expected.token_ids


def test_references_and_old_drafts_are_followed(model_of):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "$ref": "#/$defs/a~1%20b"}
    assert engine_of(model_of()).generate(CHAT, with_schema(schema | {"$defs": {"a/ b": {"const": 5}}})).text == "5"


@pytest.mark.parametrize(
    ("item", "cause"),
    [({"const": "ab " * 2000}, "dictates more than"), ({"type": "string", "pattern": "^a{999999}$"}, "the schema")],
)
def test_a_grammar_that_turns_costly_fails_with_the_cause(model_of, item, cause):
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}, item], "minItems": 2}
    stream = engine_of(model_of(), lookup=True, tree="dynamic:8").stream(CHAT, with_schema(schema))
    assert next(stream).text == "["
    with pytest.raises(SpecraceError, match=cause):
        list(stream)


def chain_of_references(length):
    links = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"requird": ["b"]}}}, "#/properties/a/requird"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "other.json"}, r"\$ref, which is .other\.json"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "format": "colour", "x-guidance": {"lenient": True}}, "colour"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, r"pattern, which is .\("),
        ({"type": "thing"}, "thing"),
        ({"properties": {"a": 3}}, "#/properties/a is not a schema"),
        ({"enum": list(range(50_000))}, "too large"),
        (chain_of_references(1500), "levels of .ref"),
        ({"$ref": "#/const", "const": {"requird": []}}, "#/const/requird"),
        ({"type": "integer", "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}, "too complex"),
        ({"anyOf": [{"items": {"$ref": "#"}, "maxItems": index} for index in range(900)]}, "options"),
        ({"$ref": "#"}, "no text fits it"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused_at_once(model_of, schema, cause):
    with pytest.raises(SpecraceError, match=f"^response_format is .*{cause}"):
        engine_of(model_of()).stream(CHAT, SamplingParams(response_format=json_format(schema, strict=True)))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": "json"},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": json_format({"const": math.nan})},
        {"response_format": json_format({"const": "\ud800"})},
        {"tools": TOOLS[0]},
        {"tools": [TOOLS[0]["function"]]},
        {"tools": TOOLS * 2},
        {"tools": [tool('a"b')]},
        {"tools": [tool("a", parameters={"type": "array"})]},
        {"tool_choice": "any"},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [tool("other")]}}, "tools": TOOLS},
        {"tool_choice": "required"},
        {"tool_choice": tool("other"), "tools": TOOLS},
        {"parallel_tool_calls": 1},
    ],
)
def test_bad_settings_are_named(fields):
    with pytest.raises(SpecraceError, match=rf"^{next(iter(fields))}\S* is "):
        SamplingParams(**fields)


def test_settings_can_be_hashed_and_pickled():
    params = dataclasses.replace(PARAMS, tools=TOOLS, tool_choice=tool("time"))
    assert {params: 1}[pickle.loads(pickle.dumps(params))] == 1


def test_threads_may_make_requests_while_others_step(model_of):
    engine = engine_of(model_of(), lookup=True)
    with ThreadPoolExecutor(6) as pool:
        texts = set(pool.map(lambda _: engine.generate(CHAT, PARAMS).text, range(12)))
    assert texts == {engine_of(model_of()).generate(CHAT, PARAMS).text}


def test_audit_refuses_a_grammar(model_of):
    with pytest.raises(SpecraceError, match="response_format is not supported by audit"):
        audit(engine_of(model_of(), lookup=True), [CHAT], PARAMS)


def test_only_a_grammar_needs_llguidance(model_of, monkeypatch):
    code = "import sys, specrace.engine.api; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(SpecraceError, match="add the serve extra"):
        engine_of(model_of()).stream(CHAT, PARAMS)


def test_smollm2_fills_a_schema_and_calls_a_tool():
    model = load(SMOL_135M, threads=2)
    drafting = engine_of(model, lookup=True, tree="dynamic:8")
    done = drafting.generate(CHAT, PARAMS)
    jsonschema.validate(json.loads(done.content), SCHEMA)
    assert visible(done) == visible(engine_of(model).generate(CHAT, PARAMS))
    assert done.stats.tokens_per_call > 1.5
    called = drafting.generate(CHAT, SamplingParams(temperature=0, tools=TOOLS, tool_choice=tool("weather")))
    assert (json.loads(called.tool_calls[0].arguments)["city"], called.finish_reason) == ("Paris", "tool_calls")
