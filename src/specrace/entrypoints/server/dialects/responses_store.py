"""The last responses, which later requests may continue or refer to. They are kept in memory, and only there."""

import itertools
import json
import threading
from dataclasses import dataclass, field
from typing import Any

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import JSON_ENCODER
from specrace.entrypoints.server.replies import Json

_OVERHEAD_BYTES = 1000  # Python's objects for one response take about this much.


@dataclass
class _Stored:
    """All is JSON text, so that its size is known."""

    salt: str | None
    response: str
    history: str  # These are the input items of this response and of all before it, and then its output.
    items: dict[str, str]  # These are its output items, by id.
    num_bytes: int
    last_use: int


@dataclass
class ResponseMemory:
    """The responses of one API key. Beyond its limit it drops the one whose size times its idle time is the greatest.

    So a client that stores large responses mostly pushes out its own.
    """

    lock: threading.Lock = field(default_factory=threading.Lock)
    clock: "itertools.count[int]" = field(default_factory=itertools.count)
    by_id: dict[str, _Stored] = field(default_factory=dict)
    id_by_item: dict[str, str] = field(default_factory=dict)
    num_bytes: int = 0

    def add(self, response_id: str, stored: _Stored) -> None:
        self.by_id[response_id] = stored
        self.id_by_item |= dict.fromkeys(stored.items, response_id)
        self.num_bytes += stored.num_bytes
        while self.num_bytes > limits.STORED_BYTES:
            now = stored.last_use + 1  # The newest has a cost too, or a huge one would push out all the others.
            costs = {name: each.num_bytes * (now - each.last_use) for name, each in self.by_id.items()}
            self.drop(max(costs, key=costs.__getitem__))

    def drop(self, response_id: str) -> None:
        stored = self.by_id.pop(response_id)
        self.num_bytes -= stored.num_bytes
        for item_id in stored.items:
            del self.id_by_item[item_id]


class ResponseStore:
    """The part of a memory that requests with one `cache_salt` can see. Any thread may use it."""

    def __init__(self, memory: ResponseMemory, salt: str | None) -> None:
        self._memory = memory
        self._salt = salt

    def add(self, response: Json, input_items: list[Json]) -> None:
        encode, output = JSON_ENCODER.encode, response["output"]
        history = json.dumps([*input_items, *output])  # Notes that a client added to its items may hold NaN.
        text, items = encode(response), {item["id"]: encode(item) for item in output}
        size = _OVERHEAD_BYTES + sum(map(len, [text, history, self._salt or "", *items.values()]))
        with self._memory.lock:
            self._memory.add(response["id"], _Stored(self._salt, text, history, items, size, next(self._memory.clock)))

    def response(self, response_id: str) -> str | None:
        stored = self._use(response_id)
        return None if stored is None else stored.response

    def history(self, response_id: str) -> Any:
        stored = self._use(response_id)
        return None if stored is None else json.loads(stored.history)

    def item(self, item_id: str) -> str | None:
        stored = self._use(self._memory.id_by_item.get(item_id, ""))
        return None if stored is None else stored.items[item_id]

    def delete(self, response_id: str) -> bool:
        """Return whether there was such a response."""
        with self._memory.lock:
            if is_stored := self._find(response_id) is not None:
                self._memory.drop(response_id)
            return is_stored

    def _use(self, response_id: str) -> _Stored | None:
        with self._memory.lock:
            if (stored := self._find(response_id)) is not None:
                stored.last_use = next(self._memory.clock)
            return stored

    def _find(self, response_id: str) -> _Stored | None:
        stored = self._memory.by_id.get(response_id)
        return stored if stored is not None and stored.salt == self._salt else None
