"""The user's `prediction` as a draft source: follow that text, and find the place in it again after an edit."""

import bisect
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from specrace.speculation.drafters.ngram_lookup import NgramIndex
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView
from specrace.speculation.planner.acceptance_model import Evidence, Feature

_LENGTHS = (1, 2, 4, 8)
_IS_PREDICTED, _LOG_RUN = Feature(0.5, 1.0, 0.7), Feature(1.4, 1.0, 0.3)


class Place(NamedTuple):
    """Where an output stands in the prediction."""

    cursor: int = 0  # The index of the token that should come next.
    run: int = 1  # The number of tokens before the cursor that agree with the output.
    anchor: int = 0  # The last cursor that a long run confirmed.


class Prediction:
    def __init__(self, tokens: tuple[int, ...]) -> None:
        self._tokens = tokens
        self._index = NgramIndex(_LENGTHS)
        self._index.add((*tokens, -1), 0)  # The stand-in makes the n-grams at the very end count too.

    def next_token(self, place: Place) -> int | None:
        return self._tokens[place.cursor] if place.run and place.cursor < len(self._tokens) else None

    def advance(self, place: Place, suffix: tuple[int, ...]) -> Place:
        """Return the place after the last token of `suffix`."""
        run = place.run + 1 if self.next_token(place) == suffix[-1] else 0
        if run >= _LENGTHS[-1]:
            return Place(place.cursor + 1, run, place.cursor + 1)
        # A short run may be chance. Look for a longer one, and of several take the first after the anchor.
        for length in reversed(_LENGTHS):
            if run < length <= len(suffix) and (ends := self._index.positions_after(suffix[-length:])):
                return Place(ends[min(bisect.bisect_left(ends, place.anchor), len(ends) - 1)], length, place.anchor)
        return Place(place.cursor + 1, run, place.anchor)


_in_use: weakref.WeakValueDictionary[tuple[int, ...], Prediction] = weakref.WeakValueDictionary()


def indexed(tokens: tuple[int, ...]) -> Prediction:
    """Several replies to one prompt share the index, which takes long to build."""
    prediction = _in_use[tokens] = _in_use.get(tokens) or Prediction(tokens)
    return prediction


@dataclass
class _State:
    prediction: Prediction
    num_tokens: int  # The root's place is that after this many tokens of the text.
    places: dict[int, Place]  # The place after each node of the current tree.


class PredictionSource(LookupSource):
    name = "prediction"
    features = _IS_PREDICTED, _LOG_RUN

    def open(self, request: RequestView, prefix: None) -> _State | None:
        """The search starts at the prompt's end even after preemption, and so finds the same place again."""
        return (
            _State(indexed(request.prediction), request.num_prompt_tokens, {0: Place()}) if request.prediction else None
        )

    def is_private(self, state: _State, node: DraftNode, features: Mapping[Feature, float]) -> bool:
        return False

    def suggest(self, state: _State, node: DraftNode, evidence: Evidence) -> None:
        prediction, places, text = state.prediction, state.places, node.request.tokens
        if node.id:
            places[node.id] = prediction.advance(places[node.tree.parents[node.id]], node.suffix)
        for end in range(state.num_tokens + 1, len(text) + 1):
            places[0] = prediction.advance(places[0], text[max(end - _LENGTHS[-1], 0) : end])
        state.num_tokens = len(text)
        if (token := prediction.next_token(place := places[node.id])) is not None:
            evidence.setdefault(token, []).extend([(_IS_PREDICTED, 1), (_LOG_RUN, math.log(min(place.run, 48)))])
