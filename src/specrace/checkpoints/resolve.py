"""Turns a model's name into its files. The hub is asked only for what is not on disk.

A *place* is a folder or, if there is none of that name, a hub id. A path object is never a hub id. A name is one of:

    PLACE           a model or an adapter in safetensors, or else the place's default GGUF model
    PLACE:CHOICE    the GGUF model there with this quantisation, such as Q4_K_M, or with this file name
    FILE            a GGUF file, or any part of a split one
    MODEL:TAG       one of Ollama's models

What Ollama and LM Studio have downloaded comes after the hub's cache, and before the hub.

`with_default_gguf` adds the choice where a place needs one. Then `is_gguf` says whether `gguf_files` or `model_folder`
finds the files. Neither downloads any weights.
"""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from specrace.checkpoints import layout
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.hub_cache import CachedRevision, did_you_mean, note_default
from specrace.checkpoints.layout import GGUF_MAGIC, Folder
from specrace.checkpoints.other_apps import AppModel, OllamaBlobs, find_app_model
from specrace.errors import SpecraceError

if TYPE_CHECKING:
    from specrace.checkpoints.hub import Snapshot

Name = str | os.PathLike[str]
_ID_PART = r"\w([\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?!.*(--|\.\.))({_ID_PART}/)?{_ID_PART}", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", *layout.PICKLE_SUFFIXES)
_PLACE_AND_CHOICE = re.compile(r"(.+):(\w[^:]*)")
_GIVE_FOLDER = "give a folder with config.json and safetensors weights, or a hub id such as owner/model"
_GIVE_GGUF = "give the path of a .gguf file, or a hub id or folder with a quantisation, such as owner/model:Q4_K_M"
_NUM_SUGGESTED = 3  # Each suggestion costs the download of a header.
_PICKLES = "which can run code and are never loaded; convert them to safetensors"
may_download = ContextVar("may_download", default=True)


class GgufFiles(NamedTuple):
    folder: Folder
    parts: list[str]

    @property
    def paths(self) -> list[Path]:
        return [self.folder.path / part for part in self.parts]

    @property
    def settings_paths(self) -> list[Path]:
        return list(self.folder.layers.values()) if isinstance(self.folder, OllamaBlobs) else []


@contextmanager
def no_downloads() -> Iterator[None]:
    """Make any use of the hub by this thread raise SpecraceError. Cached models then load as they do offline."""
    token = may_download.set(False)
    try:
        yield
    finally:
        may_download.reset(token)


def is_gguf(name: Name) -> bool:
    """Return whether `name` stands for a GGUF file, which need not exist. The network is never used."""
    text = os.fspath(name)
    with suppress(OSError):  # Opening the model will report the cause.
        if (path := layout.expanded(text)).is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:  # Caches such as Ollama's name their files by a hash.
                return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC or layout.has_gguf_suffix(text)
    return layout.has_gguf_suffix(text) or _PLACE_AND_CHOICE.fullmatch(text) is not None


def is_on_disk(name: str) -> bool:
    """Return whether the name is a path, another program's model, or a hub id of which some files are cached."""
    places = {name, name.rpartition(":")[0] or name}
    is_cached = any(revision.files for place in places for revision in CachedRevision.all(place))
    return is_cached or any(layout.expanded(place).exists() for place in places) or find_app_model(name) is not None


def app_model_for(name: str) -> AppModel | None:
    """Return the model of Ollama's or LM Studio's that a GGUF model's name stands for, if it stands for one."""
    if (split := _PLACE_AND_CHOICE.fullmatch(name)) is None or os.path.lexists(name) or _local_folder(split[1]):
        return None
    return None if _revision_with_gguf(split[1], split[2]) else find_app_model(name)


def with_default_gguf(name: Name, other_weights: Collection[str] = ()) -> Name:
    """Return PLACE:FILE for a place whose only weights are GGUF files, and any other name as it is."""
    model = None
    with suppress(OSError):  # Opening the model will report the cause.
        if folder := _local_folder(name):
            model = _default_gguf(os.fspath(name), folder, folder.files)
        elif _is_hub_id(name) and not is_gguf(name):
            model = _default_gguf_on_hub(os.fspath(name), other_weights)
    return name if model is None else f"{os.fspath(name)}:{model}"


def gguf_files(name: Name) -> GgufFiles:
    text = os.fspath(name)
    with layout.reporting_unreadable(text):
        if (path := layout.expanded(text).absolute()).is_file():
            return GgufFiles(Folder(text, path.parent, ()), choices.parts_of(path.name))
        if (split := _PLACE_AND_CHOICE.fullmatch(text)) is None:
            raise SpecraceError(f"there is no file {text}; {_GIVE_GGUF}")
        if isinstance(name, str) and (model := app_model_for(name)):
            return GgufFiles(*model.files())
        place, choice = split.groups()
        if (folder := _local_folder(place)) is None:
            if not (isinstance(name, str) and _is_hub_id(place)):
                raise SpecraceError(f"there is no folder {place}; {_GIVE_GGUF}")
            if (folder := _revision_with_gguf(place, choice)) is None and "/" not in place:
                raise SpecraceError(
                    f"there is no folder {place}, and Ollama has no {text}; run `ollama pull {text}`, "
                    f"or {_GIVE_GGUF}{did_you_mean(text)}"
                )
            folder = folder or _current_revision(place)
        return GgufFiles(folder, choices.choose(place, choice, folder.files))


def model_folder(name: Name, other_weights: Collection[str] = ()) -> Folder:
    """Return the folder of a model, an adapter or both. Files in a format that cannot be loaded are refused.

    A draft head may instead have one of the files in `other_weights`. If there are any, no format is refused.
    """
    check = (lambda folder: None) if other_weights else _check_formats
    if folder := _open_place(name, lambda cached: holds_model(cached, other_weights), check):
        return folder
    if not (text := os.fspath(name)).strip():
        raise SpecraceError(f"the model's name is empty; {_GIVE_FOLDER}")
    if layout.expanded(text).exists():
        raise SpecraceError(f"{text} is a file, not a folder; {_GIVE_FOLDER}")
    raise SpecraceError(f"there is no folder {text}; {_GIVE_FOLDER}")


def tokenizer_folder(name: Name) -> Path:
    """Unlike a model, a tokenizer needs neither a config nor weights beside it."""
    if folder := _open_place(name, _holds_tokenizer):
        return folder.path
    text = os.fspath(name)
    raise SpecraceError(f"the tokenizer {text!r} is not a folder; give a folder with tokenizer.json, or a hub id")


def settings_folder(name: str, wanted: Collection[str]) -> Folder | None:
    """Return a place of any kind of model. The hub is asked for `wanted` files only if the cache will not do."""
    if (folder := _local_folder(name)) or not _is_hub_id(name):
        return folder
    main = CachedRevision.main(name)
    if main and (main.has_adapter or not main.absent([layout.CONFIG, *set(wanted).intersection(main.listing)])):
        return main
    cached_files = (file for cached in CachedRevision.all(name) for file in cached.files)
    if any(map(layout.has_gguf_suffix, cached_files)) or find_app_model(name):
        return None
    snapshot = _current_revision(name)
    snapshot.download(file for file in wanted if file in snapshot.files)
    return snapshot


def other_quantisations(name: str, refused: Path) -> str:
    """Return advice for a GGUF model whose tensors are of an unsupported type. `refused` is its first part."""
    with suppress(SpecraceError, OSError):
        if folder := _place_of(name):
            others = (model for model in choices.by_preference(folder.files) if Path(model).name != refused.name)
            usable = (model for model in others if _known_memory(folder, model))
            if suggested := list(itertools.islice(usable, _NUM_SUGGESTED)):
                return choices.how_to_choose(folder.name, folder.files, suggested)
    return "use a file with other types, such as a Q4_K_M, IQ3_S or IQ2_XXS from llama-quantize"


def largest_within(name: str, max_bytes: float) -> tuple[str, int] | None:
    """Return the name and size of the largest GGUF model beside this one that runs in so much memory."""
    with suppress(SpecraceError, OSError):
        if folder := _place_of(name):
            models = choices.by_preference(folder.files)
            sizes = [(sum(map(folder.size, choices.parts_of(model))), model) for model in models]
            for size, model in sorted(sizes, reverse=True):
                if size <= max_bytes and (needed := _known_memory(folder, model)) and needed <= max_bytes:
                    return f"{folder.name}:{model}", size
    return None


def _memory_for(folder: Folder, model: str) -> int | None:
    from specrace.checkpoints.gguf.header import memory_for  # Models in safetensors do without the gguf package.

    return memory_for(folder, choices.parts_of(model))


def _known_memory(folder: Folder, model: str) -> int | None:
    """Return None also for a model whose headers cannot be read."""
    with suppress(SpecraceError):
        return _memory_for(folder, model)
    return None


def _default_gguf(place: str, folder: Folder, files: Collection[str]) -> str | None:
    """Return None unless the only weights among `files` are GGUF files."""

    def is_refused(model: str) -> bool:
        with suppress(SpecraceError):  # A damaged file or a broken connection must not change which model is meant.
            return _memory_for(folder, model) is None
        return False

    return choices.default_model(place, files, is_refused) if choices.has_only_gguf(files) else None


def _open_place(
    name: Name, is_usable: Callable[[CachedRevision], bool], check: Callable[[Folder], None] = lambda folder: None
) -> Folder | None:
    """Return the place with its small files on disk, or None if the name is no place.

    `is_usable` says whether a cached revision has enough to run. `check` may refuse the files before any download.
    """
    with layout.reporting_unreadable(name):
        folder = _local_folder(name)
        if folder is None and _is_hub_id(name):
            repo_id = os.fspath(name)
            cached = CachedRevision.main(repo_id)
            folder = cached = cached if cached is not None and is_usable(cached) else None
            if cached is None or _may_lack_small_files(cached):
                try:
                    check(snapshot := _current_revision(repo_id))
                    snapshot.download_small_files()
                    return snapshot
                except SpecraceError:  # The model may never have had the missing files, and only the hub could say.
                    if cached is None:
                        raise
    if folder is not None:
        check(folder)
    return folder


def _local_folder(place: Name) -> Folder | None:
    text = os.fspath(place)
    return Folder.listed(text, path) if text.strip() and (path := layout.expanded(text)).is_dir() else None


def _is_hub_id(place: Name) -> bool:
    is_well_formed = isinstance(place, str) and _HUB_ID.fullmatch(place) and not place.endswith(_FILE_SUFFIXES)
    return bool(is_well_formed) and not Path(place).exists()


def _current_revision(repo_id: str) -> "Snapshot":
    """Every use of the hub starts here, except transformers' own for a tokenizer in older files."""
    if not may_download.get():
        raise SpecraceError(f"{repo_id} is not fully downloaded; `specrace models pull {repo_id}` downloads it")
    from specrace.checkpoints.hub import Snapshot

    return Snapshot.current(repo_id)


def _place_of(name: str) -> Folder | None:
    """Return the place of PLACE:CHOICE with all its files listed, or None for a file or another program's model."""
    split = _PLACE_AND_CHOICE.fullmatch(name)
    return None if split is None or app_model_for(name) else _local_folder(split[1]) or _current_revision(split[1])


def _may_lack_small_files(cached: CachedRevision) -> bool:
    return any(map(cached.may_have, cached.absent([*layout.USUAL_FILES, *layout.small_files(cached.listing)])))


def _holds_tokenizer(cached: CachedRevision) -> bool:
    """transformers caches only the files that it needs, and some tokenizers have neither of the usual ones."""
    return cached.holds_any(layout.TOKENIZER_FILES) or not _may_lack_small_files(cached)


def holds_model(cached: CachedRevision, other_weights: Collection[str] = ()) -> bool:
    """Return whether the config and the weights are here, and no small file is known to be missing."""
    files = {*cached.files, *cached.listing}
    if cached.holds_any([layout.CONFIG]) and cached.holds_any(other_weights):
        return True
    needed = layout.small_files(files)
    if has_adapter := any(file in files for file in layout.ADAPTER_FILES):
        needed += [layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS]
    # An adapter's repository has a model's weights only if it has a config too, but some have a config alone.
    may_be_model = layout.INDEX in files or (layout.CONFIG in files and cached.may_have(layout.WEIGHTS))
    try:
        if not has_adapter or layout.WEIGHTS in files or may_be_model:
            needed += [layout.CONFIG, *(cached.shards() or [layout.WEIGHTS])]
    except SpecraceError:
        return False
    return not cached.absent(needed)


def _revision_with_gguf(repo_id: str, choice: str) -> Folder | None:
    """Each quantisation may have come from another revision. A file is the whole model, so any revision will do."""
    for cached in CachedRevision.all(repo_id):
        if len(found := choices.matches(choice, cached.files)) == 1 and not cached.absent(choices.parts_of(found[0])):
            known = {*cached.files, *cached.listing}  # A cached head must not pass for a model that is not cached.
            if found[0] not in choices.draft_heads(known) or choices.matches(choice, known) == found:
                return cached
    return None


def _default_gguf_on_hub(repo_id: str, other_weights: Collection[str]) -> str | None:
    """The cached files alone cannot tell which is the default, or whether the repository has safetensors too.

    The stored listing can, unless the default comes after a file whose header was refused. Such a default is noted.
    """
    if (main := CachedRevision.main(repo_id)) is not None and holds_model(main, other_weights):
        return None
    for cached in CachedRevision.all(repo_id):
        with suppress(SpecraceError):
            model = cached.noted_default() or _default_gguf(repo_id, cached, cached.listing)
            if model and _revision_with_gguf(repo_id, model):
                return model
    if elsewhere := find_app_model(repo_id):
        return elsewhere.name.rpartition(":")[2]
    snapshot = _current_revision(repo_id)
    if choices.has_only_gguf(snapshot.files):
        snapshot.store_listing()
    model = _default_gguf(repo_id, snapshot, snapshot.files)
    if model and model != choices.by_preference(snapshot.files)[0]:
        note_default(snapshot, model)
    return model


def _check_formats(folder: Folder) -> None:
    """Refuse an adapter that lacks a file, and a model that has no config or only weights of another format."""
    name, files = folder.name, folder.files
    if folder.has_adapter:
        if layout.ADAPTER_WEIGHTS not in files and layout.ADAPTER_PICKLE in files:
            raise SpecraceError(f"{name} has its adapter only as pickle weights (adapter_model.bin), {_PICKLES}")
        needed = [layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS]
        for present, missing in (needed, needed[::-1]):
            if missing not in files:
                raise SpecraceError(
                    f"{name} has {present} but no {missing}; add that, or remove {present} if the model's "
                    "weights include the adapter already"
                )
        if not folder.has_model_weights:
            return
    # training_args.bin holds no weights, and a Mistral-style consolidated.safetensors is no pickle.
    if not layout.has_safetensors(files):
        if any(map(layout.has_gguf_suffix, files)):
            raise SpecraceError(f"{name} has only GGUF weights; {choices.how_to_choose(name, files)}")
        if any(file.endswith(layout.PICKLE_SUFFIXES) and file != "training_args.bin" for file in files):
            raise SpecraceError(f"{name} has only pickle weights (.bin, .pt), {_PICKLES}")
    if layout.CONFIG not in files:
        raise SpecraceError(f"{name} has no {layout.CONFIG}; give a model in the layout of transformers")
    if folder.on_hub([layout.WEIGHTS]) and not folder.has_model_weights:
        raise layout.no_weights(name)
