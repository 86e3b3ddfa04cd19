"""The blocks that let tokens see each other. Each uploads its weights, and lists its launches."""

import math
from typing import NamedTuple

from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import NO_NORM, Inputs, Launches, Rows
from specrace.backends.gpu.pages import LayerPages, Slot
from specrace.backends.gpu.programs import DELTA_THREADS, padded
from specrace.backends.gpu.weights import DeviceParts, Norm
from specrace.models.spec import Activation, AttentionSpec, DeltaSpec

SEGMENT = 256


class PassSizes(NamedTuple):
    """Upper bounds for what a pass needs beside its rows."""

    early_segments: int = 0
    steps: int = 0
    scratch_states: int = 0


class Attention:
    lookback = 0

    def __init__(self, parts: DeviceParts, spec: AttentionSpec, *, slides: bool, caches_floats: bool) -> None:
        self.spec, self.slides, self.caches_floats = spec, slides, caches_floats
        self.angles = tuple(spec.rope.frequencies), spec.rope.scale  # Layers with one name for this buffer share it.
        self._projection, self._output = parts.side_by_side("query", "key", "value"), parts.matrix("output")
        self._query_norm, self._key_norm, self._value_norm = map(parts.norm, ["query_norm", "key_norm", "value_norm"])
        self._sinks = parts.vector("sinks")

    def slots(self) -> dict[str, Slot]:
        """Return what a token takes in each pool of the cache."""
        key_bytes = self.spec.num_kv_heads * padded(self.spec.head_dim) * (4 if self.caches_floats else 2)
        has_keys = self.spec.kv_source is None
        return {"sliding" if self.slides else "full": Slot(2 * key_bytes, key_bytes)} if has_keys else {}

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
        """Without a `total`, it only stores the keys and values."""
        spec, is_plain = self.spec, to.tuning.has_plain_attention
        projected = to.project("projected", self._projection, to.prepare(rows, norm, self._projection))
        group_size = spec.num_heads // spec.num_kv_heads
        heads = 1 if is_plain else min(group_size, 4)
        program = programs.attention(to.threads, spec.head_dim, heads, caches_floats=self.caches_floats)
        groups = to.num_rows, spec.num_kv_heads * math.ceil(group_size / heads)
        num_early = 0 if is_plain or total is None else min(sizes.early_segments, spec.window // SEGMENT + 1)
        partials = to.words("partials", to.num_rows * spec.num_heads * num_early * (padded(spec.head_dim) + 2))
        angles = to.words(self.angles, to.num_rows * 2 * len(spec.rope.frequencies))
        cache = pages["sliding" if self.slides else "full"]
        common = (
            self._options(projected, num_early),
            projected.memory,
            angles,
            cache,
            partials,
            self._query_norm.weights,
        )
        if spec.kv_source is None or num_early:
            norms = self._key_norm.weights, self._value_norm.weights
            to.add(program, "store_and_attend_early", [*groups, 1 + num_early], *common, *norms)
        if total is None:
            return
        size = spec.num_heads * spec.head_dim
        if spec.head_dim % 32 == 0:
            inputs = to.inputs("inputs", size, [self._output])
            to.add(program, "attend", groups, *common, self._sinks, *inputs)
        else:
            attended = to.rows("attended", size)
            to.add(program, "attend", groups, *common, self._sinks, *Inputs(attended.memory, None))
            inputs = to.prepare(attended, NO_NORM, [self._output])
        to.add_product(self._output, inputs, total)

    def _options(self, projected: Rows, num_early_segments: int) -> tuple[float, ...]:
        """Return an Attention of kernels/attention.cl."""
        spec = self.spec
        keys_at = padded(spec.num_heads * spec.head_dim * (1 + spec.is_gated)) if spec.kv_source is None else 0
        values_at = keys_at + (0 if spec.keys_are_values else padded(spec.num_kv_heads * spec.head_dim))
        return (
            *(spec.num_heads, spec.num_kv_heads, spec.head_dim, 2 * len(spec.rope.frequencies), spec.window),
            *(self.slides, spec.is_gated, spec.sees_whole_block, spec.has_block_window, spec.scale_period),
            *(float(spec.scale), float(spec.scale_growth), self._query_norm.epsilon),
            *(projected.stride, keys_at, values_at, num_early_segments),
        )


class GatedDelta:
    def __init__(self, parts: DeviceParts, spec: DeltaSpec) -> None:
        self.spec, self.lookback = spec, spec.convolution_width - 1
        self._projection = parts.side_by_side("delta_qkv", "delta_beta", "delta_decay", "delta_gate")
        self._output, self._norm = parts.matrix("delta_output"), parts.norm("delta_norm")
        rates = parts.gpu.upload(parts.host.decay_rates())
        self._constants = parts.vector("delta_convolution"), rates, parts.vector("delta_step_biases")
        self._num_columns = spec.num_value_heads * spec.value_dim
        self._betas_at = padded(2 * spec.num_key_heads * spec.key_dim + self._num_columns)
        self._record_size = self._betas_at + 2 * padded(spec.num_value_heads)

    def slots(self) -> dict[str, Slot]:
        return {
            "states": Slot(4 * padded(self.spec.key_dim) * self._num_columns),
            "records": Slot(4 * self._record_size),
        }

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
        spec, program, key_size = self.spec, programs.delta_rule(self.spec.key_dim), padded(self.spec.key_dim)
        projected = to.project("projected", self._projection, to.prepare(rows, norm, self._projection))
        decays_at = self._betas_at + padded(spec.num_value_heads)
        options = *spec[:6], self._betas_at, decays_at, self._record_size, projected.stride
        step_size = 2 * spec.num_key_heads * key_size + self._num_columns + 2 * spec.num_value_heads
        vectors = to.rows("vectors", step_size, sizes.steps).memory
        groups = sizes.steps, 2 * spec.num_key_heads + spec.num_value_heads
        to.add(program, "convolve", groups, options, projected.memory, pages["records"], *self._constants, vectors)

        scratch = to.words("scratch states", sizes.scratch_states * key_size * self._num_columns)
        results, groups = to.rows("attended", self._num_columns), (to.num_rows, -(-self._num_columns // DELTA_THREADS))
        to.add(program, "advance", groups, options, vectors, pages["states"], scratch, results.memory)
        if total is not None:
            shape = spec.num_value_heads, spec.value_dim
            gated = to.gate_rows(projected, self._record_size, results, 0, shape, self._norm, Activation())
            to.add_product(self._output, to.prepare(gated, NO_NORM, [self._output]), total)
