"""A receipt has what it takes to rebuild each family's grammar and thinking budget from the prompt's ids."""

import json

import pytest
from support.engines import engine_of
from support.forms import CHAT, SCHEMA, TOOLS, json_format

from specrace import SamplingParams
from specrace.engine.api import core_of

BEGUN = [*CHAT, {"role": "assistant", "content": "<think>so"}]
CASES = {
    "call": (CHAT, {"tools": TOOLS, "tool_choice": "required", "thinking_budget": 3}, {}),
    "opened thought": (CHAT, {"response_format": json_format(SCHEMA), "thinking_budget": 3}, {"begun": True}),
    "no thought": (CHAT, {"response_format": json_format(SCHEMA)}, {"enable_thinking": False}),
    "prefill": (BEGUN, {"thinking_budget": 2}, {"continue_final_message": True}),
}


@pytest.mark.parametrize("family", ["smol", "pieces", "spelt", "special", "xml", "mistral", "gemma", "harmony", "lfm2"])
def test_replies_with_calls_schemas_and_thoughts_verify(model_of, family):
    engine = engine_of(model_of(family))
    identity = core_of(engine).identity  # A table has no files.
    identity.arithmetic, identity.fields = 2, {"name": "table", "sha256": "0", "weights": "stored"}
    for chat, fields, variables in CASES.values():
        params = SamplingParams(seed=1, max_tokens=40, receipt=True, **fields)
        done = engine.generate(chat, params, chat_template_kwargs=variables)
        again = engine.verify(json.loads(json.dumps(done.receipt))).completion
        assert (again.content, again.reasoning, again.tool_calls) == (done.content, done.reasoning, done.tool_calls)
