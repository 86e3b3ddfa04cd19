"""Reads a model's weights, and puts each part where a `Placement` says."""

from collections.abc import Callable, Mapping

from specrace import _native
from specrace.backends.gpu.gpu_backend import Stages
from specrace.backends.gpu.layers import Layer, PerLayerEmbedding
from specrace.backends.gpu.networks import HostFeedForward
from specrace.backends.gpu.placement import Placement
from specrace.backends.gpu.recording import Gpu
from specrace.backends.gpu.runner import HostParts
from specrace.backends.gpu.stack import DeviceStack, OutputLayer
from specrace.backends.gpu.variants import Tuning
from specrace.backends.gpu.weights import DeviceParts
from specrace.backends.native.assembly import Blocks, Parts, caches_floats, stacks_of
from specrace.backends.native.head_ops import HostLinear, host_norm
from specrace.backends.native.weights import Formats, WeightLoader, has_tied_embeddings, matrix_bytes
from specrace.models.spec import ModelSpec, TensorMap


def assemble(
    spec: ModelSpec,
    tensors: TensorMap,
    formats: Formats,
    placement: Placement,
    tunings: Mapping[str, Tuning],
    isa: str,
    pool: _native.ThreadPool,
    progress: Callable[[float], None],
) -> Stages:
    """`tunings` go by the devices' names."""
    done, total = 0, sum(matrix_bytes(spec, formats).values())

    def fill(loader: WeightLoader) -> None:
        nonlocal done
        first, done = done, done + loader.num_unfilled_bytes
        loader.fill(isa, pool.size, lambda share: progress(min(1, (first + share * (done - first)) / total)))

    def parts_of(gpu: Gpu, index: int | None) -> DeviceParts:
        return DeviceParts(gpu, Parts(spec, tensors, formats, index), fill)

    on_host, operations = WeightLoader(), _native.RowOperations(isa, pool, spec.hidden_size)
    output_role = "embedding" if has_tied_embeddings(spec, tensors) else "lm_head"
    stacks = []
    for stage in placement.stages:
        gpu, layers = Gpu(stage.runtime, tunings[stage.runtime.info.name]), dict[int, Layer]()
        for index in stage.layers:
            half = None
            if index in placement.host_experts:
                half = HostFeedForward(Blocks(spec, tensors, formats, on_host, index).feed_forward(), operations)
            parts, floats = parts_of(gpu, index), caches_floats(spec, formats)
            layers[index] = Layer(parts, keeps_pages=bool(spec.long_rope_start), caches_floats=floats, on_host=half)
        outer, output = parts_of(gpu, None), None
        if stage is placement.stages[-1] and not placement.has_host_output:
            output = OutputLayer(outer.norm("final_norm"), outer.matrix(output_role))
        stacks.append(DeviceStack(gpu, spec, layers, PerLayerEmbedding(outer) if spec.per_layer_size else None, output))

    blocks, num_first = Blocks(spec, tensors, formats, on_host, None), placement.stages[0].layers.start
    first_layers = [blocks.first_stage(own) for own in stacks_of(spec, tensors, formats, on_host, num_first) if own]
    host_output = None
    if placement.has_host_output:
        final_norm = host_norm(blocks.norm("final_norm"), operations)
        host_output = final_norm, HostLinear(blocks.matrix(output_role), operations)
    table = blocks.matrix("per_layer_embedding") if spec.per_layer_size else None
    host = HostParts(operations, blocks.matrix("embedding"), table, host_output)
    fill(on_host)
    return Stages(host, first_layers, stacks, isa, pool)
