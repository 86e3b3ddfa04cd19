"""One revision of a hub model in huggingface_hub's cache, inspected without the network.

The library's download code takes a quarter of a second to import, and can't always tell whether a snapshot is whole.
So we read the cache ourselves. A model's folder there holds:

    refs/main                 the commit that was current at the last download
    snapshots/COMMIT/FILE     the files fetched so far; a file appears only once it is whole
    trees/COMMIT.json         every file of the commit, if it was fetched by a recent `hf download`
    .no_exist/COMMIT/FILE     a mark that the commit has no such file
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from specrace.checkpoints import layout
from specrace.errors import SpecraceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file

# Nearly every model has these, so an unexplained gap among them means a partial download.
_USUAL_FILES = (layout.CONFIG, layout.GENERATION_CONFIG, *layout.TOKENIZER_FILES)


@dataclass(frozen=True)
class Snapshot:
    repo_id: str
    commit: str

    @staticmethod
    def last_fetched(repo_id: str) -> "Snapshot | None":
        try:
            return Snapshot(repo_id, (_model_folder(repo_id) / "refs" / "main").read_text().strip())
        except (OSError, ValueError):
            return None

    @staticmethod
    def all_fetched(repo_id: str) -> list["Snapshot"]:
        """Every revision of which some files are here, the newest first."""
        folders = sorted(_model_folder(repo_id).glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        return [Snapshot(repo_id, folder.name) for folder in folders]

    @property
    def folder(self) -> Path:
        return _model_folder(self.repo_id) / "snapshots" / self.commit

    def is_usable(self) -> bool:
        """Whether the config and weights are here, and no small file is known to be missing."""
        try:
            on_disk = layout.list_folder(self.folder)
            files = {*on_disk, *self._listing()}
            needed = layout.small_files(files)
            if has_adapter := any(file in files for file in layout.ADAPTER_FILES):
                needed += [layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS]
            if not has_adapter or self._may_have_model_weights(files):
                needed += [layout.CONFIG, *layout.weight_files(layout.read_shard_map(self.folder, on_disk))]
            return all((self.folder / file).is_file() for file in needed)
        except (OSError, SpecraceError):
            return False

    def is_complete(self) -> bool:
        """Whether the hub has nothing to add."""
        if not self.is_usable():
            return False
        return bool(self._listing()) or self._knows_of(_USUAL_FILES)

    def has_tokenizer(self) -> bool:
        """Whether the hub has nothing to add to the tokenizer."""
        return self._knows_of(layout.small_files(self._listing()) or layout.TOKENIZER_FILES)

    def record(self, files: Collection[str]) -> None:
        """Make this the revision that later runs open. The library does so only for downloads by branch name."""
        for file in (*_USUAL_FILES, layout.WEIGHTS):
            if file not in files:
                _write_atomically(self._absence_mark(file), "")
        _write_atomically(_model_folder(self.repo_id) / "refs" / "main", self.commit)

    def _may_have_model_weights(self, files: Collection[str]) -> bool:
        """An adapter's repository has them only if it has a config too, but some have a config alone."""
        if layout.WEIGHTS in files or layout.INDEX in files:
            return True
        return layout.CONFIG in files and not self._listing() and not self._absence_mark(layout.WEIGHTS).exists()

    def _knows_of(self, files: Collection[str]) -> bool:
        return all((self.folder / file).is_file() or self._absence_mark(file).exists() for file in files)

    def _listing(self) -> Collection[str]:
        try:
            files = layout.read_json_object(_model_folder(self.repo_id) / "trees" / f"{self.commit}.json").get("files")
        except SpecraceError:
            return ()
        return files if isinstance(files, dict) else ()

    def _absence_mark(self, file: str) -> Path:
        return _model_folder(self.repo_id) / ".no_exist" / self.commit / file


def cache_folder() -> Path:
    from huggingface_hub import constants  # light, unlike the rest of the library

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def _model_folder(repo_id: str) -> Path:
    return cache_folder() / f"models--{repo_id.replace('/', '--')}"


def _write_atomically(path: Path, text: str) -> None:
    # Another process may be opening the same model.
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(path.parent)
    os.close(replace_file(path, [text.encode()]))
