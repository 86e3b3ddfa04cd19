"""`ModelSpec`: the sizes, blocks and tensor names of one model, in terms that do not depend on its family."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from specrace.checkpoints import StoredTensor
from specrace.models.rope import Rope

MAX_SIZE = 2**24 - 1  # This limits a matrix's side, and keeps every position exact in a float32.

# For each role, such as "query", these are the names that its tensor may have: first in safetensors, and last in GGUF.
# A name may leave out ".weight". It has {} for the layer's index, and a second {} if each expert has its own tensor.
# A key such as "gate+up" stands for one tensor with the rows of both. The first key whose tensor exists is used.
TensorNames = Mapping[str, tuple[str, ...]]
Tensors = Mapping[str, StoredTensor]


class Activation(NamedTuple):
    """A gated network computes g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset). The defaults give SwiGLU.

    Its gate g, and the size of its other branch u, are first capped at `limit`.
    """

    linear: float = 1
    cubic: float = 0
    limit: float = math.inf
    up_offset: float = 0


class AttentionSpec(NamedTuple):
    """Grouped-query attention over the last `window` positions, whose scores are multiplied by `scale`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int
    scale: float
    qk_norm: bool  # Each query and key head goes through an RMS norm before RoPE.
    value_norm: bool = False  # Each value head goes through an RMS norm without weights.
    keys_are_values: bool = False  # One matrix yields both, and their norms and RoPE then set them apart.
    kv_source: int | None = None  # It has no keys or values of its own, and attends to those of this layer.
    is_gated: bool = False  # The query matrix also yields a sigmoid gate for each head's result.
    has_sinks: bool = False
    scale_growth: float = 0  # The scores are multiplied by 1 + growth * log(1 + floor(position / period)).
    scale_period: int = 1
    # Only draft heads set these. csrc/layers/attention.h describes the blocks.
    input_size: int = 0  # It reads rows of this size in place of the residual stream.
    sees_whole_block: bool = False
    has_block_window: bool = False


class DeltaSpec(NamedTuple):
    """A gated delta block. If its heads are tiled, value head h uses key head h % num_key_heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int
    has_tiled_heads: bool
    has_log_rates: bool  # The checkpoint stores log(-rate) for each decay rate.


class MoeSpec(NamedTuple):
    """A mixture of experts. Their weights are a softmax over the chosen ones if it `renormalizes`, or else over all."""

    num_experts: int
    experts_per_token: int
    intermediate_size: int
    renormalizes: bool = True
    shared_size: int = 0  # This is the intermediate size of an expert that takes every token.


class LayerSpec(NamedTuple):
    """A mixer and then a feed-forward block, each after an RMS norm.

    The latter is a dense network if there is an `intermediate_size`, a mixture if there is `moe`, or both side by side.
    `biased` has the roles of the matrices that have a bias.
    """

    mixer: AttentionSpec | DeltaSpec
    intermediate_size: int
    biased: Collection[str]
    moe: MoeSpec | None = None
    has_input_norm: bool = True  # The first layer of an EAGLE head has none before its mixer.


class ModelSpec(NamedTuple):
    """All that the native back end needs to know about a model. Its layers may differ from each other.

    models/shapes.py lists the roles of its tensors. Some parts, such as the norms after Gemma's blocks, exist if
    `tensor_names` has their role.
    """

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    ties_embeddings: bool
    norm_epsilon: float
    tensor_names: TensorNames
    activation: Activation = Activation()
    norm_offset: float = 0  # This is added to the stored weights of the norms.
    embedding_scale: float = 1
    residual_scale: float = 1  # This multiplies each block's output.
    logit_scale: float = 1
    logit_cap: float = 0  # If it is positive, each logit x becomes cap * tanh(x / cap).
    per_layer_size: int = 0  # This is the size of the embedding that a token brings for each layer.
    # This presents any tensors that no name can describe, such as transposed ones, under those of `tensor_names`.
    rearrange: Callable[[Tensors], Tensors] = dict

    @property
    def long_rope_start(self) -> int:
        """Return the first position that takes LongRoPE's long frequencies, or 0 if the model has one set."""
        mixer = self.layers[0].mixer
        return mixer.rope.short_length if isinstance(mixer, AttentionSpec) else 0

    def name(self, role: str, layer: int | None = None) -> str:
        """Return a role's usual name in safetensors."""
        return self.tensor_names[role][0].format(layer)
