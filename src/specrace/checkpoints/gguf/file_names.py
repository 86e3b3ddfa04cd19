"""Finds the GGUF files that a model's name stands for, on disk or on the hub.

A name is a file's path, or PLACE:CHOICE. The place is a folder or a hub id, and the choice is a quantisation such as
Q4_K_M or a file's name. `with_default_gguf` completes a name that is only a place.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specrace.checkpoints import layout
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.snapshot import Snapshot
from specrace.errors import SpecraceError

MAGIC = b"GGUF"
_PLACE_AND_CHOICE = re.compile(r"(.+):(\w[^:]*)")
_WHAT_TO_GIVE = "give the path of a .gguf file, or a hub id or folder with a quantisation, such as owner/model:Q4_K_M"


class GgufFiles(NamedTuple):
    """A model's parts in order. If there is a `snapshot`, they may still have to be downloaded from it."""

    paths: list[Path]
    snapshot: Snapshot | None = None

    @property
    def needs_download(self) -> bool:
        return self.snapshot is not None and not all(path.is_file() for path in self.paths)

    def download(self) -> None:
        if self.snapshot is not None and self.needs_download:
            from specrace.checkpoints import hub

            hub.fetch(self.snapshot, map(self.snapshot.name_of, self.paths))


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` stands for a GGUF file, which need not exist. It never uses the network."""
    text = os.fspath(name)
    path = layout.expanded(text)
    try:
        if path.is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:  # Caches such as Ollama's name their files by a hash.
                return file.read(len(MAGIC)) == MAGIC or choices.has_suffix(text)
    except OSError:
        pass  # Opening the model will report the cause.
    return choices.has_suffix(text) or _PLACE_AND_CHOICE.fullmatch(text) is not None


def with_default_gguf(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return PLACE:FILE for a folder or hub id whose only weights are GGUF files, and any other name as it is."""
    text = os.fspath(name)
    file = None
    with suppress(OSError):  # Opening the model will report the cause.
        if text.strip() and (path := layout.expanded(text)).is_dir():
            file = _default_in_folder(text, path)
        elif isinstance(name, str) and layout.is_hub_id(text) and not is_gguf(text) and not path.exists():
            file = _default_on_hub(text)
    return name if file is None else f"{text}:{file}"


def locate(name: str | os.PathLike[str]) -> GgufFiles:
    """Find the model's parts without downloading them. The hub is asked only if they are not on disk."""
    text = os.fspath(name)
    path, split = layout.expanded(text), _PLACE_AND_CHOICE.fullmatch(text)
    try:
        if path.is_file():
            return GgufFiles([path.absolute().with_name(part) for part in choices.parts_of(path.name)])
        if split is None:
            raise SpecraceError(f"there is no file {text}; {_WHAT_TO_GIVE}")
        place, choice = split.groups()
        if (folder := layout.expanded(place)).is_dir():
            return GgufFiles([folder.absolute() / part for part in choices.choose(place, choice, _files_in(folder))])
        if isinstance(name, str) and layout.is_hub_id(place):
            return _cached(place, choice) or _on_hub(place, choice)
    except OSError as error:
        raise layout.unreadable(error.filename or text, error) from None
    raise SpecraceError(f"there is no folder {place}; {_WHAT_TO_GIVE}")


def other_quantisations(name: str, refused: Path) -> str:
    """Return advice for a model whose tensors are of an unsupported type. `refused` is its first part."""
    from specrace.checkpoints import hub

    if split := _PLACE_AND_CHOICE.fullmatch(name):
        with suppress(SpecraceError, OSError):
            place, folder = split[1], layout.expanded(split[1])
            files = _files_in(folder) if folder.is_dir() else hub.list_files(place)[1]
            if others := [model for model in choices.supported_models(files) if Path(model).name != refused.name]:
                return choices.how_to_choose(place, files, others)
    return "use a file with only supported types, such as a standard Q4_K_M, IQ4_XS, Q6_K or Q8_0"


def largest_within(name: str, max_bytes: float) -> tuple[str, int] | None:
    """Return the name and size of the largest supported model that lies beside this one, and is no larger than that."""
    from specrace.checkpoints import hub

    if (split := _PLACE_AND_CHOICE.fullmatch(name)) is None:
        return None
    with suppress(SpecraceError, OSError):
        place, folder = split[1], layout.expanded(split[1])
        snapshot, files = (None, _files_in(folder)) if folder.is_dir() else hub.list_files(place)

        def size_of(part: str) -> int:
            return (folder / part).stat().st_size if snapshot is None else hub.file_size(snapshot, part)

        sizes = [(sum(map(size_of, choices.parts_of(model))), model) for model in choices.supported_models(files)]
        if fitting := [each for each in sizes if each[0] <= max_bytes]:
            size, model = max(fitting)
            return f"{place}:{model}", size
    return None


def _default_in_folder(place: str, folder: Path) -> str | None:
    if layout.has_safetensors(layout.list_folder(folder)) or not choices.has_only_gguf(files := _files_in(folder)):
        return None
    return choices.default_model(place, files)


def _default_on_hub(repo_id: str) -> str | None:
    if (cached := Snapshot.last_fetched(repo_id)) is not None and cached.is_usable():
        return None
    # The cached files alone cannot tell which is the default, or whether the repository has safetensors too.
    for listing in Snapshot.all_listings(repo_id):
        with suppress(SpecraceError):
            if choices.has_only_gguf(listing) and _cached(repo_id, file := choices.default_model(repo_id, listing)):
                return file

    from specrace.checkpoints import hub

    snapshot, files = hub.list_files(repo_id)
    if not choices.has_only_gguf(files):
        return None
    hub.cache_listing(snapshot)
    return choices.default_model(repo_id, files)


def _cached(repo_id: str, choice: str) -> GgufFiles | None:
    # Each quantisation may have come from another revision. A file is the whole model, so any revision will do.
    for snapshot in Snapshot.all_fetched(repo_id):
        if len(found := choices.matches(choice, _files_in(snapshot.folder))) == 1:
            paths = [snapshot.folder / part for part in choices.parts_of(found[0])]
            if all(path.is_file() for path in paths):
                return GgufFiles(paths)
    return None


def _on_hub(repo_id: str, choice: str) -> GgufFiles:
    from specrace.checkpoints import hub

    snapshot, files = hub.list_files(repo_id)
    return GgufFiles([snapshot.folder / part for part in choices.choose(repo_id, choice, files)], snapshot)


def _files_in(folder: Path) -> list[str]:
    """Publishers often give each split model a folder, so look one level down too."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
