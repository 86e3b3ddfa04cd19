"""The files that make up a model, and the folder that holds them.

Only settings, the tokenizer, safetensors weights and a LoRA adapter count. Whatever else a model ships with (code,
pickles, second copies of the weights in other formats) is never fetched or opened.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from specrace.errors import SpecraceError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
USUAL_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)  # Nearly every model has these.
SMALL_FILES = (
    *USUAL_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
    ADAPTER_CONFIG,
)
GGUF_MAGIC = b"GGUF"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Folder:
    """A folder on disk. `name` is the path or hub id that led to it, and `files` are relative to its `path`."""

    name: str
    path: Path
    files: Collection[str]

    @classmethod
    def listed(cls, name: str, path: Path) -> Self:
        """Publishers often give each split GGUF model a folder, so those files are looked for one level down too."""
        paths = [*path.iterdir(), *(file for file in path.glob("*/*") if has_gguf_suffix(file.name))]
        return cls(name, path.absolute(), {file.relative_to(path).as_posix() for file in paths})

    @property
    def has_model_weights(self) -> bool:
        return WEIGHTS in self.files or INDEX in self.files

    @property
    def has_adapter(self) -> bool:
        return any(file in self.files for file in ADAPTER_FILES)

    def settings(self, file: str) -> dict[str, Any]:
        """Return the file's JSON object, which is empty if there is no such file."""
        return read_json_object(self.path / file) if file in self.files else {}

    def shard_map(self) -> dict[str, str]:
        """Return the shard that holds each tensor, or nothing if the model is not sharded.

        A single file wins over an index, as in transformers, because merging shards often leaves a stale index behind.
        """
        if WEIGHTS in self.files or INDEX not in self.files:
            return {}
        path, shard_map = self.path / INDEX, self.settings(INDEX).get("weight_map")
        if not isinstance(shard_map, dict) or not shard_map:
            raise SpecraceError(f"{path} has no weight_map from tensors to files; repair it or download it again")
        for shard in shard_map.values():
            if not _is_shard_name(shard):
                raise SpecraceError(
                    f"{path} names {shard!r}, which is not a .safetensors file inside the model's folder; "
                    "repair the index or use another copy of the model"
                )
        return shard_map

    def shards(self) -> list[str]:
        return sorted(set(self.shard_map().values()))

    def absent(self, files: Iterable[str]) -> list[str]:
        """Return those of `files` that are not on disk. Unlike `Path.is_file`, the test used here never raises."""
        return [file for file in files if not os.path.isfile(self.path / file)]  # noqa: PTH113

    def on_hub(self, files: Iterable[str]) -> list[str]:
        """Return those of `files` that have yet to be downloaded, which only a `hub.Snapshot` can have."""
        return []

    def download(self, files: Iterable[str]) -> None:
        """Fetch those of `files` that are still on the hub."""

    def size(self, file: str) -> int:
        return (self.path / file).stat().st_size

    def read(self, file: str, start: int, stop: int) -> bytes:
        with (self.path / file).open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)


def expanded(name: str) -> Path:
    """Expand a leading ~. An unknown user gives a path that does not exist, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def small_files(files: Collection[str]) -> list[str]:
    """Return those of `files` that describe the model, as opposed to holding its weights."""
    return [file for file in files if file in SMALL_FILES or file.startswith("additional_chat_templates/")]


def has_safetensors(files: Collection[str]) -> bool:
    return any(file == INDEX or file.endswith(".safetensors") for file in files)


def has_gguf_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")


def file_identity(paths: Iterable[Path]) -> str:
    """Return a hash that changes whenever one of the files appears, moves or is written to. No file is read.

    A program can set back a file's time of modification, but not its time of status change.
    """
    versions = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions.add((str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(json.dumps(sorted(versions)).encode()).hexdigest()[:32]


def sampled_hash(file: Path) -> tuple[int, str]:
    """Return a file's size, and a hash of about 1 MB from all over it. Batch outputs store this, so it must stay."""
    size, hashed = file.stat().st_size, hashlib.sha256()
    with file.open("rb") as stream:
        for offset in range(0, size, max(4096, size // 256)):
            stream.seek(offset)
            hashed.update(stream.read(4096))
    return size, hashed.hexdigest()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        with reporting_unreadable(path):
            value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SpecraceError(f"{path} is not valid JSON ({error}); repair it or download it again") from None
    if not isinstance(value, dict):
        raise SpecraceError(f"{path} is not a JSON object; repair it or download it again")
    return value


def no_weights(name: str) -> SpecraceError:
    return SpecraceError(f"{name} has neither {WEIGHTS} nor {INDEX}; give a model with weights under those names")


@contextmanager
def reporting_unreadable(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reword the system's errors. One that names no file of its own is taken to be about `path`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot read {error.filename or path} ({error.strerror or error})"
        raise SpecraceError(f"{cause}; check the path and its permissions") from None


def _is_shard_name(shard: object) -> bool:
    """Only the name counts, and no link is followed, since the hub's cache links every file to a blob elsewhere."""
    if not isinstance(shard, str) or not shard.isprintable():
        return False
    path = PurePosixPath(shard)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
