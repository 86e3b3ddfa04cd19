"""Layers that lie on one device and share a cache. A pass is a few copies, one replay and one wait."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, ForwardInput
from specrace.backends.gpu.launches import NO_NORM, Launches, Rows, Workspace, bucket
from specrace.backends.gpu.layers import Layer, PerLayerEmbedding
from specrace.backends.gpu.mixers import SEGMENT, Attention, PassSizes
from specrace.backends.gpu.networks import FeedForward
from specrace.backends.gpu.pages import SLOTS_PER_PAGE, LayerPages, PageCopy, Pool
from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.recording import Gpu, Recording
from specrace.backends.gpu.weights import DeviceMatrix, Norm
from specrace.backends.head_ops import Sublayer
from specrace.backends.native.disk_cache import CacheBuffers
from specrace.backends.native.spec_backend import USUAL_RECORDS
from specrace.models.spec import ModelSpec

Floats = NDArray[np.float32]
MAX_ROWS = 512
_MAX_SPLIT_ROWS = 64  # More rows keep a GPU busy without attending to segments side by side.
_MAX_PARTIALS = 2048  # The rows times their early segments.


class OutputLayer(NamedTuple):
    norm: Norm
    matrix: DeviceMatrix


class Job(NamedTuple):
    """What a pass yields beside the cache: the residual stream, logits of all panels or of some, or nothing."""

    result: Literal["hidden", "logits", "panels", "nothing"]
    taps: tuple[int, ...] = ()
    has_attention_inputs: bool = False  # The first layer's attention reads the buffer of that name.
    sublayer: Sublayer | None = None  # Only this runs, from the buffer "sublayer inputs" to the residual stream's.
    is_short: bool = False  # RoPE takes LongRoPE's frequencies for short texts.


class Results(NamedTuple):
    hidden: Floats  # The shape is [row, padded hidden size]. It is empty unless the job asks for it.
    taps: Floats  # The shape is [row, tap, hidden size].


class DeviceStack:
    """`layers` go by their indexes in `spec`. With a `source`, they read its caches and have none of their own."""

    def __init__(
        self,
        gpu: Gpu,
        spec: ModelSpec,
        layers: Mapping[int, Layer],
        per_layer: PerLayerEmbedding | None = None,
        output: OutputLayer | None = None,
        source: "DeviceStack | None" = None,
    ) -> None:
        self.gpu, self.spec, self.layers, self.per_layer, self.output = gpu, spec, layers, per_layer, output
        self.workspace, self._source = Workspace(gpu), source
        self._recordings: dict[tuple[object, ...], Recording] = {}
        attentions = [layer.mixer for layer in layers.values() if isinstance(layer.mixer, Attention)]
        self._ropes = {
            mixer.angles: [_native.Rope(own, rope.scale) for own in (rope.frequencies, rope.short_frequencies)]
            for mixer in attentions
            if (rope := mixer.spec.rope).frequencies
        }
        slots = {index: layer.mixer.slots() for index, layer in layers.items()}
        self.pools: dict[str, Pool] = {
            name: Pool(gpu, size, users)
            for name, size in SLOTS_PER_PAGE.items()
            if (users := {index: own[name] for index, own in slots.items() if name in own})
        }
        window = max((mixer.spec.window for mixer in attentions if "sliding" in mixer.slots()), default=0)
        full, sliding, states, records = (self.pools.get(name) for name in SLOTS_PER_PAGE)
        lookback = max((layer.mixer.lookback for layer in layers.values()), default=0)
        numbers = [pool.numbers if pool else None for pool in (full, sliding, states, records)]
        self.caches = _native.DeviceCaches(numbers[0], numbers[1], window, numbers[2], numbers[3], lookback)
        sizes = [pool.slot_bytes if pool else 0 for pool in (full, sliding, states, records)]
        self.cache_size = CacheSize(sizes[0], sizes[1], window, sizes[2] + USUAL_RECORDS * sizes[3])

    def before(self, end: int) -> "DeviceStack":
        """Return a stack without the layers from `end` on. It shares the weights."""
        layers = {index: layer for index, layer in self.layers.items() if index < end}
        return DeviceStack(self.gpu, self.spec, layers, self.per_layer, self.output)

    def new_cache(self) -> Cache:
        return self.caches.new_cache()

    def blank_cache(self, num_slots: int) -> Cache:
        return self.caches.blank_cache(num_slots)

    def buffers(self, cache: Cache) -> list[CacheBuffers]:
        full, sliding, recurrent = cast(_native.Cache, cache).buffers()
        names = ["states"] * ("states" in self.pools) + ["records"] * len(recurrent)
        states = [PageCopy(self.pools[name], page) for name, page in zip(names, recurrent, strict=False)]
        full_pages = [PageCopy(self.pools["full"], page) for page in full]
        return [(full_pages, [PageCopy(self.pools["sliding"], page) for page in sliding], states)]

    def warm_up(self, job: Job) -> None:
        """Compile what any call may need, and take the memory of the largest, so that no request waits for either."""
        for power in reversed(range(MAX_ROWS.bit_length())):
            self.recording(job, 2**power, min(2**power, 16), PassSizes(0, 2**power, 1)).compile()

    def run(
        self,
        inputs: Sequence[ForwardInput],
        uploads: Mapping[str, NDArray[np.generic]],
        job: Job,
        reads: Sequence[tuple[NDArray[np.generic], int]] = (),
    ) -> Results:
        """`uploads` go to the buffers of those names. `reads` are arrays to fill from these bytes of the logits."""
        runtime, owner = self.gpu.runtime, self._source or self
        num_rows = sum(len(given.tokens) for given in inputs)
        num_logits_rows = sum(len(given.logits_indices) for given in inputs)
        results = Results(
            np.empty((num_rows if job.result == "hidden" else 0, padded(self.spec.hidden_size)), np.float32),
            np.empty((num_rows, len(job.taps), self.spec.hidden_size), np.float32),
        )

        def launch(described: _native.DevicePass) -> None:
            rows = bucket(num_rows)
            num_early = min(bucket(described.most_old_slots // SEGMENT), _MAX_PARTIALS // rows)
            num_early *= rows <= _MAX_SPLIT_ROWS
            sizes = PassSizes(num_early, bucket(described.num_steps), bucket(described.num_scratch_states))
            recording = self.recording(job, rows, bucket(num_logits_rows), sizes)
            for pool in owner.pools.values():
                pool.make_moves()
            for name, values in {"batch": described.table, **uploads}.items():
                self.workspace[name].write(values)
            self._write_angles(described.positions, is_short=job.is_short)
            recording.replay(num_rows)
            for name, values in zip(("hidden", "taps"), results, strict=True):
                if values.size:
                    runtime.read(self.workspace[name].buffer, values)
            for part, offset in reads if num_logits_rows else ():
                runtime.read(self.workspace["logits"].buffer, part, offset)
            runtime.wait()

        with self.gpu.lock:
            owner.caches.run(inputs, self._source is not None, launch)
        return results

    def recording(self, job: Job, num_rows: int, num_logits_rows: int, sizes: PassSizes) -> Recording:
        key = job._replace(is_short=False), num_rows, num_logits_rows * (job.result in ("logits", "panels")), sizes
        if key not in self._recordings:
            self._recordings[key] = Recording(self.gpu.runtime, self._list(job, num_rows, num_logits_rows, sizes).steps)
        return self._recordings[key]

    def _list(self, job: Job, num_rows: int, num_logits_rows: int, sizes: PassSizes) -> Launches:
        to, size = Launches(self.workspace, num_rows), self.spec.hidden_size
        hidden = to.rows("hidden", size)
        if job.sublayer:
            index, is_attention = job.sublayer
            layer, rows, total = self.layers[index], to.rows("sublayer inputs", size), hidden._replace(is_empty=True)
            if is_attention:
                layer.mixer.add(to, rows, NO_NORM, total, self._pages_of(index), sizes)
            else:
                cast(FeedForward, layer.feed_forward).block.add(to, rows, NO_NORM, total)
            return to
        if job.result == "nothing":
            for index, layer in self.layers.items():
                layer.add_caching(to, hidden, self._pages_of(index), sizes, has_norm=False)
            return to

        def add_tap(tap: int, norm: Norm) -> None:
            for column in (column for column, wanted in enumerate(job.taps) if wanted == tap):
                stride = len(job.taps) * size
                to.copy(hidden, norm, 1, to.words("taps", num_rows * stride), stride, column * size)

        if self.per_layer:
            self.per_layer.add(to)
        # A chunk amid a prompt needs no logits, so it ends once its tokens have reached the cache and the taps.
        last_caching = max((index for index, layer in self.layers.items() if layer.mixer.slots()), default=-1)
        last_needed = max([last_caching, *job.taps]) if job.result != "hidden" and not num_logits_rows else None
        for index, layer in self.layers.items():
            add_tap(index, NO_NORM)
            if index == last_needed:
                layer.add_caching(to, hidden, self._pages_of(index), sizes, has_norm=True)
                return to
            mixer_inputs = hidden
            if job.has_attention_inputs and index == 0 and isinstance(layer.mixer, Attention):
                mixer_inputs = to.rows("attention inputs", layer.mixer.spec.input_size or size)
            layer.add(to, hidden, mixer_inputs, self._pages_of(index), sizes)
        if self.output:
            for tap in set(job.taps) - self.layers.keys():  # Only the tap after the last layer is left.
                add_tap(tap, self.output.norm)
            if num_logits_rows:
                to.steps += self._list_logits(self.output, hidden, num_logits_rows, job).steps
        return to

    def _list_logits(self, output: OutputLayer, hidden: Rows, num_rows: int, job: Job) -> Launches:
        to, spec = Launches(self.workspace, num_rows, is_for_logits=True), self.spec
        inputs = to.prepare(hidden, output.norm, [output.matrix])
        to.logits(output.matrix, inputs, spec.logit_scale, spec.logit_cap, has_panels=job.result == "panels")
        return to

    def _pages_of(self, index: int) -> LayerPages:
        mixer = self.layers[index].mixer
        if isinstance(mixer, Attention) and mixer.spec.kv_source is not None:
            index = mixer.spec.kv_source
        pools = (self._source or self).pools
        return {name: pool.buffers[index] for name, pool in pools.items() if index in pool.buffers}

    def _write_angles(self, positions: list[int], *, is_short: bool) -> None:
        """RoPE's angles need doubles, which many GPUs lack. Rows that read a cache stand after its last token."""
        positions = [position + 1 for position in positions] if self._source else positions
        for name, sides in self._ropes.items():
            angles = np.empty(len(positions) * 2 * len(name[0]), np.float32)
            sides[is_short].write_angles(positions, angles)
            self.workspace[name].write(angles)
