"""A drafter, a rule or a tree of the user's own, which a flag names as FILE.py:NAME or as FILE.py:NAME(n=2)."""

import ast
import inspect
import re
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrace.errors import SpecraceError

_SYNTAX = re.compile(r"(.+?\.py):(\w+)(\(.*)?", re.DOTALL)


@dataclass(frozen=True)
class UserCode:
    file: str
    name: str
    arguments: str = ""  # As they were written, with their parentheses.

    @classmethod
    def parse(cls, text: object) -> "UserCode | None":
        """Return None for a value of any other form. No file is read."""
        match = _SYNTAX.fullmatch(text) if isinstance(text, str) else None
        return None if match is None else cls(*match.groups(""))

    def __str__(self) -> str:
        return f"{self.file}:{self.name}{self.arguments}"

    def call(self) -> ast.Call | None:
        """Return the syntax tree of the arguments, or None if they are not those of one whole call."""
        try:
            call = ast.parse(f"name{self.arguments or '()'}", mode="eval").body
        except (SyntaxError, ValueError):
            return None
        return call if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) else None

    def load(self, flag: str) -> Any:
        """Run the file and return the named object. A class, or a name with arguments, is called first."""
        args, kwargs = self._literals(flag)
        if not Path(self.file).is_file():
            raise SpecraceError(f"{flag} names {self.file}, which is not a file; write FILE.py:NAME")
        sys.path.append(str(Path(self.file).resolve().parent))  # The file may import the modules beside it.
        names = runpy.run_path(self.file)  # An error in the user's code keeps its traceback.
        if self.name not in names:
            raise SpecraceError(f"{flag} names {self.name}, which {self.file} does not define; write FILE.py:NAME")
        if not isinstance(named := names[self.name], type) and not self.arguments:
            return named
        try:
            inspect.signature(named).bind(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise SpecraceError(f"{flag} cannot call {self} ({error}); give it the arguments that it takes") from None
        return named(*args, **kwargs)

    def _literals(self, flag: str) -> tuple[list[Any], dict[str, Any]]:
        if (call := self.call()) is not None:
            with suppress(ValueError, TypeError):
                keywords = {keyword.arg or "**": ast.literal_eval(keyword.value) for keyword in call.keywords}
                if len(keywords) == len(call.keywords) and "**" not in keywords:
                    return list(map(ast.literal_eval, call.args)), keywords
        raise SpecraceError(
            f"{flag} gives {self.name} the arguments {self.arguments}; "
            """they must be Python literals, each given once, as in FILE.py:NAME(n=2, mode="fast")"""
        )
