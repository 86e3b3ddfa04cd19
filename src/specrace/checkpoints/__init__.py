"""Reads a model's files, from a folder or the hub. The settings are read at once, and the weights on demand."""

from specrace.checkpoints.checkpoint import Checkpoint, model_files
from specrace.checkpoints.layout import file_identity
from specrace.checkpoints.resolve import is_gguf, is_on_disk, tokenizer_folder, with_default_gguf
from specrace.checkpoints.tensors import StoredTensor

__all__ = [
    "Checkpoint",
    "StoredTensor",
    "file_identity",
    "is_gguf",
    "is_on_disk",
    "model_files",
    "tokenizer_folder",
    "with_default_gguf",
]
