"""Looks up a hub model in huggingface_hub's cache, without the network and without changing anything.

Only the library writes to its cache; see `hub`. Its functions for reading the cache take a tenth to a quarter of a
second to import, which every start would pay. So we look at the folders ourselves. A model's folder holds:

    refs/main                 the commit that was current at the last download
    snapshots/COMMIT/FILE     the files fetched so far; a file appears only once it is whole
    trees/COMMIT.json         a listing of the commit's files, from a recent `hf download` or `hub.cache_listing`
    .no_exist/COMMIT/FILE     a mark that the commit has no such file
"""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from specrace.checkpoints import layout
from specrace.errors import SpecraceError

# Nearly every model has these. If one is neither cached nor known to be absent, the download may be partial.
USUAL_FILES = (layout.CONFIG, layout.GENERATION_CONFIG, *layout.TOKENIZER_FILES)
_NEAR = 0.8  # Two names that are this alike may be a typo of each other.


@dataclass(frozen=True)
class Snapshot:
    """One revision of a hub model. Any of its files may be missing from `folder`."""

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
        """Return every revision of which some files are here, the newest first."""
        folders = sorted(_model_folder(repo_id).glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        return [Snapshot(repo_id, folder.name) for folder in folders]

    @staticmethod
    def all_listings(repo_id: str) -> list[Collection[str]]:
        """Return the names of all files of each revision whose listing is here, the newest first."""
        paths = sorted(_model_folder(repo_id).glob("trees/*.json"), key=lambda path: -path.stat().st_mtime)
        return [Snapshot(repo_id, path.stem)._listing() for path in paths]

    @property
    def folder(self) -> Path:
        return _model_folder(self.repo_id) / "snapshots" / self.commit

    def name_of(self, path: Path) -> str:
        """Return the repository's name for a file in `folder`."""
        return path.relative_to(self.folder).as_posix()

    def is_usable(self) -> bool:
        """Return whether the config and weights are here, and no small file is known to be missing."""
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
        """Return whether the hub has nothing to add to the model."""
        return self.is_usable() and (bool(self._listing()) or self._is_settled(USUAL_FILES))

    def has_tokenizer(self) -> bool:
        """Return whether the hub has nothing to add to the tokenizer."""
        return self._is_settled(layout.small_files(self._listing()) or layout.TOKENIZER_FILES)

    def _may_have_model_weights(self, files: Collection[str]) -> bool:
        """An adapter's repository has them only if it has a config too, but some have a config alone."""
        if layout.WEIGHTS in files or layout.INDEX in files:
            return True
        return layout.CONFIG in files and not self._listing() and not self._is_settled([layout.WEIGHTS])

    def _is_settled(self, files: Collection[str]) -> bool:
        """Return whether each file is either cached or marked as absent."""
        marks = _model_folder(self.repo_id) / ".no_exist" / self.commit
        return all((self.folder / file).is_file() or (marks / file).exists() for file in files)

    def _listing(self) -> Collection[str]:
        try:
            files = layout.read_json_object(_model_folder(self.repo_id) / "trees" / f"{self.commit}.json").get("files")
        except SpecraceError:
            return ()
        return files if isinstance(files, dict) else ()


def cache_folder() -> Path:
    from huggingface_hub import constants  # Unlike the rest of the library, this is quick to import.

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def did_you_mean(repo_id: str) -> str:
    """Return the end of a message that suggests the cached model with the nearest name, or an empty string."""
    cached = [folder.name.removeprefix("models--").replace("--", "/") for folder in cache_folder().glob("models--*")]
    typed = repo_id.lower()

    def likeness(name: str) -> float:
        spelling = name.lower() if "/" in typed else name.lower().rpartition("/")[2]
        ratio = difflib.SequenceMatcher(None, typed, spelling).ratio()
        return max(ratio, _NEAR) if len(typed) > 3 and typed.rpartition("/")[2] in spelling else ratio

    nearest = max(sorted(name for name in cached if Snapshot.all_fetched(name)), key=likeness, default=repo_id)
    return f". Did you mean {nearest}?" if nearest != repo_id and likeness(nearest) >= _NEAR else ""


def _model_folder(repo_id: str) -> Path:
    return cache_folder() / f"models--{repo_id.replace('/', '--')}"
