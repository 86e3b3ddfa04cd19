"""The frequencies of the rotary position embedding, with the scalings that stretch a model's context.

Powers and logarithms go through `decimal`, because the C library's differ in the last bit between systems.
"""

import math
from collections.abc import Callable, Mapping
from decimal import Context, Decimal
from typing import Any, NamedTuple

from specrace.utils.checks import check_choice, check_float, invalid_value

_EXACT = Context(prec=30)


class Rotary(NamedTuple):
    frequencies: list[float]  # radians per position, one per pair of a head's dimensions
    scale: float  # of the cosines and sines


def rope_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(scaling, Mapping):
        raise invalid_value("rope_scaling", scaling, "an object")
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise invalid_value("rope_parameters", scaling, "the same for every type of layer")
    original = config.get("original_max_position_embeddings")  # some configs have it at the top
    return scaling if original is None else {"original_max_position_embeddings": original, **scaling}


def read_rotary(config: Mapping[str, Any], head_dim: int) -> Rotary:
    scaling = rope_settings(config)
    settings = {"original_max_position_embeddings": config["max_position_embeddings"], **config, **scaling}

    def number(key: str, default: float | None = None) -> float:
        return check_float(key, default if settings.get(key) is None else settings[key], 1e-12, 1e12)

    if number("partial_rotary_factor", 1) != 1:
        raise invalid_value("partial_rotary_factor", settings["partial_rotary_factor"], "1")
    if settings.get("rotary_dim") not in (None, head_dim):
        raise invalid_value("rotary_dim", settings["rotary_dim"], f"the whole head, {head_dim}")
    log_base = _log(check_float("rope_theta", settings.get("rope_theta", 10000), 1, above=True))
    plain = [float(_EXACT.exp(Decimal(-log_base * pair / head_dim))) for pair in range(0, head_dim, 2)]
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "listed":  # GGUF files give each frequency's factor in place of the rule behind it
        factors = scaling.get("factors")
        if not isinstance(factors, list) or len(factors) != len(plain):
            raise invalid_value("rope_freqs", factors, f"a list of {len(plain)} numbers")
        factors = [check_float("a factor in rope_freqs", factor, 1e-12) for factor in factors]
        return Rotary([each / factor for each, factor in zip(plain, factors, strict=True)], 1.0)
    # Dynamic scaling starts only past the model's context, where we stop.
    if check_choice("rope_type", kind, ["default", "dynamic", "linear", "llama3", "yarn"]) in ("default", "dynamic"):
        return Rotary(plain, 1.0)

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
    return Rotary([each * (1 - share + share / factor) for each, share in zip(plain, shares, strict=True)], scale)


def _llama3_shares(frequencies: list[float], number: Callable[..., float]) -> list[float]:
    turns = [each * number("original_max_position_embeddings") / math.tau for each in frequencies]
    return [1 - _ramp(each, number("low_freq_factor"), number("high_freq_factor")) for each in turns]


def _yarn_shares(head_dim: int, log_base: float, number: Callable[..., float], whole_pairs: bool) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * _log(number("original_max_position_embeddings") / (times * math.tau)) / log_base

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
