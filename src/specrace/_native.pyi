"""The compiled kernels. Arguments that break a contract raise ValueError or TypeError."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def supported_isas() -> list[str]: ...
def block_bytes(format: Format, /) -> int: ...
def take_same_inputs(a: Format, b: Format, /) -> bool: ...
def multiply_borrowed(
    isa: str, num_threads: int, weights: NDArray[np.uint16], inputs: NDArray[np.uint16], results: NDArray[np.float32]
) -> None: ...

class NonFiniteLogits(Exception): ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4
    q4_1 = 5
    q5_0 = 6
    q5_1 = 7
    q2_k = 8
    q3_k = 9
    q4_k = 10
    q5_k = 11
    q6_k = 12

class ThreadPool:
    def __init__(self, num_threads: int, /) -> None: ...
    @property
    def size(self) -> int: ...

class Arena: ...

class Matrix:
    def __init__(
        self, arena: Arena, format: Format, num_outputs: int, num_inputs: int, bias: Sequence[float], /
    ) -> None: ...
    def fill(self, isa: str, first_output: int, stored_format: Format, rows: NDArray[Any], /) -> None: ...
    def fill_quantized(
        self, first_output: int, levels: NDArray[np.uint8], factors: NDArray[np.uint16], multipliers: NDArray[np.int8]
    ) -> None: ...

class Layer:
    def __init__(
        self,
        *,
        attention_norm: Sequence[float],
        query: Matrix,
        key: Matrix,
        value: Matrix,
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        output: Matrix,
        network_norm: Sequence[float],
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        window: int,
    ) -> None: ...

class Model:
    def __init__(
        self,
        *,
        embedding: Matrix,
        layers: Sequence[Layer],
        final_norm: Sequence[float],
        head: Matrix,
        frequencies: Sequence[float],
        rotary_scale: float,
        norm_epsilon: float,
    ) -> None: ...

class Cache:
    def __len__(self) -> int: ...
    @property
    def num_bytes(self) -> int: ...
    def fork(self) -> Cache: ...
    def keep(self, slot: int, /) -> None: ...
    def trim(self, num_slots: int, /) -> None: ...

class Decoder:
    def __init__(self, model: Model, isa: str, pool: ThreadPool, /) -> None: ...
    @property
    def logits_stride(self) -> int: ...
    @property
    def cache_bytes_per_token(self) -> int: ...
    def new_cache(self) -> Cache: ...
    def score(
        self,
        feeds: Sequence[tuple[Any, Sequence[int], Sequence[int], Sequence[int]]],
        logits: NDArray[np.float32],
        taps: Sequence[int] = (),
        hidden: NDArray[np.float32] | None = None,
    ) -> None: ...

class Sampler:
    def __init__(self, isa: str, /) -> None: ...
    def gumbel(self, key: int, position: int, noise: NDArray[np.float32]) -> None: ...
    def gumbel_of(self, key: int, position: int, tokens: Sequence[int], /) -> list[float]: ...
    def truncate(self, logits: NDArray[np.float32], scale: float, top_k: int, top_p: float, min_p: float) -> None: ...
    def race(
        self,
        logits: NDArray[np.float32],
        noise: NDArray[np.float32],
        scale: float,
        count: int,
        sharpness: float,
        min_p: float = 0.0,
    ) -> tuple[list[int], list[float]]: ...
    def softmax(self, logits: NDArray[np.float32], scale: float, result: NDArray[np.float32]) -> None: ...
    def log_sum_exp(self, logits: NDArray[np.float32], /) -> float: ...
