"""Prompts that ask a model to fill in the middle, between a prefix and a suffix.

No file of a model states its format, so the format is recognised by the spelling of its tokens, as in llama.cpp. Other
files go before the prefix, laid out as llama.cpp lays them out (after Hui et al. 2024, arXiv:2409.12186).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specrace.tokenizer.control_tokens import EscapedEncoder, is_control
from specrace.tokenizer.tokenizer import Tokenizer
from specrace.tokenizer.vocabulary import STAND_IN


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # A format without this token has the suffix first, and the reply continues the prefix.


_FORMATS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4 and CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("<PRE>", "<SUF>", "<MID>"),
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>", "<REPO>")
_FILE = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "<|endoftext|>", "<|end_of_text|>")
_MARKERS = frozenset([*_REPOSITORY, *_FILE, *_ENDS, *(name for names in _FORMATS for name in names if name)])


class Infill(NamedTuple):
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # The name and the text of each other file that the model should see.


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """A token counts only if it is among the model's `vocab_size` ids."""
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary
        self._special = set(self._vocabulary.special_tokens.values())
        found = {name: self._vocabulary.token_id(name) for name in _MARKERS}
        self._ids = ids = {name: token for name, token in found.items() if token is not None and token < vocab_size}
        self._markers = next((names for names in _FORMATS if ids.keys() >= set(names) - {None}), None)
        self.is_known = self._markers is not None
        self.end_ids = frozenset(ids.values())  # A reply that reaches any marker has left the middle.

    def tokens(self, infill: Infill, encode: Callable[[str], list[int]], *, add_special_tokens: bool) -> list[int]:
        """Return the prompt. `encode` is `encode_text`, within the caller's limits."""
        assert self._markers is not None

        def continued(text: str) -> list[int]:
            """SentencePiece puts a space before a text. Models saw one before the prefix, but not before the suffix."""
            if self._vocabulary.is_byte_level:
                return encode(text)
            return encode("\0" + text)[len(self.encode_text("\0")) :]

        spans = self._tokenizer.spans(STAND_IN, add_special_tokens=add_special_tokens)
        tokens = self._tokenizer.encode(STAND_IN)[: [is_inserted for _, is_inserted in spans].index(False)]  # BOS.
        if infill.files:
            repository, file = ([self._ids[n] for n in names if n in self._ids][:1] for names in (_REPOSITORY, _FILE))
            tokens += repository + continued("myproject\n") if repository else []
            for name, text in infill.files:
                tokens += file + continued(f"{name}\n" if file else "\n\n--- snippet ---\n\n") + continued(text)
            tokens += file + continued("filename\n") if file else []
        prefix = [self._ids[self._markers.prefix], *encode(infill.prefix)]
        suffix = [self._ids[self._markers.suffix], *continued(infill.suffix)]
        if self._markers.middle is None:
            return tokens + suffix + prefix
        return tokens + prefix + suffix + [self._ids[self._markers.middle]]

    def encode_text(self, text: str) -> list[int]:
        """Return the ids of code, in which the spelling of a control token is ordinary text."""
        tokens, added = self._tokenizer.encode_fragment(text), self._vocabulary.added_tokens
        has_control = any(self._is_control(added[token]) for token in added.keys() & tokens)
        return self._plain_encoder.encode_plain(text) if has_control else tokens

    def _is_control(self, token: str) -> bool:
        return token in _MARKERS or is_control(token, self._special, "")

    @functools.cached_property
    def _plain_encoder(self) -> EscapedEncoder:
        control_tokens = set(filter(self._is_control, self._vocabulary.added_tokens.values()))
        return EscapedEncoder(self._vocabulary.backend, control_tokens)
