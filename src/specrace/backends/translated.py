"""A draft model with a tokenizer of its own, made to read and answer in the target's token ids.

Each target token is read as the draft tokens that spell it, and gets the logit of the draft token with the same bytes.
All else sees target ids only, so a race gives a draft token the noise of its match, and the rejection rules get a
distribution over the target's vocabulary. The rules hold for any draft, so a rough translation costs only speed.

*Outer* slots and positions count the target's tokens, and *inner* ones the draft's.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Backend, Cache, ForwardInput, ForwardOutput, Logits
from specrace.errors import SpecraceError
from specrace.sampling.host_logits import HostLogits
from specrace.tokenizer import Tokenizer
from specrace.utils.isa import chosen_isa, sampler_kernels

_MAX_ROWS = 4096  # of one native call
_MAX_SPELLING = 16  # so that a chunk of a prompt always fits in a call
_MIN_SHARED = 0.02  # of the target's tokens


class _Lexicon:
    """One tokenizer's tokens, by what they stand for."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        vocabulary = tokenizer.vocabulary
        self.tokenizer = tokenizer
        self.size = vocab_size
        self.pieces: dict[bytes, int] = {}
        self.fallbacks: dict[bytes, int] = {}  # like <0x41>, which a tokenizer uses only for want of a piece
        self.specials: dict[str, int] = {}
        for token in range(vocab_size):
            if (name := vocabulary.token(token)) is None:
                continue
            if (data := vocabulary.token_bytes(token)) is None:
                self.specials.setdefault(name, token)
            else:
                (self.pieces if vocabulary.fallback_byte(name) is None else self.fallbacks).setdefault(data, token)
        self.by_bytes = self.fallbacks | self.pieces

        first = tokenizer.encode("a")[:1]
        self.bos = first[0] if first != tokenizer.encode_fragment("a")[:1] and first[0] < vocab_size else None
        self.eos = tokenizer.eos_token_id if tokenizer.eos_token_id in range(vocab_size) else None

    def spell(self, data: bytes) -> list[int]:
        """As the tokenizer would, unless it adds a space, loses a character or needs whole ones."""
        text = data.decode(errors="ignore")
        for attempt in dict.fromkeys([text, text.removeprefix(" ")]):  # SentencePiece puts that space back itself
            tokens = self.tokenizer.encode_fragment(attempt)
            parts = [self.tokenizer.vocabulary.token_bytes(token) or b"" for token in tokens if token < self.size]
            if len(parts) == len(tokens) and b"".join(parts) == data:
                return tokens
        return list(self._longest_matches(data))

    def _longest_matches(self, data: bytes) -> Iterator[int]:
        while data:
            length = next((length for length in range(len(data), 1, -1) if data[:length] in self.by_bytes), 1)
            if data[:length] in self.by_bytes:
                yield self.by_bytes[data[:length]]
            data = data[length:]


class _Translation:
    """Which draft token stands for each target token, and how to spell those for which none does."""

    def __init__(self, draft: _Lexicon, target: _Lexicon) -> None:
        self._draft = draft
        self._target = target
        self._spellings: dict[int, list[int]] = {}

        matches = {ours: draft.by_bytes[data] for data, ours in target.by_bytes.items() if data in draft.by_bytes}
        if len(matches) <= _MIN_SHARED * len(target.by_bytes):
            raise SpecraceError(
                f"{draft.tokenizer.name} has only {len(matches)} of the {len(target.by_bytes)} tokens of "
                f"{target.tokenizer.name}, too few to draft for it; use a draft with a more similar tokenizer"
            )
        for data in target.fallbacks.keys() & draft.fallbacks.keys():
            if (data in target.pieces) == (data in draft.pieces):
                matches[target.fallbacks[data]] = draft.fallbacks[data]
        matches |= {ours: draft.specials[name] for name, ours in target.specials.items() if name in draft.specials}
        if target.eos is not None and draft.eos is not None:
            matches = {ours: theirs for ours, theirs in matches.items() if theirs != draft.eos}
            matches[target.eos] = draft.eos
        self.sources: NDArray[np.intp] = np.full(target.size, -1, np.intp)
        self.sources[list(matches)] = list(matches.values())

    def spelling(self, token: int, *, starts_text: bool) -> list[int]:
        """At least one token, so that every outer slot has logits of its own."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)[-_MAX_SPELLING:] or [self._draft.by_bytes.get(b" ", 0)]
        spelling, bos = self._spellings[token], self._draft.bos
        if not starts_text:
            return spelling
        if token == self._target.bos:  # to a model without BOS, a text starts after the end of another
            return next(([each] for each in (bos, self._draft.eos) if each is not None), spelling)
        return spelling if bos is None or spelling == [bos] else [bos, *spelling]

    def _spell(self, token: int) -> list[int]:
        vocabulary, draft = self._target.tokenizer.vocabulary, self._draft
        name = vocabulary.token(token) or ""
        # In a prompt, EOS ends a turn. To a base model its own EOS ends a document, and it would ignore the question.
        ends_turn = token == self._target.eos and name not in draft.specials and not draft.tokenizer.has_chat_template
        if self.sources[token] >= 0 and not ends_turn:
            return [int(self.sources[token])]
        # A control token is spelt by its name, which at least marks the spot.
        return draft.spell(vocabulary.token_bytes(token) or name.encode())


class _Slot(NamedTuple):
    """An outer slot. One that lies beyond the draft model's context is unread, and has the `tip` of its parent."""

    parent: int
    position: int
    is_read: bool
    tip: int  # the inner slot in which its text ends
    length: int  # of that text, in inner tokens
    end: int  # the number of inner slots that it and all earlier slots take


_BEFORE_THE_TEXT = _Slot(parent=-1, position=-1, is_read=True, tip=-1, length=0, end=0)


class TranslatedCache:
    def __init__(self, inner: Cache, slots: Iterable[_Slot] = ()) -> None:
        self.inner = inner
        self._slots = list(slots)

    def __len__(self) -> int:
        return len(self._slots)

    def keep(self, slot: int, /) -> None:
        if (tip := self._slots[slot].tip) < 0:
            self.inner.trim(0)
        else:
            self.inner.keep(tip)
        branch = []
        while self._slots[slot].position != slot:  # from there back, the path is in place already
            branch.append(self._slots[slot])
            slot = self._slots[slot].parent
        self._slots[slot + 1 :] = [
            each._replace(parent=each.position - 1, tip=each.length - 1, end=each.length) for each in reversed(branch)
        ]

    def trim(self, num_slots: int, /) -> None:
        self.inner.trim(self._slot(num_slots - 1).end)
        del self._slots[num_slots:]

    def fork(self) -> "TranslatedCache":
        return TranslatedCache(self.inner.fork(), self._slots)

    def extend(self, feed: ForwardInput, spellings: Sequence[Sequence[int]], max_positions: int) -> ForwardInput:
        """Give the feed its slots, and return its translation. If a wanted token is unread, no logits are wanted."""
        first_slot, start = len(self), len(self.inner)
        tokens: list[int] = []
        parents: list[int] = []
        for spelling, parent_slot in zip(spellings, feed.parents, strict=True):
            parent = self._slot(parent_slot)
            is_read = parent.is_read and parent.length + len(spelling) <= max_positions
            tip, length = parent.tip, parent.length
            for token in spelling if is_read else ():
                parents.append(tip)
                tip, length = start + len(tokens), length + 1
                tokens.append(token)
            self._slots.append(_Slot(parent_slot, parent.position + 1, is_read, tip, length, start + len(tokens)))
        wanted = [self._slots[first_slot + index] for index in feed.logits_indices]
        rows = [each.tip - start for each in wanted] if all(each.is_read for each in wanted) else []
        return ForwardInput(self.inner, tokens, parents, rows)

    def _slot(self, slot: int) -> _Slot:
        return _BEFORE_THE_TEXT if slot < 0 else self._slots[slot]


class TranslatedBackend:
    """The back-end contract in the target's ids, on top of a draft model's back end."""

    def __init__(
        self, inner: Backend, draft_tokenizer: Tokenizer, target_tokenizer: Tokenizer, target_vocab_size: int
    ) -> None:
        self.vocab_size = target_vocab_size
        self.max_positions = inner.max_positions  # at best: the inner text is the longer one
        self.drafts = inner.drafts
        self.rounding = inner.rounding
        self.weight_bytes = inner.weight_bytes
        self.cache_bytes_per_token = inner.cache_bytes_per_token
        self._inner = inner
        self._translation = _Translation(
            _Lexicon(draft_tokenizer, inner.vocab_size), _Lexicon(target_tokenizer, target_vocab_size)
        )
        self._kernels = sampler_kernels(chosen_isa())

    def new_cache(self) -> Cache:
        return TranslatedCache(self._inner.new_cache())

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        sources = self._translation.sources
        if vocab_size is not None and vocab_size < len(sources):
            sources = sources[:vocab_size]
        translated = [self._translated(feed) for feed in inputs]
        scored: dict[int, Logits] = {}
        for call in _calls(translated):
            for index, output in zip(call, self._inner.forward([translated[index] for index in call]), strict=True):
                if translated[index].logits_indices:
                    scored[index] = output.logits.reindexed(sources)  # a copy, which outlasts the next call
        # Past the end of its context, the draft has no opinion.
        return [
            ForwardOutput(
                scored.get(index)
                or HostLogits(np.zeros((len(feed.logits_indices), len(sources)), np.float32), self._kernels)
            )
            for index, feed in enumerate(inputs)
        ]

    def _translated(self, feed: ForwardInput) -> ForwardInput:
        assert isinstance(feed.cache, TranslatedCache)
        spellings = [
            self._translation.spelling(token, starts_text=parent < 0)
            for token, parent in zip(feed.tokens, feed.parents, strict=True)
        ]
        if sum(map(len, spellings)) > _MAX_ROWS:  # only a huge tree can be, and its nodes make do with their endings
            spellings = [spelling[-max(_MAX_ROWS // len(spellings), 1) :] for spelling in spellings]
        return feed.cache.extend(feed, spellings, self._inner.max_positions)


def _calls(inputs: Sequence[ForwardInput]) -> list[list[int]]:
    """The indexes of the inputs that have tokens, in groups that each fit in one call."""
    calls: list[list[int]] = []
    room = 0
    for index, feed in enumerate(inputs):
        if len(feed.tokens) > max(room, 0):
            calls.append([])
            room = _MAX_ROWS
        if feed.tokens:
            calls[-1].append(index)
            room -= len(feed.tokens)
    return calls
