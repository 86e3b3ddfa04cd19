"""Encodes a prompt in which some control tokens are escaped, and so must get the ids of ordinary text.

Encoding it in parts would change the ids where the parts meet, since SentencePiece puts a space before each text and
some tokens swallow the spaces beside them. So the whole prompt goes through a twin of the tokenizer, which knows the
control tokens only under secret aliases.
"""

import secrets
from collections.abc import Collection

import tokenizers
from tokenizers import AddedToken

from specrace.tokenizer.control_tokens import ESCAPE, without_marks


class EscapedEncoder:
    def __init__(self, backend: tokenizers.Tokenizer, control_tokens: Collection[str]) -> None:
        added, secret = backend.get_added_tokens_decoder(), secrets.token_hex(8)
        self._model = backend.model
        self._spellings = {number: token.content for number, token in added.items() if token.content in control_tokens}
        self._aliases = {token_id: f"\ue000{secret}{token_id}\ue000" for token_id in self._spellings}

        # The finder has no words, so it quickly shows where the tokenizer would see added tokens.
        self._finder = _with_model(backend, tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._found_ids = _add_tokens(self._finder, added)
        self._twin = _with_model(backend, backend.model)  # The model is shared, not copied.
        self._twin.pre_tokenizer = backend.pre_tokenizer
        renamed = {
            token_id: AddedToken(**added[token_id].__getstate__() | {"content": alias})
            for token_id, alias in self._aliases.items()
        }
        self._twin_ids = _add_tokens(self._twin, added | renamed)

    def encode(self, text: str) -> list[int]:
        plain = without_marks(self._with_aliases(text))
        [encoding] = self._twin.encode_batch_fast([plain], add_special_tokens=False)
        # A control token may also be a word of the model's own, which it then finds in ordinary text. The unknown token
        # is such a word too, but usually stands for other text.
        words = (self._spellings.keys() & encoding.ids) - self._twin_ids.keys()
        if words and self._twin.normalizer is not None:
            plain = self._twin.normalizer.normalize_str(plain)
        as_words = {token_id for token_id in words if self._spellings[token_id] in plain}
        ids = []
        for token_id in encoding.ids:
            if token_id in as_words:
                ids += [piece.id for char in self._spellings[token_id] for piece in self._model.tokenize(char)]
            else:
                ids.append(self._twin_ids.get(token_id, token_id))
        return ids

    def _with_aliases(self, text: str) -> str:
        [found] = self._finder.encode_batch([text], add_special_tokens=False)
        pieces, position = [], 0
        for token_id, (start, end) in zip(map(self._found_ids.get, found.ids), found.offsets, strict=True):
            if token_id in self._aliases:
                spelling = self._spellings[token_id]
                start = text.find(spelling, start, end)  # The span may include spaces.
                if start >= 0 and not text.startswith(ESCAPE, start + 1):
                    pieces += [text[position:start], self._aliases[token_id]]
                    position = start + len(spelling)
        return "".join([*pieces, text[position:]])


def _with_model(backend: tokenizers.Tokenizer, model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    other = tokenizers.Tokenizer(model)
    other.normalizer, other.encode_special_tokens = backend.normalizer, backend.encode_special_tokens
    return other


def _add_tokens(backend: tokenizers.Tokenizer, tokens: dict[int, AddedToken]) -> dict[int | None, int]:
    """Return the given id of each token, by the id that it has got here."""
    backend.add_tokens(list(tokens.values()))
    return {backend.token_to_id(token.content): token_id for token_id, token in tokens.items()}
