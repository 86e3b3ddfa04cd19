"""The `Loader` of the GPU back end. It reads a model's files just as the native one does."""

import functools
import importlib.util
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from specrace.backends.gpu import devices
from specrace.backends.gpu.assembly import assemble
from specrace.backends.gpu.gpu_backend import GpuBackend
from specrace.backends.gpu.placement import KEPT_FREE, Placement, device_of, plan
from specrace.backends.gpu.stack import DeviceStack
from specrace.backends.loader import LoadConfig, UnsuitableError
from specrace.backends.model import Model, Progress
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.native.weights import choose_formats, matrix_bytes
from specrace.backends.resources import HOST, Device, Resources, free_bytes
from specrace.checkpoints import Checkpoint
from specrace.errors import SpecraceError
from specrace.models.spec import EMBEDDING, PER_LAYER_EMBEDDING
from specrace.utils.isa import chosen_isa

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

_log = logging.getLogger("specrace")


class GpuLoader(NativeLoader):
    backend_class = GpuBackend

    def __init__(self, config: LoadConfig, checkpoint: "Checkpoint | GgufCheckpoint") -> None:
        """Whatever the native back end would refuse is refused before any device is checked."""
        names = [devices.AUTO if config.backend == "auto" else devices.ANY]
        if config.device is not None:
            names = devices.names_in(config.device, config.device_option)
        super().__init__(replace(config, device="cpu"), checkpoint)
        self._formats = choose_formats(self._stored, config.weights)
        suits_torch = config.backend == "auto" and not checkpoint.is_gguf and not config.insists_on_weights
        has_other_way = suits_torch and config.names_one_cuda and importlib.util.find_spec("torch") is not None
        self._tunings = devices.trusted_tunings(
            names, self._spec, self._formats, self._fits_on, option=config.device_option, has_other_way=has_other_way
        )
        if not self._tunings:
            raise UnsuitableError("no GPU is worth using", device="cpu")
        self._placement = Placement([])

    @property
    def spills_to_cpu(self) -> bool:
        """Whether a part of the model would run on the CPU, with the memory that is free now."""
        return not self._fits_on(list(self._tunings))

    def _fits_on(self, names: Sequence[str]) -> bool:
        placement = plan(self._spec, self._formats, list(map(devices.open_runtime, names)), self._config.max_model_len)
        is_split = placement.host_experts or placement.has_host_output
        return bool(placement.stages) and placement.stages[0].layers.start == 0 and not is_split

    def memory(self) -> Mapping[Device, int]:
        """Each call plans anew, for the memory that is free then. The devices' figures include room for a cache."""
        runtimes = [devices.open_runtime(name) for name in self._tunings]
        self._placement = placement = plan(self._spec, self._formats, runtimes, self._config.max_model_len)
        sizes = matrix_bytes(self._spec, self._formats)
        elsewhere = sum(sizes.values()) - sum(stage.weight_bytes for stage in placement.stages)
        on_host = max(elsewhere, sizes[EMBEDDING] + sizes.get(PER_LAYER_EMBEDDING, 0))
        on_host += sum(stage.weight_bytes for stage in placement.stages if stage.runtime.info.shares_host_memory)
        return {HOST: on_host} | {
            device_of(stage.runtime): stage.weight_bytes + stage.spare_bytes for stage in placement.stages
        }

    def load(self, resources: Resources, progress: Progress) -> Model:
        spec, name, placement, isa = self._spec, self.info.name, self._placement, chosen_isa()
        if not placement.stages:
            _log.warning("Running %s on the CPU, as %s has no room for it", name, " or ".join(self._tunings))
            return super().load(resources, progress)
        _log.info("Running %s with %s", name, placement.describe(len(spec.layers)))
        pool, report = self._thread_pool(resources), functools.partial(progress, name)
        try:
            stages = assemble(spec, self._found[0], self._formats, placement, self._tunings, isa, pool, report)
            backend = GpuBackend(spec, stages, matrix_bytes(spec, self._formats))
        except MemoryError:
            raise SpecraceError(f"out of memory while loading {name}; free some, or use --device cpu") from None
        last = placement.stages[-1].runtime.info.name
        backend.check_head = lambda *head: devices.trusted_tunings([last], *head)[last]
        KEPT_FREE[backend] = {stage.runtime.info.name: stage.spare_bytes for stage in placement.stages}
        layout = "gpu", [stage.layers for stage in placement.stages]
        model = self._model(backend, self._formats, _cache_device(backend, stages.stacks), layout)
        return replace(model, gpus=[f"{runtime.info.name} ({runtime.info.label})" for runtime, *_ in placement.stages])


def _cache_device(backend: GpuBackend, stacks: Sequence[DeviceStack]) -> Device:
    """A split model's caches are spread over devices, and the one that fills first sets their limit."""
    total = backend.cache_size.per_token + backend.cache_size.per_window_token
    parts = {
        device_of(stack.gpu.runtime): stack.cache_size.per_token + stack.cache_size.per_window_token for stack in stacks
    }
    parts = {device: size for device, size in (parts | {HOST: total - sum(parts.values())}).items() if size}
    if len(parts) <= 1:
        return next(iter(parts), device_of(stacks[-1].gpu.runtime))

    def room() -> int:
        return int(min((free_bytes(device) or 0) * total / size for device, size in parts.items()))

    return Device(" and ".join(device.name for device in parts), room)
