"""Lists the models in huggingface_hub's cache, which other programs may share.

The library's own scan leaves out a repository with a broken link or a missing folder. A killed download or removal
leaves just that, so we read the folders ourselves. A file there is a chain of links:

    REPO/snapshots/COMMIT/FILE  ->  REPO/blobs/ETAG  ->  blobs/XX/HASH, if repositories may share its content
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from specrace.checkpoints.gguf import choices
from specrace.checkpoints.snapshot import cache_folder

UNFINISHED = "unfinished"  # REPO:unfinished names the blobs that belong to no file.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_PART = re.compile(r"(.+)-\d+-of-(\d+)(\.\w+)")


class Download(NamedTuple):
    name: str  # The name runs the model and removes it. For a GGUF model it is REPO:FILE.
    num_bytes: int
    modified_s: float
    remark: str  # The remark says why the model cannot run, and is otherwise empty.


class Repository:
    """What a model's folder in the cache holds, in whatever state it was left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.repo_id = folder.name.removeprefix("models--").replace("--", "/")
        self.files: dict[str, list[Path]] = {}  # A file's name has a path in each revision that holds it.
        for snapshot in folder.glob("snapshots/*"):
            for path in files_under(snapshot):
                self.files.setdefault(path.relative_to(snapshot).as_posix(), []).append(path)
        linked = {link for path in self.paths_of(self.files) for link in link_chain(path)}
        self.stray_blobs = [blob for blob in files_under(folder / "blobs") if link_chain(blob)[0] not in linked]

    def paths_of(self, names: Iterable[str]) -> list[Path]:
        return [path for name in names for path in self.files.get(name, ())]

    def downloads(self) -> list[Download]:
        """Return an entry for each GGUF model, one for the other files, and one for the stray blobs."""
        groups: dict[str, list[str]] = {}
        for name in self.files:
            model = f":{choices.parts_of(name)[0]}" if choices.has_suffix(name) else ""
            groups.setdefault(self.repo_id + model, []).append(name)
        if len(groups) > 1 and not any(map(is_weights, groups.get(self.repo_id, ()))):
            groups.pop(self.repo_id, None)  # The small files beside GGUF models are no model.
        found = [self._download(model, self.paths_of(names), self._remark(names)) for model, names in groups.items()]
        # Copying a cache may turn its links into files, and then no blob is linked, though all are whole.
        is_copy = found and not any(path.is_symlink() for path in self.paths_of(self.files))
        unfinished = [blob for blob in self.stray_blobs if not is_copy or blob.suffix == ".incomplete"]
        if unfinished or not found:
            name = f"{self.repo_id}:{UNFINISHED}" if found else self.repo_id
            found.append(self._download(name, unfinished, UNFINISHED))
        return found

    def _remark(self, names: Collection[str]) -> str:
        if not any(map(is_weights, names)):
            return "no weights"
        parts = Counter(match.groups() for name in names if (match := _PART.fullmatch(name)))
        lacks_parts = any(count < int(total) for (_, total, _), count in parts.items())
        return "incomplete" if lacks_parts or not all(path.exists() for path in self.paths_of(names)) else ""

    def _download(self, name: str, paths: Iterable[Path], remark: str) -> Download:
        contents = {link_chain(path)[-1] for path in paths}  # Revisions share the files that did not change.
        statuses = [path.stat() for path in contents if path.is_file()]
        modified_s = max((status.st_mtime for status in statuses), default=self.folder.stat().st_mtime)
        return Download(name, sum(status.st_size for status in statuses), modified_s, remark)


def repository_folders() -> list[Path]:
    return [folder for folder in cache_folder().glob("models--*") if folder.is_dir()]


def list_downloads() -> list[Download]:
    found = [download for folder in repository_folders() for download in Repository(folder).downloads()]
    return sorted(found, key=lambda download: download.name.lower())


def is_weights(name: str) -> bool:
    return name.lower().endswith(_WEIGHT_SUFFIXES)


def files_under(folder: Path) -> list[Path]:
    """Return the files and the links to files, broken ones included."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def link_chain(path: Path) -> list[Path]:
    """Return the path, and each place that its links lead to in turn. A place has one spelling, and may be missing."""
    chain: list[Path] = []
    while (path := Path(os.path.realpath(path.parent), path.name)) not in chain:
        chain.append(path)
        if path.is_symlink():
            path = path.parent / path.readlink()
    return chain
