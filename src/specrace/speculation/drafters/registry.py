"""The draft sources that `draft=` can name. Any other name is a draft model, and "+" joins several in one tree."""

import os
from collections.abc import Callable, Sequence

from specrace.speculation.drafters.grammar_source import GrammarSource
from specrace.speculation.drafters.ngram_lookup import NgramLookup
from specrace.speculation.drafters.prediction import PredictionSource
from specrace.speculation.drafters.source import DraftSource, SourceSetup
from specrace.speculation.drafters.token_recycling import TokenRecycling

NAMED_SOURCES: dict[str, Sequence[Callable[[SourceSetup], DraftSource]]] = {
    "lookup": [NgramLookup, PredictionSource, TokenRecycling, GrammarSource],
}


def split_draft(draft: object) -> list[object]:
    """Return the parts of a draft such as "lookup+MODEL". A plus sign within a path that exists does not split it."""
    if not isinstance(draft, str):
        return [draft]
    pieces, parts = draft.split("+"), list[object]()
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if _exists("+".join(pieces[:n]).strip())), 1)
        parts.append("+".join(pieces[:count]).strip() if "+" in draft else draft)
        del pieces[:count]
    return parts


def _exists(name: str) -> bool:
    """A name may end in a GGUF file's quantisation, as in "folder:Q4_K_M"."""
    return any(os.path.exists(os.path.expanduser(path)) for path in (name, name.rpartition(":")[0]))  # noqa: PTH110, PTH111
