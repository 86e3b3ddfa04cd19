"""Decides where each layer of a model goes, by the memory that is free.

The last layers and the output layer go to the first GPU, earlier ones to the next, and what is left to the CPU, which
always has the embeddings. A token reads few of a layer's experts, so those are the first to stay on the CPU.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.runtime import Runtime
from specrace.backends.loader import WORKING_BYTES
from specrace.backends.native.spec_backend import USUAL_RECORDS
from specrace.backends.native.weights import Formats, matrix_bytes
from specrace.backends.resources import Device, free_bytes
from specrace.checkpoints.tensors import bytes_of
from specrace.models.spec import EMBEDDING, LM_HEAD, AttentionSpec, LayerSpec, ModelSpec, Place

USUAL_TOKENS = 8192  # Unless the user sets a context, the weights leave room for a cache of this length.
_FEED_FORWARD_ROLES = ("gate", "up", "down", "router", "expert_", "shared_")
# For each loaded model, what it needs on each device for its caches and its work. Later models leave that alone.
KEPT_FREE = weakref.WeakKeyDictionary[object, Mapping[str, int]]()


class Stage(NamedTuple):
    runtime: Runtime
    layers: range
    weight_bytes: int
    spare_bytes: int  # This much stays free for the caches and the work.


class Placement(NamedTuple):
    stages: Sequence[Stage]  # They are in the order of their layers. The CPU has any layers before the first's.
    host_experts: frozenset[int] = frozenset()  # These layers of the stages leave their feed-forward half on the CPU.
    has_host_output: bool = False

    def describe(self, num_layers: int) -> str:
        first = self.stages[0].layers.start if self.stages else num_layers
        counts = {"the CPU": first}
        for runtime, layers, *_ in self.stages:
            counts[f"{runtime.info.name} ({runtime.info.label})"] = len(layers)
        parts = [f"{count} layer{'s' * (count > 1)} on {where}" for where, count in counts.items() if count]
        parts += [f"the experts of {len(self.host_experts)} of them on the CPU"] * bool(self.host_experts)
        return ", ".join(parts + ["the output layer on the CPU"] * self.has_host_output)


def device_of(runtime: Runtime) -> Device:
    return Device(runtime.info.name, runtime.free_bytes)


def room_for_weights(runtime: Runtime) -> float:
    kept = sum(by_device.get(runtime.info.name, 0) for by_device in list(KEPT_FREE.values()))
    return (free_bytes(device_of(runtime)) or 0) - kept - WORKING_BYTES


def plan(spec: ModelSpec, formats: Formats, runtimes: Sequence[Runtime], max_model_len: int | None) -> Placement:
    """Return the placement with the fewest layers on the CPU, and among those the fewest experts."""
    planner = _Planner(spec, formats, runtimes, min(max_model_len or USUAL_TOKENS, spec.max_positions))
    with_experts = [index for index, layer in enumerate(spec.layers) if layer.moe]
    placements = (planner.fill(frozenset(with_experts[:count])) for count in range(len(with_experts) + 1))
    best = next(placements)
    while _num_on_gpus(best) < len(spec.layers) and (other := next(placements, None)):
        best = max(best, other, key=_num_on_gpus)
    return best


def _num_on_gpus(placement: Placement) -> int:
    return sum(len(stage.layers) for stage in placement.stages)


class _Planner:
    def __init__(self, spec: ModelSpec, formats: Formats, runtimes: Sequence[Runtime], num_tokens: int) -> None:
        self._spec, self._rooms = spec, [(runtime, room_for_weights(runtime)) for runtime in runtimes]
        sizes = matrix_bytes(spec, formats)
        self._by_layer = [
            {place.role: size for place, size in sizes.items() if place.layer == index}
            for index in range(len(spec.layers))
        ]
        self._caches = [_cache_bytes(layer, spec.hidden_size, num_tokens) for layer in spec.layers]
        self._output_bytes = bytes_of(
            spec.vocab_size * spec.hidden_size, formats[LM_HEAD if sizes[LM_HEAD] else EMBEDDING]
        )
        self._shared_bytes = sizes.get(Place("per_layer_projection"), 0)

    def fill(self, host_experts: frozenset[int]) -> Placement:
        stages, end, has_host_output = list[Stage](), len(self._spec.layers), False
        for runtime, room in self._rooms:
            # The output layer is worth its room only if a layer fits beside it.
            for takes_output in [False] if stages else [True, False]:
                if stage := self._stage(runtime, room, end, host_experts, takes_output=takes_output):
                    has_host_output |= not stages and not takes_output
                    stages.insert(0, stage)
                    end = stage.layers.start
                    break
        return Placement(stages, frozenset(index for index in host_experts if index >= end), has_host_output)

    def _stage(
        self, runtime: Runtime, room: float, end: int, host_experts: frozenset[int], *, takes_output: bool
    ) -> Stage | None:
        """Return the longest run of layers before `end` that fits."""
        spec, found, limit = self._spec, None, runtime.info.max_buffer_bytes
        weights, caches, lowest_source = self._shared_bytes + self._output_bytes * takes_output, 0, end
        for index in reversed(range(end if self._output_bytes * takes_output <= limit else 0)):
            own = [
                size
                for role, size in self._by_layer[index].items()
                if index not in host_experts or not role.startswith(_FEED_FORWARD_ROLES)
            ]
            weights, caches = weights + sum(own), caches + self._caches[index]
            # An engine gives its caches half of the free memory. Logits of 256 rows are the largest of the work.
            spare = 2 * caches + 256 * 4 * padded(spec.vocab_size) * takes_output
            if weights + spare > room or max(own) > limit:
                break
            mixer = spec.layers[index].mixer
            if isinstance(mixer, AttentionSpec) and mixer.kv_source is not None:
                lowest_source = min(lowest_source, mixer.kv_source)
            if index <= lowest_source:  # A layer stays with the one whose keys and values it reads.
                found = Stage(runtime, range(index, end), weights, spare)
        return found


def _cache_bytes(layer: LayerSpec, hidden: int, num_tokens: int) -> int:
    mixer = layer.mixer
    if isinstance(mixer, AttentionSpec):
        per_token = 4 * mixer.num_kv_heads * padded(mixer.head_dim) if mixer.kv_source is None else 0
        return per_token * min(num_tokens, 5 * mixer.window)
    state, record = mixer.cache_floats(hidden)
    return 5 * 4 * (state + USUAL_RECORDS * record)  # A text has up to four snapshots.
