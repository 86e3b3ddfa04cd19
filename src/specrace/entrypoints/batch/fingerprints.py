"""The hashes that an output stores or depends on. Changing one takes a new version of the output's format.

Fingerprints of the files behind a job's options let a resumed job tell that a model has changed. A name says too
little: a folder may be overwritten by further training, a hub id may get a new revision, and a folder that has moved is
still the same model. So a fingerprint covers every byte of the files, and none of their names.
"""

import functools
import hashlib
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from specrace.checkpoints import file_identity, is_on_disk, model_files, tokenizer_folder
from specrace.checkpoints.layout import ADAPTER_WEIGHTS, sampled_hash
from specrace.errors import SpecraceError
from specrace.speculation.drafters.corpus import list_files, read_blocks
from specrace.speculation.drafters.registry import Corpus, Keyword, Pretrained, parse_draft
from specrace.speculation.heads.loading import open_head
from specrace.utils.user_code import UserCode

_TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "chat_template*", "additional_chat_templates/*")
_VOCABULARY_FILES = ("vocab*", "merges.txt", "*.model")  # The tokenizer of a folder without tokenizer.json.
_BLOCK_BYTES = 1 << 20
_MODEL_FILES = ("config.json", "generation_config.json", "tokenizer*.json", "*.jinja", "*.safetensors", "*.gguf")


def digest(value: object) -> str:
    """Hash JSON data. The order of keys counts, since in a schema it decides the order of the reply."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def fingerprints(options: Mapping[str, Any], loaded_draft: str | None = None) -> dict[str, str]:
    """Return a fingerprint for each of the engine's options that names files which are on this machine.

    `loaded_draft` is the name of the drafter that the engine uses, once there is an engine.
    """
    found = {}
    for option, name in options.items():
        # After an error, the files are still on the hub, or loading will say what is wrong with them.
        with suppress(SpecraceError, OSError):
            match part := _parsed(option, name):
                case Corpus(path):
                    found[option] = _corpus_digest(path)
                case Keyword.AUTO if loaded_draft is not None:
                    found[option] = _checksums_digest(_files_of(option, _parsed(option, loaded_draft)))
                case _ if files := _files_of(option, part):
                    found[option] = _checksums_digest(files)
    return found


def has_adapter(option: str, name: str | None) -> bool:
    """Return whether the option names a model that has a LoRA adapter. Ask only once the model has been loaded."""
    files = _files_of(option, _parsed(option, name)) if option in ("model", "draft") else []
    return any(file.name == ADAPTER_WEIGHTS for file in files)


def _parsed(option: str, name: str | None) -> object:
    """Return the one thing that an option names, which is a string if it is a model or a file."""
    if option != "draft":
        return UserCode.parse(name) if option in ("rule", "tree") else name
    part, *others = parse_draft(name)
    return None if others else part.model if isinstance(part, Pretrained) else part


def _corpus_digest(path: str) -> str:
    """Only the text counts, in the order of the files, so binary and ignored files may change."""
    checksums = []
    for file in list_files(path):
        with suppress(OSError):  # The corpus goes without such a file.
            checksums.append([zlib.crc32(block) for block in read_blocks(file)])
    return digest(list(filter(None, checksums)))


def _files_of(option: str, name: Any) -> list[Path]:
    if isinstance(name, UserCode):
        return [Path(name.file)]
    if isinstance(name, Keyword) or not isinstance(name, str):
        return []
    if option == "acceptance":
        return [Path(name)]
    # Listing the files of a model that is not on disk would download it, which a finished job must not do.
    if option not in ("model", "draft", "tokenizer") or not is_on_disk(name):
        return []
    if option == "tokenizer":
        return _tokenizer_files(tokenizer_folder(name), _TOKENIZER_FILES)
    if option == "draft" and (head := open_head(name)):
        return head.checkpoint.files()
    files = model_files(name)
    folders = {file.parent for file in files if file.name.endswith("config.json")}
    return files + [file for folder in folders for file in _tokenizer_files(folder, ())]


def _tokenizer_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the files that match, and the vocabulary files if the folder has no tokenizer.json."""
    patterns += () if (folder / "tokenizer.json").exists() else _VOCABULARY_FILES
    return list({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def _checksums_digest(files: list[Path]) -> str:
    return digest(sorted((file.stat().st_size, _crc(file, file_identity([file]))) for file in files))


@functools.cache
def _crc(file: Path, identity: str) -> int:
    """A job asks before loading and after it, and reads a file again only if its `identity` has changed.

    A CRC is enough to notice a change that nobody is hiding, and it is over twice as fast as SHA-256.
    """
    crc = 0
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def sampled_digest(name: str) -> str | None:
    """Hash samples of a file or of a model's folder. Return None if the name is neither, as with a hub id.

    Outputs of version 0.1.0 have only this to tell models apart by. Later ones also have `fingerprints`.
    """
    path = Path(name).expanduser()
    try:
        files = [path] if path.is_file() else sorted(file for pattern in _MODEL_FILES for file in path.glob(pattern))
        return digest([sampled_hash(file) for file in files]) if files else None
    except OSError:  # Loading it will say what is wrong.
        return None
