"""The compiled kernels. Arguments that break a contract raise ValueError or TypeError."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Inputs = Sequence[tuple[Any, Sequence[int], Sequence[int], Sequence[int], int]]
_Rows = NDArray[np.float32]

ARITHMETIC_VERSION: int  # docs/arithmetic.md states this version.

def supported_isas() -> list[str]: ...
def block_bytes(format: Format, /) -> int: ...
def layout_of(format: Format, /) -> tuple[list[int], list[int]]:
    """Return the numbers that start a Format in backends/gpu/kernels/weights.h, and any table of values."""

def multiply_unpacked(
    isa: str, num_threads: int, weights: NDArray[np.uint16], inputs: NDArray[np.uint16], results: NDArray[np.float32]
) -> None: ...

class NonFiniteLogits(Exception): ...

class Format(enum.Enum):
    """There is a member for each row of csrc/kernels/weight_formats.h. Only those that Python names are listed here."""

    f32 = ...
    f16 = ...
    bf16 = ...
    q8_0 = ...
    mxfp4 = ...

class TracedJob:
    name: str
    num_threads: int
    serial_seconds: float
    item_seconds: list[float]

class ThreadPool:
    def __init__(self, num_threads: int, /) -> None: ...
    @property
    def size(self) -> int: ...
    def start_trace(self) -> None:
        """Do every job on the calling thread from now on, split as for the whole pool, and time its items."""
    def stop_trace(self) -> list[TracedJob]: ...

class Arena:
    """Lays a model's matrices end to end in memory."""

class Matrix:
    """Fill a matrix before use, in whole panels of 32 outputs. Several threads may fill different panels."""

    num_outputs: int
    num_inputs: int
    num_bytes: int
    format: Format
    bytes: Buffer
    bias: list[float]  # It is padded to whole panels, or empty.
    def __init__(
        self,
        arena: Arena,
        format: Format,
        num_outputs: int,
        num_inputs: int,
        bias: Sequence[float],
        is_compressed: bool = False,
    ) -> None: ...
    def fill(self, isa: str, first_output: int, stored_format: Format, rows: NDArray[Any], /) -> None: ...
    def fill_quantized(
        self, first_output: int, quants: NDArray[np.uint8], factors: NDArray[np.uint16], multipliers: NDArray[np.int8]
    ) -> None: ...

class RmsNorm:
    def __init__(self, weight: Sequence[float], epsilon: float, /) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float, /) -> None: ...
    def write_angles(self, positions: Sequence[int], angles: NDArray[np.float32]) -> None:
        """Fill a flat array with each position's cosines and then its sines."""

class ActivationFunction:
    def __init__(self, linear: float, cubic: float, limit: float, up_offset: float, /) -> None: ...

class Attention:
    """The blocks and their options are described in csrc/layers/ and csrc/decoder.h."""

    frees_old_pages: bool
    value_norm: RmsNorm
    kv_source: int
    is_gated: bool
    sinks: Sequence[float]
    scale_growth: float
    scale_period: int
    sees_whole_block: bool
    has_block_window: bool
    def __init__(
        self,
        query: Matrix,
        key: Matrix | None,
        value: Matrix | None,
        output: Matrix,
        query_norm: RmsNorm,
        key_norm: RmsNorm,
        rope: Rope,
        head_dim: int,
        window: int,
        scale: float,
    ) -> None: ...

class GatedDelta:
    def __init__(
        self,
        qkv: Matrix,
        beta: Matrix,
        decay: Matrix,
        gate: Matrix,
        output: Matrix,
        convolution: Sequence[Sequence[float]],
        decay_rates: Sequence[float],
        step_biases: Sequence[float],
        output_norm: RmsNorm,
        num_key_heads: int,
        has_tiled_heads: bool,
        /,
    ) -> None: ...

class ShortConvolution:
    def __init__(self, input: Matrix, output: Matrix, convolution: Sequence[Sequence[float]], /) -> None: ...

class Mlp:
    activation: ActivationFunction
    def __init__(self, gate: Matrix, up: Matrix, down: Matrix, /) -> None: ...

class Moe:
    shared_expert: Mlp
    shared_gate: Matrix
    router_norm: RmsNorm
    expert_scales: Sequence[float]
    has_sigmoid_scores: bool
    selection_biases: Sequence[float]
    def __init__(
        self, router: Matrix, experts: Sequence[Mlp], experts_per_token: int, renormalizes: bool, /
    ) -> None: ...

class MlpBesideMoe:
    def __init__(
        self, mlp: Mlp, mlp_output_norm: RmsNorm, moe_norm: RmsNorm, moe: Moe, moe_output_norm: RmsNorm, /
    ) -> None: ...

class PerLayerEmbedding:
    def __init__(self, table: Matrix, projection: Matrix, norm: RmsNorm, /) -> None: ...

class PerLayerInput:
    def __init__(self, gate: Matrix, down: Matrix, activation: ActivationFunction, output_norm: RmsNorm, /) -> None: ...

class FeedForward:
    def __init__(
        self, norm: RmsNorm, block: Mlp | Moe | MlpBesideMoe, output_norm: RmsNorm, residual_scale: float, /
    ) -> None: ...

class Layer:
    mixer_output_norm: RmsNorm
    residual_scale: float
    per_layer_input: PerLayerInput
    output_scale: float
    def __init__(
        self, mixer_norm: RmsNorm, mixer: Attention | GatedDelta | ShortConvolution, feed_forward: FeedForward, /
    ) -> None: ...

class Model:
    embedding: Matrix
    lm_head: Matrix
    embedding_scale: float
    logit_scale: float
    logit_cap: float
    per_layer_embedding: PerLayerEmbedding
    def __init__(self, embedding: Matrix, layers: Sequence[Layer], final_norm: RmsNorm, lm_head: Matrix, /) -> None: ...

class CacheLayout:
    """Sizes are bytes per token, except for the recurrent state, and the window, which is in tokens."""

    full_bytes: int
    sliding_bytes: int
    window: int
    state_bytes: int
    record_bytes: int

class Buffer:
    @property
    def num_bytes(self) -> int: ...
    @property
    def array(self) -> NDArray[np.uint8]:
        """A view, which keeps the memory alive. Write to it only if the cache is blank."""

class Cache:
    def buffers(self) -> tuple[list[Buffer], list[Buffer], list[Buffer]]:
        """Return what continuing its text needs: the full pages, the window's pages, and the recurrent state."""

    def __len__(self) -> int: ...
    @property
    def min_slots(self) -> int: ...
    @property
    def num_bytes(self) -> int: ...
    def fork(self) -> Cache: ...
    def keep(self, slot: int, /) -> None: ...
    def trim(self, num_slots: int, /) -> None: ...

class LayerStack:
    @property
    def cache_layout(self) -> CacheLayout: ...
    def new_cache(self) -> Cache: ...
    def blank_cache(self, num_slots: int, /) -> Cache:
        """Return a cache with a text of this length, whose `buffers` the caller must fill."""

class Decoder(LayerStack):
    """`forward` takes `ForwardInput`s of at most 4,096 tokens in all, and releases the GIL.

    It overwrites two flat arrays: `logits` as [row, logits_stride], and `hidden` as [input token, tap, hidden_size].
    If it raises, the caches are as they were, unless it ran out of memory halfway through a recurrent model.
    """

    def __init__(self, model: Model, isa: str, pool: ThreadPool, num_layers: int = 0) -> None: ...
    @property
    def logits_stride(self) -> int: ...
    def forward(
        self,
        inputs: _Inputs,
        logits: NDArray[np.float32],
        taps: Sequence[int] = (),
        hidden: NDArray[np.float32] | None = None,
        panels: NDArray[np.int32] | None = None,
    ) -> None: ...

class HeadLayers(LayerStack):
    """csrc/head.h describes this class and the next."""

    def __init__(
        self, layers: Sequence[Layer], hidden_size: int, isa: str, pool: ThreadPool, target: Decoder | None
    ) -> None: ...
    def run(self, inputs: _Inputs, hidden: _Rows, attention_inputs: _Rows | None, out: _Rows) -> None: ...
    def run_sublayer(self, inputs: _Inputs, index: int, is_attention: bool, rows: _Rows, out: _Rows) -> None: ...
    def store(self, inputs: _Inputs, rows: _Rows, /) -> None: ...

class RowOperations:
    def __init__(self, isa: str, pool: ThreadPool, hidden_size: int, /) -> None: ...
    def multiply(
        self, matrix: Matrix, rows: _Rows, panels: NDArray[np.int32], scale: float, cap: float, out: _Rows, /
    ) -> None: ...
    def look_up(self, matrix: Matrix, outputs: Sequence[int], scale: float, out: _Rows, /) -> None: ...
    def add_feed_forward(self, half: FeedForward, rows: _Rows, /) -> None: ...
    def normalize(self, norm: RmsNorm, rows: _Rows, out: _Rows, /) -> None: ...
    def apply_silu(self, rows: _Rows, /) -> None: ...

class DevicePool:
    """csrc/cache/device_caches.h describes this class and the next two."""

    def __init__(self, slots_per_page: int, grow: Callable[[], int], /) -> None: ...
    @property
    def moves(self) -> list[int]: ...
    def forget_moves(self, num_ints: int, /) -> None: ...

class DevicePass:
    table: NDArray[np.int32]
    positions: list[int]
    num_steps: int
    num_scratch_states: int
    most_old_slots: int

class DeviceCaches:
    """Each `Buffer` of these caches holds only the number of a page, as an int32."""

    def __init__(
        self,
        full: DevicePool | None,
        sliding: DevicePool | None,
        window: int,
        states: DevicePool | None,
        records: DevicePool | None,
        lookback: int,
    ) -> None: ...
    def new_cache(self) -> Cache: ...
    def blank_cache(self, num_slots: int, /) -> Cache: ...
    def run(self, inputs: _Inputs, only_reads: bool, launch: Callable[[DevicePass], None], /) -> None: ...

class Sampler:
    """csrc/layers/sampler.h describes these methods."""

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
        inverse_temperature: float,
        min_p: float = 0.0,
    ) -> tuple[list[int], list[float]]: ...
    def softmax(self, logits: NDArray[np.float32], scale: float, result: NDArray[np.float32]) -> None: ...
    def log_sum_exp(self, logits: NDArray[np.float32], /) -> float: ...
