"""The tokenizer families whose tokenizer.json is not the last word.

For three tokenizer classes, transformers takes the vocabulary and merges from the file, but not the steps that
normalise and split the text. A prompt should have the same ids here as there, so we replace the same steps.
Llama 3, Mistral and every other family use the file as it is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

QWEN_WORD = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",  # an English contraction
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # letters, with the space or mark before them
        r"\p{N}",  # one digit
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
        r"\s*[\r\n]+",  # line ends
        r"\s+(?!\S)",  # spaces, less the one that belongs to the next word
        r"\s+",
    ]
)


@dataclass(frozen=True)
class Family:
    replace_steps: Callable[[tokenizers.Tokenizer, Mapping[str, Any]], None]  # given tokenizer_config.json
    default_tokens: Mapping[str, str]  # for the roles that tokenizer_config.json leaves out


def _llama_steps(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space") is False:
        prepend_scheme = "never"
    else:
        # A legacy tokenizer also puts a space after each special token.
        prepend_scheme = "always" if config.get("legacy") else "first"
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)
    _plain_merges(backend, byte_fallback=True)


def _qwen_steps(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORD), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _plain_merges(backend, byte_fallback=False)


def _gpt2_steps(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    # SmolLM2 names this class too, and so loses the step in its file that splits off digits.
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    _plain_merges(backend, byte_fallback=False)


def _plain_merges(backend: tokenizers.Tokenizer, *, byte_fallback: bool) -> None:
    backend.model.byte_fallback = byte_fallback
    backend.model.ignore_merges = False
    backend.model.unk_token = None


AS_STORED = Family(lambda backend, config: None, {})
LLAMA = Family(_llama_steps, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})
QWEN = Family(_qwen_steps, dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"))
GPT2 = Family(_gpt2_steps, dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"))

BY_CLASS = {"LlamaTokenizer": LLAMA, "Qwen2Tokenizer": QWEN, "GPT2Tokenizer": GPT2}
# The model types whose choice of class is honoured, each with the family it gets when it names none.
BY_MODEL_TYPE = {None: AS_STORED, "llama": AS_STORED, "gpt2": GPT2, "qwen2_moe": QWEN, "qwen3": QWEN, "qwen3_moe": QWEN}


def find_family(backend: tokenizers.Tokenizer, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> Family:
    """The family, given tokenizer.json, tokenizer_config.json and config.json."""
    model_type = model_config.get("model_type")
    class_name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not isinstance(backend.model, models.BPE):
        return AS_STORED
    if model_type == "qwen2":  # its fine-tunes often name the wrong class
        return QWEN
    if model_type not in BY_MODEL_TYPE:
        return AS_STORED
    if class_name is None:
        return BY_MODEL_TYPE[model_type]
    family = BY_CLASS.get(class_name.removesuffix("Fast"), AS_STORED)
    if family is LLAMA and decodes_with(backend, "ByteLevel"):  # a Llama 3 tokenizer under Llama 2's name
        return AS_STORED
    return family


def decodes_with(backend: tokenizers.Tokenizer, step: str) -> bool:
    """Whether the decoder is this step or contains it. Only its JSON form shows the steps of a sequence."""
    return backend.decoder is not None and f'"type":"{step}"'.encode() in backend.decoder.__getstate__()
