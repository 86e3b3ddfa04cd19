"""The files behind a model's name, for callers that must notice when a model changes."""

import os
from pathlib import Path

from specrace.checkpoints.checkpoint import Checkpoint
from specrace.checkpoints.gguf.file_names import find_files, is_gguf


def model_files(name: str | os.PathLike[str]) -> list[Path]:
    """Return every file that makes up a model, in a fixed order, or raise the `SpecraceError` that loading would.

    These are the settings, the tokenizer and the weights, all parts of a split GGUF file, and an adapter with its
    base. The list is the same before and after the model is loaded, and a cached model never touches the network.

    A hub model's files lie in `snapshots/COMMIT/`. Its safetensors weights are not downloaded here, so those paths
    exist only once it has been loaded. A GGUF file is downloaded, because it holds the settings too.
    """
    return find_files(name) if is_gguf(name) else Checkpoint.open(name).files()
