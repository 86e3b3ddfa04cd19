"""`HeadSpec`: what a draft head reads from its target, which tensors it has, and how they are wired."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specrace.errors import SpecraceError
from specrace.models import llama, qwen3
from specrace.models.dense import attention_biases, dense_spec, flag, size
from specrace.models.spec import ModelSpec, Place, Shapes, TensorNames, tensor_shapes
from specrace.utils.checks import check_choice, check_int, invalid_value


class TargetShape(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_layers: int
    spec: ModelSpec | None = None  # Only a head that reads the target's KV cache needs it.

    def taps(self, key: str, ids: object, *, shift: int = 0, allows_last: bool = False) -> tuple[int, ...]:
        """`shift` is 1 if the ids name the layers whose outputs are meant, and 0 if they name their inputs.

        A back end taps the last layer's output after the final norm, where only some trainers read it.
        """
        if not isinstance(ids, Sequence) or not 0 < len(ids) <= 64:
            raise invalid_value(key, ids, "a list of layers")
        name = f"for a target of {self.num_layers} layers, each of {key}"
        taps = tuple(check_int(name, layer, -shift, self.num_layers - shift) + shift for layer in ids)
        if self.num_layers in taps and not allows_last:
            raise invalid_value(key, ids, "a list without the last layer's output")
        return taps


class HeadSpec(NamedTuple):
    """`model` has the head's layers and all its tensor names, and `parts` the shapes of the tensors around the layers.

    A head uses the target's embedding and output layer unless it has the optional parts "embedding" and "lm_head".
    """

    method: str
    model: ModelSpec
    parts: Shapes
    taps: tuple[int, ...]  # The taps are as in `Backend.forward`, and in the order in which they are joined.
    optional: tuple[str, ...] = ()  # A checkpoint may lack these parts.
    num_draft_tokens: int = 0  # If it is positive, the output layer has only this many tokens, which `d2t` lists.

    normed_residual: bool = False  # EAGLE-3 starts its residual stream from the hidden state after its norm.
    passes_normed: bool = True  # A node's children get its state after the final norm.

    block_size: int = 0  # A block has this many rows: the text's last token, and then masks.
    mask_token: int = 0
    first_guessing_row: int = 0
    num_candidates: int = 0  # DFlash 2 chooses among this many of a row's best tokens.
    clusters_per_step: int = 0  # Gemma's assistant scores only the tokens of this many clusters.

    @property
    def num_depths(self) -> int:
        """How many depths one pass guesses, which is 0 for a head that goes step by step."""
        return self.block_size - self.first_guessing_row

    @property
    def shapes(self) -> dict[Place, tuple[int, ...]]:
        layers = {place: shape for place, shape in tensor_shapes(self.model).items() if place.layer is not None}
        return layers | {Place(role): shape for role, shape in self.parts.items()}


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Trainers nest a head's settings in different objects."""
    merged = dict(config)
    for key in "transformer_layer_config", "eagle_config", "dflash_config":
        if isinstance(nested := config.get(key), Mapping):
            merged |= nested
    return merged


def llama_layers(config: dict[str, Any], target: TargetShape, names: TensorNames) -> ModelSpec:
    """Return a head's Llama or Qwen3 layers, which lie under "layers" or, if there is only one, "midlayer"."""
    is_qwen3 = check_choice("model_type", config.get("model_type", "llama"), ["llama", "qwen2", "qwen3"]) == "qwen3"
    layer_names = {
        role: (stored[0].removeprefix("model."), stored[-1])
        for role, stored in (qwen3 if is_qwen3 else llama).TENSOR_NAMES.items()
        if stored[0].startswith("model.")
    }
    defaults = {"max_position_embeddings": 2048, "num_hidden_layers": 1, "sliding_window": None}
    config = defaults | config | {"is_causal": None}
    biased = ["query", "key", "value"] if flag(config, "qkv_bias") else attention_biases(config)
    slides = config.get("layer_types") is not None
    names = layer_names | {"lm_head": llama.TENSOR_NAMES["lm_head"], **names}
    spec = dense_spec(config, names, biased=biased, qk_norm=is_qwen3, slides=slides)
    require_equal("vocabulary", spec.vocab_size, target.vocab_size)
    require_equal("number of layers", config.get("num_target_layers") or target.num_layers, target.num_layers)
    return spec._replace(ties_embeddings=False)


def vocabulary_parts(config: Mapping[str, Any], spec: ModelSpec) -> tuple[Shapes, int]:
    """Return the shapes of a head's own embedding and output layer, and its `num_draft_tokens`."""
    count = size(config, "draft_vocab_size", spec.vocab_size, spec.vocab_size)
    parts: Shapes = {"embedding": (spec.vocab_size, spec.hidden_size), "lm_head": (count, spec.hidden_size)}
    return parts, count if count < spec.vocab_size else 0


def require_equal(what: str, own: object, targets: int) -> None:
    if own != targets:
        raise SpecraceError(f"it was trained for a target whose {what} is {own}, not {targets}")
