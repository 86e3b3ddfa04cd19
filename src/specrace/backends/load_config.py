"""Where and how a model is to run, as the user asked for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specrace.backends.native.weights import WEIGHT_CHOICES
from specrace.config import EngineConfig
from specrace.utils.checks import check_bool, check_choice, invalid_value

BACKENDS = ("auto", "native", "transformers")
_DTYPES = ("auto", "float32", "float16", "bfloat16")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """The checked options for loading one model. Only the native back end uses `weights`.

    The weight format changes a target's text, so a target that asks for one `insists_on_weights`. It changes only a
    draft's speed, so a draft can do without.
    """

    backend: str = "auto"
    weights: str = "stored"
    insists_on_weights: bool = False
    weights_flag: str = "--weights"  # Advice names this option.
    device: str | None = None
    dtype: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    compile: bool = False
    tensor_parallel: bool = False
    max_model_len: int | None = None

    @property
    def torch_option(self) -> str | None:
        """This names the first option given that only the transformers back end can honour."""
        if self.device not in (None, "cpu"):
            return f"device {self.device}"
        names = "dtype", "device_map", "compile", "tensor_parallel"
        return next((name for name in names if getattr(self, name)), None)


def load_configs(config: EngineConfig) -> tuple[LoadConfig, LoadConfig]:
    """Check the options, and return the target's and the draft's. torch's devices and dtypes count as their names.

    The draft follows the target's back end, device, dtype and `compile`, unless it has options of its own. If one model
    is told to be native, the options for transformers apply only to the other.
    """
    device_map, device = config.device_map, None if config.device is None else str(config.device)
    if not isinstance(device_map, str | Mapping | None):
        raise invalid_value("device_map", device_map, "a name such as auto, or a mapping from modules to devices")
    if device_map is not None and (device is not None or config.tensor_parallel):
        raise invalid_value("device_map", device_map, "left out when there is a device, or tensor parallelism")
    dtype = "auto" if config.dtype is None else str(config.dtype).removeprefix("torch.")
    dtype = _DTYPE_ALIASES.get(check_choice("dtype", dtype, [*_DTYPES, *_DTYPE_ALIASES]), dtype)
    shared = LoadConfig(
        backend=check_choice("backend", config.backend, BACKENDS),
        device=device,
        dtype=None if dtype == "auto" else dtype,
        compile=check_bool("compile", config.compile),
        max_model_len=config.max_model_len,
    )
    weights = check_choice("weights", config.weights, WEIGHT_CHOICES)
    target = replace(shared, weights=weights, insists_on_weights=weights != "stored", device_map=device_map)
    target = replace(target, tensor_parallel=check_bool("tensor_parallel", config.tensor_parallel))
    draft = LoadConfig(max_model_len=config.max_model_len) if config.draft_backend == "native" else shared
    if config.draft_backend is not None:
        draft = replace(draft, backend=check_choice("draft_backend", config.draft_backend, BACKENDS))
    if config.draft_device is not None:
        draft = replace(draft, device=str(config.draft_device))
    if (target.backend, draft.backend) == ("native", "transformers"):
        target = replace(target, dtype=None, compile=False)
    draft_weights = check_choice("draft_weights", config.draft_weights, WEIGHT_CHOICES)
    return target, replace(draft, weights=draft_weights, weights_flag="--draft-weights")
