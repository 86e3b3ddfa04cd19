"""What is installed: the release of specrace, and the packages that only some features need."""

import importlib.util

from specrace.errors import SpecraceError


def require_extra(feature: str, package: str, extra: str = "analysis") -> None:
    if importlib.util.find_spec(package) is None:
        remedy = f'add the {extra} extra, with pip install ".[{extra}]" in the clone'
        raise SpecraceError(f"{feature} needs {package}; {remedy}")


def release() -> str:
    from importlib import metadata  # The import is slow, and few commands need it.

    try:
        return metadata.version("specrace")
    except metadata.PackageNotFoundError:
        return "unknown"
