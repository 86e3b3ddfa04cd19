"""What a job must know about each row is kept on disk, so that its memory does not grow with its input."""

import json
import sqlite3
import weakref
from typing import Any

from specrace.errors import SpecraceError


class DiskDict:
    """Maps ids to JSON values. 1 and "1" are one key, as many tools confuse them."""

    def __init__(self) -> None:
        # Without a name, SQLite spills to a temporary file that it has already unlinked, so a kill leaves nothing.
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._run("CREATE TABLE items (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")

    def get(self, key: int | str) -> Any:
        found = self._run("SELECT value FROM items WHERE key = ?", str(key))
        return found and json.loads(found[0])

    def __setitem__(self, key: int | str, value: object) -> None:
        self._run("REPLACE INTO items VALUES (?, ?)", str(key), value)

    def _run(self, statement: str, *values: object) -> Any:
        try:
            return self._database.execute(statement, list(map(json.dumps, values))).fetchone()
        except sqlite3.OperationalError as error:
            raise SpecraceError(f"cannot write a temporary file ({error}); make room, or set TMPDIR") from None
