"""What the parts of one run share: its options, its models, and the file that collects its results."""

import json
import pickle
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from specrace.backends.base import Backend
from specrace.backends.gpu.gpu_backend import GpuBackend
from specrace.backends.gpu.variants import Tuning
from specrace.backends.loader import LoadConfig, PendingModel
from specrace.backends.model import Model

SHAPES = Path(__file__).parent.parent / "shapes"
FILES = {"8B": "8B-Q4_K_M.gguf", "1.7B": "1.7B-bf16.gguf", "head": "8B-eagle3"}
_CONFIGS = {"8B": "llama-3.1-8B", "1.7B": "smollm2-1.7B", "head": "llama-3.1-8B-eagle3"}
_TINY = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
_TINY |= {"num_key_value_heads": 2}


class Result(NamedTuple):
    row: str
    text: str
    is_met: bool | None = None  # None means that nothing was measured.


@dataclass
class Run:
    folder: Path
    models: Path
    device: str | None
    variant: str | None
    is_tiny: bool
    profiles: bool

    def size(self, real: int, tiny: int) -> int:
        return tiny if self.is_tiny else real

    def config(self, name: str) -> dict[str, Any]:
        config: dict[str, Any] = json.loads((SHAPES / f"{_CONFIGS[name]}.json").read_text())
        fewer = {"draft_vocab_size": 128} if name == "head" else {"num_hidden_layers": 6}
        return config | _TINY | fewer if self.is_tiny else config

    def path(self, name: str) -> Path:
        return self.models / ("tiny-" * self.is_tiny + FILES[name])

    def report(self, row: str, text: str, is_met: bool | None = None) -> None:
        with (self.folder / "results").open("a") as file:
            file.write(json.dumps([row, text, is_met]) + "\n")

    def results(self, row: str) -> list[Result]:
        path = self.folder / "results"
        results = [Result(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
        return [result for result in results if result.row == row]

    def remember(self, name: str, value: object) -> None:
        (self.folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    def recall(self, name: str) -> Any:
        path = self.folder / f"{name}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def tuned(self, tuning: Tuning | None = None) -> AbstractContextManager[object]:
        """Within this, a given tuning or --variant takes the place of the check at load and of its measurements."""
        if not (tuning := tuning or (Tuning.of(self.variant) if self.variant else None)):
            return nullcontext()
        return mock.patch("specrace.backends.gpu.devices.trusted_tunings", return_value={self.device: tuning})

    def load(self, path: Path, weights: str = "stored", tuning: Tuning | None = None) -> Model:
        with self.tuned(tuning):
            config = LoadConfig(backend="gpu", device=self.device, weights=weights, max_model_len=8192)
            model = PendingModel(path, config).load(None)
        on_device(model)
        return model


def on_device(model: Model) -> GpuBackend:
    """A model that has fallen back to the CPU would pass every comparison with the CPU."""
    backend = model.backend
    if not isinstance(backend, GpuBackend):
        raise MemoryError(f"{model.name} does not fit on the device")
    return backend


def on_cpu(path: Path, weights: str = "stored", threads: int | None = None) -> Backend:
    return PendingModel(path, LoadConfig(backend="native", weights=weights, threads=threads)).load(None).backend
