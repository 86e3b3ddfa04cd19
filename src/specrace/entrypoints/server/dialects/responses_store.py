"""The last responses, which later requests may continue or refer to. They are kept in memory, and only there."""

import json
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import JSON_ENCODER
from specrace.entrypoints.server.replies import Json


class _Stored(NamedTuple):
    """All is JSON text, so that its size is known."""

    response: str
    history: str  # These are the input items of this response and of all before it, and then its output.
    items: dict[str, str]  # These are its output items, by id.

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.items.values()))


class ResponseStore:
    """Any thread may use it. Beyond its limits, it drops the responses that have gone unused for longest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: OrderedDict[str, _Stored] = OrderedDict()
        self._id_by_item: dict[str, str] = {}
        self._num_bytes = 0

    def add(self, response: Json, input_items: list[Json]) -> None:
        encode, output = JSON_ENCODER.encode, response["output"]
        history = json.dumps([*input_items, *output])  # Notes that a client added to its items may hold NaN.
        stored = _Stored(encode(response), history, {item["id"]: encode(item) for item in output})
        with self._lock:
            self._by_id[response["id"]] = stored
            self._id_by_item |= dict.fromkeys(stored.items, str(response["id"]))
            self._num_bytes += stored.num_bytes
            while self._num_bytes > limits.STORED_BYTES or len(self._by_id) > limits.STORED_RESPONSES:
                self._drop(next(iter(self._by_id)))

    def response(self, response_id: str) -> str | None:
        stored = self._use(response_id)
        return stored and stored.response

    def history(self, response_id: str) -> Any:
        stored = self._use(response_id)
        return stored and json.loads(stored.history)

    def item(self, item_id: str) -> str | None:
        stored = self._use(self._id_by_item.get(item_id, ""))
        return stored and stored.items[item_id]

    def delete(self, response_id: str) -> bool:
        """Return whether there was such a response."""
        with self._lock:
            if is_stored := response_id in self._by_id:
                self._drop(response_id)
            return is_stored

    def _use(self, response_id: str) -> _Stored | None:
        with self._lock:
            if response_id in self._by_id:
                self._by_id.move_to_end(response_id)
            return self._by_id.get(response_id)

    def _drop(self, response_id: str) -> None:
        stored = self._by_id.pop(response_id)
        self._num_bytes -= stored.num_bytes
        for item_id in stored.items:
            del self._id_by_item[item_id]
