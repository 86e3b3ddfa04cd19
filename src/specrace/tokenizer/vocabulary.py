"""What each token id stands for, and whether two models agree on it.

A draft model hands the target bare ids. If the two read them differently, nearly every guess would be wasted, so the
draft's tokens are translated into the target's by the bytes that they stand for.
"""

import functools
import re
from collections.abc import Iterable, Sequence

import tokenizers

STAND_IN = "a"  # A token is decoded after this one, so that it does not count as the start of a text.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as its Latin-1 character, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}

# Releases of one family renumber their spare slots by the hundred, and rename a few control tokens.
_SPARE_SLOT = re.compile(r"reserved|unused|placeholder|(control|special|extra)_\d", re.IGNORECASE)
_MAX_RENAMED_TOKENS = 16


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self._decoder = backend.decoder
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token_id: token.content for token_id, token in added.items()}
        self.special_tokens = {token_id: token.content for token_id, token in added.items() if token.special}
        self.is_byte_level = _decodes_with(backend, "ByteLevel")
        self.has_byte_fallback = _decodes_with(backend, "ByteFallback")

    def token(self, token_id: int) -> str | None:
        """Return the vocabulary's spelling, such as "Ġthe", or None. Models often have more ids than tokens."""
        return self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the special tokens whose whole spelling occurs in one of the texts, by id."""
        joined = "\0".join(texts)
        return {token_id: token for token_id, token in self.special_tokens.items() if token in joined}

    def visible_token(self, token_id: int) -> str | None:
        """Return the same as `token`, except None for a special token."""
        return None if token_id in self.special_tokens else self.token(token_id)

    def spelt_out(self, token_ids: Iterable[int]) -> str:
        """Return the text of some tokens, with the special ones. An id that only pads the vocabulary has none."""
        return self.decode([token for token in map(self.token, token_ids) if token is not None])

    def token_bytes(self, token_id: int, *, skip_special: bool = True) -> bytes | None:
        """Return the token's bytes in mid-text, which may be part of a character. A skipped or unknown one has None."""
        token = self.visible_token(token_id) if skip_special else self.token(token_id)
        if token is None:
            return None
        if self.is_byte_level:
            return byte_level_bytes(token)
        if (byte := self.fallback_byte(token)) is not None:
            return bytes([byte])
        return self.decode([STAND_IN, token]).removeprefix(STAND_IN).encode()

    def fallback_byte(self, token: str) -> int | None:
        """Return the byte of a token like <0xE2>, with which SentencePiece spells characters that have no piece."""
        match = _BYTE_TOKEN.fullmatch(token) if self.has_byte_fallback else None
        return int(match[1], 16) if match else None

    def decode(self, tokens: Sequence[str]) -> str:
        return " ".join(tokens) if self._decoder is None else self._decoder.decode(tokens)

    def mismatch(self, draft: "Vocabulary") -> str | None:
        """Return why the ids of `draft` need translating into this vocabulary, or None if they don't."""
        ours, theirs = self._tokens_by_id(), draft._tokens_by_id()
        if ours == theirs or not ours or not theirs:  # A loaded model may have come without its tokenizer.
            return None
        num_renamed = 0
        for token_id in sorted(ours.keys() | theirs.keys()):
            our, their = ours.get(token_id), theirs.get(token_id)
            if our == their:
                continue
            if (our is None or token_id in self.added_tokens) and (their is None or token_id in draft.added_tokens):
                if our is not None and their is not None and not _SPARE_SLOT.search(our + their):
                    num_renamed += 1
                if num_renamed <= _MAX_RENAMED_TOKENS:
                    continue
            return f"token {token_id} is {_quote(our)} for the target but {_quote(their)} for the draft"
        return None

    def _tokens_by_id(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.backend.get_vocab().items()}


@functools.lru_cache(2**14)
def byte_level_bytes(token: str) -> bytes:
    try:
        return bytes([_BYTE_OF_CHAR[char] for char in token])
    except KeyError:  # This is an added token, which is spelt as plain text.
        return token.encode()


def _decodes_with(backend: tokenizers.Tokenizer, step: str) -> bool:
    """Return whether the decoder is this step or contains it. Only its JSON form shows the steps of a sequence."""
    return backend.decoder is not None and f'"type":"{step}"'.encode() in backend.decoder.__getstate__()


def _quote(token: str | None) -> str:
    return "missing" if token is None else repr(token)
