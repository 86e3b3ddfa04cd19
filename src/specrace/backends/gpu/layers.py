"""A decoder layer on a device, and the parts that Gemma 4's per-layer embeddings add to a model."""

from specrace.backends.gpu import programs
from specrace.backends.gpu.launches import NO_NORM, Launches, Rows
from specrace.backends.gpu.mixers import Attention, Mixer, PassSizes
from specrace.backends.gpu.networks import FeedForward, HostFeedForward
from specrace.backends.gpu.pages import LayerPages
from specrace.backends.gpu.recurrent import RECURRENT_MIXERS
from specrace.backends.gpu.weights import DeviceParts
from specrace.backends.native.assembly import frees_old_pages
from specrace.models.spec import AttentionSpec


class Layer:
    """`on_host` takes the place of the layer's own feed-forward half. A head's layer may read the cache of `source`."""

    def __init__(
        self,
        parts: DeviceParts,
        *,
        keeps_pages: bool,
        caches_floats: bool,
        on_host: HostFeedForward | None = None,
        source: "Layer | None" = None,
    ) -> None:
        self._model, self._index, spec = parts.spec, parts.host.index or 0, parts.host.layer_spec
        self.mixer: Mixer
        if isinstance(spec.mixer, AttentionSpec):
            slides = frees_old_pages(parts.spec, spec.mixer) and not keeps_pages
            if source and isinstance(source.mixer, Attention):
                slides = source.mixer.slides
            self.mixer = Attention(parts, spec.mixer, slides=slides, caches_floats=caches_floats)
        else:
            self.mixer = RECURRENT_MIXERS[spec.mixer.block()[0]](parts, spec.mixer)
        self._norm, self._output_norm = parts.norm("attention_norm"), parts.norm("attention_output_norm")
        self.feed_forward = on_host or FeedForward(parts, spec)
        self._output_scale = float(parts.host.floats("output_scale").prod())
        if self._model.per_layer_size:
            self._per_layer = parts.matrix("per_layer_gate"), parts.matrix("per_layer_down")
            self._per_layer_norm = parts.norm("per_layer_output_norm")

    def add(self, to: Launches, hidden: Rows, mixer_inputs: Rows, pages: LayerPages, sizes: PassSizes) -> None:
        def mix(total: Rows) -> None:
            self.mixer.add(to, mixer_inputs, self._norm, total, pages, sizes)

        to.join(hidden, mix, self._output_norm, self._model.residual_scale)
        self.feed_forward.add(to, hidden)
        if size := self._model.per_layer_size:
            gate, down = self._per_layer
            gates = to.project("projected", [gate], to.prepare(hidden, NO_NORM, [gate]))
            vectors = Rows(to.workspace["per-layer vectors"], size * len(self._model.layers))
            gated = to.gate_rows(gates, 0, vectors, self._index * size, (1, size), NO_NORM, self._model.activation)
            inputs = to.prepare(gated, NO_NORM, [down])
            to.join(hidden, lambda total: to.add_product(down, inputs, total), self._per_layer_norm, 1)
        if self._output_scale != 1:
            to.copy(hidden, NO_NORM, self._output_scale, hidden.memory, hidden.stride)

    def add_caching(self, to: Launches, hidden: Rows, pages: LayerPages, sizes: PassSizes, *, has_norm: bool) -> None:
        """List only what the cache needs."""
        self.mixer.add(to, hidden, self._norm if has_norm else NO_NORM, None, pages, sizes)


class PerLayerEmbedding:
    """The table stays in main memory. The buffers "embedded" and "looked up" get a token's rows of both embeddings."""

    def __init__(self, parts: DeviceParts) -> None:
        self._spec = parts.spec
        self._projection, self._norm = parts.matrix("per_layer_projection"), parts.norm("per_layer_norm")

    def add(self, to: Launches) -> None:
        spec, matrices = self._spec, [self._projection]
        inputs = to.prepare(to.rows("embedded", spec.hidden_size), NO_NORM, matrices)
        vectors = to.project("per-layer vectors", matrices, inputs)
        sources = vectors.memory, to.rows("looked up", vectors.size).memory, vectors.stride
        groups, sizes = [to.num_rows, len(spec.layers)], (spec.per_layer_size, spec.hidden_size)
        to.add(programs.rows(to.threads), "mix_per_layer", groups, *sources, *sizes, *self._norm)
