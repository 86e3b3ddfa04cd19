"""Decoding one token at a time, with the result of decoding them all at once.

A token's text depends on its neighbours in two ways. A character's bytes may be spread over several tokens, and
SentencePiece drops the space that starts a text. Each detokenizer keeps just the state that this takes.

The `DecodeStream` of tokenizers won't do. It decodes everything since the last whole character again for each token,
and raises when a stray byte changes text that it has already given out. Sampling does produce stray bytes.
"""

import codecs
from typing import Protocol

from specrace.tokenizer.vocabulary import STAND_IN, Vocabulary, byte_level_bytes

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer(Protocol):
    def push(self, token: str) -> str:
        """The new text that no later token can change."""

    def unsettled_tail(self, num_chars: int) -> str:
        """The last characters held back, if they are whole and only a later token could spoil them; else ""."""

    def flush(self) -> str:
        """All that was held back, as it reads if the text ends here."""


def make_detokenizer(vocabulary: Vocabulary, previous_token: str | None) -> Detokenizer:
    """A detokenizer for what follows `previous_token`, which is None at the start of a text."""
    return ByteLevelDetokenizer() if vocabulary.is_byte_level else PieceDetokenizer(vocabulary, previous_token)


class ByteLevelDetokenizer:
    """Every token is a string of bytes (GPT-2, SmolLM2, Llama 3, Qwen), so this is incremental UTF-8 decoding."""

    def __init__(self) -> None:
        self._utf8 = Utf8Decoder(errors="replace")

    def push(self, token: str) -> str:
        return self._utf8.decode(byte_level_bytes(token))

    def unsettled_tail(self, num_chars: int) -> str:
        return ""

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class PieceDetokenizer:
    """Tokens are pieces of text (Llama 2, Mistral), each decoded after the one before it to get its spacing right.

    Characters that have no piece come as tokens like <0xE2>. One bad byte turns a whole run of those into U+FFFD,
    good characters included, so a run is held back until it ends.
    """

    def __init__(self, vocabulary: Vocabulary, previous_token: str | None) -> None:
        self._vocabulary = vocabulary
        self._context: list[str] = []
        if previous_token is not None:
            self._context = [previous_token if vocabulary.fallback_byte(previous_token) is None else STAND_IN]
        self._run = _ByteRun()

    def push(self, token: str) -> str:
        byte = self._vocabulary.fallback_byte(token)
        if byte is not None:
            self._run.append(token, byte)
            return ""
        text = self._decode([*self._run.tokens, token])
        self._context, self._run = [token], _ByteRun()
        return text

    def unsettled_tail(self, num_chars: int) -> str:
        chars = self._run.last_chars(num_chars)
        # Near the run's start, ask the real decoder: it may drop a leading space.
        return self._decode(self._run.tokens) if chars and self._run.num_chars <= num_chars else chars

    def flush(self) -> str:
        tokens, self._run = self._run.tokens, _ByteRun()
        return self._decode(tokens)

    def _decode(self, tokens: list[str]) -> str:
        shown = self._vocabulary.decode(self._context)
        return self._vocabulary.decode(self._context + tokens)[len(shown) :]


class _ByteRun:
    """Consecutive byte tokens, and the characters they spell for as long as they are valid UTF-8."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self._chars: list[str] = []
        self._utf8 = Utf8Decoder()
        self._is_spoilt = False
        self._ends_whole = False

    @property
    def num_chars(self) -> int:
        return len(self._chars)

    def append(self, token: str, byte: int) -> None:
        self.tokens.append(token)
        try:
            char = self._utf8.decode(bytes([byte]))
        except UnicodeDecodeError:
            self._is_spoilt = True
        else:
            self._chars.extend(char)
            self._ends_whole = char != ""

    def last_chars(self, count: int) -> str:
        return "".join(self._chars[-count:]) if count and self._ends_whole and not self._is_spoilt else ""
