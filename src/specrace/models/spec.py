"""`ModelSpec`: the sizes, blocks and tensor names of one model, in terms that do not depend on its family.

A spec implies the role and the shape of each tensor, which `tensor_shapes` lists.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints import StoredTensor
from specrace.models.rope import Rope

MAX_SIZE = 2**24 - 1  # No matrix has a longer side, and every position up to here is exact in a float32.
MAX_TAPS = 8  # No convolution is wider.

# For each role, such as "query", these are the names that its tensor may have: first in safetensors, and last in GGUF.
# A name may leave out ".weight". It has {} for the layer's index, and a second {} if each expert has its own tensor.
# A key such as "gate+up" stands for one tensor with the rows of both. The first key whose tensor exists is used.
TensorNames = Mapping[str, tuple[str, ...]]
Tensors = Mapping[str, StoredTensor]
Shapes = dict[str, tuple[int, ...]]
Floats = NDArray[np.float32]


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
    kv_source: int | None = None  # A layer with no keys or values of its own attends to those of this layer.
    is_gated: bool = False  # The query matrix also yields a sigmoid gate for each head's result.
    has_sinks: bool = False
    scale_growth: float = 0  # The scores are multiplied by 1 + growth * log(1 + floor(position / period)).
    scale_period: int = 1
    # Only draft heads set these. csrc/layers/attention.h describes the blocks.
    input_size: int = 0  # The layer reads rows of this size in place of the residual stream.
    sees_whole_block: bool = False
    has_block_window: bool = False


class RecurrentSpec(Protocol):
    """A mixer that keeps a fixed amount of a text: the records of its last few tokens, and perhaps a state.

    A family that brings one defines it as a NamedTuple with these methods.
    """

    def block(self) -> tuple[str, tuple[int, ...]]:
        """Return the name of its block in both back ends, and the C++ block's arguments after its tensors."""

    def shapes(self, hidden: int) -> Shapes:
        """Return its tensors, in the order in which the C++ block takes them.

        A role that ends in "_convolution" is (channels, taps), and one that ends in "_norm" is an RMS norm's weights.
        """

    def constants(self, role: str, stored: Floats) -> Floats:
        """Return what the block takes for a stored tensor that is not a matrix."""

    def cache_floats(self, hidden: int) -> tuple[int, int]:
        """Return the sizes of its state and of a token's record, without their padding."""

    def shrunk(self, few: Callable[[int, int], int]) -> "RecurrentSpec":
        """Return a small one for a GPU's check. It keeps few(count, outputs of each) of its groups of heads."""


class MoeSpec(NamedTuple):
    """A mixture of experts. Their weights are a softmax over the chosen ones if it `renormalizes`, or else over all."""

    num_experts: int
    experts_per_token: int
    intermediate_size: int
    renormalizes: bool = True
    shared_size: int = 0  # An expert that takes every token has this intermediate size.
    has_sigmoid_scores: bool = False  # Sigmoids replace the softmax. A "selection_bias" is added to them for choosing.
    weight_scale: float = 1


class LayerSpec(NamedTuple):
    """A mixer and then a feed-forward block, each after an RMS norm.

    The latter is a dense network if there is an `intermediate_size`, a mixture if there is `moe`, or both side by side.
    `biased` has the roles of the matrices that have a bias.
    """

    mixer: AttentionSpec | RecurrentSpec
    intermediate_size: int
    biased: Collection[str]
    moe: MoeSpec | None = None
    has_input_norm: bool = True  # The first layer of an EAGLE head has none before its mixer.


class ModelSpec(NamedTuple):
    """All that the native back end needs to know about a model. Its layers may differ from each other.

    `tensor_shapes` lists the roles of its tensors. Some parts, such as the norms after Gemma's blocks, exist if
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
    norm_offset: float = 0  # The offset is added to the stored weights of the norms.
    embedding_scale: float = 1
    residual_scale: float = 1  # The scale multiplies each block's output.
    logit_scale: float = 1
    logit_cap: float = 0  # If it is positive, each logit x becomes cap * tanh(x / cap).
    per_layer_size: int = 0  # A token brings an embedding of this size for each layer.
    # Tensors that no name can describe, such as transposed ones, are rearranged to fit `tensor_names`.
    rearrange: Callable[[Tensors], Tensors] = dict

    @property
    def long_rope_start(self) -> int:
        """Return the first position that takes LongRoPE's long frequencies, or 0 if the model has one set."""
        mixer = self.layers[0].mixer
        return mixer.rope.short_length if isinstance(mixer, AttentionSpec) else 0

    def name(self, role: str, layer: int | None = None) -> str:
        """Return a role's usual name in safetensors."""
        return self.tensor_names[role][0].format(layer)


class Place(NamedTuple):
    role: str
    layer: int | None = None


# Each place has one tensor, or one for each expert. A bias has its matrix's role with ".bias" after it.
TensorMap = dict[Place, list[StoredTensor]]

EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING = Place("embedding"), Place("lm_head"), Place("per_layer_embedding")


def tensor_shapes(spec: ModelSpec) -> dict[Place, tuple[int, ...]]:
    """Return every tensor but the biases. A matrix is (outputs, inputs), or (experts, outputs, inputs)."""
    hidden, all_layers = spec.hidden_size, len(spec.layers) * spec.per_layer_size
    shapes = {
        Place(role, index): shape
        for index, layer in enumerate(spec.layers)
        for role, shape in _layer(spec, layer).items()
    }
    shapes |= {EMBEDDING: (spec.vocab_size, hidden), Place("final_norm"): (hidden,), LM_HEAD: (spec.vocab_size, hidden)}
    if spec.per_layer_size:
        shapes[PER_LAYER_EMBEDDING] = (spec.vocab_size, all_layers)
        shapes[Place("per_layer_projection")] = (all_layers, hidden)
        shapes[Place("per_layer_norm")] = (spec.per_layer_size,)
    return shapes


def is_matrix(role: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and not role.endswith("_convolution")


def matrix_sizes(spec: ModelSpec) -> dict[Place, int]:
    """Return the number of weights in each matrix, or in all the experts' together. A tied output layer has none."""
    shapes = tensor_shapes(spec).items()
    sizes = {place: math.prod(shape) for place, shape in shapes if is_matrix(place.role, shape)}
    return sizes | ({LM_HEAD: 0} if spec.ties_embeddings else {})


def share_read(spec: ModelSpec, place: Place, num_rows: int) -> float:
    """Return how much of a matrix a call reads on average, if its rows choose their experts independently."""
    if place.layer is not None and (moe := spec.layers[place.layer].moe) and place.role.startswith("expert_"):
        return 1 - (1 - moe.experts_per_token / moe.num_experts) ** num_rows
    return 0 if place == PER_LAYER_EMBEDDING else 1


def _layer(spec: ModelSpec, layer: LayerSpec) -> Shapes:
    hidden, mixer = spec.hidden_size, layer.mixer
    shapes = _attention(mixer, hidden) if isinstance(mixer, AttentionSpec) else mixer.shapes(hidden)
    norms = ["attention_norm", "mlp_norm"] if layer.has_input_norm else ["mlp_norm"]
    norms += spec.tensor_names.keys() & {"attention_output_norm", "mlp_output_norm"}
    if layer.intermediate_size:
        shapes |= _mlp("", layer.intermediate_size, hidden)
    if layer.moe:
        shapes |= _moe(spec, layer.moe)
    if layer.moe and layer.intermediate_size:
        norms += ["dense_output_norm", "moe_norm", "moe_output_norm"]
    if spec.per_layer_size:
        shapes |= {"per_layer_gate": (spec.per_layer_size, hidden), "per_layer_down": (hidden, spec.per_layer_size)}
        norms += ["per_layer_output_norm"]
    if "output_scale" in spec.tensor_names:
        shapes["output_scale"] = (1,)
    return shapes | dict.fromkeys(norms, (hidden,))


def _attention(attention: AttentionSpec, hidden: int) -> Shapes:
    queries, keys = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
    has_keys, inputs = attention.kv_source is None, attention.input_size or hidden
    parts: list[tuple[str, tuple[int, ...], bool]] = [
        ("query", (queries * (1 + attention.is_gated), inputs), True),
        ("key", (keys, inputs), has_keys),
        ("value", (keys, inputs), has_keys and not attention.keys_are_values),
        ("output", (hidden, queries), True),
        ("query_norm", (attention.head_dim,), attention.qk_norm),
        ("key_norm", (attention.head_dim,), attention.qk_norm and has_keys),
        ("sinks", (attention.num_heads,), attention.has_sinks),
    ]
    return {role: shape for role, shape, exists in parts if exists}


def _mlp(prefix: str, size: int, hidden: int) -> Shapes:
    return {f"{prefix}gate": (size, hidden), f"{prefix}up": (size, hidden), f"{prefix}down": (hidden, size)}


def _moe(spec: ModelSpec, moe: MoeSpec) -> Shapes:
    hidden, count = spec.hidden_size, moe.num_experts
    shapes = {role: (count, *shape) for role, shape in _mlp("expert_", moe.intermediate_size, hidden).items()}
    optional: Shapes = {"router_scale": (hidden,), "per_expert_scale": (count,), "selection_bias": (count,)}
    if moe.shared_size:
        shapes |= _mlp("shared_", moe.shared_size, hidden)
        optional["shared_weight"] = (1, hidden)
    shapes |= {role: shape for role, shape in optional.items() if role in spec.tensor_names}
    return {"router": (count, hidden)} | shapes
