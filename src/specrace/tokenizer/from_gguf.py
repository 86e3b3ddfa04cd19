"""From a GGUF file's metadata to a `tokenizers.Tokenizer`, and its chat templates.

The file holds the vocabulary, but only a name for the pre-tokenizer, which splits text into words before merging. Those
names are grouped here as llama.cpp groups them, and a prompt gets the ids that llama.cpp gives it.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from specrace.errors import SpecraceError
from specrace.tokenizer.from_json import LoadedTokenizer

_Merges = list[tuple[str, str]]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_QWEN_WORD = "|".join(
    [
        _CONTRACTION,
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # letters, with the space or mark before them
        r"\p{N}",  # one digit
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
        r"\s*[\r\n]+",  # line ends
        r"\s+(?!\S)",  # spaces, less the one that belongs to the next word
        r"\s+",
    ]
)
_LLAMA_3_WORD = _QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")  # It takes up to three digits at once.
# Qwen3.5 counts combining marks as letters.
_QWEN_3_5_WORD = _QWEN_WORD.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_REMEDY = "name the original model in --tokenizer (tokenizer= in Python)"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # These are GGUF's token types.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_GEMMA_4_MARKER = re.compile(r"<\|.+>|<.+\|>")


def _cased_word(number: str, suffix: str = "") -> str:
    """Return a pattern in which a word ends where a capital follows a small letter."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"])


class _Splitting(NamedTuple):
    word: str | None = None  # This pattern matches one word. None stands for GPT-2's.
    isolates_digits: bool = False  # If so, digits are split off before the pattern is applied.
    composes_accents: bool = False
    prefers_whole_words: bool = False  # If so, a word that is in the vocabulary skips the merges.
    adds_bos: bool = False  # This is the default, for a file that does not say.

    def tokenizer(self, ids: dict[str, int], merges: _Merges) -> tokenizers.Tokenizer:
        """Return a byte-level tokenizer that splits text in this way."""
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.isolates_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.word is not None:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(self.word), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.word is None))
        backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=self.prefers_whole_words))
        backend.normalizer = normalizers.NFC() if self.composes_accents else None
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        return backend


_NAMES = {
    _Splitting(): (
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert"
    ),
    _Splitting(isolates_digits=True): (
        "smollm starcoder refact command-r cohere2_moe codeshell exaone minerva-7b mellum2"
    ),
    # Qwen's own tokenizer.json composes accents, which llama.cpp leaves out.
    _Splitting(_QWEN_WORD, composes_accents=True): "qwen2 deepseek-r1-qwen",
    _Splitting(_QWEN_3_5_WORD, composes_accents=True): "qwen35",
    _Splitting(_QWEN_WORD): "stablelm2 megrez hunyuan solar-open grok-2 kormo openpangu f2llmv2",
    _Splitting(_LLAMA_3_WORD): "smaug-bpe dbrx glm4 chatglm-bpe",
    _Splitting(_LLAMA_3_WORD, prefers_whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 laguna jina-v5-nano"
    ),
    _Splitting(_cased_word(r"\p{N}"), prefers_whole_words=True, adds_bos=True): "tekken pixtral",
    # This one groups digits in threes from the right.
    _Splitting(_cased_word(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"), prefers_whole_words=True, adds_bos=True): (
        "tekken-num3"
    ),
    _Splitting(_cased_word(r"\p{N}{1,3}", f"{_CONTRACTION}?")): "gpt-4o llama4 kanana2",
}
_SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}


def build_tokenizer(metadata: Mapping[str, Any], name: str) -> LoadedTokenizer:
    stored = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, splitting = stored.get("model"), str(stored.get("pre", "default"))
    if kind in (None, "none", "no_vocab"):
        raise SpecraceError(f"{name} holds no tokenizer; {_REMEDY}")
    if kind not in ("llama", "gpt2", "gemma4"):
        raise SpecraceError(f"{name} has the unsupported tokenizer {kind!r}; {_REMEDY}")
    if "gemma4" in (kind, splitting) or (kind, stored.get("general.architecture")) == ("llama", "gemma4"):
        if not stored.get("merges"):
            raise SpecraceError(f"{name} lacks tokenizer.ggml.merges; {_REMEDY}")
        # Gemma needs its BOS, though early files say otherwise.
        stored |= {"model": "gemma4", "add_space_prefix": False, "add_bos_token": True}
    elif kind == "gpt2" and splitting not in _SPLITTINGS:
        raise SpecraceError(f"{name} has the unsupported pre-tokenizer {splitting!r}; {_REMEDY}")
    try:
        return _build(stored, _SPLITTINGS[splitting] if stored["model"] == "gpt2" else None)
    except Exception as error:  # tokenizers raises no narrower type.
        raise SpecraceError(f"{name} has a damaged tokenizer ({type(error).__name__}: {error}); {_REMEDY}") from error


def _build(stored: Mapping[str, Any], splitting: _Splitting | None) -> LoadedTokenizer:
    tokens = stored["tokens"]
    types = stored.get("token_type") or [_NORMAL] * len(tokens)
    adds_space = stored.get("add_space_prefix", True)
    if splitting is None and not adds_space:
        tokens = _with_escaped_spaces(tokens)
    # The converter invents a token for each spare row of the embedding. The original tokenizer has none there.
    ids = {token: token_id for token_id, token in enumerate(tokens) if token != f"[PAD{token_id}]"}
    if stored["model"] == "llama":
        merges = _merges_by_score(ids, types, stored)
    else:
        merges = [(left, right) for left, right in (merge.split(" ") for merge in stored.get("merges", []))]
    backend = splitting.tokenizer(ids, merges) if splitting else _sentencepiece(ids, merges, adds_space=adds_space)
    backend.add_tokens(_added_tokens(ids, types, stored))

    role_ids = {role: stored.get(f"{key}_token_id") for role, key in _ROLES.items()}
    roles = {role: tokens[token_id] for role, token_id in role_ids.items() if token_id in range(len(tokens))}
    adds = {"bos_token": stored.get("add_bos_token", splitting is None or splitting.adds_bos)}
    adds["eos_token"] = stored.get("add_eos_token")
    added = {role: {"id": role, "ids": [role_ids[role]], "tokens": [roles[role]]} for role in roles if adds.get(role)}
    if added:
        template = [part for part in ("bos_token", "$A", "eos_token") if part in added or part == "$A"]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=list(added.values()))
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return LoadedTokenizer(backend, roles, {name: stored[key] for name, key in keys.items() if stored.get(key)})


def _with_escaped_spaces(tokens: list[str]) -> list[str]:
    """The converter writes Gemma's runs of "▁" as real spaces. With its own spelling, a draft's vocabulary matches."""
    known = set(tokens)
    return [each if (escaped := each.replace(" ", "▁")) in known or each.strip(" ") else escaped for each in tokens]


def _added_tokens(ids: dict[str, int], types: list[int], stored: Mapping[str, Any]) -> list[AddedToken]:
    """Return the tokens that are found in a text before it is split into words."""
    # Phi-3's turn markers swallow the white space after them. A file cannot say so, and llama.cpp goes by its name.
    is_phi_3 = re.search(r"phi-?3", str(stored.get("general.name")), re.IGNORECASE) is not None
    is_phi_3 |= (stored.get("general.architecture"), stored["model"]) == ("phi3", "llama")
    return [
        AddedToken(
            token,
            # Gemma 4's markers are special tokens, which the converter demotes so that llama.cpp prints them.
            special=types[token_id] != _USER_DEFINED
            or (stored["model"] == "gemma4" and _GEMMA_4_MARKER.fullmatch(token) is not None),
            normalized=not token.strip("▁") and not stored.get("add_space_prefix", True),
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, token_id in ids.items()
        if types[token_id] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _merges_by_score(ids: dict[str, int], types: list[int], stored: Mapping[str, Any]) -> _Merges:
    """SentencePiece has no list of merges: it joins whichever neighbours make the piece with the best score."""
    scores = stored.get("scores", [])
    if len(set(scores)) < 2:  # It came from a tokenizer.json, which has no scores but lists the best pieces first.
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
    return pairs


def _sentencepiece(ids: dict[str, int], merges: _Merges, *, adds_space: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        # The start of the text, and the text after each special token, get a space even if they have one.
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
