"""Recognises a draft head by its config, checks that it fits its target, and loads it onto the target's back end."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specrace.backends.head_ops import HeadOps, head_ops_of
from specrace.backends.model import Model
from specrace.checkpoints import Checkpoint, StoredTensor, file_identity, layout
from specrace.checkpoints.checkpoint import BaseCheckpoint
from specrace.checkpoints.hub_cache import assets_folder
from specrace.checkpoints.resolve import is_gguf, model_folder, with_default_gguf
from specrace.checkpoints.tensors import list_tensors, refuse_lfs_pointer
from specrace.errors import SpecraceError, errors_about, first_line
from specrace.models.families import gguf_layouts, read_spec, text_config
from specrace.models.spec import ModelSpec, TensorMap, Tensors
from specrace.models.tensor_map import map_tensors
from specrace.speculation.heads import assistant, dflash, dflash2, eagle, medusa, pard
from specrace.speculation.heads.gguf_heads import HEAD_LAYOUTS
from specrace.speculation.heads.head import Head, HeadSource
from specrace.speculation.heads.spec import HeadSpec, TargetShape, flattened, require_equal
from specrace.utils.extras import require_extra
from specrace.utils.temporary_files import replace_file

if TYPE_CHECKING:  # The gguf package is slow to import.
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

_CLASSES: dict[str, type[HeadSource]] = {
    **dict.fromkeys(["mtp", "eagle"], eagle.EagleHead),
    "eagle3": eagle.Eagle3Head,
    **dict.fromkeys(["dflash", "dspark"], dflash.DFlashHead),
    "dflash2": dflash2.DFlash2Head,
    "assistant": assistant.AssistantHead,
    "medusa": medusa.MedusaHead,
}
_WEIGHT_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", layout.WEIGHTS, "pytorch_model.bin")
_VERSION = "1"  # The version of the converted copies.
# Only training needs `t2d`. The acceptance model learns from the text what DSpark's confidence head estimates.
_TOKEN_ORDER = "masked_embedding.token_ordering"
_UNNEEDED = ("t2d", "d2t", _TOKEN_ORDER, "confidence_head.", "conf_proj.", "masked_embd_")


def method_of(config: Mapping[str, Any], *, has_tokenizer: bool) -> str | None:
    """Return the method that a config names, which may be an unsupported one, or None for an ordinary model."""
    names, model_type = str(config.get("architectures")), config.get("model_type")
    signs = {
        str(config.get("speculators_model_type")): "speculators_model_type" in config,
        "assistant": model_type in ("gemma4_assistant", "gemma4_unified_assistant"),
        "dflash2": "DFlash2" in names,
        "dspark": "DSpark" in names,
        "dflash": "DFlash" in names or "dflash_config" in config,
        "eagle3": "Eagle3" in names or "draft_vocab_size" in config,
        "hydra": "hydra_num_heads" in config,
        "medusa": "medusa_num_heads" in config and (model_type in (None, "medusa") or not has_tokenizer),
        str(config.get("spd_type", "pard")): pard.is_pard(config),
        # The first EAGLE has the config of a model with one layer.
        "eagle": model_type in ("llama", "qwen2") and config.get("num_hidden_layers") == 1 and not has_tokenizer,
    }
    return next((method for method, is_shown in signs.items() if is_shown), None)


def read_head_spec(
    method: str, config: Mapping[str, Any], target: TargetShape, tensor_names: Collection[str] = ()
) -> HeadSpec:
    """Raise SpecraceError, with a clause about the head, if it is unsupported or does not fit the target."""
    config = flattened(config)
    match method:
        case "eagle" if "speculators_model_type" not in config:
            return eagle.read_eagle(config, target)
        case "eagle3":
            return eagle.read_eagle3(config, target)
        case "dflash" | "dspark":
            return dflash.read_dflash(config, target, is_dspark=method == "dspark")
        case "dflash2":
            return dflash2.read_dflash2(config, target)
        case "assistant":
            return assistant.read_assistant(config, target)
        case "medusa":
            return medusa.read_medusa(config, target, tensor_names)
    raise SpecraceError(f"its method, {method}, is unsupported in this form")


class _HeadFolder(BaseCheckpoint):
    """A head's files, in a folder or on the hub. Unlike a model's, its weights may be a pickle."""

    def __init__(self, folder: layout.Folder, config: dict[str, Any]) -> None:
        self.name, self.config, self._folder = folder.name, config, folder

    @property
    def _weight_files(self) -> list[str]:
        return self._folder.shards() or [file for file in _WEIGHT_FILES if file in self._folder.files][:1]

    def files(self) -> list[Path]:
        """Return the config and the weights as they are stored, without downloading anything."""
        return [self._folder.path / file for file in (layout.CONFIG, *self._weight_files)]

    def download(self) -> None:
        self.tensors()

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors by name, downloading and converting them if need be."""
        if not self._weight_files:
            raise SpecraceError(f"{self.name} has no weights; it needs one of {', '.join(_WEIGHT_FILES)}")
        self._folder.download(self._weight_files)
        paths = [_converted(path) if path.suffix in layout.PICKLE_SUFFIXES else path for path in self.files()[1:]]
        return {name: tensor for path in paths for name, tensor in list_tensors(path).items()}


class SeparateHead:
    """A head with files of its own."""

    def __init__(self, checkpoint: "_HeadFolder | GgufCheckpoint", config: dict[str, Any], method: str) -> None:
        self.name, self.checkpoint, self._config, self._method = checkpoint.name, checkpoint, config, method

    def check(self, target_name: str, target: ModelSpec) -> None:
        """Refuse a head that does not fit, before any weights are read."""
        shape = TargetShape(target.vocab_size, target.hidden_size, len(target.layers), target)
        self._check(f"{self.name} cannot draft for {target_name}", shape)

    def load(self, target: Model, weights: str) -> Head:
        backend, subject = target.backend, f"{self.name} cannot draft for {target.name}"
        with errors_about(subject):
            ops = head_ops_of(backend, weights)
        shape = TargetShape(backend.vocab_size, backend.hidden_size, backend.num_layers, ops.target_spec)
        self._check(subject, shape)
        self.checkpoint.download()
        with errors_about(subject):
            spec, tensors, stored = self._mapped(shape)
            return _load(spec, tensors, _token_ids(spec, stored, has_offsets=not self.checkpoint.is_gguf), ops)

    def _check(self, subject: str, target: TargetShape) -> None:
        """A GGUF file's header describes its tensors too."""
        with errors_about(subject):
            if self.checkpoint.is_gguf:
                self._mapped(target)
            else:
                read_head_spec(self._method, self._config, target)

    def _mapped(self, target: TargetShape) -> tuple[HeadSpec, TensorMap, Tensors]:
        stored = self.checkpoint.tensors()
        spec = read_head_spec(self._method, self._config, target, stored)
        floats = {name: tensor for name, tensor in stored.items() if not name.startswith(_UNNEEDED)}
        if spec.method == "assistant" and "lm_head.weight" in floats:
            floats.pop("model.embed_tokens.weight", None)
        return spec, map_tensors(self.checkpoint, spec.model, floats, spec.shapes, spec.optional), stored


class MtpHead:
    """The head in the target's own files, or in a GGUF file that has all of the model but its ordinary layers."""

    def __init__(self, checkpoint: "Checkpoint | GgufCheckpoint", name: str = "mtp") -> None:
        self.name, self.checkpoint = name, checkpoint

    @classmethod
    def inside(cls, target_name: str, checkpoint: "Checkpoint | GgufCheckpoint | None") -> "MtpHead":
        if checkpoint is None or not cls.may_exist(checkpoint):
            raise SpecraceError(
                "draft mtp needs a Qwen3.5 or a successor, given by name, whose files include its MTP head; "
                f"{target_name} has none that we can run, so use another draft"
            )
        return cls(checkpoint)

    @staticmethod
    def may_exist(checkpoint: "Checkpoint | GgufCheckpoint | None") -> bool:
        """Only the tensors can tell for sure, and those in safetensors are unknown until they are downloaded."""
        if checkpoint is None or text_config(checkpoint.config).get("model_type") not in eagle.MTP_MODEL_TYPES:
            return False
        return (checkpoint.needs_download and not checkpoint.is_gguf) or bool(checkpoint.mtp_tensors())

    def check(self, target_name: str, target: ModelSpec) -> None:
        with errors_about(f"{self.name} cannot draft for {target_name}"):
            self._spec(TargetShape(target.vocab_size, target.hidden_size, len(target.layers)))

    def load(self, target: Model, weights: str) -> Head:
        checkpoint, backend = self.checkpoint, target.backend
        if not (stored := checkpoint.mtp_tensors()):
            raise SpecraceError(f"{target.name} was saved without its MTP head; use files that have it")
        with errors_about("the MTP head cannot draft"):
            spec = self._spec(TargetShape(backend.vocab_size, backend.hidden_size, backend.num_layers))
            tensors = map_tensors(checkpoint, spec.model, stored, spec.shapes, spec.optional)
            checkpoint.download()
            return _load(spec, tensors, None, head_ops_of(backend, weights))

    def _spec(self, target: TargetShape) -> HeadSpec:
        config = {**text_config(self.checkpoint.config), "quantization_config": None}  # Quantisers may skip the head.
        model = read_spec(config, self.checkpoint.name, self.checkpoint.config_name)
        require_equal("hidden size", model.hidden_size, target.hidden_size)
        require_equal("number of layers", len(model.layers), target.num_layers)
        return eagle.read_mtp(model._replace(vocab_size=target.vocab_size))


def open_head(name: object) -> SeparateHead | MtpHead | None:
    """Return None for a whole model, which a PARD draft is too. The model's loader then reports any error."""
    if not isinstance(name, str | os.PathLike):
        return None
    try:
        if not is_gguf(chosen := with_default_gguf(name, _WEIGHT_FILES)):
            folder = model_folder(name, _WEIGHT_FILES)
            config = folder.settings(layout.CONFIG)
            has_tokenizer = any(file.startswith(("tokenizer", "vocab")) for file in folder.files)
            method = method_of(config, has_tokenizer=has_tokenizer)
            return SeparateHead(_HeadFolder(folder, config), config, method) if method and method != "pard" else None
    except SpecraceError:
        return None
    return _open_gguf_head(chosen)


def _open_gguf_head(name: str | os.PathLike[str]) -> SeparateHead | MtpHead | None:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

    checkpoint = GgufCheckpoint(name, gguf_layouts() | HEAD_LAYOUTS)
    if (config := checkpoint.config)["model_type"] not in HEAD_LAYOUTS:
        has_layers = any(tensor.startswith("blk.") for tensor in checkpoint.tensors())
        return MtpHead(checkpoint, checkpoint.name) if not has_layers and MtpHead.may_exist(checkpoint) else None
    tokens, mask_token = (checkpoint.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "mask_token_id"))
    vocab_size = config["vocab_size"] or (len(tokens) if isinstance(tokens, list) else None)
    config = config | {"vocab_size": vocab_size, "mask_token_id": mask_token}
    return SeparateHead(checkpoint, config, str(method_of(config, has_tokenizer=True)))


def _load(spec: HeadSpec, tensors: TensorMap, token_ids: NDArray[np.intp] | None, ops: HeadOps) -> Head:
    head = _CLASSES[spec.method](spec, tensors, token_ids, ops)
    return Head(head.for_engine, ops.weight_bytes, head.cache_size)


def _token_ids(spec: HeadSpec, stored: Tensors, *, has_offsets: bool) -> NDArray[np.intp] | None:
    """Return the target's token for each of a head's outputs, or the order of the tokens in its clusters.

    `has_offsets` says that `d2t` holds what to add to each output's index. llama.cpp's converter has added it.
    """
    if not spec.num_draft_tokens and not spec.clusters_per_step:
        return None
    name, size = ("d2t", spec.num_draft_tokens) if spec.num_draft_tokens else (_TOKEN_ORDER, spec.model.vocab_size)
    if name not in stored or stored[name].shape != (size,):
        raise SpecraceError(f"it lacks the tensor {name} with {size} entries, which lists its tokens")
    token_ids = stored[name].read_integers() + (np.arange(size) if name == "d2t" and has_offsets else 0)
    if token_ids.min() < 0 or token_ids.max() >= spec.model.vocab_size:
        raise SpecraceError(f"its tensor {name} lists tokens that the target does not have")
    return token_ids


def _converted(pickle: Path) -> Path:
    """Return a safetensors copy in the hub's cache of assets, which is made once for each state of the file."""
    try:
        folder = assets_folder("heads", _VERSION)
    except (OSError, ValueError) as error:
        raise SpecraceError(
            f"cannot convert {pickle} ({error}); set HF_HOME to a folder that you can write to"
        ) from None
    try:
        copy = folder / f"{file_identity([pickle])}.safetensors"
        if not copy.exists():
            os.close(replace_file(copy, [_as_safetensors(pickle)]))
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}"
        raise SpecraceError(f"cannot convert {pickle} ({cause}); check the file, and the room in HF_HOME") from None
    return copy


def _as_safetensors(pickle: Path) -> bytes:
    """torch's restricted loader builds only tensors and plain containers, so none of the file's code is run."""
    with pickle.open("rb") as file:
        refuse_lfs_pointer(pickle, file.read(64))
    require_extra(f"converting {pickle}", "torch", "torch")
    import safetensors.torch
    import torch

    try:
        tensors = torch.load(pickle, map_location="cpu", weights_only=True)
        return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    except Exception as error:  # A damaged pickle can fail in any way.
        cause = "it has objects other than tensors" if "weights_only" in str(error) else first_line(error)
        raise SpecraceError(f"{pickle} is damaged or unsafe to load ({cause}); use another copy") from None
