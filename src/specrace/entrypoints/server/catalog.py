"""The models that a server offers, and the names that they answer to.

A client's name for a model is only ever compared with these, so a request cannot make the server open anything else.
"""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from specrace.checkpoints import layout
from specrace.checkpoints.downloads import Task, local_models
from specrace.checkpoints.gguf import choices
from specrace.config import EngineConfig
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.defaults import NO_DEFAULTS, RequestDefaults
from specrace.errors import SpecraceError
from specrace.speculation.drafters.registry import parse_draft
from specrace.utils.hub_urls import without_hub_url

_NUM_SUGGESTED = 20


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    name: str  # Clients see this name.
    other_names: Sequence[str] = ()  # They may also use these, which are never shown to them.
    task: Task = "text"
    config: EngineConfig
    defaults: RequestDefaults = NO_DEFAULTS
    num_bytes: int = 0  # The size of its files, if that is known.
    modified_s: float = field(default_factory=time.time)

    def without_folders(self, message: str) -> str:
        """Clients must not learn paths. The operator's may be relative or have spaces, and so are known by value."""
        config = self.config
        given = [
            config.tokenizer,
            config.chat_template,
            config.acceptance,
            config.cache_dir,
            *parse_draft(config.draft),
        ]
        names = {str(path): PurePath(str(path)).name for path in given} | {str(config.model): self.name}
        for path in sorted((path for path in names if os.sep in path), key=len, reverse=True):
            for spelling in str(layout.expanded(path).absolute()), path:
                message = message.replace(spelling, names[path])
        return message


class Catalog:
    """The methods may list folders, so call them in a thread, except for `find_listed`."""

    def __init__(self, listed: Sequence[ModelEntry], for_downloads: ModelEntry | None = None) -> None:
        """`listed` are the operator's. With `for_downloads`, all downloads are served too, with its settings."""
        self.listed, self._for_downloads = listed, for_downloads
        names = [entry.name for entry in listed]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise SpecraceError(f"two models would be called {twice}; name each model once, or rename one in --config")

    def entries(self) -> list[ModelEntry]:
        """Return all the models, the default one first."""
        if (common := self._for_downloads) is None:
            return list(self.listed)
        return [*self.listed] + [
            replace(
                common,
                **found._asdict(),
                other_names=_short_names(found.name),
                config=replace(common.config, model=found.name),
            )
            for found in local_models()
            if _named(found.name, self.listed) is None
        ]

    def find_listed(self, name: str | None, task: Task | None) -> ModelEntry | None:
        return _named(name, [entry for entry in self.listed if task in (None, entry.task)])

    def find(self, name: str | None, task: Task | None = None, default_names: str | None = None) -> ModelEntry:
        """No name, or an unknown one that starts with the pattern `default_names`, means the task's first model."""
        entries = self.entries()
        suitable = [entry for entry in entries if task in (None, entry.task)]
        if found := _named(name, suitable):
            return found
        if name and (other := _named(name, entries)):
            cause = f"{other.name} is a model for {other.task}, and this route needs one for {task}"
            raise ApiError(400, cause, param="model", code="wrong_kind_of_model")
        if suitable and name and default_names and re.match(default_names, name):
            return suitable[0]
        remedy = f"use {' or '.join(entry.name for entry in suitable[:_NUM_SUGGESTED])}"
        message = f"there is no such model here; {remedy if suitable else f'start the server with a model for {task}'}"
        raise ApiError(404, message, param="model", code="model_not_found")


def _short_names(name: str) -> list[str]:
    """A download in Hugging Face's cache is called REPO:FILE, and people write REPO:Q4_K_M or just REPO."""
    place, _, file = name.partition(":")
    return [f"{place}:{choices.shortest(file, [file])}", place] if layout.has_gguf_suffix(file) else []


def _named(name: str | None, entries: Sequence[ModelEntry]) -> ModelEntry | None:
    """Ollama's clients add :latest to a name or leave it out, and case matters only where it tells two names apart."""
    if not name:
        return next(iter(entries), None)
    spellings = dict.fromkeys([name, without_hub_url(name), name.removesuffix(":latest"), f"{name}:latest"])
    by_name = {other: entry for entry in reversed(entries) for other in entry.other_names}
    by_name |= {entry.name: entry for entry in entries}
    by_name = {known.lower(): entry for known, entry in by_name.items()} | by_name
    return next(filter(None, map(by_name.get, [*spellings, *map(str.lower, spellings)])), None)
