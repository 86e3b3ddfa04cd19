"""How byte-level BPE splits text into words before it merges, by the name that a GGUF file gives the method.

The names are grouped as llama.cpp groups them.
"""

from typing import NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

_QWEN_WORD = "|".join(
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
_LLAMA_3_WORD = _QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")  # up to three digits at once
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


class Splitting(NamedTuple):
    word: str | None = None  # a pattern, or else GPT-2's
    isolates_digits: bool = False  # before the pattern is applied
    composes_accents: bool = False
    prefers_whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.isolates_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.word is not None:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(self.word), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.word is None))
        return pre_tokenizers.Sequence(steps)


_NAMES = {
    Splitting(): (
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert"
    ),
    Splitting(
        isolates_digits=True
    ): "smollm starcoder refact command-r cohere2_moe codeshell exaone minerva-7b mellum2",
    # Qwen's own tokenizer.json composes accents, which llama.cpp leaves out.
    Splitting(_QWEN_WORD, composes_accents=True): "qwen2 deepseek-r1-qwen",
    Splitting(_QWEN_WORD): "stablelm2 megrez hunyuan solar-open grok-2 kormo openpangu f2llmv2",
    Splitting(_LLAMA_3_WORD): "smaug-bpe dbrx glm4 chatglm-bpe",
    Splitting(_LLAMA_3_WORD, prefers_whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 laguna jina-v5-nano"
    ),
    Splitting(_TEKKEN_WORD, prefers_whole_words=True, adds_bos=True): "tekken",
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
