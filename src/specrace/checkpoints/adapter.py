"""A PEFT LoRA adapter, read as a set of changes to its base model's parameters.

The merged model computes what PEFT computes with the adapter attached. So a change to the embedding does not reach
an output layer that was tied to it, nor the other way round.

LoRA (Hu et al. 2021) adds `scale * B @ A` to a matrix. DoRA (Liu et al. 2024) then rescales each row to a learnt
length. Both work row by row, so a back end merges a few rows at a time and never holds a second copy of a matrix.
"""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints import layout
from specrace.checkpoints.layout import Folder
from specrace.checkpoints.resolve import is_gguf, model_folder
from specrace.checkpoints.tensors import StoredTensor, list_tensors
from specrace.errors import SpecraceError, errors_about
from specrace.utils.checks import check_choice, check_float, check_int, invalid_value

# A merge takes the index of a row and the rows from there on, and returns them merged, as a new array.
MergeRows = Callable[[int, NDArray[np.float32]], NDArray[np.float32]]
_FLOAT64_BITS = 53
_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
# Beside a module that was trained whole, PEFT may save its original and a second copy.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")
# The other initialisations, such as PiSSA's and LoftQ's, also rewrite the base weights, which are not saved.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Each of these makes the model something other than its base with merged matrices.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
)
_SUPPORTED_VARIANTS = ("use_dora", "use_rslora")  # PEFT names the switch of each new variant use_...


@dataclass(frozen=True)
class Lora:
    """The factors for one matrix. `a` is [rank, inputs], `b` is [outputs, rank], and `magnitude` is DoRA's row lengths.

    An embedding has a row for each input, where a linear layer has one for each output.
    """

    a: StoredTensor
    b: StoredTensor
    scale: float
    magnitude: StoredTensor | None
    is_embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        """Return the shape of the matrix that the factors fit."""
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.is_embedding else (outputs, inputs)

    def read(self) -> MergeRows:
        """Read the factors from disk. They stay in memory for as long as the result is kept."""
        a, b = _finite_values(self.a), _finite_values(self.b)
        left, right = (a.T, b.T) if self.is_embedding else (b, a)
        # A seed's text must be the same on every machine, but each BLAS sums in its own order. With this few bits
        # in each factor, every partial sum is exact in float64, so the order cannot matter.
        num_bits = (_FLOAT64_BITS - len(right).bit_length()) // 2
        left, right = _to_fixed_point(left, num_bits), _to_fixed_point(right.T, num_bits).T
        lengths = None if self.magnitude is None else _finite_values(self.magnitude).reshape(-1, 1)

        def merge_rows(start: int, rows: NDArray[np.float32]) -> NDArray[np.float32]:
            span = slice(start, start + len(rows))
            merged = left[span] @ right
            merged *= self.scale
            merged += rows
            if lengths is not None:
                merged *= lengths[span] / np.sqrt(np.square(merged).sum(axis=1, keepdims=True))
            return merged.astype(np.float32)

        return merge_rows


def _finite_values(tensor: StoredTensor) -> NDArray[np.float64]:
    values = tensor.read_floats()
    if not np.isfinite(values).all():
        raise SpecraceError(f"{tensor.name} in {tensor.path} holds NaN or infinity; use an earlier checkpoint")
    return values.astype(np.float64)


def _to_fixed_point(matrix: NDArray[np.float64], num_bits: int) -> NDArray[np.float64]:
    """Round each row to whole multiples of a power of two, so that its largest value has `num_bits` bits."""
    _, exponents = np.frexp(np.abs(matrix).max(axis=1, keepdims=True))
    steps = np.ldexp(1.0, exponents - num_bits)
    rounded: NDArray[np.float64] = np.rint(matrix / steps) * steps
    return rounded


@dataclass(frozen=True)
class Change:
    """What an adapter does to one parameter. It may first replace the parameter, and then add to it."""

    replacement: StoredTensor | None = None
    lora: Lora | None = None


class Adapter:
    """An adapter whose config has been read. Its tensors are downloaded when the changes are first asked for."""

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self.weights_file = folder.path / layout.ADAPTER_WEIGHTS
        self._folder = folder
        self._config_name = f"the {layout.ADAPTER_CONFIG} of {self.name}"
        settings = folder.settings(layout.ADAPTER_CONFIG)
        with errors_about(self._config_name):
            self._config = _AdapterConfig(settings)

    def open_base(self) -> Folder:
        """Open the model that the config names. A relative path may start here or in the adapter's folder."""
        name, revision = self._config.base_name, self._config.base_revision
        if not isinstance(name, str) or not name or is_gguf(name):
            raise SpecraceError(
                f"{self._config_name} names no safetensors model; "
                "set base_model_name_or_path to the folder or hub id of the model that it was trained on"
            )
        is_folder = os.path.isdir  # Unlike Path.is_dir, this never raises.
        if not is_folder(name) and is_folder(self._folder.path / name):
            name = os.path.normpath(self._folder.path / name)
        with errors_about(f"the base model of the adapter {self.name} (base_model_name_or_path)"):
            base = model_folder(name)
        if base.has_adapter:
            raise self.merge_error(f"its base model {name} has an adapter of its own")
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
            raise self.merge_error(f"it changes {name}, which the base model lacks")
        shapes = [] if change.replacement is None else [change.replacement.shape]
        if change.lora is not None:
            shapes.append(change.lora.shape[:: -1 if transposed else 1])
        for found in shapes:
            if found != shape:
                raise self.merge_error(f"it is made for a {name} of shape {list(found)}, not {list(shape)}")

    def merge_error(self, cause: str) -> SpecraceError:
        return SpecraceError(
            f"cannot merge the adapter {self.name}: {cause}; "
            "check its files and its base model, or merge it with PEFT's merge_and_unload"
        )

    @functools.cached_property
    def _changes(self) -> dict[str, Change]:
        self._folder.download([layout.ADAPTER_WEIGHTS])
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in list_tensors(self.weights_file).items()}
        if not tensors:
            raise self.merge_error(f"its {layout.ADAPTER_WEIGHTS} holds no tensors")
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
            raise self.merge_error(f"it has tensors for {module}, which its target_modules or layers_to_transform omit")
        is_embedding = "embedding_A" in parts
        if is_embedding and config.uses_dora:
            raise self.merge_error(f"use_dora is not supported for the embedding {module}")
        expected = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
        expected += ["magnitude_vector"] if config.uses_dora else []
        if name := min(parts.keys() ^ set(expected), default=None):
            raise self.merge_error(f"it {'has an unexpected' if name in parts else 'lacks'} {module}.lora_{name}")
        a, b, magnitude = parts[expected[0]], parts[expected[1]], parts.get("magnitude_vector")
        if (len(a.shape), len(b.shape)) != (2, 2) or (a.shape[0], b.shape[1]) != (rank, rank):
            raise self.merge_error(
                f"the factors of {module} have the shapes {list(a.shape)} and {list(b.shape)}, and its rank r is {rank}"
            )
        if magnitude is not None and magnitude.shape != b.shape[:1]:
            raise self.merge_error(f"{magnitude.name} has the shape {list(magnitude.shape)}, not [{b.shape[0]}]")
        return Lora(a, b, scale, magnitude, is_embedding)


class _AdapterConfig:
    """PEFT's adapter_config.json, which says which modules the adapter covers and how it scales each.

    Making one refuses every setting that merging cannot honour. Modules go by their names in the base model.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_choice("peft_type", settings.get("peft_type"), ["LORA"])
        check_choice("task_type", settings.get("task_type") or "CAUSAL_LM", ["CAUSAL_LM"])
        for key, value in settings.items():
            if value and (key in _UNSUPPORTED or (key.startswith("use_") and key not in _SUPPORTED_VARIANTS)):
                raise invalid_value(key, value, "unset, as only plain LoRA, rsLoRA and DoRA can be merged")
        if (initialisation := settings.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
            raise invalid_value("init_lora_weights", initialisation, "one that leaves the base weights as they are")
        for key in "rank_pattern", "alpha_pattern":
            if not isinstance(settings.get(key) or {}, Mapping):
                raise invalid_value(key, settings[key], "an object")
        self._settings = settings
        self.base_name = settings.get("base_model_name_or_path")
        self.base_revision = settings.get("revision")
        self.uses_dora = bool(settings.get("use_dora"))

    def covers(self, module: str) -> bool:
        if self._settings.get("ensure_weight_tying") and module == "lm_head":  # The embedding's adapter serves it.
            return True
        if self._lists("exclude_modules", module):
            return False
        targets, layers = self._settings.get("target_modules"), self._settings.get("layers_to_transform")
        if targets in (None, "all-linear") or (isinstance(targets, list) and module in targets):
            return True
        if layers not in (None, []):
            layer = re.search(r"\.(\d+)\.", module)
            if layer is None or int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
                return False
        return self._lists("target_modules", module)

    def rank(self, module: str) -> int:
        return check_int("r", self._for_module(module, "r", "rank_pattern"), 1)

    def scale(self, module: str) -> float:
        alpha = check_float("lora_alpha", self._for_module(module, "lora_alpha", "alpha_pattern"), -1e9, 1e9)
        return alpha / (math.sqrt(self.rank(module)) if self._settings.get("use_rslora") else self.rank(module))

    def _lists(self, key: str, module: str) -> bool:
        """Return whether a setting lists the module, by one regular expression or by the suffixes of names."""
        listed = self._settings.get(key) or []
        if isinstance(listed, str):
            return _matches(key, listed, module)
        if not isinstance(listed, list):
            raise invalid_value(key, listed, "a list of names, or a regular expression")
        return any(f".{module}".endswith(f".{suffix}") for suffix in listed)

    def _for_module(self, module: str, key: str, exceptions_key: str) -> object:
        for pattern, value in (self._settings.get(exceptions_key) or {}).items():
            if _matches(exceptions_key, rf"(.*\.)?({pattern})", module):
                return value
        return self._settings.get(key, 8)  # PEFT has this default for both the rank and alpha.


def _matches(key: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error:
        raise invalid_value(f"a pattern in {key}", pattern, "a valid regular expression") from None
