"""A PEFT LoRA adapter, read as a set of changes to its base model's parameters.

The merged model computes what PEFT computes with the adapter attached. So a change to the embedding does not reach
an output layer that was tied to it, nor the other way round.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from specrace.checkpoints import layout
from specrace.checkpoints.adapter_config import AdapterConfig
from specrace.checkpoints.folder import ModelFolder
from specrace.checkpoints.gguf.file_names import is_gguf
from specrace.checkpoints.lora import Lora
from specrace.checkpoints.tensors import StoredTensor, list_tensors
from specrace.errors import SpecraceError, errors_about

_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
# Beside a module that was trained whole, PEFT may save its original and a second copy.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")


@dataclass(frozen=True)
class Change:
    """What an adapter does to one parameter. It may first replace the parameter, and then add to it."""

    replacement: StoredTensor | None = None
    lora: Lora | None = None


class Adapter:
    """Opening reads the config. The tensors are downloaded when the changes are first asked for."""

    def __init__(self, folder: ModelFolder) -> None:
        self.name = folder.name
        self.weights_file = folder.path / layout.ADAPTER_WEIGHTS
        self._folder = folder
        self._config_name = f"the {layout.ADAPTER_CONFIG} of {self.name}"
        settings = folder.settings(layout.ADAPTER_CONFIG)
        with errors_about(self._config_name):
            self._config = AdapterConfig(settings)

    def open_base(self) -> ModelFolder:
        """Open the model that the config names. A relative path may start here or in the adapter's folder."""
        name, revision = self._config.base_name, self._config.base_revision
        if not isinstance(name, str) or not name or is_gguf(name):
            raise SpecraceError(
                f"{self._config_name} names no safetensors model; "
                "set base_model_name_or_path to the folder or hub id of the model that it was trained on"
            )
        is_folder = os.path.isdir  # unlike Path.is_dir, this never raises
        if not is_folder(name) and is_folder(self._folder.path / name):
            name = os.path.normpath(self._folder.path / name)
        with errors_about(f"the base model of the adapter {self.name} (base_model_name_or_path)"):
            base = ModelFolder.open(name)
        if base.has_adapter:
            raise self.refusal(f"its base model {name} has an adapter of its own")
        if revision not in (None, "main", base.path.name) and not is_folder(layout.expanded(name)):
            raise SpecraceError(
                f"{self._config_name} asks for the revision {revision!r} of {name}, and only main is supported; "
                "download that revision, and set base_model_name_or_path to its folder"
            )
        return base

    def changes(self, tied: tuple[str, ...] = ()) -> dict[str, Change]:
        """Return the changes by parameter name. `tied` names the parameters that are one matrix in the base model."""
        changes = dict(self._changes)
        for name in tied:
            saved = changes.get(name, Change()).replacement
            # PEFT loads the matrix under a LoRA layer in place, so that one does reach whatever is tied to it.
            if saved is not None and ".base_layer." in saved.name:
                for other in tied:
                    change = changes.get(other, Change())
                    changes[other] = replace(change, replacement=change.replacement or saved)
        return changes

    def check_fits(self, name: str, change: Change, shape: tuple[int, ...] | None, *, transposed: bool = False) -> None:
        """Refuse a change unless the base model has the parameter, with this `shape`."""
        if shape is None:
            raise self.refusal(f"it changes {name}, which the base model lacks")
        shapes = [] if change.replacement is None else [change.replacement.shape]
        if change.lora is not None:
            shapes.append(change.lora.shape[:: -1 if transposed else 1])
        for found in shapes:
            if found != shape:
                raise self.refusal(f"it is made for a {name} of shape {list(found)}, and the model has {list(shape)}")

    def refusal(self, cause: str) -> SpecraceError:
        return SpecraceError(
            f"cannot merge the adapter {self.name}: {cause}; "
            "check its files and its base model, or merge it with PEFT's merge_and_unload"
        )

    @functools.cached_property
    def _changes(self) -> dict[str, Change]:
        self._folder.download([layout.ADAPTER_WEIGHTS])
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in list_tensors(self.weights_file).items()}
        if not tensors:
            raise self.refusal(f"its {layout.ADAPTER_WEIGHTS} holds no tensors")
        changes: dict[str, Change] = {}
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if match := _LORA_TENSOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            elif not (_SPARE_COPY.search(name) and _SPARE_COPY.sub("", name) in tensors):
                changes[name.replace(".base_layer.", ".")] = Change(replacement=tensor)
        for module, parts in factors.items():
            name = f"{module}.weight"
            changes[name] = replace(changes.get(name, Change()), lora=self._lora(module, parts))
        return changes

    def _lora(self, module: str, parts: Mapping[str, StoredTensor]) -> Lora:
        config = self._config
        with errors_about(self._config_name):
            is_covered, rank, scale = config.covers(module), config.rank(module), config.scale(module)
        if not is_covered:
            raise self.refusal(f"it has tensors for {module}, which its target_modules or layers_to_transform omit")
        is_embedding = "embedding_A" in parts
        if is_embedding and config.uses_dora:
            raise self.refusal(f"use_dora is not supported for the embedding {module}")
        expected = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
        expected += ["magnitude_vector"] if config.uses_dora else []
        if odd := sorted(parts.keys() ^ set(expected)):
            raise self.refusal(f"it {'has an unexpected' if odd[0] in parts else 'lacks'} {module}.lora_{odd[0]}")
        a, b, magnitude = parts[expected[0]], parts[expected[1]], parts.get("magnitude_vector")
        if (len(a.shape), len(b.shape)) != (2, 2) or (a.shape[0], b.shape[1]) != (rank, rank):
            raise self.refusal(
                f"the factors of {module} have the shapes {list(a.shape)} and {list(b.shape)}, and its rank r is {rank}"
            )
        if magnitude is not None and magnitude.shape != b.shape[:1]:
            raise self.refusal(f"{magnitude.name} has the shape {list(magnitude.shape)}, not [{b.shape[0]}]")
        return Lora(a, b, scale, magnitude, is_embedding)
