from dataclasses import dataclass

from specrace import _native
from specrace.backends.native.head_ops import NativeHeadOps
from specrace.backends.native.head_ops import Rows as Rows  # MOVED


@dataclass
class Runtime:
    """What a loaded native model runs on, and what others may share with it."""

    model: _native.Model
    isa: str
    pool: _native.ThreadPool
    short_model: _native.Model | None = None  # Under LongRoPE, `model` is for long texts and this one for short ones.


def NativeKit(runtime: Runtime, decoder: _native.Decoder, weights: str) -> NativeHeadOps:  # MOVED
    return NativeHeadOps(None, runtime.model, decoder, runtime.isa, runtime.pool, weights)  # type: ignore[arg-type]
