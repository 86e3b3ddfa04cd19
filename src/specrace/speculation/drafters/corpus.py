"""The user's files as a draft source: guess what follows the text's longest suffix in them.

This is REST (He et al. 2023). Asking at every node grows its trie of continuations, with the acceptance model's chances
in place of counts. As in NEST (Li et al. 2024), an accepted token is attributed to the place that it was copied from.
"""

import functools
import math
from collections.abc import Sequence

from specrace.errors import SpecraceError
from specrace.speculation.drafters.corpus_index import CorpusIndex, Occurrence
from specrace.speculation.drafters.source import SUFFIX_TOKENS, DraftNode, LookupSource, RequestView, SourceSetup
from specrace.speculation.planner.acceptance_model import Evidence, Feature

_OCCURRENCES = 8
# These lengths are in bytes. Any large corpus has short matches, so those are neither cited nor trusted.
_SHORTEST_MATCH, _CITED_MATCH, _LONG_MATCH = 4, 16, 32
_BYTES_BEFORE, _BYTES_AFTER = 12, 32
_SPECIAL_TOKEN = b"\xff"  # UTF-8 never has this byte, so no match reaches across it.
_INNER_BYTES = bytes(range(0x80, 0xC0))  # No character starts with one of these.
# The features are a match, and the logs of its length, of the token's occurrences, and of other tokens' occurrences.
_PRIORS = (-0.6, -0.1, 0.6), (1.0, 0.5, 0.3), (0.9, 0.2, 0.3), (-0.6, -0.2, 0.3)


class CorpusSource(LookupSource):
    name = "corpus"

    def __init__(self, index: CorpusIndex, setup: SourceSetup) -> None:
        super().__init__(setup)
        self.features = [Feature(*prior) for prior in _PRIORS]  # Each corpus learns weights of its own.
        self._index = index
        self._tokenizer = setup.target.tokenizer
        self._bytes_of = functools.cache(self._tokenizer.vocabulary.token_bytes)
        self._token_between = functools.lru_cache(1 << 15)(self._tokenise)

    def suggest(self, state: object, node: DraftNode, evidence: Evidence) -> None:
        by_token = self._continuations(node.suffix)
        total = sum(map(len, by_token.values()))
        for token, found in by_token.items():
            values = 1, math.log(found[0].length / 8), math.log(len(found)), math.log(1 + total - len(found))
            evidence.setdefault(token, []).extend(zip(self.features, values, strict=True))

    def origin(self, state: object, node: DraftNode, token: int) -> str:
        length, position = self._continuations(node.suffix)[token][0]
        return self._index.place(position) if length >= _CITED_MATCH else self.name

    def has_long_match(self, state: object, request: RequestView) -> bool:
        context = self._context(request.tokens[-SUFFIX_TOKENS:])[-_LONG_MATCH:]
        return self._index.occurrences(context, 1)[0].length == _LONG_MATCH

    def _continuations(self, suffix: Sequence[int]) -> dict[int, list[Occurrence]]:
        """Group the best matches by the token that follows them, the longest first."""
        context, by_token = self._context(suffix), dict[int, list[Occurrence]]()
        found = self._index.occurrences(context, _OCCURRENCES)
        for each in found:
            if each.length < max(_SHORTEST_MATCH, found[0].length / 2):
                break
            before = context[-min(each.length, _BYTES_BEFORE) :].lstrip(_INNER_BYTES)
            token = self._token_between(before, self._index.continuation(each.position, _BYTES_AFTER))
            if token is not None:
                by_token.setdefault(token, []).append(each)
        return by_token

    def _context(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._bytes_of(token) or _SPECIAL_TOKEN for token in tokens)

    def _tokenise(self, before: bytes, after: bytes) -> int | None:
        """Return the token that starts at the seam. There is none if the corpus goes on within a token there."""
        try:
            tokens = self._tokenizer.encode_fragment((before + after).decode(errors="ignore"))
        except SpecraceError:
            return None
        spelt = b""  # The tokenizer may put a space first.
        for token in tokens:
            if spelt.endswith(before):
                return token
            spelt += self._bytes_of(token) or _SPECIAL_TOKEN
            if len(spelt) > len(before) + 1:
                break
        return None
