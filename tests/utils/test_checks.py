"""How pydantic's faults become one line that names the field, the value and what it must be."""

import math
from typing import Annotated

import numpy as np
import pytest
from pydantic import Field

from specrace import Engine, SamplingParams, SpecraceError
from specrace.utils.checks import JsonObject, Whole, check_choice, check_float, check_int, checked


class Inner(JsonObject):
    count: Annotated[int, Whole(1, 9)]


class Outer(JsonObject):
    hints = ("note",)

    items: str | list[Inner] = ""
    by_number: dict[int, bool] | None = None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"items": [{"count": 1}, {"count": 0}]}, "x.items[1].count is 0; it must be a whole number from 1 to 9"),
        ({"items": [{"count": None}]}, "x.items[0].count is missing; add it"),
        ({"items": [{"cuont": 1}]}, "x.items[0].cuont is not supported; did you mean count?"),
        ({"items": 3}, "x.items is 3; it must be a string or be a list"),
        ({"by_number": {"a": True}}, "x.by_number's key is 'a'; it must be a whole number"),
        ({"by_number": {2: 1}}, "x.by_number[2] is 1; it must be true or false"),
        ({"\ud800": 1}, "x.? is not supported; drop it"),
        ({1: 1}, "x.1 is not supported; drop it"),
    ],
    ids=ascii,
)
def test_a_fault_is_named_by_its_path(value, message):
    with pytest.raises(SpecraceError) as caught:
        checked(Outer, value, "x")
    assert str(caught.value) == message


def test_nulls_and_hints_are_passed_over():
    assert checked(Outer, {"items": None, "other": None, "note": [1]}).items == ""


def test_numpys_numbers_become_pythons():
    params = SamplingParams(top_k=np.int32(3), temperature=np.float32(0.5), top_p=1, stop_token_ids={np.int64(2)})
    stored = [params.top_k, params.temperature, params.top_p, *params.stop_token_ids]
    assert [(value, type(value)) for value in stored] == [(3, int), (0.5, float), (1, float), (2, int)]


@pytest.mark.parametrize("value", [True, np.True_, "1", None, math.nan, [1], -(10**5000)], ids=lambda value: "")
@pytest.mark.parametrize("check", [check_int, check_float])
def test_what_is_no_number_in_range_is_refused(check, value):
    with pytest.raises(SpecraceError, match=r"^size is .*; it must be a (whole|finite) number"):
        check("size", value, 0)


@pytest.mark.parametrize("value", ["c", None, ["a"], "\ud800"], ids=ascii)
def test_a_wrong_choice_lists_the_right_ones(value):
    with pytest.raises(SpecraceError, match=r"it must be one of a, b$"):
        check_choice("kind", value, {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        (lambda: SamplingParams(stop="a\ud800"), "none of them empty or with a lone surrogate"),
        (lambda: SamplingParams(logit_bias={1: 1e7}), "it must be a number from -1000000 to 1000000, or -inf"),
        (
            lambda: checked(Annotated[str, Field(max_length=9)], "\ud800"),
            "be valid Unicode text, without a lone surrogate",
        ),
        (lambda: Engine("model", cache_gb=1e7), "above 0 and at most 1000000"),
        (lambda: Engine("model", weights=None), "it must be one of stored, q8, q4"),
        (lambda: Engine("model", backend=None), "it must be one of auto, gpu, native, transformers"),
    ],
)
def test_a_refusal_says_what_is_allowed(call, ending):
    with pytest.raises(SpecraceError) as caught:
        call()
    assert str(caught.value).endswith(ending)
