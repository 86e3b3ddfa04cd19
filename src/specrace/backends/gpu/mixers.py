"""What a block that lets tokens see each other must do, and attention. The others are in recurrent.py."""

import math
from typing import NamedTuple, Protocol

from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import NO_NORM, Inputs, Launches, Rows
from specrace.backends.gpu.pages import LayerPages, Slot
from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.weights import DeviceParts, Norm
from specrace.models.spec import AttentionSpec

SEGMENT = 256


class PassSizes(NamedTuple):
    """Upper bounds for what a pass needs beside its rows."""

    early_segments: int = 0
    steps: int = 0
    scratch_states: int = 0


class Mixer(Protocol):
    """A mixer uploads its weights when it is made."""

    lookback: int  # It reads the records of this many ancestors.

    def slots(self) -> dict[str, Slot]:
        """Return what a slot takes in each pool of the cache."""

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
        """List its launches. Without a `total`, they need only fill the cache."""


class Attention:
    lookback = 0

    def __init__(self, parts: DeviceParts, spec: AttentionSpec, *, slides: bool, caches_floats: bool) -> None:
        self.spec, self.slides, self.caches_floats = spec, slides, caches_floats
        self.angles = tuple(spec.rope.frequencies), spec.rope.scale  # Layers with one name for this buffer share it.
        self._projection, self._output = parts.side_by_side("query", "key", "value"), parts.matrix("output")
        self._query_norm, self._key_norm, self._value_norm = map(parts.norm, ["query_norm", "key_norm", "value_norm"])
        self._sinks = parts.vector("sinks")

    def slots(self) -> dict[str, Slot]:
        key_bytes = self.spec.num_kv_heads * padded(self.spec.head_dim) * (4 if self.caches_floats else 2)
        has_keys = self.spec.kv_source is None
        return {"sliding" if self.slides else "full": Slot(2 * key_bytes, key_bytes)} if has_keys else {}

    def add(
        self, to: Launches, rows: Rows, norm: Norm, total: Rows | None, pages: LayerPages, sizes: PassSizes
    ) -> None:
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
        options = self._options(projected, num_early)
        common = options, projected.memory, angles, cache, partials, self._query_norm.weights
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
