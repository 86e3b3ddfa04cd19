"""From a model's config.json to the sizes and options of the one decoder that the kernels run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specrace.errors import SpecraceError
from specrace.models.rope import Rotary, read_rotary, rope_settings
from specrace.models.yarn import yarn_context_length
from specrace.utils.checks import check_choice, check_float, check_int, invalid_value

_MAX_SIZE = 2**24 - 1  # of a matrix's side, and of a position that a float32 holds exactly

# What transformers assumes when a config is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_FLAGS = "attention_bias", "mlp_bias", "tie_word_embeddings", "use_sliding_window"
_QKV = frozenset({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"})


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    hidden_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    windows: tuple[int, ...]  # per layer: how many positions a token sees
    biased: frozenset[str]  # the layer matrices that have a bias
    normalizes_heads: bool
    ties_embeddings: bool
    norm_epsilon: float
    rotary: Rotary

    @property
    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each matrix in a layer, in the order of use."""
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.hidden_width, self.width),
            "mlp.up_proj": (self.hidden_width, self.width),
            "mlp.down_proj": (self.width, self.hidden_width),
        }

    @property
    def num_layer_weights(self) -> int:
        return len(self.windows) * sum(outputs * inputs for outputs, inputs in self.layer_shapes.values())

    @property
    def num_embedding_weights(self) -> int:
        """Those of the output layer included."""
        return self.vocab_size * self.width * (1 if self.ties_embeddings else 2)


def read_architecture(config: Mapping[str, Any], name: str, config_name: str = "config.json") -> Architecture:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise SpecraceError(
            f"{name} has the unsupported model type {family!r}; use a Llama, Mistral, Qwen2 or Qwen3 model"
        )
    if config.get("quantization_config"):
        raise SpecraceError(f"{name} is stored quantised; use its 16-bit original, with --weights q8 or q4 if need be")
    try:
        return _read(family, _DEFAULTS[family] | dict(config))
    except SpecraceError as error:
        raise SpecraceError(f"{name} is unsupported: in its {config_name}, {error}") from None


def _read(family: str, config: Mapping[str, Any]) -> Architecture:
    def size(key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        return check_int(key, default if config.get(key) is None else config[key], 1, most)

    for key in _FLAGS:
        if config.get(key) not in (None, False, True):
            raise invalid_value(key, config[key], "true or false")
    if config.get("is_causal") is False:
        raise invalid_value("is_causal", False, "true")
    if config.get("per_layer_config"):
        raise invalid_value("per_layer_config", config["per_layer_config"], "left out, as all layers must be alike")
    check_choice("hidden_act", config.get("hidden_act", "silu"), ["silu", "swish"])
    width, num_heads = size("hidden_size"), size("num_attention_heads", most=4096)
    num_kv_heads, head_dim = size("num_key_value_heads", num_heads), size("head_dim", width // num_heads, 512)
    if num_heads % num_kv_heads:
        raise invalid_value("num_key_value_heads", num_kv_heads, f"a divisor of the {num_heads} attention heads")
    if head_dim % 2:
        raise invalid_value("head_dim", head_dim, "even")

    biased = _QKV if family == "qwen2" else frozenset()
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        biased = _QKV | {"self_attn.o_proj"}
    if family == "llama" and config.get("mlp_bias"):
        biased |= {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}

    max_positions = min(check_int("max_position_embeddings", config["max_position_embeddings"], 1), _MAX_SIZE)
    rotary = read_rotary(config, head_dim)
    sliding = _sliding_layers(family, config, size("num_hidden_layers", most=4096))
    return Architecture(
        vocab_size=size("vocab_size"),
        width=width,
        hidden_width=size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=min(yarn_context_length(max_positions, rope_settings(config)), _MAX_SIZE),
        windows=tuple(size("sliding_window") if slides else _MAX_SIZE for slides in sliding),
        biased=biased,
        normalizes_heads=family == "qwen3",
        ties_embeddings=bool(config.get("tie_word_embeddings")),
        norm_epsilon=check_float("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0, 1),
        rotary=rotary,
    )


def _sliding_layers(family: str, config: Mapping[str, Any], num_layers: int) -> list[bool]:
    has_window = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not has_window or config["sliding_window"] is None:
        return [False] * num_layers
    kinds = config.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else check_int("max_window_layers", config["max_window_layers"], 0)
        return [layer >= first for layer in range(num_layers)]
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise invalid_value("layer_types", kinds, f"a list of {num_layers} names")
    return [
        check_choice("a layer type", kind, ["full_attention", "sliding_attention"]) != "full_attention"
        for kind in kinds
    ]
