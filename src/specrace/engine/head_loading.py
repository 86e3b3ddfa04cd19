"""Finds a trained draft head, checks that it fits its target, and loads it onto the target's back end."""

import contextlib
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from specrace.backends.loader import ModelLoader
from specrace.backends.model import Model
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.native.tensor_map import map_tensors
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.head_checkpoint import HeadCheckpoint
from specrace.errors import SpecraceError, errors_about
from specrace.models.families import read_spec, text_config
from specrace.models.heads import mtp
from specrace.models.heads.methods import method_of, read_head_spec
from specrace.models.heads.spec import HeadSpec, TargetShape
from specrace.speculation.heads.assistant import load_assistant
from specrace.speculation.heads.dflash import load_dflash
from specrace.speculation.heads.eagle import load_eagle
from specrace.speculation.heads.head import Head, HeadWeights
from specrace.speculation.heads.medusa import load_medusa

_LOADERS: dict[str, Callable[[HeadWeights], Head]] = {
    **dict.fromkeys(["mtp", "eagle", "eagle3"], load_eagle),
    **dict.fromkeys(["dflash", "dspark"], load_dflash),
    "assistant": load_assistant,
    "medusa": load_medusa,
}
# Only training needs `t2d`. The acceptance model learns from the text what DSpark's confidence head estimates.
_UNNEEDED = ("t2d", "d2t", "masked_embedding.token_ordering", "confidence_head.")


def open_head(name: object) -> tuple[HeadCheckpoint, str] | None:
    """Return the checkpoint and its method, or None unless the name is a head's. A model's loader reports any error."""
    if isinstance(name, str | os.PathLike):
        with contextlib.suppress(SpecraceError):
            checkpoint = HeadCheckpoint.open(name)
            if checkpoint and (method := method_of(checkpoint.config, has_tokenizer=checkpoint.has_tokenizer)):
                return checkpoint, method
    return None


class SeparateHead:
    """A head with files of its own. For a native target, making one refuses a misfit before any weights are read."""

    def __init__(self, checkpoint: HeadCheckpoint, method: str, target: ModelLoader) -> None:
        self.name, self._checkpoint, self._method = checkpoint.name, checkpoint, method
        if isinstance(target, NativeLoader):
            spec = target.spec
            with errors_about(f"{self.name} cannot draft for {target.name}"):
                shape = TargetShape(spec.vocab_size, spec.hidden_size, len(spec.layers), spec)
                read_head_spec(method, checkpoint.config, shape)

    def load(self, target: Model, weights: str) -> Head:
        backend, subject = target.backend, f"{self.name} cannot draft for {target.name}"
        target_spec = backend.spec if isinstance(backend, NativeBackend) else None
        shape = TargetShape(backend.vocab_size, backend.hidden_size, backend.num_layers, target_spec)
        with errors_about(subject):
            read_head_spec(self._method, self._checkpoint.config, shape)
        stored = self._checkpoint.tensors()
        spec = read_head_spec(self._method, self._checkpoint.config, shape, stored)
        floats = {name: each for name, each in stored.items() if not name.startswith(_UNNEEDED)}
        if spec.method == "assistant" and "lm_head.weight" in floats:
            floats.pop("model.embed_tokens.weight", None)
        with errors_about(subject):
            tensors = map_tensors(self._checkpoint, spec.model, floats, spec.shapes, spec.optional)
            return _LOADERS[spec.method](
                HeadWeights(spec, tensors, _token_ids(spec, stored), backend.head_kit(weights))
            )


class MtpHead:
    """The head in the target's own files."""

    name = "mtp"

    def __init__(self, target: ModelLoader) -> None:
        if not self.may_exist(target):
            raise SpecraceError(
                "draft mtp needs a Qwen3.5 or a successor, given by name, whose files include its MTP head; "
                f"{target.name} has none that we can run, so use another draft"
            )
        assert target.checkpoint is not None
        self._checkpoint = target.checkpoint

    @staticmethod
    def may_exist(target: ModelLoader) -> bool:
        """Only the tensors can tell for sure, and they may not be downloaded yet."""
        checkpoint = target.checkpoint
        if checkpoint is None or text_config(checkpoint.config).get("model_type") not in mtp.MODEL_TYPES:
            return False
        return checkpoint.needs_download or bool(checkpoint.mtp_tensors())

    def load(self, target: Model, weights: str) -> Head:
        checkpoint = self._checkpoint
        if not (stored := checkpoint.mtp_tensors()):
            raise SpecraceError(f"{target.name} was saved without its MTP head; use files that have it")
        config = {**text_config(checkpoint.config), "quantization_config": None}  # Quantisers may skip the head.
        target_spec = read_spec(config, checkpoint.name, checkpoint.config_name)
        spec = mtp.read_mtp(target_spec._replace(vocab_size=target.backend.vocab_size))
        with errors_about("the MTP head cannot draft"):
            tensors = map_tensors(checkpoint, spec.model, stored, spec.shapes, spec.optional)
            return load_eagle(HeadWeights(spec, tensors, None, target.backend.head_kit(weights)))


def _token_ids(spec: HeadSpec, stored: dict[str, StoredTensor]) -> NDArray[np.intp] | None:
    """Return the target's token for each of a head's outputs, or the order of the tokens in its clusters."""
    if not spec.num_draft_tokens and not spec.clusters_per_step:
        return None
    name, size = ("d2t", spec.num_draft_tokens) if spec.num_draft_tokens else (_UNNEEDED[2], spec.model.vocab_size)
    if name not in stored or stored[name].shape != (size,):
        raise SpecraceError(f"it lacks the tensor {name} with {size} entries, which lists its tokens")
    token_ids = stored[name].read_integers() + (np.arange(size) if name == "d2t" else 0)  # `d2t` holds offsets.
    if token_ids.min() < 0 or token_ids.max() >= spec.model.vocab_size:
        raise SpecraceError(f"its tensor {name} lists tokens that the target does not have")
    return token_ids
