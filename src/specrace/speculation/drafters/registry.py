"""What `draft=` can name: a list of draft sources, or "auto" for a target's usual drafter.

Any other name is a draft model or a trained head, and "+" joins several names in one tree. A family is
recognised by its config rather than its name, so that fine-tunes and local copies find their small sibling too.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specrace.backends.base import Backend
from specrace.checkpoints.layout import ADAPTER_CONFIG, CONFIG
from specrace.speculation.drafters.grammar_source import GrammarSource
from specrace.speculation.drafters.ngram_lookup import NgramLookup
from specrace.speculation.drafters.prediction import PredictionSource
from specrace.speculation.drafters.source import DraftSource, SourceSetup
from specrace.speculation.drafters.token_recycling import TokenRecycling

NAMED_SOURCES: dict[str, Sequence[Callable[[SourceSetup], DraftSource]]] = {
    "lookup": [NgramLookup, PredictionSource, TokenRecycling, GrammarSource],
}
_TAKE_ARGUMENTS = ("layers", "corpus")


def draft_keywords() -> tuple[str, ...]:
    """Return the words that `draft` does not take for the name of a model, in whatever case they are written."""
    return "auto", "none", *NAMED_SOURCES, "self", "mtp"


def keyword_of(part: object) -> str | None:
    """Return the keyword that a part is, if any. A model's folder that is named "mtp" stays a model."""
    word = part.strip().lower() if isinstance(part, str) else None
    return word if word in draft_keywords() and not (word == "mtp" and _is_model_folder(str(part))) else None


def split_argument(part: object) -> tuple[str, str] | None:
    """Return the keyword and the argument of a part such as "layers:8", unless a model's folder has that name."""
    if not isinstance(part, str) or _is_model_folder(part):
        return None
    keyword, colon, argument = part.partition(":")
    return (word, argument.strip()) if colon and (word := keyword.strip().lower()) in _TAKE_ARGUMENTS else None


def split_draft(draft: object) -> list[object]:
    """Return the parts of a draft such as "lookup+MODEL". A plus sign within a path that exists does not split it."""
    if isinstance(draft, list | tuple):
        return [part for each in draft for part in split_draft(each)]
    if not isinstance(draft, str):
        return [draft]
    pieces, parts = draft.split("+"), list[object]()
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if _exists("+".join(pieces[:n]).strip())), 1)
        parts.append("+".join(pieces[:count]).strip() if "+" in draft else draft)
        del pieces[:count]
    return parts


def _is_model_folder(name: str) -> bool:
    return any(os.path.isfile(os.path.join(name, file)) for file in (CONFIG, ADAPTER_CONFIG))  # noqa: PTH113, PTH118


def _exists(name: str) -> bool:
    """A name may end in a GGUF file's quantisation, as in "folder:Q4_K_M"."""
    paths = [argument[1]] if (argument := split_argument(name)) else [name, name.rpartition(":")[0]]
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)  # noqa: PTH110, PTH111


class _Sibling(NamedTuple):
    model_types: str  # These are the targets' types, with those of the multimodal models around them.
    vocab_sizes: tuple[int, ...]
    num_weights: float
    base: str
    chat: str


_SIBLINGS = [
    _Sibling("llama", (49152,), 135e6, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Sibling("llama", (128256,), 1.24e9, "meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling("qwen2 qwen2_moe", (151936, 152064), 494e6, "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling("qwen3 qwen3_moe", (151936,), 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    _Sibling(
        "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
        (248320,),
        0.8e9,
        "Qwen/Qwen3.5-0.8B-Base",
        "Qwen/Qwen3.5-0.8B",
    ),
    _Sibling("gemma3 gemma3_text", (262144, 262208), 268e6, "google/gemma-3-270m", "google/gemma-3-270m-it"),
    _Sibling(
        "gemma4 gemma4_text gemma4_unified gemma4_unified_text",
        (262144,),
        4.6e9,  # Half of these are per-layer embeddings, which cost memory but little time.
        "google/gemma-4-E2B",
        "google/gemma-4-E2B-it",
    ),
    _Sibling(
        "granite granitemoe granitemoeshared",
        (49152, 49155, 49159),
        430e6,
        "ibm-granite/granite-3.1-1b-a400m-base",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ),
    _Sibling(
        "mistral mistral3 ministral3",
        (131072,),
        3.43e9,
        "mistralai/Ministral-3-3B-Base-2512",
        "mistralai/Ministral-3-3B-Instruct-2512-BF16",  # The repository without the suffix holds FP8 weights.
    ),
    _Sibling("gpt2", (50257,), 82e6, "distilbert/distilgpt2", "distilbert/distilgpt2"),
]
# Version 0.1.0 had siblings only for these.
RELEASED_SIBLING_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gpt2")
_MIN_SIZE_RATIO = 2.5  # A draft any closer to its target in size costs more than it saves.


def small_sibling(model_type: str, vocab_size: int, num_weights: int, *, chats: bool) -> str | None:
    """Return the name of a target's default draft. In a mixture of experts, `num_weights` counts the active ones."""
    for sibling in _SIBLINGS:
        is_family = model_type in sibling.model_types.split() and vocab_size in sibling.vocab_sizes
        if is_family and num_weights >= _MIN_SIZE_RATIO * sibling.num_weights:
            return sibling.chat if chats else sibling.base
    return None


class _PublishedHead(NamedTuple):
    name_pattern: str  # A head reads one model's hidden states, so a base model or a fine-tune must not get it.
    family: str
    hidden_size: int
    head: str


_HEADS = [
    _PublishedHead(r"gemma-4-E2B-it", "gemma4", 1536, "google/gemma-4-E2B-it-assistant"),
    _PublishedHead(r"gemma-4-E4B-it", "gemma4", 2560, "google/gemma-4-E4B-it-assistant"),
    _PublishedHead(r"gemma-4-26B-A4B-it", "gemma4", 2816, "google/gemma-4-26B-A4B-it-assistant"),
    _PublishedHead(r"gemma-4-31B-it", "gemma4", 5376, "google/gemma-4-31B-it-assistant"),
    _PublishedHead(r"Qwen3-1\.7B", "qwen3", 2048, "AngelSlim/Qwen3-1.7B_eagle3"),
    _PublishedHead(r"Qwen3-4B", "qwen3", 2560, "deepseek-ai/eagle3_qwen3_4b_ttt7"),
    _PublishedHead(r"Qwen3-8B", "qwen3", 4096, "deepseek-ai/eagle3_qwen3_8b_ttt7"),
    _PublishedHead(r"Qwen3-14B", "qwen3", 5120, "deepseek-ai/eagle3_qwen3_14b_ttt7"),
    _PublishedHead(r"Llama-3\.1-8B-Instruct", "llama", 4096, "lmsys/SGLang-EAGLE3-Llama-3.1-8B-Instruct-SpecForge"),
    _PublishedHead(r"gpt-oss-20b", "gpt_oss", 2880, "RedHatAI/gpt-oss-20b-speculator.eagle3"),
]
# A quantised copy has the model's name, with perhaps its publisher before it and its format after it.
_COPY = r"(.*[/_]|meta-)?{}([-._:](GGUF|UD|qat|I?Q\d\w*|BF16|F16|MXFP4))*/?"


def published_head(name: str, model_type: str, backend: Backend) -> str | None:
    """Return the hub id of a head that was trained for the model of this hub id, folder or file."""
    for each in _HEADS:
        is_alike = model_type.removesuffix("_text") == each.family and backend.hidden_size == each.hidden_size
        if is_alike and re.fullmatch(_COPY.format(each.name_pattern), name.replace("/Meta-", "/"), re.IGNORECASE):
            return each.head
    return None
