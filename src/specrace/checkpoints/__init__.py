"""Models in the Hugging Face layout, from a folder or the hub: the settings at once, the weights on demand."""

from specrace.checkpoints.checkpoint import Checkpoint
from specrace.checkpoints.tensors import StoredTensor

__all__ = ["Checkpoint", "StoredTensor"]
