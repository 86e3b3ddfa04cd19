"""Text in and out: prompts and chats become token ids, and token ids become a stream of text."""

from specrace.text.opening import open_tokenizer
from specrace.text.stream import TextStream
from specrace.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "open_tokenizer"]
