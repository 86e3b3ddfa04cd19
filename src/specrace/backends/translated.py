"""Makes a draft model with another tokenizer take the target's token ids, and give logits over those.

Each target token goes in as the draft tokens that spell its bytes, and gets the logit of the draft token with the same
bytes. Other code sees only target ids, so a race gives a draft token the noise of its match, and the rejection rules
get a distribution over the target's vocabulary. The rules hold for any draft, so a rough translation costs only speed.

*Outer* slots and positions count the target's tokens, and *inner* ones the draft's.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Backend, Cache, ForwardInput, ForwardOutput, expect_length
from specrace.errors import SpecraceError
from specrace.sampling.host_logits import HostLogits
from specrace.tokenizer import Tokenizer
from specrace.utils.isa import chosen_isa, sampler_kernels

_MAX_ROWS = 4096  # One input may become at most this many draft tokens.
_MAX_SPELLING = 16  # Keeps a chunk of a prompt within `_MAX_ROWS`.
_MIN_SHARED = 0.02  # The draft must have more than this share of the target's tokens.


class _TokenIndex:
    """One tokenizer's ids, by the bytes that they stand for, or by name for special tokens."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        vocabulary = tokenizer.vocabulary
        self.tokenizer = tokenizer
        self.size = vocab_size
        self.pieces: dict[bytes, int] = {}
        self.fallbacks: dict[bytes, int] = {}  # A byte token such as <0x41> is used only where no piece fits.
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
        """Return tokens with exactly these bytes: the tokenizer's own if they fit, or else the longest matches.

        A tokenizer may add a space, lose a character, or be unable to take a part of one.
        """
        text = data.decode(errors="ignore")
        for attempt in dict.fromkeys([text, text.removeprefix(" ")]):  # SentencePiece puts that space back itself.
            tokens = self.tokenizer.encode_fragment(attempt)
            parts = [self.tokenizer.vocabulary.token_bytes(token) or b"" for token in tokens if token < self.size]
            if len(parts) == len(tokens) and b"".join(parts) == data:
                return tokens
        tokens = []
        while data:
            length = next((length for length in range(len(data), 1, -1) if data[:length] in self.by_bytes), 1)
            if data[:length] in self.by_bytes:
                tokens.append(self.by_bytes[data[:length]])
            data = data[length:]
        return tokens


class _Translation:
    """`sources` has the draft token that matches each target token, or -1. A token without a match is spelt out."""

    def __init__(self, draft: _TokenIndex, target: _TokenIndex) -> None:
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
        """Return the draft tokens for a target token. There is at least one, so that every outer slot has logits."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)[-_MAX_SPELLING:] or [self._draft.by_bytes.get(b" ", 0)]
        spelling, bos = self._spellings[token], self._draft.bos
        if not starts_text:
            return spelling
        if token == self._target.bos:  # To a model without BOS, a text starts after the end of another.
            return next(([start] for start in (bos, self._draft.eos) if start is not None), spelling)
        return spelling if bos is None or spelling == [bos] else [bos, *spelling]

    def _spell(self, token: int) -> list[int]:
        vocabulary, draft = self._target.tokenizer.vocabulary, self._draft
        name = vocabulary.token(token) or ""
        # In a prompt, EOS ends a turn. To a base model its own EOS ends a document, and it would ignore the question.
        ends_turn = token == self._target.eos and name not in draft.specials and not draft.tokenizer.has_chat_template
        if self.sources[token] >= 0 and not ends_turn:
            return [int(self.sources[token])]
        # A control token is spelt by its name, which at least marks its place.
        return draft.spell(vocabulary.token_bytes(token) or name.encode())


class _Slot(NamedTuple):
    """An outer slot. One beyond the draft model's context is not computed, and has the `tip` of its parent."""

    parent: int
    position: int
    is_computed: bool
    tip: int  # The inner slot in which the text up to here ends.
    length: int  # The number of inner tokens in that text.
    end: int  # The number of inner slots that the outer ones up to here take.


_ROOT_PARENT = _Slot(parent=-1, position=-1, is_computed=True, tip=-1, length=0, end=0)


class TranslatedCache:
    def __init__(self, inner: Cache, slots: Iterable[_Slot] = ()) -> None:
        self.inner = inner
        self._slots = list(slots)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def min_slots(self) -> int:
        needed = self.inner.min_slots
        return needed and 1 + bisect.bisect_left(self._slots, needed, key=lambda slot: slot.end)

    def keep(self, slot: int, /) -> None:
        if (tip := self._slots[slot].tip) < 0:
            self.inner.trim(0)
        else:
            self.inner.keep(tip)
        branch = []
        while self._slots[slot].position != slot:  # The rest of the path is in place already.
            branch.append(self._slots[slot])
            slot = self._slots[slot].parent
        self._slots[slot + 1 :] = [
            node._replace(parent=node.position - 1, tip=node.length - 1, end=node.length) for node in reversed(branch)
        ]

    def trim(self, num_slots: int, /) -> None:
        self.inner.trim(self._slot(num_slots - 1).end)
        del self._slots[num_slots:]

    def expect_length(self, text_length: int, /) -> None:
        """The rest of the text takes at least one inner token for each outer one."""
        expect_length(self.inner, len(self.inner) + text_length - len(self))

    def num_ready(self, text_length: int, /) -> int:
        return len(self)  # Only a target's cache is asked.

    def fork(self) -> "TranslatedCache":
        return TranslatedCache(self.inner.fork(), self._slots)

    def extend(self, outer: ForwardInput, spellings: Sequence[Sequence[int]], max_positions: int) -> ForwardInput:
        """Add the input's slots, and return its translation. That asks for no logits if any of them is out of reach."""
        first_slot, start = len(self), len(self.inner)
        tokens: list[int] = []
        parents: list[int] = []
        for spelling, parent_slot in zip(spellings, outer.parents, strict=True):
            parent = self._slot(parent_slot)
            is_computed = parent.is_computed and parent.length + len(spelling) <= max_positions
            tip, length = parent.tip, parent.length
            for token in spelling if is_computed else ():
                parents.append(tip)
                tip, length = start + len(tokens), length + 1
                tokens.append(token)
            self._slots.append(_Slot(parent_slot, parent.position + 1, is_computed, tip, length, start + len(tokens)))
        wanted = [self._slots[first_slot + index] for index in outer.logits_indices]
        rows = [slot.tip - start for slot in wanted] if all(slot.is_computed for slot in wanted) else []
        num_committed = outer.num_committed and self._slots[first_slot + outer.num_committed - 1].end - start
        return ForwardInput(self.inner, tokens, parents, rows, num_committed)

    def _slot(self, slot: int) -> _Slot:
        return _ROOT_PARENT if slot < 0 else self._slots[slot]


class TranslatedBackend:
    """The back-end contract in the target's ids, on top of a draft model's back end. It gives no hidden states."""

    def __init__(self, inner: Backend, tokenizer: Tokenizer, target_tokenizer: Tokenizer, vocab_size: int) -> None:
        """`inner` and `tokenizer` are the draft model's, and `vocab_size` is the target's."""
        self.vocab_size = vocab_size
        self.num_layers, self.hidden_size = inner.num_layers, inner.hidden_size
        self.max_positions = inner.max_positions  # An upper bound, as the inner text is the longer one.
        self.draft_support = inner.draft_support
        self.logit_tolerance, self.arithmetic_version = inner.logit_tolerance, inner.arithmetic_version
        self.weight_bytes = inner.weight_bytes
        self.cache_size = inner.cache_size
        self.relative_weight_reads = inner.relative_weight_reads
        self._inner = inner
        draft, target = _TokenIndex(tokenizer, inner.vocab_size), _TokenIndex(target_tokenizer, vocab_size)
        self._translation = _Translation(draft, target)
        self._kernels = sampler_kernels(chosen_isa())

    def new_cache(self) -> Cache:
        return TranslatedCache(self._inner.new_cache())

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        if taps:
            raise ValueError("a translated model only drafts, and has no hidden states for the target's tokens")
        sources = self._translation.sources
        if vocab_size is not None and vocab_size < len(sources):
            sources = sources[:vocab_size]
        translated = [self._translated(outer) for outer in inputs]
        computed = {index: inner for index, inner in enumerate(translated) if inner.tokens}
        results = dict(zip(computed, self._inner.forward(list(computed.values())) if computed else (), strict=True))
        return [
            ForwardOutput(results[index].logits.reindexed(sources))
            if translated[index].logits_indices
            # Past the end of its context, the draft finds all tokens equally likely.
            else ForwardOutput(HostLogits(np.zeros((len(outer.logits_indices), len(sources)), "f4"), self._kernels))
            for index, outer in enumerate(inputs)
        ]

    def _translated(self, outer: ForwardInput) -> ForwardInput:
        assert isinstance(outer.cache, TranslatedCache)
        spellings = [
            self._translation.spelling(token, starts_text=parent < 0)
            for token, parent in zip(outer.tokens, outer.parents, strict=True)
        ]
        if sum(map(len, spellings)) > _MAX_ROWS:  # Only a huge tree is so large. Its nodes keep their last tokens.
            spellings = [spelling[-max(_MAX_ROWS // len(spellings), 1) :] for spelling in spellings]
        return outer.cache.extend(outer, spellings, self._inner.max_positions)
