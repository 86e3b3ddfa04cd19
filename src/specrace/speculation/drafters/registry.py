"""What `draft=` can name, how that text is parsed, and what "auto" stands for.

"+" joins several parts in one tree. A family is recognised by its config rather than its name, so that fine-tunes and
local copies find their small sibling too.
"""

import enum
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from specrace.backends.base import Backend
from specrace.backends.model import is_loaded
from specrace.checkpoints.layout import ADAPTER_CONFIG, CONFIG
from specrace.errors import SpecraceError
from specrace.speculation.drafters.grammar_source import GrammarSource
from specrace.speculation.drafters.ngram_lookup import NgramLookup
from specrace.speculation.drafters.prediction import PredictionSource
from specrace.speculation.drafters.source import DraftSource, SourceSetup
from specrace.speculation.drafters.token_recycling import TokenRecycling
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.utils.checks import invalid_value
from specrace.utils.hub_urls import model_name
from specrace.utils.user_code import UserCode

NAMED_SOURCES: dict[str, Sequence[Callable[[SourceSetup], DraftSource]]] = {
    "lookup": [NgramLookup, PredictionSource, TokenRecycling, GrammarSource],
}


class Keyword(enum.StrEnum):
    AUTO = "auto"
    NONE = "none"
    SELF = "self"  # A q4 copy of the target.
    MTP = "mtp"  # The head in the target's own files.


@dataclass(frozen=True)
class NamedSource:
    name: str  # A key of `NAMED_SOURCES`.

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class FirstLayers:
    count: int

    def __str__(self) -> str:
        return f"layers:{self.count}"


@dataclass(frozen=True)
class Corpus:
    path: str

    def __str__(self) -> str:
        return f"corpus:{self.path}"


@dataclass(frozen=True)
class Pretrained:
    """A draft model or a trained head. Only its files tell which."""

    model: Any  # A hub id, a path, or a loaded PyTorch model.

    def __str__(self) -> str:
        return str(self.model)


DraftPart = Keyword | NamedSource | FirstLayers | Corpus | Pretrained | UserCode | Drafter


def parse_draft(draft: object) -> list[DraftPart]:
    """Return the distinct parts of a text such as "lookup+MODEL", of an object, or of a list of texts and objects.

    Parts that are parsed already stay as they are, and `str` of a part is a text that names it.
    """
    given = _split("none" if draft is None else draft)
    if not given or not all(isinstance(piece, str | os.PathLike | DraftPart) or is_loaded(piece) for piece in given):
        words = ", ".join([*Keyword, *NAMED_SOURCES])
        raise invalid_value("draft", draft, f"{words}, a model or a Drafter, or a list of them")
    parts = [_parse_part(piece) for piece in given]
    if len(parts) > 1 and any(part in parts for part in (Pretrained(""), Keyword.AUTO, Keyword.NONE)):
        raise invalid_value(
            "draft", draft, 'sources and models joined by "+", as in lookup+MODEL, without auto or none'
        )
    if sum(isinstance(part, Drafter | UserCode) for part in parts) > 1:
        raise SpecraceError("draft can hold only one Drafter; write one that calls the others")
    return [part for index, part in enumerate(parts) if part not in parts[:index]]  # A Drafter need not be hashable.


def _parse_part(piece: object) -> DraftPart:
    """Keywords count in any case, or "None" would be looked for on the hub."""
    if isinstance(piece, DraftPart):
        return piece
    if not isinstance(piece, str):
        return Pretrained(piece)
    word, colon, argument = (text.strip() for text in piece.partition(":"))
    word = word.lower()
    # A model's folder that is named "mtp" or "layers:2" stays a model.
    is_model = any(os.path.isfile(os.path.join(piece, file)) for file in (CONFIG, ADAPTER_CONFIG))  # noqa: PTH113, PTH118
    if not colon and word in NAMED_SOURCES:
        return NamedSource(word)
    if not colon and word in list(Keyword) and not (word == Keyword.MTP and is_model):
        return Keyword(word)
    if colon and word == "corpus" and not is_model:
        return Corpus(argument)
    if colon and word == "layers" and not is_model:
        if not argument.isdecimal() or len(argument) >= 10:
            raise invalid_value("N in draft layers:N", argument, "a whole number below the target's number of layers")
        return FirstLayers(int(argument))
    return UserCode.parse(piece) or Pretrained(model_name(piece))


def _split(draft: object) -> list[object]:
    if isinstance(draft, list | tuple):
        return [piece for item in draft for piece in _split(item)]
    if not isinstance(draft, str) or "+" not in draft:
        return [draft]
    words, pieces = draft.split("+"), list[object]()
    while words:
        count = next((n for n in range(len(words), 1, -1) if _is_one_part("+".join(words[:n]).strip())), 1)
        pieces.append("+".join(words[:count]).strip())
        del words[:count]
    return pieces


def _is_one_part(text: str) -> bool:
    """A plus sign does not split a path that exists, or the arguments of the user's code."""
    if (code := UserCode.parse(text)) and code.arguments:
        return code.call() is not None and ("+" not in code.file or Path(code.file).exists())
    word, _, argument = text.partition(":")
    # A model's name may end in a GGUF file's quantisation, as in "folder:Q4_K_M".
    folder, _, ending = text.rpartition(":")
    paths = [argument.strip()] if word.strip().lower() == "corpus" else [text, "" if "+" in ending else folder]
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)  # noqa: PTH110, PTH111


class _Sibling(NamedTuple):
    model_types: str  # The targets' types, with those of the multimodal models around them.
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
    for entry in _HEADS:
        is_alike = model_type.removesuffix("_text") == entry.family and backend.hidden_size == entry.hidden_size
        if is_alike and re.fullmatch(_COPY.format(entry.name_pattern), name.replace("/Meta-", "/"), re.IGNORECASE):
            return entry.head
    return None
