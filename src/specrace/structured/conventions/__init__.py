"""The ways in which model families write tool calls. To add one, write a module here and list its convention below."""

from specrace.structured.conventions.convention import Convention
from specrace.structured.conventions.gemma import Gemma
from specrace.structured.conventions.harmony import Harmony
from specrace.structured.conventions.json_calls import Fallback, Hermes, Llama, MarkedList, Mistral, MistralList
from specrace.structured.conventions.pythonic import Pythonic
from specrace.structured.conventions.qwen_xml import QwenXml

__all__ = ["FALLBACK", "HARMONY", "NATIVE_CONVENTIONS", "Convention"]

# The first one that fits a template is used.
NATIVE_CONVENTIONS: list[Convention] = [
    QwenXml(),
    Hermes(),
    Mistral(),
    Mistral(has_ids=True),
    MistralList(),
    Llama(),
    Gemma(),
    MarkedList("<|/tool|>", is_closed=True),  # Phi-4-mini
    MarkedList("<|tool_call|>", is_closed=False),  # Granite 3
    Pythonic('"'),
    Pythonic("'"),
]
HARMONY = Harmony()  # Harmony goes with the format of the whole chat.
FALLBACK = Fallback()
