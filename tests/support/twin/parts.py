"""Constants: a checkpoint's matrices, norms and vectors, by their roles."""

from decimal import Context, Decimal

from support.twin.floats import add, div, single, sqrt
from support.twin.functions import norm
from support.twin.products import product
from support.twin.weights import format_for, read_weights

from specrace.checkpoints import Checkpoint
from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint
from specrace.models.families import gguf_layouts, read_spec
from specrace.models.spec import EMBEDDING, LM_HEAD, Place
from specrace.models.tensor_map import map_tensors, text_model_names


def read_model(path, option="stored"):
    """Return the parts of a folder or a GGUF file that belong to no layer. `option` is that of `--weights`."""
    checkpoint = Checkpoint.open(path) if path.is_dir() else GgufCheckpoint(path, gguf_layouts())
    spec = read_spec(checkpoint.config, checkpoint.name, checkpoint.config_name, None)
    tensors = map_tensors(checkpoint, spec, text_model_names(checkpoint.tensors()))
    return Parts(spec, {LM_HEAD: tensors[EMBEDDING]} | tensors, option)


class Parts:
    """The tensors of one layer, or with no layer those of the whole model."""

    def __init__(self, spec, tensors, option, layer=None):
        self.spec, self._tensors, self._option, self._layer = spec, tensors, option, layer

    def of_layer(self, layer):
        return Parts(self.spec, self._tensors, self._option, layer)

    def has(self, role):
        return Place(role, self._layer) in self._tensors

    def vector(self, role, expert=0):
        """Constants: a stored vector, widened, or None if the model lacks it."""
        return single(self._tensors[Place(role, self._layer)][expert].read_floats()) if self.has(role) else None

    def format(self, role):
        stored = [tensor.dtype.lower() for tensor in self._tensors[Place(role, self._layer)]]
        return format_for(role, stored, self._option)

    def times(self, role, x, expert=0):
        """Products: `matrix(x)`."""
        return product(self._weights(role, expert), x, self.vector(f"{role}.bias", expert))

    def look_up(self, role, tokens):
        """Weights: embeddings are looked up as values."""
        return self._weights(role).values()[tokens, : self._tensors[Place(role)][0].shape[1]]

    def norm(self, role, x):
        """Constants: a norm's weights."""
        weight = self.vector(role)
        if weight is not None and self.spec.norm_offset and role != "delta_norm":
            weight = add(weight, self.spec.norm_offset)
        return norm(x, weight, self.spec.norm_epsilon)

    def router_norm(self, x):
        """Constants: the router norm's weights."""
        return norm(x, div(self.vector("router_scale"), sqrt(self.spec.hidden_size)), self.spec.norm_epsilon)

    def decay_rates(self, are_logarithms):
        """Constants: the delta rule's rates."""
        stored = self.vector("delta_rates")
        if not are_logarithms:
            return stored
        return single([-float(Context(prec=30).exp(Decimal(each))) for each in stored.tolist()])

    def _weights(self, role, expert=0):
        return read_weights(self._tensors[Place(role, self._layer)][expert], self.format(role))
