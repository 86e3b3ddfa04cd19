"""The ways in which model families write tool calls. To add one, write a module here and list its convention below."""

from specrace.structured.conventions.convention import Convention
from specrace.structured.conventions.fallback import Fallback
from specrace.structured.conventions.hermes import Hermes
from specrace.structured.conventions.llama_json import Llama
from specrace.structured.conventions.mistral_calls import Mistral, MistralList
from specrace.structured.conventions.qwen_xml import QwenXml

__all__ = ["FALLBACK", "NATIVE_CONVENTIONS", "Convention"]

# The first one that fits a template is used.
NATIVE_CONVENTIONS: list[Convention] = [
    QwenXml(),
    Hermes(),
    Mistral(has_ids=False),
    Mistral(has_ids=True),
    MistralList(),
    Llama(),
]
FALLBACK = Fallback()
