"""The packages that only `analyze` and `audit` need."""

import importlib.util

from specrace.errors import SpecraceError


def require_extra(feature: str, package: str) -> None:
    if importlib.util.find_spec(package) is None:
        remedy = 'add the analysis extra, with pip install ".[analysis]" in the clone'
        raise SpecraceError(f"{feature} needs {package}; {remedy}")
