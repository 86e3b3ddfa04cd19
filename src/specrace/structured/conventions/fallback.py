"""The convention that we teach a model whose template has none that we can read.

It is a JSON list in Hermes's tags, with the tools in <tools> tags, because SmolLM2's model card says that the default
model was trained on that shape. The wording was chosen by trial on small models; see benchmarks/tool_use.py.

    <tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from specrace.structured.conventions.convention import Functions, json_call_rule, write_json_call
from specrace.structured.conventions.hermes import CALL, END_CALL, Hermes
from specrace.structured.lark import LarkWriter
from specrace.tokenizer.messages import Message, to_json

_INSTRUCTIONS = """\
You can use these tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{"name": "function_name", "arguments": {"parameter": "value"}}]</tool_call>

If no tool is needed, or you already have its result, answer the user in plain words."""
_AFTER_RESULTS = "Use this result to answer my question in plain words, or call another function if you still need one."


class Fallback(Hermes):
    def describe_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Return the text that tells the model about the tools, for the system message."""
        shown = [
            {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}
            for tool in tools
        ]
        return _INSTRUCTIONS.replace("{tools}", to_json(shown))

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{CALL}[{', '.join(map(write_json_call, calls))}]{END_CALL}"

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        """Small models repeat any markup around a result, so it comes in a plain sentence."""
        lines = (f"The function {each.get('name', 'that you called')} returned: {each['content']}" for each in results)
        return [{"role": "user", "content": "\n".join([*lines, "", _AFTER_RESULTS])}]

    def _body_rule(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> str:
        """Larger models often prefer Hermes's own layout, so the grammar allows that too."""
        call = json_call_rule(lark, functions)
        return rf'("[" {call if one_call else lark.repeat(call, ", ")} "]" | "\n" {call} "\n")'
