"""A transformers model, with what its config and signature say about how it can be called."""

import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from specrace.backends.transformers.cudnn import without_cudnn_attention
from specrace.backends.transformers.linear import FastLinears
from specrace.utils.machine import usable_memory_bytes

_NO_LIMIT = 2**24 - 1  # for models without positions of their own, such as those with ALiBi
# A call changes some of the model's settings for its length, so engines that share a model take turns.
_turns: "weakref.WeakKeyDictionary[PreTrainedModel, threading.RLock]" = weakref.WeakKeyDictionary()


class WrappedModel:
    def __init__(self, model: PreTrainedModel) -> None:
        self.module: Any = model
        self.config: Any = model.config.get_text_config(decoder=True)
        self.vocab_size: int = self.config.vocab_size
        limit = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        self.max_positions: int = limit if limit is not None and limit > 0 else _NO_LIMIT
        self._turn = _turns.setdefault(model, threading.RLock())
        self._linears = FastLinears(model)
        self._arguments = set(inspect.signature(model.forward).parameters)

    @property
    def device(self) -> torch.device:
        """Where the inputs go. The weights that accelerate keeps off the devices lie on "meta"."""
        device: torch.device = self.module.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.dtype
        return dtype

    @property
    def cache_bytes_per_token(self) -> int:
        """An estimate, which takes every layer to be like the usual one."""
        config = self.config.per_layer_config[0]
        num_heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        width = (getattr(config, "num_key_value_heads", None) or num_heads) * head_dim
        return int(2 * self.config.num_hidden_layers * width * self.dtype.itemsize)

    @property
    def rounding(self) -> float:
        """How far two logits may move against each other between calls of different shapes, over the largest's size."""
        if self.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest":
            return 1e-4
        return 4 * torch.finfo(torch.float16 if self.dtype == torch.float32 else self.dtype).eps

    @property
    def long_rope_start(self) -> int | None:
        """The first position that makes LongRoPE use other frequencies, for the whole text."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for settings in (rope, *rope.values()):  # they may be given per type of layer
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                return int(settings["original_max_position_embeddings"])
        return None

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else usable_memory_bytes()

    def takes(self, argument: str) -> bool:
        return argument in self._arguments

    def no_rows(self) -> torch.Tensor:
        return torch.empty((0, self.vocab_size), dtype=self.dtype, device=self.device)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Caches outlive a call, so every call runs in the same modes, whatever the caller's are."""
        with self._turn, torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            training = [each for each in self.module.modules() if each.training] if self.module.training else []
            for each in training:
                each.training = False
            try:
                with self._linears.in_use(), without_cudnn_attention:
                    yield
            finally:
                for each in training:
                    each.training = True
