"""The programs in examples/methods/."""

import runpy
from pathlib import Path

METHODS = Path(__file__).parents[2] / "examples" / "methods"


def method(file, name):
    return runpy.run_path(str(METHODS / f"{file}.py"))[name]
