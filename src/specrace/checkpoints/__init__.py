"""Reads a model's files, from a folder or the hub. The settings are read at once, and the weights on demand."""

from specrace.checkpoints.checkpoint import Checkpoint, model_files
from specrace.checkpoints.folder import tokenizer_folder
from specrace.checkpoints.gguf.file_names import is_gguf, with_default_gguf
from specrace.checkpoints.layout import file_identity
from specrace.checkpoints.tensors import StoredTensor

__all__ = [
    "Checkpoint",
    "StoredTensor",
    "file_identity",
    "is_gguf",
    "model_files",
    "tokenizer_folder",
    "with_default_gguf",
]
