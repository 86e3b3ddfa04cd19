"""A model's vocabulary as llguidance's `TokenizerWrapper` wants it.

llguidance can read tokenizer.json itself, but it takes every added token for a special one. With this table, a grammar
sees just the bytes that the reply's text will show.
"""

import contextlib
from collections.abc import Collection

from specrace.errors import SpecraceError
from specrace.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text; UTF-8 never has this byte


class TokenTable:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._lead_ins = {text: len(tokenizer.encode_fragment(text)) for text in ("", "\n")}
        # llguidance needs an EOS. If the model has none, it gets one past the end of the vocabulary.
        self.eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size) or [vocab_size]
        self.eos_token_id = self.eos_token_ids[0]
        self.tokens = [self._bytes_of(token) for token in range(max(vocab_size, self.eos_token_id + 1))]
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes | str) -> list[int]:
        """Tokens that spell exactly this text, if possible those that the model is used to.

        A tokenizer may put a space before a text, normalise it, or find a special token in it.
        """
        wanted = text.encode() if isinstance(text, str) else text
        for lead_in, num_skipped in self._lead_ins.items():
            with contextlib.suppress(SpecraceError):  # llguidance is the caller, and could not pass it on
                tokens = self._tokenizer.encode_fragment(lead_in + wanted.decode(errors="replace"))[num_skipped:]
                if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == wanted:
                    return tokens
        return self._longest_first(wanted)

    def _bytes_of(self, token: int) -> bytes:
        text = None if token in self.eos_token_ids else self._tokenizer.vocabulary.token_bytes(token)
        return _SPECIAL + b"<%d>" % token if not text or text.startswith(_SPECIAL) else text

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            pieces = (text[start : start + length] for length in range(self._longest, 0, -1))
            if (piece := next((each for each in pieces if each in self._ids), None)) is None:
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens
