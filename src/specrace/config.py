"""The options of an engine. `Engine` takes them as keywords, and the command line as flags of the same names."""

import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import SkipValidation

from specrace.utils.checks import Real, Whole, check_fields, invalid_value
from specrace.utils.hub_urls import model_name

_Gigabytes = Annotated[float, Real(0, 1e6, above=True)]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/cli.md says what each option means. Any that is not checked here is checked before weights are read."""

    # For `engine.loading`.
    model: Any = None
    draft: Any = "auto"
    tokenizer: Any = None
    chat_template: Any = None
    threads: Annotated[int, Whole(1, 1024)] | None = None
    max_model_len: Annotated[int, Whole(2)] | None = None

    # For the target's `LoadConfig` and the draft's, which know the choices.
    weights: SkipValidation[str] = "stored"
    draft_weights: SkipValidation[str] = "q8"
    backend: SkipValidation[str] = "auto"
    draft_backend: SkipValidation[str | None] = None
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
    max_batch: Annotated[int, Whole(1, 256)] = 16
    cache_gb: _Gigabytes | None = None
    reuse: bool = True
    cache_dir: Any = None
    cache_dir_gb: _Gigabytes | None = None

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer"):
            object.__setattr__(self, name, model_name(getattr(self, name)))
        check_fields(self)
        if self.cache_dir_gb is not None and self.cache_dir is None:
            raise invalid_value("cache_dir_gb", self.cache_dir_gb, "left out when there is no cache folder")
        if self.cache_dir is not None:
            if not _can_be_folder(self.cache_dir):
                raise invalid_value("cache_dir", self.cache_dir, "the path of a folder")
            if not self.reuse:
                raise invalid_value("cache_dir", self.cache_dir, "left out when reuse is off")


def _can_be_folder(name: Any) -> bool:
    try:
        path = Path(name).expanduser()
        return name != "" and stat.S_ISDIR(path.stat().st_mode)
    except (TypeError, ValueError, RuntimeError, NotADirectoryError):
        return False
    except OSError:  # The folder will be made, or there will be a notice that it cannot be.
        return True
