"""Finds the GGUF files that a model's name stands for.

A name is a file's path, or PLACE:CHOICE. The place is a folder or a hub id, and the choice is a quantisation such as
Q4_K_M or a file's name. A model may be split into parts named MODEL-00001-of-00003.gguf and so on.
"""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from specrace.checkpoints import layout
from specrace.checkpoints.snapshot import Snapshot
from specrace.errors import SpecraceError

MAGIC = b"GGUF"
_PLACE_AND_CHOICE = re.compile(r"(.+):(\w[^:]*)")
_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?<![a-z0-9])([it]?q\d(_[a-z0-9]+)*|(bf|fp?)(16|32))(?![a-z0-9])", re.IGNORECASE)
_WHAT_TO_GIVE = "give the path of a .gguf file, or a hub id or folder with a quantisation, such as owner/model:Q4_K_M"


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` stands for a GGUF file, which need not exist. It never uses the network."""
    text = os.fspath(name)
    path = layout.expanded(text)
    try:
        if path.is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:  # Caches such as Ollama's name their files by a hash.
                return file.read(len(MAGIC)) == MAGIC or _has_suffix(text)
    except OSError:
        pass  # Opening the model will report the cause.
    return _has_suffix(text) or _PLACE_AND_CHOICE.fullmatch(text) is not None


def find_files(name: str | os.PathLike[str]) -> list[Path]:
    """Return the model's parts in order. They are downloaded only if they are not on disk."""
    text = os.fspath(name)
    path, split = layout.expanded(text), _PLACE_AND_CHOICE.fullmatch(text)
    try:
        if path.is_file():
            return [path.absolute().with_name(part) for part in _parts_of(path.name)]
        if split is None:
            raise SpecraceError(f"there is no file {text}; {_WHAT_TO_GIVE}")
        place, choice = split.groups()
        if (folder := layout.expanded(place)).is_dir():
            return [folder.absolute() / part for part in _choose(place, choice, _files_in(folder))]
        if isinstance(name, str) and layout.is_hub_id(place):
            return _cached(place, choice) or _download(place, choice)
    except OSError as error:
        raise layout.unreadable(error.filename or text, error) from None
    raise SpecraceError(f"there is no folder {place}; {_WHAT_TO_GIVE}")


def how_to_choose(place: str, files: Collection[str]) -> str:
    """Return advice for a name that picks none of the GGUF models among `files`."""
    choices = []
    for model in _models(files):
        labels = [match[0].upper() for match in _QUANTISATION.finditer(model)]
        choices.append(labels[-1] if labels and _matches(labels[-1], files) == [model] else model)
    if not choices:
        return "use a folder or hub id that has a GGUF model"
    return f"name one of {', '.join(choices)}, as in {place}:{'Q4_K_M' if 'Q4_K_M' in choices else choices[0]}"


def _cached(repo_id: str, choice: str) -> list[Path]:
    # Each quantisation may have come from another revision. A file is the whole model, so any revision will do.
    for snapshot in Snapshot.all_fetched(repo_id):
        if len(found := _matches(choice, _files_in(snapshot.folder))) == 1:
            paths = [snapshot.folder / part for part in _parts_of(found[0])]
            if all(path.is_file() for path in paths):
                return paths
    return []


def _download(repo_id: str, choice: str) -> list[Path]:
    from specrace.checkpoints import hub

    snapshot, files = hub.list_files(repo_id)
    parts = _choose(repo_id, choice, files)
    logging.getLogger("specrace").info("Downloading %s:%s", repo_id, choice)
    hub.fetch(snapshot, parts)
    return [snapshot.folder / part for part in parts]


def _choose(place: str, choice: str, files: Collection[str]) -> list[str]:
    found = _matches(choice, files)
    if not found:
        raise SpecraceError(f"{place} has no GGUF file for {choice}; {how_to_choose(place, files)}")
    if len(found) > 1:
        raise SpecraceError(f"{place} has several GGUF files for {choice}; {how_to_choose(place, found)}")
    parts = _parts_of(found[0])
    if missing := [part for part in parts if part not in files]:
        raise SpecraceError(f"{place} lacks {missing[0]}, a part of the model; get a complete copy")
    return parts


def _matches(choice: str, files: Collection[str]) -> list[str]:
    """Return the models that match `choice`, by the strictest of the patterns that matches any."""
    word = re.escape(_parts_of(choice)[0])
    whole_path, file_name = rf"^{word}$", rf"/{word}$"
    last_word, any_word = rf"(^|[-._/]){word}(-\d+-of-\d+)?\.gguf$", rf"(^|[-._/]){word}[-./]"
    for pattern in whole_path, file_name, last_word, any_word:
        if found := [model for model in _models(files) if re.search(pattern, model, re.IGNORECASE)]:
            return found
    return []


def _models(files: Collection[str]) -> list[str]:
    """Return the first part of each model. Image encoders and calibration data are GGUF too, and are left out."""
    models = {_parts_of(file)[0] for file in files if _has_suffix(file)}
    return sorted(model for model in models if not re.search(r"mmproj|(^|/)imatrix[^/]*$", model))


def _parts_of(file: str) -> list[str]:
    match = _PART.search(file)
    if match is None:
        return [file]
    return [_PART.sub(f"-{number:05}-of-{match[1]}", file) for number in range(1, int(match[1]) + 1)]


def _files_in(folder: Path) -> list[str]:
    """Publishers often give each split model a folder, so look one level down too."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def _has_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")
