"""Lists and removes the models in huggingface_hub's cache, which other programs may share."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo, scan_cache_dir

from specrace.checkpoints.gguf import choices
from specrace.checkpoints.snapshot import cache_folder, did_you_mean
from specrace.errors import SpecraceError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class Download(NamedTuple):
    name: str  # This is what runs it, which for a GGUF model is REPO:FILE.
    num_bytes: int
    modified_s: float
    has_weights: bool = True


class Listing(NamedTuple):
    downloads: list[Download]  # There is one for each GGUF model, and one for the other files of each repository.
    unfinished_bytes: int  # Interrupted downloads have left this much.


def list_downloads() -> Listing:
    cache, found = _scan(), []
    for repo in _models(cache):
        files = _files(repo)
        by_model = {name: choices.parts_of(name)[0] for name in files if choices.has_suffix(name)}
        for model, names in itertools.groupby(sorted(by_model), by_model.get):
            found.append(_download(f"{repo.repo_id}:{model}", [file for name in names for file in files[name]]))
        others = [name for name in files if name not in by_model]
        has_weights = any(name.endswith(_WEIGHT_SUFFIXES) for name in others)
        if others and (has_weights or not by_model):
            entry = _download(repo.repo_id, [file for name in others for file in files[name]])
            found.append(entry._replace(has_weights=has_weights))
    return Listing(sorted(found, key=lambda each: each.name.lower()), cache.incomplete_size_on_disk if cache else 0)


def plan_removal(name: str) -> DeleteCacheStrategy:
    """Return what removing a repository, or one GGUF model of it, would delete. Nothing is deleted yet."""
    cache, (repo_id, _, choice) = _scan(), name.partition(":")
    repo = next((each for each in _models(cache) if each.repo_id == repo_id), None)
    if cache is None or repo is None:
        raise SpecraceError(f"{repo_id} is not among the downloads; see `specrace models`{did_you_mean(repo_id)}")
    files = _files(repo)
    names = set(choices.choose(repo_id, choice, list(files)) if choice else files)
    if names >= files.keys():
        # A model that was downloaded under two names has the same commits in both, so the others must be out of sight.
        only_this = replace(cache, repos=frozenset([repo]))
        return only_this.delete_revisions(*(revision.commit_hash for revision in repo.revisions))
    return cache.delete_files(*(file for each in names for file in files.get(each, ())))


def _scan() -> HFCacheInfo | None:
    return scan_cache_dir(cache_folder()) if cache_folder().is_dir() else None


def _models(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    return [repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model"]


def _files(repo: CachedRepoInfo) -> dict[str, list[CachedFileInfo]]:
    """Return the files by their name in the repository. A name has one for each revision that holds it."""
    files: dict[str, list[CachedFileInfo]] = {}
    for revision in repo.revisions:
        for file in revision.files:
            files.setdefault(file.file_path.relative_to(revision.snapshot_path).as_posix(), []).append(file)
    return files


def _download(name: str, files: list[CachedFileInfo]) -> Download:
    sizes = {file.blob_path: file.size_on_disk for file in files}  # Revisions share the files that did not change.
    return Download(name, sum(sizes.values()), max(file.blob_last_modified for file in files))
