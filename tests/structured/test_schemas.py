"""Schemas as pydantic, zod, smolagents and MCP servers write them."""

import json
import logging
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from support.engines import engine_of
from support.forms import CHAT, json_format, tool

from specrace import SamplingParams, SpecraceError


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]
    model_config = {"extra": "forbid"}


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool
    model_config = {"extra": "forbid"}


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    model_config = {"extra": "forbid"}


BOOL, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def written(model, schema, *, strict):
    params = SamplingParams(seed=0, max_tokens=200, response_format=json_format(schema, strict=strict))
    return engine_of(model).generate(CHAT, params).content


def test_a_tagged_union_behind_references_is_enforced(model_of, caplog):
    wishes = ['{"pet": {"kind": "cat", "barks": true}}', '{"pet": {"kind": "dog", "lives": 0}}', '{"pet": {"barks"']
    texts = [written(model_of(says=each), Home.model_json_schema(), strict=True) for each in wishes]
    assert [type(Home.model_validate_json(text).pet) for text in texts][:2] == [Cat, Dog]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (BOOL | {"nullable": True}, "null", "1"),
        ({"enum": ["a"], "nullable": True}, "null", '"b"'),
        ({"propertyNames": {"type": "string"}, "additionalProperties": BOOL}, '{"a": true}', '{"a": 1}'),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, '{"b": 1}', '{"c": 1}'),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, '{"xy": 1}', '{"yx": 1}'),
        (DIGIT | {"format": "int32"}, "7", "-7"),
        (DIGIT | {"type": ["integer", "null"], "format": "uint"}, "7", "-7"),
        ({"anyOf": [{"not": {}}, BOOL]}, "true", "1"),
        (closed(a={"type": "any", "description": None}), '{"a": [1]}', "{}"),
        (closed(a=DIGIT, b={"$ref": "#/properties/a"}), '{"a": 1, "b": 2}', '{"a": 1, "b": "2"}'),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"const": "x"}], "$defs": {"a": DIGIT, "b": {"if": {}}}}, '"x"', '"y"'),
        ({"type": "array", "uniqueItems": False, "items": BOOL}, "[true, true]", "[1]"),
    ],
)
def test_these_are_enforced_in_full(model_of, caplog, schema, allowed, forbidden):
    assert written(model_of(says=allowed), schema, strict=True) == allowed
    assert written(model_of(says=forbidden), schema, strict=False) != forbidden
    assert caplog.messages == []


UNENFORCEABLE = [
    ("uniqueItems", {"type": "array", "items": BOOL, "uniqueItems": True}, "[true]"),
    ("format", {"type": "string", "format": "colour"}, '"red"'),
    ("pattern", {"type": "string", "pattern": r"^(?!\.)\w+$"}, '"a"'),
    ("type", {"type": "image"}, '"a"'),
    ("required", {"type": "string", "required": True}, '"a"'),
    ("required", {"type": "object", "properties": {"a": BOOL}, "required": True, "maxProperties": 1}, "{}"),
    ("requird", {"type": "object", "requird": ["b"]}, "{}"),
    ("propertyNames", {"type": "object", "propertyNames": {"minLength": 2}}, '{"ab": 1}'),
    ("patternProperties", {"patternProperties": {"(?=a)": BOOL}, "additionalProperties": False}, '{"a": true}'),
    ("minProperties", {"type": "object", "properties": {"a": BOOL}, "minProperties": 1}, '{"a": true}'),
    ("maximum", {"type": "number", "maximum": 1e308}, "1.5"),
    ("oneOf", {"oneOf": [closed(a=BOOL), {"type": "object"}]}, "{}"),
    ("$ref", {"$ref": "other.json"}, "1"),
    ("if", {"if": BOOL, "then": BOOL}, "1"),
]


@pytest.mark.parametrize(("keyword", "part", "value"), UNENFORCEABLE, ids=[each[0] for each in UNENFORCEABLE])
def test_the_rest_gets_a_notice_if_strict_is_false_and_is_named_if_it_is_true(model_of, caplog, keyword, part, value):
    schema = closed(x=part, y=part, z=DIGIT)
    engine = engine_of(model_of(says=f'{{"x": {value}, "y": {value}, "z": "no"}}'))
    params = SamplingParams(seed=0, response_format=json_format(schema, strict=False))
    engine.stream(CHAT, params)
    reply = json.loads(engine.generate(CHAT, params).content)
    assert reply["x"] == json.loads(value) and reply["z"] in range(10)
    (notice,) = caplog.records
    assert notice.levelno == logging.WARNING and repr(keyword) in notice.message

    tools = [tool("f", parameters=schema, strict=True)]
    for fields in ({"response_format": json_format(schema, strict=True)}, {"tools": tools}):
        with pytest.raises(SpecraceError) as refusal:
            engine.stream(CHAT, SamplingParams(**fields))
        assert keyword in str(refusal.value)


def test_too_many_or_too_long_patterns_are_refused_before_they_are_compiled(model_of):
    schema = closed(**{f"p{number}": {"pattern": f"^{number}$"} for number in range(20_000)})
    with pytest.raises(SpecraceError, match="1000 different types, bounds, patterns and formats at most"):
        written(model_of(), schema, strict=False)
    with pytest.raises(SpecraceError, match="100000 characters of patterns at most"):
        written(model_of(), {"pattern": "(a|bc)" * 500_000}, strict=False)


def test_a_function_may_have_extra_keys_but_not_misspelt_ones(model_of):
    extra = tool("github/search", parameters=closed(a=BOOL), returns=BOOL, annotations={}) | {"cache_control": {}}
    params = SamplingParams(seed=0, tools=[extra], tool_choice=tool("github/search"))
    (call,) = engine_of(model_of()).generate(CHAT, params).tool_calls
    jsonschema.validate(json.loads(call.arguments), closed(a=BOOL))
    for key in ("paramters", "Parameters", "input_schema", "inputSchema"):
        with pytest.raises(SpecraceError, match=rf"function.{key} is not supported; did you mean parameters\?"):
            SamplingParams(tools=[tool("f", **{key: closed()})])
