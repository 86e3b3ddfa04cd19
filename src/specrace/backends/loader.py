"""The contract for loading a model, the table of back ends, and the choice among them.

A loader is made from a model's small files alone, so that whatever can be refused is refused before gigabytes are
downloaded. A back end is imported only when it is tried, as torch takes seconds to import.
"""

import gc
import importlib.util
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from specrace.backends.base import Backend
from specrace.backends.model import Model, Progress, is_loaded
from specrace.backends.resources import RESOURCES, Device, Reservation, Resources, free_bytes
from specrace.checkpoints import Checkpoint, is_gguf, with_default_gguf
from specrace.checkpoints.resolve import largest_within, tokenizer_folder
from specrace.config import EngineConfig
from specrace.errors import SpecraceError, UnreadableError
from specrace.models.families import gguf_layouts
from specrace.models.spec import ModelSpec
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import check_choice, invalid_value

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

# An entry makes a `Loader` from a `LoadConfig` and a checkpoint or a loaded PyTorch model. "auto" tries them in order.
BACKENDS = {
    "gpu": "specrace.backends.gpu:open_loader",
    "native": "specrace.backends.native.native_loader:NativeLoader",
    "transformers": "specrace.backends.transformers:open_loader",
}
WORKING_BYTES = 200 * 2**20  # Beside the weights, this much is needed for activations and the start of a cache.
_WEIGHTS = ("stored", "q8", "q4")
_DTYPES = ("auto", "float32", "float16", "bfloat16")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The transformers back end can run these other engines' formats if it has these packages.
_PACKAGES = {
    "AWQ": ("torch", "transformers", "accelerate", "gptqmodel"),
    "GPTQ": ("torch", "transformers", "optimum", "gptqmodel"),
    "bitsandbytes": ("torch", "transformers", "accelerate", "bitsandbytes"),
    "compressed-tensors": ("torch", "transformers", "compressed_tensors"),  # Many repositories named AWQ hold this.
}
_INSTEAD = "use a GGUF file of the model, or its 16-bit original with --weights q8 or q4"
_log = logging.getLogger("specrace")


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """The checked options for loading one model.

    The weight format changes a target's text, so a target that asks for one `insists_on_weights`. It changes only a
    draft's speed, so a draft can do without.
    """

    backend: str = "auto"
    reason: str = ""  # Why this back end is tried, for its messages.
    tokenizer: object = None  # A name or a transformers tokenizer, which replaces the model's own.
    weights: str = "stored"
    insists_on_weights: bool = False
    weights_flag: str = "--weights"  # Advice names this option.
    device: str | None = None
    device_option: str = "device"  # Errors name this option.
    dtype: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    compile: bool = False
    tensor_parallel: bool = False
    threads: int | None = None
    max_model_len: int | None = None

    @property
    def torch_option(self) -> str | None:
        """The first option given that a back end on the CPU cannot honour, and that transformers may."""
        if self.device not in (None, "cpu"):
            return f"device {self.device}"
        names = "dtype", "device_map", "compile", "tensor_parallel"
        return next((name for name in names if getattr(self, name)), None)

    @property
    def names_gpus(self) -> bool:
        """Whether the device is for the gpu back end to look up. That also refuses names that mean nothing."""
        return self.device is not None and not re.fullmatch(r"(cpu|mps)(:\d+)?", self.device)

    @property
    def names_one_cuda(self) -> bool:
        """Both the gpu and the transformers back end know such a name."""
        return bool(re.fullmatch(r"cuda(:\d+)?", self.device or ""))

    def beside(self, target: "ModelInfo") -> "LoadConfig":
        """Return a draft's options, with the device of a target that the caller has placed."""
        return self if self.device or self.backend == "native" else replace(self, device=target.draft_device)


class ModelInfo(NamedTuple):
    """What a model's small files say about it."""

    name: str
    model_type: str
    tokenizer: Tokenizer
    checkpoint: "Checkpoint | GgufCheckpoint | None"  # A loaded model has one only for the sake of its MTP head.
    spec: ModelSpec | None = None
    num_weights: int = 0  # The weights that one token uses. Some loaders know them only after `load`.
    draft_device: str | None = None  # A model that the caller has placed draws its drafts to its own device.
    is_follower: bool = False  # Under tensor parallelism, every rank but the first follows.


class Loader(Protocol):
    """Making one may raise `UnsuitableError` or `UnreadableError`, which pass the model on to the next back end."""

    info: ModelInfo

    @property
    def backend_class(self) -> type[Backend]:
        """The class that `load` makes. Its protocols tell what it can do before any weights are read."""

    def memory(self) -> Mapping[Device, int]:
        """Return the bytes that the weights will take on each device, or nothing if that is unknown."""

    def load(self, resources: Resources, progress: Progress) -> Model:
        """Read the weights, which are on the disk by now."""


@runtime_checkable
class QuantizingLoader(Loader, Protocol):
    """A loader that honours `LoadConfig.weights`, and so can also make a quantised copy of a target."""

    def num_bytes_as(self, weights: str) -> int: ...


class UnsuitableError(Exception):
    """A back end does not take these options or this kind of model. The message is a clause that says why."""

    def __init__(self, reason: str, *, device: str | None = None) -> None:
        """With a `device`, the later back ends must use that one."""
        super().__init__(reason)
        self.device = device


class PendingModel:
    """A model whose back end has been chosen, and whose weights have not been read."""

    def __init__(self, model: object, config: LoadConfig) -> None:
        if isinstance(model, str | os.PathLike) and (chosen := with_default_gguf(model)) != model:
            if chosen != f"{model}:latest":  # That tag is Ollama's own default.
                _log.info("%s has only GGUF weights, so using %s; to choose, end the name like :Q8_0", model, chosen)
            model = chosen
        if isinstance(config.tokenizer, str | os.PathLike) and not is_gguf(config.tokenizer):
            tokenizer_folder(config.tokenizer)  # No back end helps with a mistyped name.
        self.model, self.config = model, config
        self._needs: dict[str, Callable[[Loader], bool]] = {}
        self._reserved = ExitStack()
        self._choose_backend()
        if (checkpoint := self.info.checkpoint) is not None and checkpoint.opening:
            self.info.tokenizer.use_opening(checkpoint.opening)

    @property
    def info(self) -> ModelInfo:
        return self.loader.info

    def __enter__(self) -> None:
        """Promise the weights their memory until they are loaded, or raise SpecraceError if there is too little."""
        with ExitStack() as reserved:
            for device, num_bytes in self.loader.memory().items():
                self._check_fits(device, num_bytes)
                reserved.callback(RESOURCES.reserve(Reservation(device, num_bytes), self))
            self._reserved = reserved.pop_all()

    def __exit__(self, *error: object) -> None:
        self._reserved.close()

    def require(self, is_able: Callable[[Loader], bool], refusal: str) -> None:
        """Refuse a back end that lacks an ability, now or after the download. A reason for falling back comes first."""
        self._needs[refusal] = is_able
        if not is_able(self.loader):
            raise self._refusal or SpecraceError(refusal)

    def download(self) -> None:
        if (checkpoint := self.info.checkpoint) is not None and checkpoint.needs_download:
            _log.info("Downloading %s", self.info.name)
            checkpoint.download()
            self._choose_backend()  # Only now can a back end see the tensors, and it may pass them on.
            for refusal, is_able in self._needs.items():
                self.require(is_able, refusal)

    def load(self, progress: Progress | None) -> Model:
        self.download()
        self._reserved.close()  # The size may have been an estimate, and the free memory may have changed.
        with self:
            if self._refusal is not None:
                _log.warning("Using the slower %s back end: %s", self.backend_name, self._refusal)
            model = self.loader.load(RESOURCES, progress or (lambda name, share: None))
            RESOURCES.reserve(Reservation(model.device, used_bytes=model.backend.weight_bytes), model.backend)
        return model

    def _choose_backend(self) -> None:
        source = _open_source(self.model, self.config)
        config = replace(self.config, reason=f"backend {self.config.backend} was asked for")
        self._refusal: SpecraceError | None = None  # If no back end takes the files, the first one's error counts.
        for name in BACKENDS if config.backend == "auto" else [config.backend]:
            try:
                self.loader: Loader = pkgutil.resolve_name(BACKENDS[name])(config, source)
                if config.insists_on_weights and not isinstance(self.loader, QuantizingLoader):
                    raise needs_native(f"weights {config.weights}", self.info.name)
                self.backend_name = name
                return
            except UnsuitableError as error:
                config = replace(config, reason=str(error), device=error.device or config.device)
            except SpecraceError as error:
                if self._refusal is None and not isinstance(error, UnreadableError):
                    raise
                self._refusal = self._refusal or error
        unsuitable = f"backend {config.backend} was asked for, but {config.reason}; use backend auto"
        raise self._refusal or SpecraceError(unsuitable)

    def _check_fits(self, device: Device, needed: int) -> None:
        room = free_bytes(device)
        if room is not None and room < needed + WORKING_BYTES:
            gc.collect()  # An engine that nobody can reach may still hold its weights.
            room = free_bytes(device)
        if room is None or needed + WORKING_BYTES <= room:
            return
        name, room = self.info.name, max(0, room - WORKING_BYTES)
        remedy = "free some memory, or use a smaller model"
        if is_gguf(name) and (found := largest_within(name, room)):
            remedy = f"the largest file that fits is {found[0]}, of {found[1] / 1e9:.1f} GB"
        elif isinstance(loader := self.loader, QuantizingLoader):
            largest = "q8" if loader.num_bytes_as("q8") <= room else "q4"
            if (smaller := loader.num_bytes_as(largest)) < needed:
                option = f"{self.config.weights_flag} {largest} needs {smaller / 1e9:.1f} GB"
                remedy = option if smaller <= room else f"even {option}, so {remedy}"
        promised = sum(reservation.promised_bytes for reservation in RESOURCES.reservations(device))
        beside = f" beside {promised / 1e9:.1f} GB for other models" if promised else ""
        raise SpecraceError(
            f"{name} needs {needed / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free{beside}; {remedy}"
        )


def needs_native(option: str, model_name: str) -> SpecraceError:
    return SpecraceError(f"{option} needs the native or the gpu back end, and neither is running {model_name}; omit it")


def _open_source(model: object, config: LoadConfig) -> object:
    if is_loaded(model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise invalid_value("model", model, "a hub id, a folder, a GGUF file or a transformers model")
    if is_gguf(model):
        from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint

        return GgufCheckpoint(model, gguf_layouts())
    checkpoint = Checkpoint.open(model)
    if checkpoint.adapter is None:  # No package helps an adapter on a quantised base.
        _refuse_foreign_format(checkpoint.name, checkpoint.config, config.backend)
    return checkpoint


def _refuse_foreign_format(name: str, config: Mapping[str, Any], backend: str) -> None:
    """Raise SpecraceError for MLX weights, and for those in `_PACKAGES` unless transformers can run them."""
    format = _format_of(config)
    if format is None:
        return
    stored = f"{name} is quantised in the {format} format"
    if format not in _PACKAGES:
        raise SpecraceError(f"{stored}, which is unsupported; {_INSTEAD}")
    if backend not in ("auto", "transformers"):
        raise SpecraceError(f"{stored}, which the {backend} back end cannot run; {_INSTEAD}")
    if missing := [package for package in _PACKAGES[format] if importlib.util.find_spec(package) is None]:
        raise SpecraceError(
            f"{stored}, which runs only on the transformers back end, after pip install {' '.join(missing)}; "
            f"do that, or {_INSTEAD}"
        )


def _format_of(config: Mapping[str, Any]) -> str | None:
    text = _section(config, "text_config")
    settings = _section(config, "quantization_config") or _section(text, "quantization_config")
    method = str(settings.get("quant_method", "")).upper()
    # MLX names no method, and may keep the settings of the model that it converted. "metal" is transformers' own.
    if method != "METAL" and "group_size" in _section(config, "quantization"):
        return "MLX"
    return next((format for format in _PACKAGES if format.upper() == method), None)


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := config.get(key), Mapping) else {}


def load_configs(config: EngineConfig) -> tuple[LoadConfig, LoadConfig]:
    """Check the options, and return the target's and the draft's. torch's devices and dtypes count as their names.

    The draft follows the target's back end, device, dtype and `compile`, unless it has options of its own. If one model
    is told to be native, the options for transformers apply only to the other.
    """
    device_map, device = config.device_map, None if config.device in (None, "auto") else str(config.device)
    if not isinstance(device_map, str | Mapping | None):
        raise invalid_value("device_map", device_map, "a name such as auto, or a mapping from modules to devices")
    if device_map is not None and (device is not None or config.tensor_parallel):
        raise invalid_value("device_map", device_map, "left out when there is a device, or tensor parallelism")
    if not isinstance(config.tokenizer, str | os.PathLike | None) and not hasattr(config.tokenizer, "save_pretrained"):
        raise invalid_value("tokenizer", config.tokenizer, "a hub id, a folder or a transformers tokenizer")
    dtype = "auto" if config.dtype is None else str(config.dtype).removeprefix("torch.")
    dtype = _DTYPE_ALIASES.get(check_choice("dtype", dtype, [*_DTYPES, *_DTYPE_ALIASES]), dtype)
    backends, basic = ["auto", *BACKENDS], LoadConfig(threads=config.threads, max_model_len=config.max_model_len)
    shared = replace(
        basic,
        backend=check_choice("backend", config.backend, backends),
        device=device,
        dtype=None if dtype == "auto" else dtype,
        compile=config.compile,
    )
    target = replace(
        shared,
        tokenizer=config.tokenizer,
        weights=check_choice("weights", config.weights, _WEIGHTS),
        insists_on_weights=config.weights != "stored",
        device_map=device_map,
        tensor_parallel=config.tensor_parallel,
    )
    if is_loaded(config.model) and (device or target.dtype or device_map or target.tensor_parallel):
        raise SpecraceError(
            "a loaded model stays where and as it is; drop device, dtype, device_map and tensor_parallel"
        )
    draft = basic if config.draft_backend == "native" else shared
    if config.draft_backend is not None:
        draft = replace(draft, backend=check_choice("draft_backend", config.draft_backend, backends))
    if config.draft_device is not None:
        draft = replace(draft, device=str(config.draft_device))
        if config.draft_backend is None and draft.backend == ("native" if draft.names_gpus else "gpu"):
            draft = replace(draft, backend="auto")  # The target's back end does not run on that device.
    if (target.backend, draft.backend) == ("native", "transformers"):
        target = replace(target, dtype=None, compile=False)
    draft_weights = check_choice("draft_weights", config.draft_weights, _WEIGHTS)
    return target, replace(draft, weights=draft_weights, weights_flag="--draft-weights", device_option="draft_device")
