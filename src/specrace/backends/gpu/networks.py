"""The feed-forward half of a layer: a dense network, experts, or both. It may also stay on the CPU."""

import math

import numpy as np

from specrace import _native
from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import Inputs, Launches, Routing, Rows
from specrace.backends.gpu.programs import padded
from specrace.backends.gpu.variants import VARIANTS
from specrace.backends.gpu.weights import DeviceParts, Norm
from specrace.models.spec import LayerSpec, MoeSpec


class Network:
    """With `num_experts`, each matrix holds that of every expert."""

    def __init__(self, parts: DeviceParts, prefix: str = "", num_experts: int = 1) -> None:
        self.matrices = [parts.matrix(prefix + role, num_experts) for role in ("gate", "up", "down")]
        self._activation = parts.spec.activation

    def add(self, to: Launches, rows: Rows, norm: Norm, total: Rows) -> None:
        inputs = to.prepare(rows, norm, self.matrices[:2])
        to.add_product(self.matrices[2], to.gate(self.matrices, inputs, self._activation), total)

    def store(self, to: Launches, inputs: Inputs, results: Rows, routing: Routing | None = None) -> None:
        gated = to.gate(self.matrices, inputs, self._activation, routing)
        to.store_product(self.matrices[2], gated, results, routing and routing._replace(choices_per_row=1))


class Experts:
    def __init__(self, parts: DeviceParts, spec: MoeSpec) -> None:
        self._spec, self._experts = spec, Network(parts, "expert_", spec.num_experts)
        self._shared = Network(parts, "shared_") if spec.shared_size else None
        self._router, self._router_norm = parts.side_by_side("router", "shared_weight"), parts.norm("router_norm")
        self._gate_column = padded(spec.num_experts) if parts.host.has("shared_weight") else 0
        self._selection_biases = parts.vector("selection_bias")
        self._scales = parts.gpu.upload(parts.host.expert_scales())

    def add(self, to: Launches, rows: Rows, norm: Norm, total: Rows) -> None:
        spec, program = self._spec, programs.experts(to.threads)
        readers = [*self._router, *self._experts.matrices[:2], *(self._shared.matrices[:2] if self._shared else [])]
        if self._router_norm.weights is None:
            scores = to.project("scores", self._router, inputs := to.prepare(rows, norm, readers))
        else:
            scores = to.project("scores", self._router, to.prepare(rows, self._router_norm, self._router))
            inputs = to.prepare(rows, norm, readers)
        num_choices = to.num_rows * spec.experts_per_token
        ranked, experts, weights = (to.words(name, num_choices) for name in ("ranked", "experts", "weights"))
        keys = scores.memory
        if spec.has_sigmoid_scores:
            keys, shape = to.rows("ranking keys", scores.size).memory, (scores.stride, spec.num_experts)
            to.add(program, "sigmoid_scores", [to.num_rows], scores.memory, *shape, self._selection_biases, keys)
        options = spec.num_experts, spec.experts_per_token, spec.renormalizes, spec.has_sigmoid_scores, self._scales
        ranking = scores.memory, keys, scores.stride
        to.add(program, "choose_experts", [to.num_rows], *ranking, *options, ranked, experts, weights)

        variant = to.variant(self._experts.matrices[0].format, math.ceil(num_choices / spec.num_experts))
        tile_rows = VARIANTS[variant].tile_rows
        num_tiles = min(num_choices, num_choices // tile_rows + spec.num_experts)
        tiles, counts = to.words("tiles", 1 + num_tiles * (2 + tile_rows)), to.words("counts", spec.num_experts)
        to.add(program, "group_by_expert", [1], experts, *options[:2], tile_rows, counts, tiles)
        outputs, shared = to.rows("experts' outputs", total.size, num_choices), None
        self._experts.store(
            to, inputs, outputs, Routing(variant, tiles, num_tiles, num_choices, spec.experts_per_token)
        )
        if self._shared:
            self._shared.store(to, inputs, shared := to.rows("shared outputs", total.size))
        sources = outputs.memory, weights, spec.experts_per_token, shared and shared.memory
        gate = scores.memory, scores.stride, self._gate_column
        groups = to.num_rows, math.ceil(total.size / to.threads)
        to.add(program, "add_experts", groups, *sources, *gate, total.size, total.is_empty, total.memory)


class NetworkBesideExperts:
    def __init__(self, parts: DeviceParts, spec: MoeSpec) -> None:
        self._dense, self._experts = Network(parts), Experts(parts, spec)
        self._norms = [parts.norm(role) for role in ("dense_output_norm", "moe_norm", "moe_output_norm")]

    def add(self, to: Launches, rows: Rows, norm: Norm, total: Rows) -> None:
        after_dense, before_experts, after_experts = self._norms
        to.join(total, lambda own: self._dense.add(to, rows, norm, own), after_dense, 1, "part")
        total = total._replace(is_empty=False)
        to.join(total, lambda own: self._experts.add(to, rows, before_experts, own), after_experts, 1, "part")


class FeedForward:
    def __init__(self, parts: DeviceParts, spec: LayerSpec) -> None:
        kind = NetworkBesideExperts if spec.intermediate_size else Experts
        self.block = kind(parts, spec.moe) if spec.moe else Network(parts)
        self._norm, self._output_norm = parts.norm("mlp_norm"), parts.norm("mlp_output_norm")
        self._scale = parts.spec.residual_scale

    def add(self, to: Launches, hidden: Rows) -> None:
        to.join(hidden, lambda total: self.block.add(to, hidden, self._norm, total), self._output_norm, self._scale)


class HostFeedForward:
    """The residual stream goes to the CPU and back, which costs a wait in each layer."""

    def __init__(self, half: _native.FeedForward, operations: _native.RowOperations) -> None:
        self._half, self._operations = half, operations

    def add(self, to: Launches, hidden: Rows) -> None:
        runtime = to.workspace.gpu.runtime

        def run(num_rows: int) -> None:
            runtime.read(hidden.memory.buffer, rows := np.empty((num_rows, hidden.stride), np.float32))
            runtime.wait()
            self._operations.add_feed_forward(self._half, rows)
            hidden.memory.write(rows)

        to.steps.append(run)
