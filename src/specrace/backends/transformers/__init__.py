"""The back end on transformers and PyTorch, which runs any causal language model on any device.

`torch_loader` loads the model, `probe` chooses the fastest `ModelRunner` that is right for it, and `torch_backend` puts
the back-end contract on top of that runner.
"""

from typing import Any

from specrace.backends.loader import LoadConfig, Loader
from specrace.backends.model import is_loaded
from specrace.errors import SpecraceError
from specrace.utils.extras import require_extra


def open_loader(config: LoadConfig, source: Any) -> Loader:
    """Refuse what needs no torch to tell, and only then import it."""
    if not is_loaded(source) and source.is_gguf:
        cause = f"GGUF files run only on the native and gpu back ends, but {config.reason}"
        raise SpecraceError(f"{cause}; use a safetensors model")
    if not is_loaded(source) and ((device := config.device or "").startswith("opencl") or "," in device):
        cause = f"device {device} needs the gpu back end, but {config.reason}"
        raise SpecraceError(f"{cause}; set {config.device_option} to cpu or to one cuda device")
    for package in ("torch", "transformers"):
        require_extra(f"{config.reason}, which", package, "torch")

    from specrace.backends.transformers.torch_loader import LoadedModelLoader, NamedModelLoader

    return LoadedModelLoader(config, source) if is_loaded(source) else NamedModelLoader(config, source)
