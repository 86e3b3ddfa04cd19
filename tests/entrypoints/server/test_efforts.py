"""Any reasoning effort becomes the nearest that the template takes."""

import pytest
from support.agents import QWEN38
from support.templates import HARMONY

from specrace.entrypoints.server.efforts import effort_variables
from specrace.tokenizer import open_tokenizer

ASKED = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", "unheard of"]
CHAT = "{% for m in messages %}{{ m.content }}{% endfor %}"
ON_OR_OFF = "{{ raise_exception('no') if reasoning_effort not in ['none', 'high'] }}{{ reasoning_effort }}" + CHAT
HIGH_OR_ELSE_MAX = "{{ 'high' if reasoning_effort == 'high' else 'max' }}" + CHAT
MORE_THAN_USUAL = "{{ 'Hard' if reasoning_effort == 'high' }}{{ 'Harder' if reasoning_effort == 'max' }}" + CHAT


@pytest.fixture
def variables_for(folders):
    def variables(source, effort):
        return effort_variables(effort, open_tokenizer(folders[0]).chat_template.with_source(source))

    return variables


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (QWEN38, "low low low medium xhigh xhigh xhigh xhigh default"),
        (HARMONY, "low low low medium high high high high default"),
        (ON_OR_OFF, "none high high high high high high high default"),
        (HIGH_OR_ELSE_MAX, "high high high high high max max max default"),
        (MORE_THAN_USUAL, "medium medium medium medium high max max max default"),
        (CHAT, " ".join(["default"] * 9)),
    ],
    ids=["refuses others", "prints any", "on or off", "defaults to the most", "has an unnamed level", "has none"],
)
def test_an_effort_becomes_the_nearest_level(variables_for, source, shown):
    assert [variables_for(source, effort).get("reasoning_effort", "default") for effort in ASKED] == shown.split()


def test_a_template_with_both_is_switched_off_only_by_none(variables_for):
    assert [effort for effort in ASKED if not variables_for(QWEN38, effort)["enable_thinking"]] == ["none"]
