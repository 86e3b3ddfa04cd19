"""A limit on the tokens of a reply's thought, as a `Grammar` that wraps the request's own grammar, if it has one.

Once the budget is spent, the only legal tokens are those with which the model would close its thought. What is legal at
a node depends only on the tokens before it, so every rule stays lossless, and drafters get the closing tokens for free.
"""

import codecs
import copy
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.model import Model
from specrace.sampling.grammar import ForcedToken, Grammar, GrammarError
from specrace.structured.conventions.harmony import CHANNEL, END, MESSAGE, START, parse_header
from specrace.structured.cursor import find_first
from specrace.structured.output_spec import OutputSpec, Thinking

_ANALYSIS = Thinking(CHANNEL, END, channel="analysis")  # Harmony's thought.
_MAX_TAIL_CHARS = 200  # The longest thing to recognise is one of Harmony's headers.
_MAX_EXTRA_TOKENS = 8  # A thought may take this many more to finish a character or its own closing tag.


class _Place(NamedTuple):
    """Where a reply is after some of its tokens."""

    part: Literal["outside", "thought", "answer", "illegal"]  # A thought may open outside, but not in the answer.
    num_spent: int = 0
    has_thought: bool = False
    tail: str = ""  # The end of the part's text.
    unfinished_char: bytes = b""
    forced: tuple[int, ...] = ()


class ThinkingBudget:
    """Follows a reply as the parsers in `output_parser.py` do, but by tokens, and along any path of guesses."""

    def __init__(
        self, budget: int, spec: OutputSpec, model: Model, banned: Collection[int], grammar: Grammar | None
    ) -> None:
        """`banned` are the tokens that logit_bias bans."""
        self._budget, self._spec, self._grammar = budget, spec, grammar
        self._tags = tags = spec.thinking or _ANALYSIS
        self._vocabulary, self._vocab_size = model.tokenizer.vocabulary, model.backend.vocab_size
        self._markers = {token: marker.encode() for marker, token in spec.marker_ids.items()}
        self._endings = (END, START, CHANNEL) if spec.is_harmony and grammar is None else (tags.end,)
        self._opens_anywhere = bool(tags.channel) and grammar is None
        encode = model.tokenizer.encode_fragment
        self._is_end_spelt = len(encode(tags.end)) > 1
        closings = _closings(spec, tags, model)
        closing = next((text for text in closings if not any(token in banned for token in encode(text))), closings[-1])
        self._closing, self._closing_at_new_line = tuple(encode(closing)), tuple(encode(closing.lstrip()))
        # All of Harmony's messages start alike, so there the channel's name is what opens a thought.
        *before, self._opener = encode(tags.opening)[:2] if spec.is_harmony else encode(tags.start)
        self._before_opener = b"".join(map(self._bytes_of, before)).decode(errors="replace").lstrip()
        is_past = grammar is not None and (tags.has_ended or spec.is_past_header)
        first = _Place("thought", has_thought=True) if tags.has_begun else _Place("answer" if is_past else "outside")
        self._places = [self._closed_if_due(first)]  # There is one for each length of the output.

    @functools.cached_property
    def for_drafting(self) -> "ThinkingBudget":
        other = copy.copy(self)
        other._grammar = self._grammar and self._grammar.for_drafting
        return other

    def is_open(self, output: Sequence[int], path: Sequence[int]) -> bool:
        is_legal = self._place(output, path).part != "illegal"
        return is_legal and (self._grammar is None or self._grammar.is_open(output, path))

    def ends_with(self, output: Sequence[int], token: int) -> bool:
        if self._place(output, [token]).part == "illegal":
            raise GrammarError(f"the rule gave token {token}, which thinking_budget forbids; use rule race")
        return self._grammar is not None and self._grammar.ends_with(output, token)

    def allowed(self, output: Sequence[int], path: Sequence[int]) -> NDArray[np.bool_] | None:
        if not self.is_open(output, path):
            return None
        if (place := self._place(output, path)).forced:
            return np.isin(np.arange(self._vocab_size), place.forced[:1])
        mask = None if self._grammar is None else self._grammar.allowed(output, path)
        is_spent = place.part == "outside" and place.has_thought and place.num_spent >= self._budget
        if is_spent and place.tail.endswith(self._before_opener):
            narrower = np.ones(self._vocab_size, np.bool_) if mask is None else mask.copy()
            narrower[self._opener] = False
            return narrower if narrower.any() else mask
        return mask

    def filter_tokens(
        self, output: Sequence[int], path: Sequence[int], tokens: Iterable[int]
    ) -> tuple[list[int], ForcedToken | None]:
        if forced := self._place(output, path).forced:
            return [], ForcedToken(forced[0], is_certain=True)
        return (list(tokens), None) if self._grammar is None else self._grammar.filter_tokens(output, path, tokens)

    def _place(self, output: Sequence[int], path: Sequence[int]) -> _Place:
        for token in output[len(self._places) - 1 :]:
            self._places.append(self._after(self._places[-1], token))
        return functools.reduce(self._after, path, self._places[len(output)])

    def _after(self, place: _Place, token: int) -> _Place:
        if place.forced:
            return place._replace(forced=place.forced[1:]) if token == place.forced[0] else _Place("illegal")
        if place.part in ("answer", "illegal"):
            return place
        data = place.unfinished_char + self._bytes_of(token)
        piece, num_decoded = codecs.utf_8_decode(data, "replace", False)
        text = place.tail + piece
        after = place._replace(tail=text[-_MAX_TAIL_CHARS:], unfinished_char=data[num_decoded:])
        if place.part == "outside":
            return self._closed_if_due(self._opened_if_due(after))
        start, ending = find_first(text, self._endings, is_last=True)
        if ending is not None:
            return after._replace(part="outside" if self._opens_anywhere else "answer", tail=text[start:])
        is_layout = not place.tail and piece.isspace()  # The line break after the opening tag is no thought yet.
        return self._closed_if_due(after._replace(num_spent=place.num_spent + (not is_layout)))

    def _opened_if_due(self, place: _Place) -> _Place:
        opening = MESSAGE if self._spec.is_harmony else self._tags.opening
        before, found, rest = place.tail.partition(opening)
        if self._spec.is_harmony:
            is_thought = parse_header(before.rpartition(START)[2]) == (_ANALYSIS.channel, "")
            may_open = not found or is_thought
        else:
            is_thought = self._opens_anywhere or not before.strip()
            may_open = is_thought if found else opening.startswith(before.lstrip())
        if found and is_thought and not (place.has_thought and self._grammar):  # A grammar allows one thought.
            return place._replace(part="thought", has_thought=True, tail=rest)
        if self._opens_anywhere or (may_open and not found):
            return place._replace(tail=rest) if found else place
        return _Place("answer")

    def _closed_if_due(self, place: _Place) -> _Place:
        if place.part != "thought" or place.num_spent < self._budget:
            return place
        is_in_tag = self._is_end_spelt and find_first(place.tail, self._endings, is_last=False)[0] < len(place.tail)
        may_wait = place.num_spent < self._budget + _MAX_EXTRA_TOKENS
        # A grammar takes only whole characters, however long that takes.
        if (is_in_tag and may_wait) or (place.unfinished_char and (may_wait or self._grammar)):
            return place
        closing = self._closing_at_new_line if place.tail.endswith("\n") else self._closing
        return _Place("outside", place.num_spent, has_thought=True, forced=closing)

    def _bytes_of(self, token: int) -> bytes:
        return self._markers.get(token) or self._vocabulary.token_bytes(token) or b""


def _closings(spec: OutputSpec, tags: Thinking, model: Model) -> list[str]:
    """Return the texts that close a thought: first with the line breaks that the template writes, and last without."""
    if spec.is_harmony:  # With functions, the model chooses between a call and the answer.
        return [f"{END}{START}assistant" + ("" if spec.functions else f"{CHANNEL}final{MESSAGE}")]
    if tags.end[0].isalpha():  # Granite 3.2's tag is a sentence, which starts a paragraph.
        return [f"\n\n{tags.end}", tags.end]
    mentions = model.tokenizer.chat_template.mentions
    texts = (before + tags.end + after for before in ("\n", "") for after in ("\n\n", "\n", ""))
    return [*(text for text in texts if mentions(text) or mentions(text.replace("\n", r"\n"))), tags.end]
