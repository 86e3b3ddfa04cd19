"""`ModelSpec`: the sizes, blocks and tensor names of one model, in terms that do not depend on its family."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from specrace.models.rope import Rope

MAX_SIZE = 2**24 - 1  # This limits a matrix's side, and keeps every position exact in a float32.


class AttentionSpec(NamedTuple):
    """Grouped-query attention over the last `window` positions, whose scores are multiplied by `scale`.

    With `qk_norm`, each query and key head goes through an RMS norm before RoPE.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int
    scale: float
    qk_norm: bool


class LayerSpec(NamedTuple):
    """Attention and then a SwiGLU network, each after an RMS norm. `biased` has the roles of matrices with a bias."""

    attention: AttentionSpec
    intermediate_size: int
    biased: Collection[str]


class ModelSpec(NamedTuple):
    """All that the native back end needs to know about a model. Its layers may differ from each other.

    `tensor_names` maps each role, such as "query", to its name in safetensors and its name in GGUF. The names leave out
    ".weight" and ".bias", and have {} for the layer's index. models/llama.py lists the roles.
    """

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    ties_embeddings: bool
    norm_epsilon: float
    tensor_names: Mapping[str, tuple[str, str]]

    def name(self, role: str, layer: int | None = None) -> str:
        """Return a role's name in safetensors. A GGUF checkpoint presents its tensors under these names too."""
        return self.tensor_names[role][0].format(layer)

    def layer_shapes(self, index: int) -> dict[str, tuple[int, int]]:
        """Return the (outputs, inputs) of each matrix in a layer, by role."""
        (attention, intermediate, _), hidden = self.layers[index], self.hidden_size
        queries, keys = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
        qkv = {"query": (queries, hidden), "key": (keys, hidden), "value": (keys, hidden)}
        mlp = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
        return qkv | {"output": (hidden, queries)} | mlp

    def matrix_sizes(self) -> dict[str, int]:
        """Return the number of weights in each matrix, by name. A tied output layer has none of its own."""
        size = self.vocab_size * self.hidden_size
        sizes = {self.name("embedding"): size, self.name("lm_head"): 0 if self.ties_embeddings else size}
        for index in range(len(self.layers)):
            sizes |= {self.name(role, index): math.prod(shape) for role, shape in self.layer_shapes(index).items()}
        return sizes
