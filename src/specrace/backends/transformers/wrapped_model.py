"""A transformers model, with what its config and signature say about calling it."""

import inspect
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from specrace.backends.transformers.internals import using_attention
from specrace.backends.transformers.kernels import TREE_ATTENTION, FastLinears, without_cudnn_attention
from specrace.errors import SpecraceError
from specrace.models.rope import yarn_context_length
from specrace.models.spec import MAX_SIZE

_NO_LIMIT = MAX_SIZE  # A model without position embeddings, such as one with ALiBi, gets this context length.
# A call changes some of the model's settings while it runs, so engines that share a model take turns.
_locks: "weakref.WeakKeyDictionary[PreTrainedModel, threading.RLock]" = weakref.WeakKeyDictionary()


def input_device(model: PreTrainedModel) -> torch.device:
    """Return the device for a model's inputs. The weights that accelerate keeps off the devices lie on "meta"."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


@contextmanager
def fixed_modes(device: torch.device) -> Iterator[None]:
    """Caches outlive a call, so every call needs the same modes, whichever its caller has set."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class WrappedModel:
    """`config` is that of the text model, if `module` is multimodal.

    `windows` maps each layer type to its attention window, or to None. It leaves out the "dummy" layers, which have no
    keys and values of their own.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.module: Any = model
        self.config: Any = model.config.get_text_config(decoder=True)
        self.vocab_size: int = self.config.vocab_size
        self.layer_types, settings = get_layer_types_and_kwargs(self.config)
        windows = zip(self.layer_types, (layer.get("sliding_window") for layer in settings), strict=False)
        self.windows = {layer_type: window for layer_type, window in windows if layer_type != "dummy"}
        self._rope = getattr(self.config, "rope_parameters", None) or {}
        limit = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        self.max_positions = yarn_context_length(limit if limit is not None and limit > 0 else _NO_LIMIT, self._rope)
        self._lock = _locks.setdefault(model, threading.RLock())
        self._linears = FastLinears(model)
        self.argument_names = set(inspect.signature(model.forward).parameters)

    @property
    def device(self) -> torch.device:
        return input_device(self.module)

    @property
    def dtype(self) -> Any:
        return self.module.dtype

    @property
    def cache_bytes_per_token(self) -> int:
        """Return an estimate, which takes every layer to be like the first."""
        config = self.config.per_layer_config[0]
        num_heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
        return int(2 * self.config.num_hidden_layers * num_kv_heads * head_dim * self.dtype.itemsize)

    @property
    def logit_tolerance(self) -> float:
        """Between calls of different shapes, two logits may move against each other by this share of the largest."""
        if self.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest":
            return 1e-4
        return 4 * torch.finfo(torch.float16 if self.dtype == torch.float32 else self.dtype).eps

    @property
    def long_rope_start(self) -> int | None:
        """Return the first position that makes LongRoPE use its long frequencies, or None for other models."""
        for settings in (self._rope, *self._rope.values()):  # Each layer type may have its own.
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                return int(settings["original_max_position_embeddings"])
        return None

    def supported(self, **arguments: Any) -> dict[str, Any]:
        """Return those of the arguments that the model's `forward` names."""
        return {name: value for name, value in arguments.items() if name in self.argument_names}

    def asking_for(self, taps: Sequence[int]) -> dict[str, Any]:
        """Return the arguments that make a call keep these hidden states. Older models keep them all."""
        return {"output_hidden_states": list(taps)} if taps else {}

    def hidden_states(self, output: Any, taps: Sequence[int], num_rows: int) -> torch.Tensor | None:
        """Return a call's hidden states as [row, tap, hidden_size], gathered from their layers' devices."""
        states = [output.hidden_states[tap][0].to(self.device) for tap in taps]
        if any(state.shape != (num_rows, self.config.hidden_size) for state in states):
            raise SpecraceError("this model's hidden states are not one vector for each token; use another draft")
        return torch.stack(states, dim=1) if taps else None

    def tree_attention(self) -> AbstractContextManager[None]:
        """Let the model take tree masks for one call only, since it may be the caller's own."""
        return using_attention(self.module, self.config, TREE_ATTENTION)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Lock the model, and set its modes and torch's."""
        with self._lock, fixed_modes(self.device):
            training = [module for module in self.module.modules() if module.training] if self.module.training else []
            for module in training:
                module.training = False
            try:
                with self._linears.in_use(), without_cudnn_attention:
                    yield
            finally:
                for module in training:
                    module.training = True
