"""The logit processors that a model's generation config asks for, such as `suppress_tokens` and `bad_words_ids`.

Each rule depends only on the text before a token, so it holds alike at every node of a draft tree. The rules say which
tokens are biased, banned or forced, and the samplers of both back ends apply that. The meanings are transformers'.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Context, Decimal
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from specrace.utils.checks import MustBe, Real, Whole, checked
from specrace.utils.isa import chosen_isa, sampler_kernels

Tokens = NDArray[np.intp]
Row = NDArray[np.float32]
_NO_TOKENS: Tokens = np.empty(0, np.intp)
_EXACT = Context(prec=30, traps=[])  # The C library's pow differs in the last bit between systems.
_TOP_H_CANDIDATES = 100  # As in transformers, top-h looks at only this many tokens.
_MAX_ID = 2**31
_MAX_GROWTH = 1e20  # A logit times this is still a finite float32.
# Settings that ask for another way of decoding than one token at a time. Each is off if empty, or with this value.
_OTHER_DECODING = dict.fromkeys(["num_beams", "guidance_scale"], 1) | dict.fromkeys(
    [
        *("penalty_alpha", "dola_layers", "force_words_ids", "token_healing", "watermarking_config"),
        *("mirostat", "xtc_probability", "sampler_sequence"),  # llama.cpp's three.
    ],
    0,
)


def unapplied_settings(generation_config: Mapping[str, Any]) -> list[str]:
    return [name for name, off in _OTHER_DECODING.items() if (generation_config.get(name) or off) != off]


_Natural = Annotated[int, Whole(0, _MAX_ID)]
_Share = Annotated[float, Real(0, 1)]
_Cutoff = Annotated[_Share, AfterValidator(lambda share: share if share < 1 else 0)]  # 1 turns it off too.
_Sequence = Annotated[tuple[_Natural, ...], Field(min_length=1)]
_Bias = Annotated[float, Field(strict=True, lt=math.inf), MustBe("a finite number or -inf")]
_Ids = Annotated[
    tuple[Annotated[int, Whole(-_MAX_ID, _MAX_ID)], ...],
    BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids),
    AfterValidator(lambda ids: tuple(token for token in ids if token >= 0)),  # A negative id names no token.
]
# A file has a list of pairs, and a loaded model may have a mapping.
_AS_PAIRS = BeforeValidator(lambda pairs: list(pairs.items()) if isinstance(pairs, Mapping) else pairs)


class _Settings(BaseModel, defer_build=True):
    """The fields of a generation config that make rules. A list stands for a tuple."""

    sequence_bias: Annotated[tuple[tuple[_Sequence, _Bias], ...], _AS_PAIRS] = ()
    bad_words_ids: tuple[_Sequence, ...] = ()
    suppress_tokens: _Ids = ()
    begin_suppress_tokens: _Ids = ()
    no_repeat_ngram_size: _Natural = 0
    encoder_no_repeat_ngram_size: _Natural = 0
    encoder_repetition_penalty: Annotated[float, Real(0.001, 1000)] = 1
    penalty_last_n: Annotated[int, Whole(-1, _MAX_ID)] = 0
    min_length: _Natural = 0
    min_new_tokens: _Natural | None = None
    exponential_decay_length_penalty: tuple[_Natural, Annotated[float, Real(0)]] | None = None
    forced_bos_token_id: _Ids = ()
    forced_eos_token_id: _Ids = ()
    top_h: _Share = 0
    typical_p: _Cutoff = 0
    epsilon_cutoff: _Cutoff = 0
    eta_cutoff: _Cutoff = 0


class _AfterPrefix:
    """Values for the last tokens of sequences. Each applies where the text ends with the rest of its sequence."""

    def __init__(self, values: Mapping[tuple[int, ...], float]) -> None:
        self._by_prefix: dict[tuple[int, ...], dict[int, float]] = {}
        for sequence, value in values.items():
            self._by_prefix.setdefault(sequence[:-1], {})[sequence[-1]] = value
        self._lengths = sorted({len(prefix) for prefix in self._by_prefix})

    def __bool__(self) -> bool:
        return bool(self._by_prefix)

    def after(self, text: Callable[[], Tokens]) -> Iterator[dict[int, float]]:
        for length in self._lengths:
            ending = tuple(text()[-length:].tolist()) if length else ()
            if len(ending) == length and ending in self._by_prefix:
                yield self._by_prefix[ending]


class Cutoffs(NamedTuple):
    """The truncations that only a generation config sets. Each is off at 0.

    The methods take logits that the temperature has scaled, and return the tokens to keep. Both back ends run them on
    the host, since they are rare. Every sum runs in order and every exponential is our kernels', so the result is the
    same on every machine.
    """

    top_h: float = 0
    typical_p: float = 0
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0

    def before_top_k(self, logits: Row) -> NDArray[np.bool_]:
        """Top-h keeps the likeliest tokens until they hold its share of the entropy."""
        tokens = np.argsort(-logits, kind="stable")[:_TOP_H_CANDIDATES]
        tokens = tokens[logits[tokens] != -np.inf]
        probabilities, surprisals, entropy = _information(logits[tokens])
        count = np.count_nonzero(np.cumsum(probabilities * surprisals) <= self.top_h * entropy)
        return _mask(tokens[: max(count, 1)], len(logits))

    def after_min_p(self, logits: Row) -> NDArray[np.bool_]:
        tokens = np.flatnonzero(logits != -np.inf)
        if self.typical_p:  # Keep the tokens whose surprisal is nearest to the entropy (Meister et al. 2023).
            probabilities, surprisals, entropy = _information(logits[tokens])
            distances = np.abs(surprisals - entropy)
            order = np.argsort(distances, kind="stable")
            last = min(int(np.cumsum(probabilities[order]).searchsorted(self.typical_p)), len(order) - 1)
            tokens = tokens[distances <= distances[order[last]]]
        for cutoff, follows_entropy in [(self.epsilon_cutoff, False), (self.eta_cutoff, True)]:
            if cutoff:  # Drop the tokens that are too surprising (Hewitt et al. 2022).
                _, surprisals, entropy = _information(logits[tokens])
                limit = -float(_EXACT.ln(Decimal(cutoff)))
                limit = max(limit, limit / 2 + entropy) if follows_entropy else limit
                tokens = tokens[surprisals <= max(limit, surprisals.min())]
        return _mask(tokens, len(logits))


class LogitRules(NamedTuple):
    """The checked settings. The defaults change nothing."""

    end_tokens: Tokens = _NO_TOKENS
    biases: _AfterPrefix = _AfterPrefix({})
    bans: _AfterPrefix = _AfterPrefix({})
    first_bans: Tokens = _NO_TOKENS
    ngram_size: int = 0  # No n-gram of the text may occur again.
    prompt_ngram_size: int = 0  # No n-gram of the prompt may occur again.
    prompt_reward: float = 1  # The opposite of a repetition penalty, for the prompt's tokens.
    penalty_window: int = 0  # If positive, the repetition penalty covers only this many of the last tokens.
    min_length: int = 0
    min_new_tokens: int = 0
    decay: tuple[int, float] | None = None  # After so many new tokens, the end grows likelier by this factor a token.
    forced_second: Tokens = _NO_TOKENS
    forced_last: Tokens = _NO_TOKENS
    cutoffs: Cutoffs = Cutoffs()

    @classmethod
    def read(cls, config: Mapping[str, Any], end_tokens: Collection[int]) -> "LogitRules":
        """Check a generation config. `end_tokens` are those that end the text. A bad value raises SpecraceError."""
        given = {name: config.get(name) for name in _Settings.model_fields}
        # A false value turns a setting off, but 0 is also a token's id, and a min_new_tokens that overrides min_length.
        given = {name: value for name, value in given.items() if value or (value == 0 and "token" in name)}
        settings: _Settings = checked(_Settings, given)
        biases = dict(settings.sequence_bias)
        bans = [word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in end_tokens]
        bans += [(token,) for token in settings.suppress_tokens]
        bans += [sequence for sequence, bias in biases.items() if bias == -math.inf]
        finite_biases = {sequence: min(max(bias, -1e9), 1e9) for sequence, bias in biases.items() if bias > -math.inf}
        return cls(
            biases=_AfterPrefix(finite_biases),
            bans=_AfterPrefix(dict.fromkeys(bans, -math.inf)),
            first_bans=np.array(settings.begin_suppress_tokens, np.intp),
            ngram_size=settings.no_repeat_ngram_size,
            prompt_ngram_size=settings.encoder_no_repeat_ngram_size,
            prompt_reward=settings.encoder_repetition_penalty,
            penalty_window=max(0, settings.penalty_last_n),
            min_length=settings.min_length if settings.min_new_tokens is None else 0,
            min_new_tokens=settings.min_new_tokens or 0,
            decay=settings.exponential_decay_length_penalty,
            forced_second=np.array(settings.forced_bos_token_id, np.intp),
            forced_last=np.array(settings.forced_eos_token_id, np.intp),
            cutoffs=Cutoffs(settings.top_h, settings.typical_p, settings.epsilon_cutoff, settings.eta_cutoff),
        ).ending_at(end_tokens)

    @property
    def changes_logits(self) -> bool:
        return bool(self.biases or self.decay or self.prompt_reward != 1)

    def ending_at(self, end_tokens: Collection[int]) -> "LogitRules":
        return self._replace(end_tokens=np.array(sorted(end_tokens), np.intp))

    def without_min_length(self) -> "LogitRules":
        return self._replace(min_length=0, min_new_tokens=0)

    def without_ending(self) -> "LogitRules":
        return self.without_min_length()._replace(decay=None, forced_last=_NO_TOKENS)

    def forced(self, position: int, *, is_last: bool) -> Tokens:
        """Return the tokens of which one must come at this position, or none if any may."""
        if is_last and len(self.forced_last):
            return self.forced_last
        return self.forced_second if position == 1 else _NO_TOKENS

    def banned(self, text: Callable[[], Tokens], num_prompt_tokens: int, position: int) -> Iterator[Tokens]:
        """Yield groups of tokens that may not come at this position. Only some rules call `text`, which takes time."""
        for tokens in self.bans.after(text):
            yield np.fromiter(tokens, np.intp)
        first_free_position = num_prompt_tokens + len(self.forced(num_prompt_tokens, is_last=False)[:1])
        if len(self.first_bans) and position == first_free_position:
            yield self.first_bans
        if position < max(self.min_length, num_prompt_tokens + self.min_new_tokens):
            yield self.end_tokens
        if self.ngram_size:
            yield _ngram_endings(text(), text(), self.ngram_size)
        if self.prompt_ngram_size:
            yield _ngram_endings(text()[:num_prompt_tokens], text(), self.prompt_ngram_size)

    def end_growth(self, num_new_tokens: int) -> float:
        """Return the multiple of its own size that is added to the logit of an end token."""
        if self.decay is None or num_new_tokens <= self.decay[0]:
            return 0
        return min(float(_EXACT.power(Decimal(self.decay[1]), num_new_tokens - self.decay[0])), _MAX_GROWTH) - 1


NO_RULES = LogitRules()


def _ngram_endings(source: Tokens, text: Tokens, size: int) -> Tokens:
    """Return the tokens that would make the end of `text` an n-gram of `source`."""
    starts = np.arange(max(0, len(source) - size + 1))
    for offset, token in enumerate(text[len(text) - size + 1 :] if len(starts) else ()):
        starts = starts[source[starts + offset] == token]
    return source[starts + size - 1]


def _information(logits: Row) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Return each token's probability and surprisal, and the entropy."""
    kernels, probabilities = sampler_kernels(chosen_isa()), np.empty_like(logits)
    kernels.softmax(logits, 1.0, probabilities)
    surprisals = kernels.log_sum_exp(logits) - logits.astype(np.float64)
    return probabilities.astype(np.float64), surprisals, float(np.cumsum(probabilities * surprisals)[-1])


def _mask(tokens: NDArray[np.intp], num_tokens: int) -> NDArray[np.bool_]:
    mask = np.zeros(num_tokens, np.bool_)
    mask[tokens] = True
    return mask
