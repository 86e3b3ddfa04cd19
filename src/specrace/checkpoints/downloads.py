"""Finds the downloaded models that can be served, and what each is for. The network is never used to list them."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from specrace.checkpoints import layout
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.hub_cache import CachedRevision, cached_repo_ids
from specrace.checkpoints.other_apps import app_models
from specrace.checkpoints.resolve import holds_model, is_gguf, no_downloads, settings_folder
from specrace.errors import SpecraceError
from specrace.utils.hub_urls import without_hub_url

__all__ = ["LocalModel", "Task", "local_models", "no_downloads", "task_of"]

Task = Literal["text", "embedding", "reranking"]
_MODULES, _SENTENCE_CONFIG = "modules.json", "config_sentence_transformers.json"  # sentence-transformers writes these.
_SENTENCE_TASKS: dict[str, Task] = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}
_HEAD = re.compile(r"eagle|dflash|dspark|medusa|assistant|draft_vocab_size|speculators_|pard_token", re.IGNORECASE)


class LocalModel(NamedTuple):
    name: str  # `EngineConfig(model=name)` takes it, and it is never a path.
    num_bytes: int
    modified_s: float
    task: Task


def local_models() -> list[LocalModel]:
    """Return the complete downloads, without draft heads, image encoders and models for other tasks."""
    found: dict[str, LocalModel] = {}
    for repo_id in cached_repo_ids():
        with suppress(SpecraceError, OSError):  # One damaged download must not hide the others.
            for model in _models_in_cache(repo_id):
                found.setdefault(model.name, model)
    for elsewhere in app_models():
        with suppress(SpecraceError, OSError):
            folder, parts = elsewhere.files()
            if _is_text_gguf(paths := [folder.path / part for part in parts]):
                found.setdefault(elsewhere.name, _local_model(elsewhere.name, paths, "text"))
    models = (model for model in found.values() if model.name.isprintable() and not _is_hidden_by_path(model.name))
    return sorted(models, key=lambda model: model.name.lower())


def task_of(name: str) -> Task:
    """Return what a model is for, or "text" when in doubt, so that loading it reports what is wrong."""
    with suppress(SpecraceError, OSError):
        if not is_gguf(name) and (folder := settings_folder(name, [layout.CONFIG, _SENTENCE_CONFIG])):
            return _task(folder) or "text"
    return "text"


def _is_hidden_by_path(name: str) -> bool:
    """A name opens a file or folder in the working folder, if there is one, and not the download."""
    spellings = {name, without_hub_url(name)}
    return any(os.path.lexists(path) for each in spellings for path in (each, each.rpartition(":")[0]))


def _models_in_cache(repo_id: str) -> Iterator[LocalModel]:
    for revision in CachedRevision.all(repo_id):
        for file in choices.whole_models(revision.files, revision.listing):
            if _is_text_gguf(paths := [revision.path / part for part in choices.parts_of(file)]):
                yield _local_model(f"{repo_id}:{file}", paths, "text")
    if (main := CachedRevision.main(repo_id)) and (task := _task_if_complete(main)):
        paths = [main.path / file for file in main.files if not layout.has_gguf_suffix(file)]
        yield _local_model(repo_id, paths, task)


def _local_model(name: str, paths: Sequence[Path], task: Task) -> LocalModel:
    statuses = [path.stat() for path in paths if path.exists()]
    return LocalModel(name, sum(status.st_size for status in statuses), max(s.st_mtime for s in statuses), task)


def _task_if_complete(revision: CachedRevision) -> Task | None:
    if not revision.has_adapter or revision.has_model_weights:
        task = _task(revision)
        if task == "text":  # Without this file, transformers would ask the hub for the tokenizer's older files.
            return task if holds_model(revision) and revision.holds_any(["tokenizer.json"]) else None
        settings = {_MODULES, _SENTENCE_CONFIG}.intersection(revision.listing)
        return None if revision.absent([*(revision.shards() or [layout.WEIGHTS]), *settings]) else task
    # An adapter's own files name its base, and they must not lead us to a path.
    base_id = str(revision.settings(layout.ADAPTER_CONFIG).get("base_model_name_or_path"))
    is_path = any(map(os.path.lexists, (layout.expanded(base_id), revision.path / base_id)))
    base = None if is_path or base_id not in cached_repo_ids() else CachedRevision.main(base_id)
    is_whole = base and not base.has_adapter and holds_model(revision) and _task_if_complete(base) == "text"
    return "text" if is_whole else None


def _task(folder: layout.Folder) -> Task | None:
    files = {*folder.files, *(folder.listing if isinstance(folder, CachedRevision) else ())}
    config = folder.settings(layout.CONFIG)
    classes = str(config.get("architectures"))
    if mark := folder.settings(_SENTENCE_CONFIG).get("model_type"):
        return _SENTENCE_TASKS.get(str(mark))
    if "ForSequenceClassification" in classes and _MODULES not in files:
        labels = config.get("id2label")
        has_one_label = (len(labels) if isinstance(labels, Mapping) else config.get("num_labels")) == 1
        return "reranking" if has_one_label or "sentence_transformers" in config else None
    if _MODULES in files:
        return "embedding"
    is_multimodal = "ForConditionalGeneration" in classes and "text_config" in config
    writes_text = is_multimodal or "ForCausalLM" in classes or "LMHeadModel" in classes
    writes_text |= not config.get("architectures") and "num_key_value_heads" in config
    is_head = _HEAD.search(" ".join([classes, *config]))
    return "text" if writes_text and not is_head and not config.get("is_encoder_decoder") else None


def _is_text_gguf(paths: Sequence[Path]) -> bool:
    with suppress(SpecraceError, OSError):
        statuses = [path.stat() for path in paths]
        return _writes_text(paths[0], (statuses[0].st_size, statuses[0].st_mtime_ns))
    return False


@functools.lru_cache(maxsize=1024)
def _writes_text(path: Path, version: tuple[int, int]) -> bool:
    from specrace.checkpoints.gguf.header import writes_text  # The gguf package is slow to import.

    return writes_text(path)
