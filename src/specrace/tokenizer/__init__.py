"""Text in and out: prompts and chats become token ids, and token ids become a stream of text."""

from specrace.tokenizer.stream import TextStream
from specrace.tokenizer.tokenizer import Tokenizer, open_tokenizer

__all__ = ["TextStream", "Tokenizer", "open_tokenizer"]
