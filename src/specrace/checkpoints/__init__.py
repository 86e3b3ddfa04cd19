"""A model's files, from a folder or the hub: the settings at once, the weights on demand."""

from specrace.checkpoints.checkpoint import Checkpoint
from specrace.checkpoints.gguf.file_names import is_gguf
from specrace.checkpoints.listing import model_files
from specrace.checkpoints.tensors import StoredTensor
from specrace.checkpoints.tokenizer_files import tokenizer_folder

__all__ = ["Checkpoint", "StoredTensor", "is_gguf", "model_files", "tokenizer_folder"]
