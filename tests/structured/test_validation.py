"""A reply that breaks its schema fails its request. The jsonschema package says which replies those are."""

import contextlib
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from support.engines import engine_of
from support.forms import CHAT, json_format, tool

from specrace import SamplingParams, SpecraceError, ToolCall
from specrace.engine.api import core_of
from specrace.structured import validation

UNIQUE = {"type": "array", "uniqueItems": True}
REPEATING_CALL = '<tool_call>\n{"name": "f", "arguments": {"x": [1, 1]}}\n</tool_call>'
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"}
# In each row, a grammar would let the second value through.
CHECKED = [
    ("uniqueItems", UNIQUE, '[1, true, "1"]', "[1, 1]"),
    ("uniqueItems", UNIQUE, '[{"a": 1}, {"a": 2}]', '[{"a": 1, "b": 2}, {"b": 2.0, "a": 1}]'),
    ("not", {"type": "string", "not": {"pattern": "^a"}}, '"b"', '"a"'),
    ("maximum", {"if": {"type": "integer"}, "then": {"maximum": 3}}, '"many"', "4"),
    ("contains", {"type": "array", "contains": {"const": 1}}, "[2, 1]", "[2]"),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
    ("required", DRAFT_7 | {"type": "object", "dependencies": {"a": ["b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
    ("uniqueItems", DRAFT_7 | {"items": [{"type": "null"}], "additionalItems": UNIQUE}, "[null, []]", "[null, [1, 1]]"),
    ("minLength", {"type": "object", "propertyNames": {"minLength": 2}}, '{"ab": 1}', '{"a": 1}'),
    ("type", {"patternProperties": {"^(?=a)": {"type": "null"}}}, '{"a": null, "b": 1}', '{"a": 1}'),
    ("not allowed", {"patternProperties": {"(?=a)": True}, "additionalProperties": False}, '{"a": 1}', '{"b": 1}'),
    ("unevaluated", {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, '{"a": 1}', '{"b": 1}'),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}, "3", "7"),
    ("anyOf", {"anyOf": [{"pattern": "^(?=a)"}, {"pattern": "^b"}]}, '"b"', '"c"'),
    ("not", {"type": "string", "not": {"format": "ipv4"}}, '"1.2.3"', '"1.2.3.4"'),
    ("not", {"type": "string", "not": {"pattern": "(?i)" + r"[\s\S]?" * 1000 + "a"}}, '""', '"A"'),
    ("pattern", EMAIL, '"a.b@c.no"', '"a.b@c.n"'),
    ("uniqueItems", {"items": {"$ref": "#"}, "uniqueItems": True}, "[[1], [2]]", "[[1, 1]]"),
    ("minProperties", {"type": "object", "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
    ("format", {"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
]


def written(model_of, says, schema, **fields):
    params = SamplingParams(seed=0, max_tokens=400, response_format=json_format(schema, **fields))
    return engine_of(model_of(says=says)).generate(CHAT, params).content


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), CHECKED)
def test_what_no_grammar_enforces_is_checked(model_of, caplog, keyword, schema, good, bad):
    oracle = jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())
    assert oracle.is_valid(json.loads(good)) and not oracle.is_valid(json.loads(bad))
    assert written(model_of, good, schema) == good
    with pytest.raises(SpecraceError, match=f"^the reply does not fit response_format: .*{keyword}"):
        written(model_of, bad, schema)
    assert caplog.messages == []
    assert written(model_of, bad, schema, strict=False) == bad


@pytest.mark.parametrize(
    ("schema", "bad"),
    [
        ({"type": "object", "minProperties": 2}, '{"a": 1, "a": 1}'),
        ({"type": "string", "format": "date-time"}, '"2023-02-29T10:00:00Z"'),
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999999"),
    ],
)
def test_what_a_grammar_only_approximates_is_checked_in_strict_formats_and_functions(model_of, schema, bad):
    with pytest.raises(SpecraceError, match="does not fit response_format"):
        written(model_of, bad, schema, strict=True)
    engine = engine_of(
        model_of("qwen", says=f'<tool_call>\n{{"name": "f", "arguments": {{"x": {bad}}}}}\n</tool_call>')
    )
    tools, delivered = [tool("f", parameters={"properties": {"x": schema}}, strict=True)], []
    with pytest.raises(SpecraceError, match=r"does not fit the parameters of f: .* at \$\.x"):
        for chunk in engine.stream(CHAT, SamplingParams(seed=0, tools=tools)):
            delivered += chunk.tool_calls
    assert delivered == []


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "number", "multipleOf": 0.01}, "0.07"),
        ({"type": "string", "pattern": r"^\p{L}+$"}, '"é"'),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2"),
        ({"type": "string", "nullable": True}, "null"),
        ({"type": "string", "format": "cuid", "pattern": "^c"}, '"cat"'),
        ({"oneOf": [{"type": "string", "format": "uri"}, {"type": "integer"}]}, "1"),
    ],
)
def test_a_good_value_passes(model_of, schema, good):
    assert written(model_of, good, schema) == written(model_of, good, schema, strict=True) == good


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "string", "pattern": "^[[:alpha:]]{3,5}$"}, '"abc"'),
        ({"type": "string", "pattern": "^[[:alpha:]]{1,5000}$"}, '"' + "a" * 300 + '"'),
        ({"type": "string", "pattern": r"^[\s\S]+$"}, r'"\u007f\n\"\\é"'),
        ({"anyOf": [{"type": "string", "pattern": "^[a-z&&[^b]]$"}, {"type": "null"}]}, '"a"'),
        ({"type": "object", "patternProperties": {"^[[:alpha:]]+$": {}}, "additionalProperties": False}, '{"ab": 1}'),
    ],
)
def test_a_pattern_of_the_grammar_keeps_its_meaning_and_starts_no_process(model_of, monkeypatch, schema, good):
    monkeypatch.delattr(validation, "subprocess")
    assert written(model_of, good, schema) == written(model_of, good, schema, strict=True) == good


def test_annotations_are_accepted_unless_the_schema_is_strict(model_of):
    fields = {
        "address": (pydantic.IPvAnyAddress, "::1"),
        "network": (ipaddress.IPv4Network, "10.0.0.0/8"),
        "any_network": (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
        "regex": (re.Pattern, "a+"),
        "data": (pydantic.Base64Str, "YQ=="),
        "url_data": (pydantic.Base64UrlStr, "YQ=="),
        "nested": (pydantic.Json, "1"),
        "share": (fractions.Fraction, "1/2"),
        "database": (pydantic.PostgresDsn, "postgres://a/b"),
        "mass": (Annotated[int, pydantic.Field(json_schema_extra={"unit": "kg", "note": "net", "cost": 1})], 1),
    }
    model = pydantic.create_model("Model", **{name: (kind, ...) for name, (kind, _) in fields.items()})
    good = json.dumps({name: value for name, (_, value) in fields.items()})
    model.model_validate_json(good)
    assert written(model_of, good, model.model_json_schema()) == good
    with pytest.raises(SpecraceError, match="no grammar can enforce #/unit"):
        written(model_of, "1", {"type": "integer", "unit": "kg"}, strict=True)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    page: pydantic.AnyUrl


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Record(pydantic.BaseModel):
    tags: set[enum.Enum("Tag", {"a": "a", "b": "b"})]
    price: decimal.Decimal
    when: datetime.datetime
    key: pydantic.UUID4
    file: pathlib.Path
    secret: pydantic.SecretStr
    pair: tuple[int, str]
    counts: dict[str, pydantic.PositiveInt]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    parent: "Record | None" = None


def test_a_pydantic_model_works_as_it_is(model_of):
    value = {
        "tags": ["a", "b"],
        "price": "1.50",
        "when": "2024-05-01T10:00:00Z",
        "key": str(uuid.UUID(int=1, version=4)),
    }
    value |= {"file": "a", "secret": "b", "pair": [1, "c"], "counts": {"d": 1}, "pet": {"kind": "dog"}}
    assert json.loads(written(model_of, json.dumps(value), Record.model_json_schema())) == value
    Record.model_validate(value)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "object", "requird": ["a"]}, "#/requird"),
        ({"not": {"properties": {"a": {"maxLenght": 1}}}}, "#/not/properties/a/maxLenght"),
        ({"tpye": "string"}, "#/tpye, which looks like type"),
        ({"type": "array", "item": {}}, "#/item, which looks like items"),
        ({"type": "string", "min_length": 1}, "#/min_length, which looks like minLength"),
        ({"type": "text"}, "#/type"),
        ({"type": "string", "pattern": "("}, "#/pattern"),
        ({"type": "array", "minItems": "2"}, "#/minItems"),
        ({"not": {"$ref": "other.json"}}, r"#/not/\$ref"),
        ({"$dynamicRef": "#a"}, r"#/\$dynamicRef"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "unevaluatedProperties"),
    ],
)
def test_what_cannot_be_checked_either_is_refused_at_once(model_of, schema, keyword):
    with pytest.raises(SpecraceError, match=f"^response_format is not supported: .*{keyword}.*; correct or remove it$"):
        engine_of(model_of()).stream(CHAT, SamplingParams(response_format=json_format(schema)))


DOUBLING = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    "schema",
    [{"pattern": "^(?=(a+)+b)"}, {"not": {"$ref": "#/$defs/0"}, "$defs": DOUBLING}, {"not": {"$ref": "#"}}],
    ids=["backtracking", "doubling", "endless"],
)
def test_a_check_that_would_take_for_ever_fails_its_request(model_of, schema):
    with pytest.raises(SpecraceError, match="too much work to check"):
        written(model_of, json.dumps("a" * 60), schema)


def test_a_reply_that_runs_out_of_tokens_says_so_and_is_not_checked(model_of):
    params = SamplingParams(seed=0, max_tokens=3, response_format=json_format(UNIQUE))
    assert engine_of(model_of(says="[1, 1]")).generate("A list:", params).finish_reason == "length"


@pytest.mark.parametrize("choice", ["auto", "required", tool("f")])
@pytest.mark.parametrize("part", [UNIQUE, {"minimum": 2, "maximum": 1, "type": "integer"}, False, 3])
def test_a_function_that_is_not_strict_never_fails_its_request(model_of, part, choice):
    tools = [tool("f", parameters={"properties": {"x": part}, "required": ["x"]}), tool("g", strict=True)]
    core = core_of(engine_of(model_of("qwen", says=REPEATING_CALL)))
    request = core.make_request(CHAT, SamplingParams(seed=0, tools=tools, tool_choice=choice))
    request.checks_required_calls = False  # as on the server
    assert list(core.stream([request]))[-1].completion.tool_calls == [ToolCall("f", '{"x": [1, 1]}')]


@pytest.mark.parametrize(
    ("choice", "fields", "fails"), [("required", {}, True), ("required", {"strict": False}, False), ("auto", {}, False)]
)
def test_required_calls_are_checked_by_default(model_of, choice, fields, fails):
    tools = [tool("f", parameters={"properties": {"x": UNIQUE}}, **fields)]
    core = core_of(engine_of(model_of("qwen", says=REPEATING_CALL)))
    request = core.make_request(CHAT, SamplingParams(seed=0, tools=tools, tool_choice=choice))
    with pytest.raises(SpecraceError, match="parameters of f: uniqueItems") if fails else contextlib.nullcontext():
        assert list(core.stream([request]))[-1].completion.tool_calls == [ToolCall("f", '{"x": [1, 1]}')]


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "format": "base64"},
        {"maxLenght": 1},
        {"$ref": "other.json"},
        {"not": {"pattern": "("}},
        {"oneOf": [{"format": "one"}, {"format": "other"}]},
        {"if": {"$ref": "other.json"}, "then": False},
        {"patternProperties": {"a": {}}, "unevaluatedProperties": False},
    ],
)
def test_a_keyword_that_cannot_be_checked_leaves_the_rest_of_a_call_checked(model_of, odd):
    tools = [tool("f", parameters={"properties": {"x": UNIQUE, "y": odd}})]

    def calls(arguments):
        engine = engine_of(model_of("qwen", says=REPEATING_CALL.replace('{"x": [1, 1]}', arguments)))
        return engine.generate(CHAT, SamplingParams(seed=0, tools=tools, tool_choice="required")).tool_calls

    assert calls(good := '{"x": [1, 2], "y": "a"}') == [ToolCall("f", good)]
    with pytest.raises(SpecraceError, match="parameters of f: uniqueItems"):
        calls('{"x": [1, 1], "y": "a"}')
