"""What `draft=` can name, and how that text is parsed. "+" joins several parts in one tree."""

import enum
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
