"""The options of an engine. `Engine` takes them as keywords, and the command line as flags of the same names."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrace.utils.checks import check_bool, check_float, check_int, invalid_value
from specrace.utils.hub_urls import model_name


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/cli.md says what each option means. The part that uses an option checks it, before any weights are read."""

    # For `engine.loading`.
    model: Any = None
    draft: Any = "auto"
    tokenizer: Any = None
    chat_template: str | os.PathLike[str] | None = None
    threads: int | None = None
    max_model_len: int | None = None

    # For the target's `LoadConfig` and the draft's.
    weights: str = "stored"
    draft_weights: str = "q8"
    backend: str = "auto"
    draft_backend: str | None = None
    device: Any = None
    draft_device: Any = None
    dtype: Any = None
    device_map: Any = None
    compile: bool = False
    tensor_parallel: bool = False

    # For the `SpeculativeConfig`.
    rule: Any = "race"
    tree: Any = "auto"
    acceptance: Any = None

    # For the scheduler.
    max_batch: int = 16
    cache_gb: float | None = None
    reuse: bool = True
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_gb: float | None = None

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer"):
            object.__setattr__(self, name, model_name(getattr(self, name)))
        check_bool("reuse", self.reuse)
        check_int("max_batch", self.max_batch, 1, 256)
        if self.cache_gb is not None:
            check_float("cache_gb", self.cache_gb, 0, 1e6, above=True)
        if self.max_model_len is not None:
            check_int("max_model_len", self.max_model_len, 2)
        if self.threads is not None:
            check_int("threads", self.threads, 1, 1024)
        if self.cache_dir_gb is not None:
            check_float("cache_dir_gb", self.cache_dir_gb, 0, 1e6, above=True)
            if self.cache_dir is None:
                raise invalid_value("cache_dir_gb", self.cache_dir_gb, "left out when there is no cache folder")
        if self.cache_dir is not None:
            if not _can_be_folder(self.cache_dir):
                raise invalid_value("cache_dir", self.cache_dir, "the path of a folder")
            if not self.reuse:
                raise invalid_value("cache_dir", self.cache_dir, "left out when reuse is off")


def _can_be_folder(name: object) -> bool:
    try:
        path = Path(name).expanduser()  # type: ignore[arg-type]
        return name != "" and stat.S_ISDIR(path.stat().st_mode)
    except (TypeError, ValueError, RuntimeError, NotADirectoryError):
        return False
    except OSError:  # The folder will be made, or there will be a notice that it cannot be.
        return True
