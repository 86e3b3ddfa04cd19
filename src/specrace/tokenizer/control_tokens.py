"""Keeps the control tokens that a caller has typed apart from those that a chat template writes.

A typed token is escaped before the template sees it, by a mark after its first character. Neither the template nor the
tokenizer then finds the token, and `EscapedEncoder` gives it the ids of ordinary text.

A template may also make a token out of harmless pieces, when it trims, joins or replaces a caller's texts. To find
such a token, the chat is rendered once more with a second mark in every token that the template or its input holds
whole. A token without a mark in that output was made of pieces.

The marks are random, so that no text holds one, and are digits, so that they survive JSON, `repr` and changes of case.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken

from specrace.errors import SpecraceError
from specrace.tokenizer.messages import REASONING_KEYS, Message
from specrace.tokenizer.vocabulary import Vocabulary

ESCAPE, _WHOLE = (f"{kind}{secrets.randbelow(10**20):020}" for kind in "01")

# Models write these within a reply. `structured` reads them.
THOUGHT_MARKERS = frozenset(["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"])
CALL_MARKERS = frozenset(
    [
        *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|/tool_call|>", "<|python_tag|>"),
        *("<|tool_call_start|>", "<|tool_call_end|>"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ]
)
_ROLES = {"system", "user", "assistant", "tool", "function", "ipython", "observation"}
_TAG = re.compile(r"[^\w\s].*[^\W\d].*[^\w\s]")
_TAG_IN_BARS = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")
_RESULT_TAG = re.compile(r"tool.?(response|result|output)", re.IGNORECASE)
_MAX_BRANCHINGS = 32


class ControlTokens:
    """The added tokens that give a chat its structure. Others, such as runs of spaces, are ordinary text."""

    def __init__(self, vocabulary: Vocabulary, template_text: str, sample_prompts: Sequence[str]) -> None:
        """`template_text` has each text that the template holds, and a NUL after it. The samples are plain chats."""
        special, samples = set(vocabulary.special_tokens.values()), "\n".join(sample_prompts)
        written = f"{template_text}\n{samples}"
        added = vocabulary.added_tokens.values()
        self.tokens = frozenset(token for token in added if is_control(token, special, written))
        self._ids = {token_id for token_id, token in vocabulary.added_tokens.items() if token in self.tokens}
        self._starts = _starts_of(self.tokens)

        # A reply's text shows the tokens that are not special, so a model may have written any of those.
        turn_tokens = {*self._starts.findall(samples or template_text), *filter(_RESULT_TAG.search, self.tokens)}
        self._in_replies = (self.tokens - special - turn_tokens) | THOUGHT_MARKERS | CALL_MARKERS
        self._in_thoughts = self._in_replies - THOUGHT_MARKERS

        words = {*re.findall(r"\w+", template_text), "tool_response"}
        self._assembled = {token for token in self.tokens if _may_be_assembled(token, template_text, words, samples)}
        beginnings = {token[:length] for token in self._assembled for length in range(1, len(token))}
        self._unfinished = _starts_of(beginnings, followed_by=r"\s*\Z")

    def escape(self, value: Any, *, except_for: Collection[str] = ()) -> Any:
        """Return a copy of JSON data in which the control tokens are escaped, in keys too."""

        def escaped(text: str) -> str:
            text = self._starts.sub(lambda found: found[0] + ("" if found[1] in except_for else ESCAPE), text)
            # The next text might finish a token that the template may assemble, which would pass for its own.
            return self._unfinished.sub(lambda found: found[0] + ESCAPE, text) if self._assembled else text

        return _map_strings(value, escaped)

    def escape_messages(self, messages: list[Message]) -> list[Message]:
        """An assistant's message keeps the tokens that a model writes in a reply, but none that would end its turn."""
        in_reply = {"content": self._in_replies, **dict.fromkeys(REASONING_KEYS, self._in_thoughts)}
        escaped = []
        for message in messages:
            kept = in_reply if message["role"] == "assistant" else {}
            fields = message.items()
            escaped.append({self.escape(key): self.escape(item, except_for=kept.get(key, ())) for key, item in fields})
        return escaped

    def mark_whole(self, value: Any) -> Any:
        """Return a copy of JSON data with the second mark in each token that is not escaped."""
        return _map_strings(value, lambda text: self._starts.sub(lambda found: found[0] + _WHOLE, text))

    def escape_pieced_together(self, text: str, marked: str) -> str:
        """Return a prompt in which the tokens made of a caller's pieces are escaped too, given its two renderings."""
        escaped = self._starts.sub(lambda found: found[0] + ("" if found[1] in self._assembled else ESCAPE), marked)
        return text if escaped == marked else escaped.replace(_WHOLE, "")

    def is_encoded_right(self, text: str, ids: Sequence[int]) -> bool:
        """Return False if the ids have control tokens that the text lacks, as when a normaliser has made some."""
        return sum(map(self._ids.__contains__, ids)) <= len(self._starts.findall(text))


def without_marks(text: str) -> str:
    return text.replace(ESCAPE, "").replace(_WHOLE, "")


def is_control(token: str, special: Collection[str], written_by_template: str) -> bool:
    if token in special:
        return re.search(r"[^\w\s]", token) is not None  # Some fine-tunes call a word or a line break special.
    if token in THOUGHT_MARKERS | CALL_MARKERS or _TAG_IN_BARS.fullmatch(token):
        return True
    return _TAG.fullmatch(token.strip()) is not None and token in written_by_template


def _may_be_assembled(token: str, template_text: str, words: Collection[str], samples: str) -> bool:
    """Return whether the template may make this token of pieces on purpose, as in '<|' + role + '|>'."""
    opening, name = re.findall(r"(\W*)(\w*)", token)[0]
    if token in template_text:
        return name.lower() in _ROLES and f"{opening}\0" in template_text
    return token in samples or name in words or name.lower() in _ROLES


def _starts_of(tokens: Collection[str], followed_by: str = "") -> re.Pattern[str]:
    """Return a pattern for the first character of each token that has no mark, with the longest token as its group."""
    if not tokens:
        return re.compile("(?!)()")
    first_chars = re.escape("".join(sorted({token[0] for token in tokens})))
    token = f"(?=({_any_of(sorted(tokens))}){followed_by})"
    return re.compile(f"[{first_chars}](?!{ESCAPE}|{_WHOLE})(?<={token}.)", re.DOTALL)


def _any_of(texts: Sequence[str], depth: int = 0) -> str:
    """Return a pattern for the longest of these sorted texts. As a trie, it stays fast with thousands of them."""
    if len(texts) == 1 or depth > _MAX_BRANCHINGS:
        return f"(?:{'|'.join(map(re.escape, reversed(texts)))})"
    groups = itertools.groupby(texts, lambda text: text[:1])
    branches = [re.escape(char) + _any_of([text[1:] for text in group], depth + 1) for char, group in groups]
    return f"(?:{'|'.join(reversed(branches))})"


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    def mapped(part: Any) -> Any:
        if isinstance(part, dict):
            return dict(zip(map(change, part), map(mapped, part.values()), strict=True))
        if isinstance(part, list | tuple):
            return list(map(mapped, part))
        return change(part) if isinstance(part, str) else part

    try:
        return mapped(value)
    except RecursionError:
        raise SpecraceError("the chat's data is nested too deep; flatten it") from None


class EscapedEncoder:
    """Encodes a prompt in which some control tokens are escaped, and so must get the ids of ordinary text.

    Encoding it in parts would change the ids where the parts meet, since SentencePiece puts a space before each text
    and some tokens swallow the spaces beside them. So the whole prompt goes through a twin of the tokenizer, which
    knows the control tokens only under secret aliases.
    """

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
        return self.encode_plain(without_marks(self._with_aliases(text)))

    def encode_plain(self, plain: str) -> list[int]:
        """Return the ids of a text in which every control token's spelling is ordinary text."""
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
