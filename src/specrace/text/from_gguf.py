"""From a GGUF file's metadata to a `tokenizers.Tokenizer`, and its chat templates.

The file holds the vocabulary, but only a name for the way in which text is split before merging. Each name here gets
the steps of the original model, so that a prompt has the same ids whichever file the model came from.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from specrace.errors import SpecraceError
from specrace.text.families import GPT2, LLAMA, QWEN_WORD

_REMEDY = "name the original model in --tokenizer (tokenizer= in Python)"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # token types
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORD = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",  # a word ends where a capital follows a small letter
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_LLAMA_3_WORD = QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")  # up to three digits at once


class _Splitting(NamedTuple):
    word: str | None = None  # a pattern, or else GPT-2's
    composes_accents: bool = False
    prefers_whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says


_SPLITTINGS = {
    # SmolLM's own file splits off digits first. transformers drops that step, and we follow it (see families.py).
    **dict.fromkeys(["gpt-2", "smollm"], _Splitting()),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(QWEN_WORD, composes_accents=True)),
    **dict.fromkeys(["llama-bpe", "llama3"], _Splitting(_LLAMA_3_WORD, prefers_whole_words=True, adds_bos=True)),
    "tekken": _Splitting(_TEKKEN_WORD, prefers_whole_words=True, adds_bos=True),
}


def build_backend(metadata: Mapping[str, Any], name: str) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role ("eos_token": "</s>")."""
    stored = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, splitting = stored.get("model"), str(stored.get("pre", "default"))
    if kind in (None, "none", "no_vocab"):
        raise SpecraceError(f"{name} holds no tokenizer; {_REMEDY}")
    if kind not in ("llama", "gpt2"):
        raise SpecraceError(f"{name} has the unsupported tokenizer {kind!r}; {_REMEDY}")
    if kind == "gpt2" and splitting not in _SPLITTINGS:
        raise SpecraceError(f"{name} has the unsupported pre-tokenizer {splitting!r}; {_REMEDY}")
    try:
        return _build(stored, None if kind == "llama" else _SPLITTINGS[splitting])
    except Exception as error:  # tokenizers raises nothing narrower
        raise SpecraceError(f"{name} has a damaged tokenizer ({type(error).__name__}: {error}); {_REMEDY}") from error


def chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: metadata[key] for name, key in keys.items() if metadata.get(key)}


def _build(stored: Mapping[str, Any], splitting: _Splitting | None) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    tokens = stored["tokens"]
    types = stored.get("token_type") or [_NORMAL] * len(tokens)
    # The converter invents a token for each spare row of the embedding. The original tokenizer has none there.
    ids = {token: token_id for token_id, token in enumerate(tokens) if token != f"[PAD{token_id}]"}
    backend = (
        _sentencepiece(ids, types, stored)
        if splitting is None
        else _byte_level(ids, stored.get("merges", []), splitting)
    )

    role_ids = {role: stored.get(f"{key}_token_id") for role, key in _ROLES.items()}
    roles = {role: tokens[token_id] for role, token_id in role_ids.items() if token_id in range(len(tokens))}
    backend.add_tokens(
        [
            AddedToken(token, special=types[token_id] != _USER_DEFINED, normalized=False)
            for token, token_id in ids.items()
            if types[token_id] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if stored.get("add_bos_token", splitting is None or splitting.adds_bos) and "bos_token" in roles:
        bos = {"id": "bos", "ids": [role_ids["bos_token"]], "tokens": [roles["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    return backend, roles


def _byte_level(ids: dict[str, int], merges: list[str], splitting: _Splitting) -> tokenizers.Tokenizer:
    pairs = [(left, right) for left, right in (merge.split(" ") for merge in merges)]
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=splitting.prefers_whole_words))
    if splitting.word is None:
        GPT2.replace_steps(backend, {})
        return backend
    words = pre_tokenizers.Split(tokenizers.Regex(splitting.word), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.normalizer = normalizers.NFC() if splitting.composes_accents else None
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(ids: dict[str, int], types: list[int], stored: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """SentencePiece has no list of merges: it joins whichever neighbours make the piece with the best score."""
    scores = stored.get("scores", [])
    if len(set(scores)) < 2:  # made from a tokenizer.json, which has no scores but lists the best pieces first
        scores = range(0, -len(types), -1)
    pairs = [
        (piece[:cut], piece[cut:])
        for piece, token_id in ids.items()
        if types[token_id] == _NORMAL
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    # Runs of spaces share one score. The leftmost pair wins those ties, so the longer left side goes first.
    pairs.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs))
    LLAMA.replace_steps(backend, {"add_prefix_space": stored.get("add_space_prefix")})
    return backend
