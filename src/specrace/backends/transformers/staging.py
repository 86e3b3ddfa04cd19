"""Temporary folders that show transformers a model's files as we have read them.

Given the model's own folder, transformers would fail on a byte order mark, miss an adapter's settings, and attach the
adapter a second time if PEFT happened to be installed.
"""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specrace.checkpoints import Checkpoint, layout
from specrace.utils.temporary_files import temporary_folder


@contextmanager
def staged_model(checkpoint: Checkpoint) -> Iterator[Path]:
    """The folder holds the settings and links to the weights, so it takes no space."""
    settings = {layout.CONFIG: checkpoint.config}
    if checkpoint.generation_config:
        settings[layout.GENERATION_CONFIG] = checkpoint.generation_config
    if checkpoint.shard_map:
        settings[layout.INDEX] = {"metadata": {}, "weight_map": checkpoint.shard_map}
    with temporary_folder() as folder:
        for file, values in settings.items():
            (folder / file).write_text(json.dumps(values))
        for file in checkpoint.weight_files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(checkpoint.folder / file)
        yield folder


@contextmanager
def staged_tokenizer(source: Path) -> Iterator[Path]:
    """The folder holds copies of the text files without byte order marks, and links to all else."""
    with temporary_folder() as folder:
        for path in source.absolute().iterdir():
            if path.suffix in (".json", ".txt", ".jinja") and path.is_file():
                (folder / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                (folder / path.name).symlink_to(path)
        yield folder
