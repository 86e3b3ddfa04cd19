"""A model folder's small files, most of which are optional, read so that a broken one is reported by name."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrace.errors import SpecraceError


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    model_name: str

    def has(self, file: str) -> bool:
        return os.path.lexists(self.folder / file)

    def text(self, file: str) -> str | None:
        """The file's text, or None if there is no such file."""
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise self.broken(file, error) from error

    def settings(self, file: str) -> dict[str, Any]:
        """The file's JSON object, which is empty if there is no such file."""
        text = self.text(file)
        try:
            settings = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.broken(file, error) from error
        if not isinstance(settings, dict):
            raise self.broken(file, "it is not a JSON object")
        return settings

    def broken(self, file: str, cause: object) -> SpecraceError:
        return SpecraceError(f"cannot read {file} of {self.model_name} ({cause}); repair it or download it again")
