"""The acceptance distribution R as users give it: as numbers, or in a file that `specrace analyze` wrote."""

import logging
import os
from collections.abc import Sequence

from specrace.errors import SpecraceError
from specrace.utils.checks import check_float, invalid_value
from specrace.utils.user_files import read_json

ANALYSIS_FORMAT = "specrace-analysis"
_log = logging.getLogger("specrace")
_REMEDY = "write one with `specrace analyze --output FILE`"


class Acceptance:
    """Making one reads and checks it, which needs no model."""

    def __init__(self, given: object, rule: str) -> None:
        self._path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._by_draft = {"": _checked("acceptance", given)} if self._path is None else _read(self._path, rule)

    def of(self, draft: str) -> list[float]:
        if len(self._by_draft) == 1:  # a folder may have moved since
            ((name, acceptance),) = self._by_draft.items()
            if self._path is not None and name != draft:
                _log.warning("%s was made with draft %s, not %s, so its tree may not suit", self._path, name, draft)
            return acceptance
        if draft not in self._by_draft:
            raise SpecraceError(f"{self._path} does not cover draft {draft}; use one of {', '.join(self._by_draft)}")
        return self._by_draft[draft]


def _read(path: str, rule: str) -> dict[str, list[float]]:
    document = read_json(path, _REMEDY)
    if not isinstance(document, dict) or document.get("format") != ANALYSIS_FORMAT:
        raise SpecraceError(f"{path} is not an analysis; {_REMEDY}")
    if document.get("format_version") not in (1, 2):
        raise invalid_value(f"the format version of {path}", document.get("format_version"), "1 or 2; upgrade specrace")
    if rule not in ("race", "rejection"):
        raise SpecraceError(f"{path} covers rules race and rejection, not {rule}; leave it out to measure that rule")
    try:
        drafts = [each for each in document["drafts"] if rule in each["rules"]]
        found = {str(each["name"]): each["rules"][rule]["acceptance"] for each in drafts}
    except (KeyError, TypeError):
        found = {}
    if not found:
        raise SpecraceError(f"{path} has no acceptance distribution for rule {rule}; {_REMEDY}")
    return {name: _checked(f"the acceptance in {path}", values) for name, values in found.items()}


def _checked(name: str, values: object) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or not values:
        raise invalid_value(name, values, "a list of each rank's probability, or a file from `specrace analyze`")
    chances = [check_float(f"a probability in {name}", value, 0, 1) for value in values]
    if sum(chances) > 1 + 1e-6:
        raise SpecraceError(f"{name} adds up to {sum(chances):.6g}; probabilities may add up to at most 1")
    return chances
