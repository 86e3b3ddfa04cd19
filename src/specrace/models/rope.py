"""The frequencies of the rotary position embedding (RoPE), with the scalings that stretch a model's context.

Powers and logarithms go through `decimal`, because the C library's differ in the last bit between systems.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Context, Decimal
from typing import Any, NamedTuple

from specrace.utils.checks import check_choice, check_float, check_int, invalid_value

_EXACT = Context(prec=30)
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    """A frequency for each turning pair of dimensions, in radians per position, and a factor for cosines and sines.

    Under LongRoPE, a text of up to `short_length` tokens takes the `short_frequencies` instead.
    """

    frequencies: list[float]
    scale: float
    short_frequencies: Sequence[float] = ()
    short_length: int = 0


NO_ROPE = Rope([], 1.0)


def rope_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the scaling's settings, from either place in which transformers has saved them."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(scaling, Mapping):
        raise invalid_value("rope_scaling", scaling, "an object")
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise invalid_value("rope_parameters", scaling, "the same for every type of layer")
    original = config.get(_ORIGINAL_LENGTH)  # Some configs have it at the top level.
    return scaling if original is None else {_ORIGINAL_LENGTH: original, **scaling}


def read_partial_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
    """This is `read_rope` for the families that may turn only the first dimensions of a head."""
    scaling = rope_settings(config)
    settings = {**config, **scaling}
    share = check_float("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1)
    rotary_dim = check_int("rotary_dim", settings.get("rotary_dim") or int(head_dim * share), 2, head_dim)
    if rotary_dim % 2:
        raise invalid_value("rotary_dim", rotary_dim, "even")
    return read_rope({**config, "rope_scaling": {**scaling, "partial_rotary_factor": 1}}, rotary_dim)


def read_long_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
    """Return both tables of LongRoPE, or only the short one if no text can be longer than the original context."""
    scaling = rope_settings(config)

    def frequencies(key: str) -> list[float]:
        listed = {**scaling, "rope_type": "listed", "factors": scaling.get(key)}
        return read_partial_rope({**config, "rope_scaling": listed}, head_dim).frequencies

    short, long = frequencies("short_factor"), frequencies("long_factor")
    original = check_int(_ORIGINAL_LENGTH, scaling.get(_ORIGINAL_LENGTH), 2)
    context = check_int("max_position_embeddings", config["max_position_embeddings"], 1, 2**40)
    stretch = check_float("factor", scaling.get("factor") or context / original, 0, 1e12)
    scale = scaling.get("attention_factor") or math.sqrt(1 + _log(max(stretch, 1)) / _log(original))
    scale = check_float("attention_factor", scale, 1e-12, 1e12)
    is_ever_long = min(context, config.get("max_model_len") or context) > original
    return Rope(long, scale, short, original) if is_ever_long else Rope(short, scale)


def read_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
    """Return the table that a config asks for. An unsupported or bad setting raises SpecraceError."""
    scaling = rope_settings(config)
    settings = {_ORIGINAL_LENGTH: config["max_position_embeddings"], **config, **scaling}

    def number(key: str, default: float | None = None) -> float:
        return check_float(key, default if settings.get(key) is None else settings[key], 1e-12, 1e12)

    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind != "listed":
        check_choice("rope_type", kind, ["default", "dynamic", "linear", "llama3", "proportional", "yarn"])
    if number("partial_rotary_factor", 1) != 1 and kind != "proportional":
        raise invalid_value("partial_rotary_factor", settings["partial_rotary_factor"], "1")
    if settings.get("rotary_dim") not in (None, head_dim):
        raise invalid_value("rotary_dim", settings["rotary_dim"], f"the whole head, {head_dim}")
    log_base = _log(check_float("rope_theta", settings.get("rope_theta", 10000), 1, above=True))
    plain = [float(_EXACT.exp(Decimal(-log_base * pair / head_dim))) for pair in range(0, head_dim, 2)]
    if kind == "proportional":  # The whole head is paired up, and only the fastest pairs turn.
        num_turning = int(number("partial_rotary_factor", 1) * head_dim // 2)
        return Rope([speed / number("factor", 1) * (pair < num_turning) for pair, speed in enumerate(plain)], 1.0)
    if kind == "listed":  # GGUF files list each frequency's factor, and not the rule behind it.
        factors = scaling.get("factors")
        if not isinstance(factors, list) or len(factors) != len(plain):
            raise invalid_value("the RoPE factors", factors, f"a list of {len(plain)} numbers")
        factors = [check_float("a RoPE factor", factor, 1e-12) for factor in factors]
        return Rope([frequency / factor for frequency, factor in zip(plain, factors, strict=True)], 1.0)
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past the model's context, where we stop.
        return Rope(plain, 1.0)

    # Each scaling slows every frequency down by a share of `factor`: none for the fastest, all for the slowest.
    factor, scale = number("factor"), 1.0
    shares = [1.0] * len(plain)
    if kind == "llama3":
        shares = _llama3_shares(plain, number)
    if kind == "yarn":
        shares = _yarn_shares(head_dim, log_base, number, settings.get("truncate", True))
        if settings.get("mscale") and settings.get("mscale_all_dim"):
            scale = _yarn_scale(factor, number("mscale")) / _yarn_scale(factor, number("mscale_all_dim"))
        else:
            scale = _yarn_scale(factor, 1)
        scale = number("attention_factor", scale)
    return Rope([speed * (1 - share + share / factor) for speed, share in zip(plain, shares, strict=True)], scale)


def yarn_context_length(max_positions: int, rope: object) -> int:
    """Return `factor` times the original length if the RoPE settings ask for YaRN, and never less than `max_positions`.

    Qwen's model cards turn on YaRN (Peng et al. 2023) by adding `rope_scaling` alone, and leave
    `max_position_embeddings` as it was.
    """
    if not isinstance(rope, Mapping) or rope.get("rope_type", rope.get("type")) != "yarn":
        return max_positions
    original = check_float(_ORIGINAL_LENGTH, rope.get(_ORIGINAL_LENGTH) or max_positions, 0, 1e12)
    return max(max_positions, int(original * check_float("YaRN's factor", rope.get("factor") or 1, 0, 1e12)))


def _llama3_shares(frequencies: list[float], number: Callable[..., float]) -> list[float]:
    turns = [frequency * number(_ORIGINAL_LENGTH) / math.tau for frequency in frequencies]
    return [1 - _ramp(count, number("low_freq_factor"), number("high_freq_factor")) for count in turns]


def _yarn_shares(head_dim: int, log_base: float, number: Callable[..., float], whole_pairs: bool) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * _log(number(_ORIGINAL_LENGTH) / (times * math.tau)) / log_base

    fast, slow = pair_that_turns(number("beta_fast", 32)), pair_that_turns(number("beta_slow", 1))
    if whole_pairs:
        fast, slow = math.floor(fast), math.ceil(slow)
    return [_ramp(pair, max(fast, 0), min(slow, head_dim - 1)) for pair in range(head_dim // 2)]


def _yarn_scale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * _log(max(factor, 1))


def _ramp(x: float, start: float, end: float) -> float:
    return float(x > start) if start == end else min(max((x - start) / (end - start), 0), 1)


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
