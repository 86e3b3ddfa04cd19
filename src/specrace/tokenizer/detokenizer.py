"""Incremental detokenization, which gives the same text as decoding all tokens at once.

A token's text depends on its neighbours in two ways. A character's bytes may be spread over several tokens, and
SentencePiece drops the space that starts a text. Each detokenizer keeps just the state that this takes.

The `DecodeStream` of tokenizers is not used. For each token it decodes everything since the last whole character again,
and it raises when a stray byte changes text that it has already returned. Sampling does produce stray bytes.
"""

import codecs

from specrace.tokenizer.vocabulary import STAND_IN, Vocabulary, byte_level_bytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class ByteLevelDetokenizer:
    """Every token is a string of bytes (GPT-2, SmolLM2, Llama 3, Qwen), so this is incremental UTF-8 decoding."""

    def __init__(self) -> None:
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, token: str) -> str:
        """Return the new text that no later token can change."""
        return self._utf8.decode(byte_level_bytes(token))

    def pending_tail(self, num_chars: int) -> str:
        """Return the last characters held back, if they are whole and only a later token could spoil them."""
        return ""

    def flush(self) -> str:
        """Return all that was held back, as it reads if the text ends here."""
        return self._utf8.decode(b"", final=True)


class PieceDetokenizer:
    """Tokens are pieces of text (Llama 2, Mistral), each decoded after the one before it to get its spacing right.

    Characters that have no piece come as tokens like <0xE2>. One bad byte turns a whole run of those into U+FFFD,
    good characters included, so a run is held back until it ends. The methods mean the same as above.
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

    def pending_tail(self, num_chars: int) -> str:
        chars = self._run.last_chars(num_chars)
        # Near the run's start, ask the real decoder: it may drop a leading space.
        return self._decode(self._run.tokens) if chars and len(self._run.chars) <= num_chars else chars

    def flush(self) -> str:
        tokens, self._run = self._run.tokens, _ByteRun()
        text = self._decode(tokens)
        self._context = [STAND_IN] if tokens else self._context
        return text

    def _decode(self, tokens: list[str]) -> str:
        shown = self._vocabulary.decode(self._context)
        return self._vocabulary.decode(self._context + tokens)[len(shown) :]


class _ByteRun:
    """Consecutive byte tokens, and the characters they spell for as long as they are valid UTF-8."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self.chars: list[str] = []
        self._utf8 = _Utf8Decoder()
        self._is_invalid = False
        self._ends_whole = False

    def append(self, token: str, byte: int) -> None:
        self.tokens.append(token)
        try:
            char = self._utf8.decode(bytes([byte]))
        except UnicodeDecodeError:
            self._is_invalid = True
        else:
            self.chars.extend(char)
            self._ends_whole = char != ""

    def last_chars(self, count: int) -> str:
        return "".join(self.chars[-count:]) if count and self._ends_whole and not self._is_invalid else ""


def make_detokenizer(vocabulary: Vocabulary, previous_token: str | None) -> ByteLevelDetokenizer | PieceDetokenizer:
    """Return a detokenizer for what follows `previous_token`, which is None at the start of a text."""
    return ByteLevelDetokenizer() if vocabulary.is_byte_level else PieceDetokenizer(vocabulary, previous_token)
