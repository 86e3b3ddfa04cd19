"""What is installed: the release of specrace, and the packages that only some features need."""

import functools
import importlib.util

from specrace.errors import SpecraceError


def how_to_add(extra: str) -> str:
    """This needs no clone and compiles nothing, as pip keeps the specrace that it finds installed, from any source."""
    return f'add the {extra} extra, with pip install "specrace[{extra}]" in the environment that has specrace'


def require_extra(feature: str, package: str, extra: str = "analysis") -> None:
    if importlib.util.find_spec(package) is None:
        raise SpecraceError(f"{feature} needs {package}; {how_to_add(extra)}")


@functools.cache
def release() -> str:
    from importlib import metadata  # The import is slow, and few commands need it.

    try:
        return metadata.version("specrace")
    except metadata.PackageNotFoundError:
        return "unknown"
