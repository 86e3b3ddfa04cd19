"""The tensors that a `ModelSpec` implies: the role and the shape of each."""

import math
from typing import NamedTuple

from specrace.checkpoints import StoredTensor
from specrace.models.spec import AttentionSpec, DeltaSpec, LayerSpec, ModelSpec, MoeSpec

Shapes = dict[str, tuple[int, ...]]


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


def matrix_sizes(spec: ModelSpec) -> dict[Place, int]:
    """Return the number of weights in each matrix, or in all the experts' together. A tied output layer has none."""
    shapes = tensor_shapes(spec).items()
    sizes = {place: math.prod(shape) for place, shape in shapes if len(shape) > 1 and place.role != "delta_convolution"}
    return sizes | ({LM_HEAD: 0} if spec.ties_embeddings else {})


def share_read(spec: ModelSpec, place: Place, num_rows: int) -> float:
    """Return how much of a matrix a call reads on average, if its rows choose their experts independently."""
    if place.layer is not None and (moe := spec.layers[place.layer].moe) and place.role.startswith("expert_"):
        return 1 - (1 - moe.experts_per_token / moe.num_experts) ** num_rows
    return 0 if place == PER_LAYER_EMBEDDING else 1


def _layer(spec: ModelSpec, layer: LayerSpec) -> Shapes:
    hidden, mixer = spec.hidden_size, layer.mixer
    shapes = _attention(mixer, hidden) if isinstance(mixer, AttentionSpec) else _delta(mixer, hidden)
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


def _delta(delta: DeltaSpec, hidden: int) -> Shapes:
    heads, values = delta.num_value_heads, delta.num_value_heads * delta.value_dim
    channels = 2 * delta.num_key_heads * delta.key_dim + values
    return {
        "delta_qkv": (channels, hidden),
        "delta_beta": (heads, hidden),
        "delta_decay": (heads, hidden),
        "delta_gate": (values, hidden),
        "delta_output": (hidden, values),
        "delta_convolution": (channels, delta.convolution_width),
        "delta_rates": (heads,),
        "delta_step_biases": (heads,),
        "delta_norm": (delta.value_dim,),
    }


def _mlp(prefix: str, size: int, hidden: int) -> Shapes:
    return {f"{prefix}gate": (size, hidden), f"{prefix}up": (size, hidden), f"{prefix}down": (hidden, size)}


def _moe(spec: ModelSpec, moe: MoeSpec) -> Shapes:
    hidden, count = spec.hidden_size, moe.num_experts
    shapes = {role: (count, *shape) for role, shape in _mlp("expert_", moe.intermediate_size, hidden).items()}
    optional: Shapes = {"router_scale": (hidden,), "per_expert_scale": (count,)}
    if moe.shared_size:
        shapes |= _mlp("shared_", moe.shared_size, hidden)
        optional["shared_weight"] = (1, hidden)
    return (
        {"router": (count, hidden)} | shapes | {role: optional[role] for role in optional if role in spec.tensor_names}
    )
