"""N-gram lookup: guess what followed the text's suffix before, in the prompt, the output or an earlier reply."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specrace.speculation.drafters.source import SUFFIX_TOKENS, DraftNode, LookupSource, RequestView, SourceSetup
from specrace.speculation.planner.acceptance_model import Evidence, Feature

_LENGTHS = (1, 2, 3, 5, 8, 14, SUFFIX_TOKENS)
_LONG_MATCH = 5
_CAPACITY = 100_000

_MATCHES = Feature(0, 0.1, 0.4)
_LOG_LENGTH = Feature(1.4, 0.45, 0.2)
_LOG_REPEATS = Feature(0.9, 0, 0.2)
_LOG_OTHER_OCCURRENCES = Feature(-1.1, -0.6, 0.2)
_LONGER_MATCH_DISAGREES = Feature(-0.8, -0.1, 0.3)
_IN_EARLIER_REPLY = Feature(-0.5, 0, 0.3)


class Match(NamedTuple):
    """The earlier occurrences of a suffix."""

    length: int
    token: int  # The token that followed the latest occurrence.
    repeats: int  # The token followed this many occurrences in a row.
    occurrences: int


class NgramIndex:
    """An index of the n-grams in some texts, with what followed each.

    N-grams of a few fixed lengths are hashed, so adding a token and looking up a suffix both take constant time. A hash
    collision costs a wrong guess at worst. A text is added to a scope, and is found only there.
    """

    def __init__(self, lengths: Sequence[int], capacity: float = math.inf) -> None:
        """`lengths` ascend. When `capacity` n-grams have come in, those from before them are dropped."""
        self.num_tokens = 0  # The length of the text that was added last.
        self._lengths = lengths
        self._capacity = capacity
        self._recent: dict[int, tuple[int, int, int]] = {}
        self._older: dict[int, tuple[int, int, int]] = {}
        self._ends: dict[int, list[int]] | None = {} if capacity == math.inf else None

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)

    def add(self, text: tuple[int, ...], start: int, scope: str = "") -> None:
        """Note the n-grams before each token from `start` on."""
        self.num_tokens, ends, salt = len(text), self._ends, hash(scope)
        for position in range(start, len(text)):
            token, recent, older = text[position], self._recent, self._older
            for length in self._lengths:
                if length > position:
                    break
                key = hash(text[position - length : position]) ^ salt
                last, repeats, occurrences = recent.get(key) or older.get(key) or (token, 0, 0)
                recent[key] = token, repeats + 1 if last == token else 1, occurrences + 1
                if ends is not None:
                    ends.setdefault(key, []).append(position)
            if len(recent) >= self._capacity:
                self._recent, self._older = {}, recent

    def matches(self, suffix: tuple[int, ...], scope: str = "") -> list[Match]:
        """Return a match for each length at which the suffix has occurred, the longest first."""
        found = []
        for length in self._lengths:
            key = hash(suffix[-length:]) ^ hash(scope)
            entry = self._recent.get(key) or self._older.get(key)
            if entry is None or length > len(suffix):
                break
            found.append(Match(length, *entry))
        return found[::-1]

    def positions_after(self, ngram: tuple[int, ...]) -> Sequence[int]:
        """Return the ascending positions that follow the n-gram. Only an index without a capacity keeps them."""
        assert self._ends is not None
        return self._ends.get(hash(ngram) ^ hash(""), ())


class NgramLookup(LookupSource):
    """A request's state is the index of its own text."""

    features = _MATCHES, _LOG_LENGTH, _LOG_REPEATS, _LOG_OTHER_OCCURRENCES, _LONGER_MATCH_DISAGREES, _IN_EARLIER_REPLY

    def __init__(self, setup: SourceSetup) -> None:
        super().__init__(setup)
        self.clear()

    def clear(self) -> None:
        self._replies = NgramIndex(_LENGTHS, _CAPACITY)

    def open(self, request: RequestView, prefix: None) -> NgramIndex:
        own = NgramIndex(_LENGTHS, _CAPACITY)
        own.add(request.tokens, 0)
        return own

    def close(self, state: NgramIndex, request: RequestView) -> None:
        if self.setup.may_remember and request.scope is not None:
            self._replies.add(request.tokens, request.num_prompt_tokens, request.scope)

    def is_private(self, state: NgramIndex, node: DraftNode, features: Mapping[Feature, float]) -> bool:
        return bool(features[_IN_EARLIER_REPLY])

    def has_long_match(self, state: NgramIndex, request: RequestView) -> bool:
        state.add(request.tokens, state.num_tokens)
        return any(match.length >= _LONG_MATCH for match in state.matches(request.tokens[-_LONG_MATCH:]))

    def suggest(self, state: NgramIndex, node: DraftNode, evidence: Evidence) -> None:
        if node.id == 0:
            state.add(node.request.tokens, state.num_tokens)
        matches = [(match, False) for match in state.matches(node.suffix)]
        if self._replies and (scope := node.request.scope) is not None:
            matches += [(match, True) for match in self._replies.matches(node.suffix, scope)]
            matches.sort(key=lambda pair: -pair[0].length)
        suggested = set[int]()
        for (length, token, repeats, occurrences), is_earlier in matches:
            if token not in suggested:
                evidence[token] = [
                    *evidence.get(token, ()),
                    (_MATCHES, 1),
                    (_LOG_LENGTH, math.log(length)),
                    (_LOG_REPEATS, math.log(min(repeats, 16))),
                    (_LOG_OTHER_OCCURRENCES, math.log(min(occurrences / repeats, 16))),
                    (_LONGER_MATCH_DISAGREES, bool(suggested)),
                    (_IN_EARLIER_REPLY, is_earlier),
                ]
                suggested.add(token)
