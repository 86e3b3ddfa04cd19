"""huggingface_hub's cache, which other programs may share: what it holds of a model, its listing, and removal.

Only the library adds to the cache; see hub.py. We read its folders ourselves, because the library's readers take up to
a quarter of a second to import, which every start would pay. A repository's folder holds:

    refs/main                the commit that was current at the last download
    snapshots/COMMIT/FILE    a link to blobs/ETAG, which may link on to content that repositories share
    trees/COMMIT.json        a listing of the commit's files
    .no_exist/COMMIT/FILE    a mark that the commit has no such file

Nor can the library list or remove models for us. `scan_cache_dir` leaves out a repository with a broken link, which is
what a killed removal leaves, and `delete_revisions` may delete content that another model still links to.
"""

import difflib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from specrace.checkpoints import layout
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.other_apps import app_models, find_app_model
from specrace.errors import SpecraceError
from specrace.utils.temporary_files import try_to_lock
from specrace.utils.user_files import json_or

UNFINISHED = "unfinished"  # REPO:unfinished names the blobs that belong to no file.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_PART = re.compile(r"(.+)-\d+-of-(\d+)(\.\w+)")
_NEAR = 0.8  # Two names that are this alike may be a typo of each other.


def cache_folder() -> Path:
    from huggingface_hub import constants  # Unlike the rest of the library, this is quick to import.

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def assets_folder(kind: str, version: str) -> Path:
    """Make and return one of our folders in the cache of assets. A file in its place raises ValueError."""
    from huggingface_hub import cached_assets_path, constants

    return cached_assets_path("specrace", kind, version, assets_dir=constants.HF_ASSETS_CACHE)


def cached_repo_ids() -> list[str]:
    return list(map(_repo_id, _repository_folders()))


def snapshot_path(repo_id: str, commit: str) -> Path:
    return _folder_of(repo_id) / "snapshots" / commit


class CachedRevision(layout.Folder):
    """One revision of a hub model, whose `files` are those that have been downloaded."""

    @classmethod
    def main(cls, repo_id: str) -> "CachedRevision | None":
        with suppress(OSError, ValueError):
            return cls._of(repo_id, (_folder_of(repo_id) / "refs" / "main").read_text().strip())
        return None

    @classmethod
    def all(cls, repo_id: str) -> list["CachedRevision"]:
        """Return every revision of which some files or the listing are here, the newest first."""
        paths = [*_folder_of(repo_id).glob("snapshots/*"), *_folder_of(repo_id).glob("trees/*.json")]
        commits = dict.fromkeys(path.stem for path in sorted(paths, key=os.path.getmtime, reverse=True))
        return [cls._of(repo_id, commit) for commit in commits]

    @classmethod
    def _of(cls, repo_id: str, commit: str) -> "CachedRevision":
        path = snapshot_path(repo_id, commit)
        return cls(repo_id, path, {file.relative_to(path).as_posix() for file in _files_under(path)})

    @functools.cached_property
    def listing(self) -> Collection[str]:
        """The names of all the revision's files on the hub, or none if they were never stored."""
        with suppress(SpecraceError):
            files = layout.read_json_object(_folder_of(self.name) / "trees" / f"{self.path.name}.json").get("files")
            return files if isinstance(files, dict) else ()
        return ()

    def noted_default(self) -> str | None:
        with suppress(OSError, ValueError):
            return name if (name := _default_note(self).read_text()) in self.listing else None
        return None

    def holds_any(self, files: Collection[str]) -> bool:
        return len(self.absent(files)) < len(files)

    def may_have(self, file: str) -> bool:
        """Return whether the revision has this file, or only the hub could say that it has not."""
        mark = _folder_of(self.name) / ".no_exist" / self.path.name / file
        return file in self.files or (file in self.listing if self.listing else not mark.exists())


def note_default(revision: layout.Folder, file: str) -> None:
    """Remember which GGUF file a revision's bare name stands for, so that later runs need no header from the hub."""
    with suppress(OSError):
        (note := _default_note(revision)).parent.mkdir(parents=True, exist_ok=True)
        note.write_text(file)


def _default_note(revision: layout.Folder) -> Path:
    from huggingface_hub import constants

    folder = Path(constants.HF_ASSETS_CACHE).expanduser() / "specrace" / "defaults"
    return folder / f"{_folder_of(revision.name).name}--{revision.path.name}"


def did_you_mean(repo_id: str) -> str:
    """Return the end of a message that suggests the downloaded model with the nearest name, or an empty string."""
    cached = {_repo_id(path.parents[1]) for path in cache_folder().glob("models--*/snapshots/*")}
    cached |= {model.name for model in app_models()}
    typed = repo_id.lower()

    def likeness(name: str) -> float:
        spelling = name.lower() if "/" in typed else name.lower().rpartition("/")[2]
        ratio = difflib.SequenceMatcher(None, typed, spelling).ratio()
        return max(ratio, _NEAR) if len(typed) > 3 and typed.rpartition("/")[2] in spelling else ratio

    nearest = max(sorted(cached), key=likeness, default=repo_id)
    return f". Did you mean {nearest}?" if nearest != repo_id and likeness(nearest) >= _NEAR else ""


class Download(NamedTuple):
    name: str  # The name runs the model and removes it. For a GGUF model it is REPO:FILE.
    num_bytes: int
    modified_s: float
    remark: str  # The remark says why the model cannot run, and is otherwise empty.


class _Repository:
    """What a model's folder in the cache holds, in whatever state it was left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.repo_id = _repo_id(folder)
        self.files: dict[str, list[Path]] = {}  # A file's name has a path in each revision that holds it.
        for snapshot in folder.glob("snapshots/*"):
            for path in _files_under(snapshot):
                self.files.setdefault(path.relative_to(snapshot).as_posix(), []).append(path)
        linked = {link for path in self.paths_of(self.files) for link in _link_chain(path)}
        self.stray_blobs = [blob for blob in _files_under(folder / "blobs") if _link_chain(blob)[0] not in linked]

    def paths_of(self, names: Iterable[str]) -> list[Path]:
        return [path for name in names for path in self.files.get(name, ())]

    def downloads(self) -> list[Download]:
        """Return an entry for each GGUF model, one for the other files, and one for the stray blobs."""
        groups: dict[str, list[str]] = {}
        for name in self.files:
            model = f":{choices.parts_of(name)[0]}" if layout.has_gguf_suffix(name) else ""
            groups.setdefault(self.repo_id + model, []).append(name)
        if len(groups) > 1 and not any(map(_is_weights, groups.get(self.repo_id, ()))):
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
        if not any(map(_is_weights, names)):
            return "no weights"
        parts = Counter(match.groups() for name in names if (match := _PART.fullmatch(name)))
        lacks_parts = any(count < int(total) for (_, total, _), count in parts.items())
        return "incomplete" if lacks_parts or not all(path.exists() for path in self.paths_of(names)) else ""

    def _download(self, name: str, paths: Iterable[Path], remark: str) -> Download:
        contents = {_link_chain(path)[-1] for path in paths}  # Revisions share the files that did not change.
        statuses = [path.stat() for path in contents if path.is_file()]
        modified_s = max((status.st_mtime for status in statuses), default=self.folder.stat().st_mtime)
        return Download(name, sum(status.st_size for status in statuses), modified_s, remark)


def list_downloads() -> list[Download]:
    found = [download for folder in _repository_folders() for download in _Repository(folder).downloads()]
    return sorted(found, key=lambda download: download.name.lower())


def list_other_downloads() -> list[Download]:
    """Return Ollama's and LM Studio's. Each remark names the program, and then any reason why the model cannot run."""
    found = []
    for model in app_models():
        num_bytes, modified_s, remark = 0, 0.0, f"in {model.app}"
        try:
            with layout.reporting_unreadable(model.name):
                modified_s = model.path.lstat().st_mtime
                folder, parts = model.files()
                num_bytes = sum(map(folder.size, parts))
        except SpecraceError as error:
            remark += f": {str(error).partition(';')[0].removeprefix(f'{model.name} ')}"
        found.append(Download(model.name, num_bytes, modified_s, remark))
    return found


class Removal(NamedTuple):
    """The removal of one model, which can be run again if it is killed at any point.

    All content goes before the links that name it, so whatever is left can be found by its name, and is seen to be
    incomplete. Weights go before the small files, so no model ever runs without its settings.
    """

    repo_id: str
    choice: str  # The choice is a GGUF model's first part, or UNFINISHED, or empty for the whole repository.

    @property
    def name(self) -> str:
        return f"{self.repo_id}:{self.choice}" if self.choice else self.repo_id

    def size(self) -> int:
        """Return how many bytes the removal would free."""
        repo = _repository(self.repo_id)
        return 0 if repo is None else _size_of(_deletions(repo, self._paths(repo)))

    def execute(self) -> int:
        """Delete whatever is still there, and return how many bytes that freed."""
        if (repo := _repository(self.repo_id)) is None:
            return 0
        if repo.folder.is_symlink() and not self.choice:  # The folder is only a second name for another one.
            repo.folder.unlink()
            return 0
        paths, store = self._paths(repo), _shared_store()
        shared = {link for path in paths for link in _link_chain(path) if link.is_relative_to(store)}
        with ExitStack() as locks:
            for content in sorted(shared):  # A download holds this lock while it links another model to the content.
                with suppress(FileNotFoundError):
                    fcntl.flock(locks.enter_context(Path(f"{content}.lock").open("a")), fcntl.LOCK_EX)
            deletions = _deletions(repo, paths)
            num_bytes = _size_of(deletions)
            for path in deletions:
                if path in shared:
                    Path(f"{path}.refs").unlink(missing_ok=True)  # The library lists the content's users there.
                path.unlink(missing_ok=True)
        is_empty = not any(_files_under(repo.folder / part) for part in ("snapshots", "blobs"))
        if is_empty and not repo.folder.is_symlink():
            shutil.rmtree(repo.folder)
        return num_bytes

    def _paths(self, repo: _Repository) -> list[Path]:
        """Return the files to remove, and the stray blobs that no running download is writing."""
        if repo.folder.is_symlink() and not self.choice:
            return []
        names = choices.parts_of(self.choice) if self.choice else list(repo.files)
        idle = [blob for blob in repo.stray_blobs if not _is_being_downloaded(repo, blob)]
        if len(idle) < len(repo.stray_blobs) and self.choice in ("", UNFINISHED):
            raise SpecraceError(f"another program is downloading {self.repo_id}; stop it, or wait for it to end")
        return [*repo.paths_of(sorted(names, key=lambda name: (not _is_weights(name), name))), *idle]


class RemovalJob:
    """The removals of one command, which are noted in the cache until the last is done.

    Without the note, a second run would refuse a name that the first has removed, or take it for a similar model.
    """

    def __init__(self, names: Sequence[str]) -> None:
        """Refuse a wrong name before anything is removed."""
        key = hashlib.sha256(json.dumps(sorted(names)).encode()).hexdigest()[:16]
        self._note = cache_folder() / ".locks" / f"specrace-rm-{key}.json"
        noted = json_or(self._note.read_bytes(), None) if self._note.is_file() else None
        self.removals = list(dict.fromkeys(map(Removal._make, noted) if noted else map(_removal_for, names)))

    def start(self) -> None:
        with suppress(OSError):  # A full disk is a good reason to remove a model.
            self._note.parent.mkdir(exist_ok=True)
            if not self._note.is_file() or json_or(self._note.read_bytes(), None) is None:
                self._note.write_text(json.dumps(self.removals))

    def finish(self) -> None:
        self._note.unlink(missing_ok=True)


def _removal_for(name: str) -> Removal:
    repo_id, _, choice = name.partition(":")
    if (repo := _repository(repo_id)) is None:
        if model := find_app_model(name):
            raise SpecraceError(f"specrace does not remove {model.name}; {model.how_to('remove', 'rm')}")
        raise SpecraceError(f"{repo_id} is not among the downloads; see `specrace models`{did_you_mean(repo_id)}")
    if not choice:
        return Removal(repo_id, "")
    models = {choices.parts_of(file)[0] for file in repo.files if layout.has_gguf_suffix(file)}
    if choice in models:  # The listing also shows GGUF files that are no models, such as image encoders.
        return Removal(repo_id, choice)
    models = models - choices.draft_heads(models) or models  # Beside a model, a head goes only by its whole name.
    # A download that was killed has no name yet.
    if choice == UNFINISHED or ((repo.stray_blobs or not repo.files) and not choices.matches(choice, models)):
        return Removal(repo_id, UNFINISHED)
    all_parts = [part for model in models for part in choices.parts_of(model)]  # Some may be missing.
    return Removal(repo_id, choices.choose(repo_id, choice, all_parts)[0])


def _repository(repo_id: str) -> _Repository | None:
    return _Repository(folder) if (folder := _folder_of(repo_id)) in _repository_folders() else None


def _deletions(repo: _Repository, paths: Sequence[Path]) -> list[Path]:
    """Return the paths and all that they link to in the cache, in order, except what another file needs too."""
    own = {_link_chain(path)[0] for path in paths}
    files = [path for folder in cache_folder().glob("*--*/snapshots") for path in _files_under(folder)]
    blobs = [path for folder in cache_folder().glob("*--*/blobs") for path in _files_under(folder)]
    own_blobs = {_link_chain(blob)[0] for blob in _files_under(repo.folder / "blobs")}
    others = (chain for chain in map(_link_chain, files + blobs) if chain[0] not in own and chain[0] not in own_blobs)
    needed = {link for chain in others for link in chain}
    links = (link for path in paths for link in reversed(_link_chain(path)))
    in_cache = (link for link in links if link in own or link in own_blobs or link.is_relative_to(_shared_store()))
    unneeded = (link for link in dict.fromkeys(in_cache) if link not in needed)
    return sorted(unneeded, key=lambda link: link in own and link.is_symlink())


def _shared_store() -> Path:
    return cache_folder().resolve() / "blobs"


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def _is_being_downloaded(repo: _Repository, blob: Path) -> bool:
    """The library writes to ETAG.RANDOM.incomplete, and holds the ETAG's lock until the file has its name."""
    lock = cache_folder() / ".locks" / repo.folder.name / f"{blob.name.lstrip('.').partition('.')[0]}.lock"
    with suppress(OSError), lock.open() as file:
        return not try_to_lock(file.fileno())
    return False


def _repository_folders() -> list[Path]:
    return [folder for folder in cache_folder().glob("models--*") if folder.is_dir()]


def _folder_of(repo_id: str) -> Path:
    return cache_folder() / f"models--{repo_id.replace('/', '--')}"


def _repo_id(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def _is_weights(name: str) -> bool:
    return name.lower().endswith(_WEIGHT_SUFFIXES)


def _files_under(folder: Path) -> list[Path]:
    """Return the files and the links to files, broken ones included."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _link_chain(path: Path) -> list[Path]:
    """Return the path, and each place that its links lead to in turn. A place has one spelling, and may be missing."""
    chain: list[Path] = []
    while (path := Path(os.path.realpath(path.parent), path.name)) not in chain:
        chain.append(path)
        if path.is_symlink():
            path = path.parent / path.readlink()
    return chain
