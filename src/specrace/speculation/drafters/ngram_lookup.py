"""N-gram lookup: guess what followed the text's suffix before, in the prompt, the output or an earlier reply."""

import math
from collections.abc import Mapping

from specrace.speculation.drafters.ngram_index import NgramIndex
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
