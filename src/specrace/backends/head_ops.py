"""What a back end offers a draft head: operations on rows of hidden states, on the target's device.

The heads in speculation/heads/ are written against this contract alone, so each runs on any back end that has it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Backend, Cache, CacheSize, ForwardInput, Logits
from specrace.checkpoints import StoredTensor
from specrace.errors import SpecraceError
from specrace.models.spec import ModelSpec, TensorMap

# Rows are a NumPy array or a tensor of [row, width], like `ForwardOutput.hidden`. Heads only index, reshape, add and
# multiply them. No result is overwritten by a later call.
Rows = Any
PANEL_SIZE = 32


def outputs_of(panels: NDArray[np.int32], num_outputs: int) -> NDArray[np.int64]:
    """Return the indexes of the outputs that lie in these ascending panels."""
    outputs = (panels[:, None] * PANEL_SIZE + np.arange(PANEL_SIZE, dtype=np.int64)).ravel()
    return outputs[: outputs.searchsorted(num_outputs)]


class Linear(Protocol):
    """A matrix with its bias, if any. Its outputs form *panels* of PANEL_SIZE, of which the last may be short."""

    num_outputs: int

    def __call__(self, rows: Rows, panels: NDArray[np.int32] | None = None, scale: float = 1, cap: float = 0) -> Rows:
        """Return all outputs, or those of some ascending panels. `scale` and `cap` work as for a model's logits."""

    def look_up(self, indices: Sequence[int]) -> Rows:
        """Return the weights of these outputs, as an embedding does."""


class Sublayer(NamedTuple):
    """A layer's attention, or else its dense network."""

    layer: int
    is_attention: bool


class HeadLayers(Protocol):
    """Decoder layers that take hidden states. Their inputs' tokens are only counted."""

    cache_size: CacheSize

    def new_cache(self) -> Cache: ...

    def run(self, inputs: Sequence[ForwardInput], hidden: Rows, attention_inputs: Rows | None = None) -> Rows:
        """Return the residual stream after the last layer, at the inputs' `logits_indices`.

        If there are `attention_inputs`, the first layer's attention reads them in place of `hidden`. Layers with a
        `kv_source` take the target's caches and leave them unchanged, and all their rows follow the text directly.
        """

    def run_sublayer(self, inputs: Sequence[ForwardInput], sublayer: Sublayer, rows: Rows) -> Rows:
        """Return what a sublayer makes of all the rows, without the layer's norms and residual stream.

        The inputs take slots as in `run`, but the other layers do not fill them, so the caller must trim the caches.
        """

    def store(self, inputs: Sequence[ForwardInput], rows: Rows) -> None:
        """Have every layer cache the keys and values of the same rows, without its norm."""


class HeadOps(Protocol):
    """Makes the parts of one head, and counts their `weight_bytes`."""

    target_spec: ModelSpec | None  # A back end gives it only if a head's layers can read the target's KV cache.
    embedding: Linear  # The embedding and the output layer are the target's own matrices, without its scales.
    output_layer: Linear
    weight_bytes: int

    def linear(self, weight: StoredTensor, bias: StoredTensor | None = None, *, is_output: bool = False) -> Linear:
        """A matrix that `is_output`, or an embedding, suffers more than others from few bits."""

    def norm(self, weights: NDArray[np.float32], epsilon: float) -> Callable[[Rows], Rows]:
        """Return an RMS norm."""

    def layers(self, spec: ModelSpec, tensors: TensorMap) -> HeadLayers:
        """Raise SpecraceError if this back end cannot run them."""

    def join(self, parts: Sequence[Rows], axis: int = 0) -> Rows: ...

    def silu(self, rows: Rows) -> Rows: ...

    def from_host(self, values: NDArray[np.float32]) -> Rows: ...

    def to_host(self, rows: Rows) -> NDArray[np.float32]: ...

    def logits(self, scores: Rows, token_ids: NDArray[np.intp] | None) -> Logits:
        """Return logits over the target's vocabulary. Each column scores one of `token_ids`, and the rest get -inf."""


@runtime_checkable
class HeadBackend(Protocol):
    def head_ops(self, weights: str) -> HeadOps:
        """Return the means to build a draft head for this model, in the format `weights` if it has formats."""


def head_ops_of(backend: Backend, weights: str) -> HeadOps:
    if not isinstance(backend, HeadBackend):
        raise SpecraceError("the target's back end gives no access to its weights; use another back end")
    return backend.head_ops(weights)
