"""Removes models from huggingface_hub's cache, so that a removal that is killed at any point can be run again.

All content goes before the links that name it, so whatever is left can be found by its name, and is seen to be
incomplete. Weights go before the small files, so no model ever runs without its settings.
"""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from specrace.checkpoints.downloads import (
    UNFINISHED,
    Repository,
    files_under,
    is_weights,
    link_chain,
    repository_folders,
)
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.snapshot import cache_folder, did_you_mean
from specrace.errors import SpecraceError
from specrace.utils.temporary_files import try_to_lock
from specrace.utils.user_files import json_or


class Removal(NamedTuple):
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
        shared = {link for path in paths for link in link_chain(path) if link.is_relative_to(store)}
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
        if not any(files_under(repo.folder / part) for part in ("snapshots", "blobs")) and not repo.folder.is_symlink():
            shutil.rmtree(repo.folder)
        return num_bytes

    def _paths(self, repo: Repository) -> list[Path]:
        """Return the files to remove, and the stray blobs that no running download is writing."""
        if repo.folder.is_symlink() and not self.choice:
            return []
        names = choices.parts_of(self.choice) if self.choice else list(repo.files)
        idle = [blob for blob in repo.stray_blobs if not _is_being_downloaded(repo, blob)]
        if len(idle) < len(repo.stray_blobs) and self.choice in ("", UNFINISHED):
            raise SpecraceError(f"another program is downloading {self.repo_id}; stop it, or wait for it to end")
        return [*repo.paths_of(sorted(names, key=lambda name: (not is_weights(name), name))), *idle]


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
        raise SpecraceError(f"{repo_id} is not among the downloads; see `specrace models`{did_you_mean(repo_id)}")
    if not choice:
        return Removal(repo_id, "")
    models = {choices.parts_of(file)[0] for file in repo.files if choices.has_suffix(file)}
    if choice in models:  # The listing also shows GGUF files that are no models, such as image encoders.
        return Removal(repo_id, choice)
    # A download that was killed has no name yet.
    if choice == UNFINISHED or ((repo.stray_blobs or not repo.files) and not choices.matches(choice, models)):
        return Removal(repo_id, UNFINISHED)
    all_parts = [part for model in models for part in choices.parts_of(model)]  # Some may be missing.
    return Removal(repo_id, choices.choose(repo_id, choice, all_parts)[0])


def _repository(repo_id: str) -> Repository | None:
    name = f"models--{repo_id.replace('/', '--')}"
    return next((Repository(folder) for folder in repository_folders() if folder.name == name), None)


def _deletions(repo: Repository, paths: Sequence[Path]) -> list[Path]:
    """Return the paths and all that they link to in the cache, in order, except what another file needs too."""
    own = {link_chain(path)[0] for path in paths}
    files = [path for folder in cache_folder().glob("*--*/snapshots") for path in files_under(folder)]
    blobs = [path for folder in cache_folder().glob("*--*/blobs") for path in files_under(folder)]
    own_blobs = {link_chain(blob)[0] for blob in files_under(repo.folder / "blobs")}
    others = (chain for chain in map(link_chain, files + blobs) if chain[0] not in own and chain[0] not in own_blobs)
    needed = {link for chain in others for link in chain}
    links = (link for path in paths for link in reversed(link_chain(path)))
    in_cache = (link for link in links if link in own or link in own_blobs or link.is_relative_to(_shared_store()))
    unneeded = (link for link in dict.fromkeys(in_cache) if link not in needed)
    return sorted(unneeded, key=lambda link: link in own and link.is_symlink())


def _shared_store() -> Path:
    return cache_folder().resolve() / "blobs"


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def _is_being_downloaded(repo: Repository, blob: Path) -> bool:
    """The library writes to ETAG.RANDOM.incomplete, and holds the ETAG's lock until the file has its name."""
    lock = cache_folder() / ".locks" / repo.folder.name / f"{blob.name.lstrip('.').partition('.')[0]}.lock"
    with suppress(OSError), lock.open() as file:
        return not try_to_lock(file.fileno())
    return False
