"""Where and how a model is to run, as the user asked for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specrace.backends.native.weights import WEIGHT_CHOICES
from specrace.config import EngineConfig
from specrace.utils.checks import check_bool, check_choice, invalid_value

BACKENDS = ("auto", "native", "transformers")
_DTYPES = {"float32": "float32", "float16": "float16", "bfloat16": "bfloat16"}
_DTYPES |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    backend: str = "auto"
    weights: str = "stored"  # on the native back end
    insists_on_weights: bool = False  # they change a target's text, and only a draft's speed
    device: str | None = None
    dtype: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    compile: bool = False
    tensor_parallel: bool = False

    @property
    def torch_option(self) -> str | None:
        """The first of the options that only the transformers back end can honour."""
        given = {name: getattr(self, name) for name in ("dtype", "device_map", "compile", "tensor_parallel")}
        if self.device not in (None, "cpu"):
            return f"device {self.device}"
        return next((name for name, value in given.items() if value), None)


def load_configs(config: EngineConfig) -> tuple[LoadConfig, LoadConfig]:
    """Return the target's and the draft's. torch's own devices and dtypes count as their names."""
    if not isinstance(config.device_map, str | Mapping | None):
        raise invalid_value(
            "device_map", config.device_map, "a name such as auto, or a mapping from modules to devices"
        )
    if config.device_map is not None and (config.device is not None or config.tensor_parallel):
        raise invalid_value("device_map", config.device_map, "left out when there is a device, or tensor parallelism")
    shared: dict[str, Any] = {"compile": check_bool("compile", config.compile)}
    if config.dtype not in (None, "auto"):
        shared["dtype"] = _DTYPES[check_choice("dtype", str(config.dtype).removeprefix("torch."), ["auto", *_DTYPES])]
    target: dict[str, Any] = {
        "backend": check_choice("backend", config.backend, BACKENDS),
        "weights": check_choice("weights", config.weights, WEIGHT_CHOICES),
        "insists_on_weights": config.weights != "stored",
        "device": None if config.device is None else str(config.device),
    }
    draft: dict[str, Any] = {
        "backend": check_choice(
            "draft_backend", config.backend if config.draft_backend is None else config.draft_backend, BACKENDS
        ),
        "weights": check_choice("draft_weights", config.draft_weights, WEIGHT_CHOICES),
        "device": target["device"] if config.draft_device is None else str(config.draft_device),
    }
    # What one of the two honours is not held against the other.
    if config.draft_backend == "native":
        draft |= {"device": None if config.draft_device is None else draft["device"], **dict.fromkeys(shared)}
    if config.backend == "native" and config.draft_backend == "transformers":
        target |= dict.fromkeys(shared)
    spread: dict[str, Any] = {
        "device_map": config.device_map,
        "tensor_parallel": check_bool("tensor_parallel", config.tensor_parallel),
    }
    return LoadConfig(**shared | target | spread), LoadConfig(**shared | draft)
