"""`specrace models rm` on caches that a killed removal or download has left, in the hub library's layouts."""

import fcntl
import hashlib
import itertools
import os
import shutil

import pytest
from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from specrace.entrypoints.cli.app import run
from specrace.entrypoints.cli.commands.models import list_models, remove

PARTS = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
REPOS = {
    "a/plain": {"config.json": b"{}", "model.safetensors": b"shared weights", "sub/extra.bin": b"extra"},
    "a/twin": {"config.json": b"{}", "model.safetensors": b"shared weights"},
    "a/gguf": {PARTS[0]: b"one", PARTS[1]: b"two", "m-Q4_K_M.gguf": b"four", "m-UD-Q4_K_M.gguf": b"dynamic"},
}


class Killed(BaseException):
    pass


class Cache:
    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys

    def folder(self, repo_id):
        return self.path / f"models--{repo_id.replace('/', '--')}"

    def fill(self, layout="links"):
        shutil.rmtree(self.path, ignore_errors=True)
        for repo_id, files in REPOS.items():
            folder = self.folder(repo_id)
            for part in "blobs", "refs":
                (folder / part).mkdir(parents=True)
            (folder / "refs/main").write_text("new")
            for commit, (name, data) in itertools.product(["old", "new"], files.items()):
                self._add(folder, folder / "snapshots" / commit / name, data, layout)

    def _add(self, folder, path, data, layout):
        path.parent.mkdir(parents=True, exist_ok=True)
        if layout == "copies":
            path.write_bytes(data)
            return
        if not (blob := folder / "blobs" / hashlib.sha256(data).hexdigest()).exists():
            blob.write_bytes(data)
            if layout == "shared":
                assert publish_blob_to_shared_store(
                    blob_path=str(blob), xet_hash=blob.name, cache_dir=self.path, expected_size=len(data)
                )
        path.symlink_to(os.path.relpath(blob, path.parent))

    def contents(self):
        """What can be read at each path, except for the library's locks."""
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(self.path) for name in names]  # noqa: PTH118
        paths = [self.path / path for path in paths if not path.endswith(".lock")]
        return {path: path.read_bytes() if path.exists() else None for path in paths}

    def command(self, *args):
        return run(["models", *args]), *self._capsys.readouterr()

    def listed(self):
        """Each name with its size in bytes and its remark."""
        self._capsys.readouterr()
        list_models.callback()
        out = self._capsys.readouterr().out
        return {name: (int(size), " ".join(rest)) for name, size, _, _, *rest in map(str.split, out.splitlines()[1:])}


@pytest.fixture
def cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    cache = Cache(tmp_path / "cache", capsys)
    cache.fill()
    return cache


def is_killed(names, num_deletions, monkeypatch):
    left = itertools.count(num_deletions, -1)

    def dying(delete):
        def call(*args, **kwargs):
            if next(left) <= 0:
                raise Killed
            delete(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in "unlink", "rmdir":
            patch.setattr(os, name, dying(getattr(os, name)))
        try:
            remove.callback(names, yes=True)
        except Killed:
            return True
    return False


@pytest.mark.parametrize("layout", ["links", "shared", "copies"])
@pytest.mark.parametrize(
    ("names", "staying"),
    [
        (["a/plain"], ["a/twin", f"a/gguf:{PARTS[0]}", "a/gguf:m-Q4_K_M.gguf", "a/gguf:m-UD-Q4_K_M.gguf"]),
        (["a/gguf:Q4_K_M", "a/twin", "a/gguf:Q8_0", "a/gguf:q4_k_m"], ["a/plain", "a/gguf:m-UD-Q4_K_M.gguf"]),
    ],
)
def test_a_removal_that_is_killed_at_any_point_is_finished_by_the_same_command(
    cache, monkeypatch, layout, names, staying
):
    cache.fill(layout)
    whole = cache.listed()
    assert cache.command("rm", "--yes", *names)[0] == 0
    expected = cache.contents()
    assert cache.listed() == {name: whole[name] for name in staying}
    assert scan_cache_dir(cache.path).warnings == []
    assert not {b"one", b"two", b"four", b"extra"} <= set(expected.values())

    for num_deletions in itertools.count():
        cache.fill(layout)
        if not is_killed(names, num_deletions, monkeypatch):
            break
        listed, contents = cache.listed(), cache.contents()
        assert expected.items() <= contents.items()
        assert {name.partition(":")[0] for name in listed} == {name for name in REPOS if cache.folder(name).exists()}
        if layout != "copies":  # There, the other revision may still have the whole model.
            assert all(entry == whole.get(name) for name, entry in listed.items() if not entry[1])
        remove.callback(names, yes=True)
        assert cache.contents() == expected
    assert num_deletions > 10


def test_shared_content_goes_with_its_last_user_even_one_that_the_library_does_not_know(cache):
    cache.fill("shared")
    shutil.copytree(cache.folder("a/twin"), cache.folder("a/copy"), symlinks=True)
    assert "freed 5 bytes" in cache.command("rm", "-y", "a/plain", "a/twin")[2]
    assert cache.listed()["a/copy"] == (16, "")
    assert "freed 16 bytes" in cache.command("rm", "-y", "a/copy")[2]
    assert b"shared weights" not in cache.contents().values()


@pytest.mark.parametrize("lost", ["blobs", "snapshots", "snapshots/new", "refs"])
def test_a_repository_that_another_program_half_removed_is_listed_and_removed(cache, lost):
    shutil.rmtree(cache.folder("a/plain") / lost)
    remark = {"blobs": "incomplete", "snapshots": "unfinished"}.get(lost, "")
    assert cache.listed()["a/plain"] == (0 if lost == "blobs" else 21, remark)
    assert cache.command("rm", "-y", "a/plain")[0] == 0
    assert not cache.folder("a/plain").exists()


def test_a_model_that_lacks_a_part_is_marked_and_removed(cache):
    for path in cache.folder("a/gguf").glob(f"snapshots/*/{PARTS[0]}"):
        path.unlink()
    assert cache.listed()[f"a/gguf:{PARTS[0]}"] == (3, "incomplete")
    assert cache.command("rm", "-y", "a/gguf:Q8_0")[0] == 0
    assert not {b"one", b"two"} & set(cache.contents().values())


@pytest.mark.parametrize("name", ["a/gguf:unfinished", "a/gguf:Q6_K"])
def test_a_killed_download_is_removed_and_the_models_beside_it_stay(cache, name):
    before = cache.contents()
    (cache.folder("a/gguf") / "blobs/etag.1234.incomplete").write_bytes(bytes(50))
    assert cache.listed()["a/gguf:unfinished"] == (50, "unfinished")
    assert "Removed a/gguf:unfinished, which freed 50 bytes" in cache.command("rm", "-y", name)[2]
    assert cache.contents() == before


def test_a_running_download_loses_nothing(cache):
    partial, lock = cache.folder("a/gguf") / "blobs/etag.1234.incomplete", cache.path / ".locks/models--a--gguf"
    partial.write_bytes(bytes(50))
    lock.mkdir(parents=True)
    with (lock / "etag.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another program is downloading a/gguf" in cache.command("rm", "-y", "a/gguf")[2]
        assert cache.command("rm", "-y", "a/gguf:Q8_0")[0] == 0
    assert partial.exists() and "a/gguf:m-Q4_K_M.gguf" in cache.listed()


def test_links_that_people_have_made_cost_nobody_a_file(cache, tmp_path):
    (tmp_path / "mine.bin").write_bytes(b"mine")
    (cache.folder("a/plain") / "snapshots/new/mine.bin").symlink_to(tmp_path / "mine.bin")
    borrowed = cache.folder("a/twin") / "snapshots/new/extra.bin"
    borrowed.symlink_to((cache.folder("a/plain") / "snapshots/new/sub/extra.bin").resolve())
    cache.folder("a/alias").symlink_to(cache.folder("a/twin"))
    assert cache.command("rm", "-y", "a/alias", "a/plain")[0] == 0
    assert ((tmp_path / "mine.bin").read_bytes(), borrowed.read_bytes()) == (b"mine", b"extra")
    assert cache.listed()["a/twin"] == (21, "") and "a/alias" not in cache.listed()
