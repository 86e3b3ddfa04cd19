"""Hashes that outputs store or depend on. Changing one takes a new version of the output's format."""

import hashlib
import json
from pathlib import Path

_MODEL_FILES = ("config.json", "generation_config.json", "tokenizer*.json", "*.jinja", "*.safetensors", "*.gguf")
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


def digest(value: object) -> str:
    """Of JSON data. The order of keys counts, since in a schema it decides the order of the reply."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def row_seed(job_seed: int, row_id: int | str) -> int:
    """It has 53 bits, because many readers of JSON hold every number as a double."""
    return int(digest([job_seed, str(row_id)]), 16) >> 11


def sampled_digest(name: str) -> str | None:
    """Of samples of a file or a model's folder, or None if the name is neither, as with a hub id.

    The first outputs have only this to tell models apart by. Later ones also have `fingerprints`.
    """
    path = Path(name).expanduser()
    try:
        files = [path] if path.is_file() else sorted(file for pattern in _MODEL_FILES for file in path.glob(pattern))
        return digest([_sampled(file) for file in files]) if files else None
    except OSError:  # loading it will say what is wrong
        return None


def _sampled(file: Path) -> tuple[int, str]:
    size, hashed = file.stat().st_size, hashlib.sha256()
    with file.open("rb") as stream:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
            stream.seek(offset)
            hashed.update(stream.read(_SAMPLE_BYTES))
    return size, hashed.hexdigest()
