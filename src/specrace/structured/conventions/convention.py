"""What a tool-call convention must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from specrace.outputs import ToolCall
from specrace.structured.cursor import Cursor
from specrace.structured.lark import LarkWriter
from specrace.tokenizer.messages import Message

Functions = Mapping[str, Mapping[str, Any]]  # OpenAI's function objects, by name.


class Convention(ABC):
    """One family's way to write tool calls. `read_calls` must read whatever `grammar` allows."""

    signature: str  # A template that writes no calls itself uses this convention if its source contains this text.
    markers: tuple[str, ...]  # The strings that may be special tokens, which a reply's text leaves out.
    first_chars: str  # A call, even a sloppy one, starts with one of these characters.

    @abstractmethod
    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """Read the calls at the cursor, and move past them and their markup.

        Raise `Mismatch` if there is no call there, or if it is to a function that is not among `functions`.
        """

    @abstractmethod
    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        """Define the rule `calls`, for a reply of calls alone, and `text_or_calls`, for one that need have none."""

    @abstractmethod
    def write_calls(self, calls: Sequence[Message]) -> str:
        """Return the calls of a normalised message as the model would have written them."""

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        """Return the messages that stand for tool messages, for a template that cannot show calls itself."""
        texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
        return [{"role": "user", "content": "\n".join(texts)}]
