"""The last responses, which later requests may continue or refer to. They are kept in memory, and only there."""

import itertools
import json
import threading
from dataclasses import dataclass

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError
from specrace.entrypoints.server.protocol import Json

_OVERHEAD_BYTES = 1000  # Python's objects for one response take about this much.


@dataclass
class _Stored:
    """All is JSON text, so that its size is known."""

    salt: str | None
    response: str
    history: str  # The input items of this response and of all before it, and then its output.
    items: dict[str, str]  # Its output items, by id.
    num_bytes: int
    last_use: int


class ResponseStore:
    """The responses of one API key. Each is found only with its `cache_salt`, and any thread may use the store.

    Beyond its limit, the store drops the response whose size times its idle time is the greatest. So a client that
    stores large responses mostly pushes out its own.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._clock = itertools.count()
        self._by_id: dict[str, _Stored] = {}
        self._id_by_item: dict[str, str] = {}
        self._num_bytes = 0

    def add(self, salt: str | None, input_items: list[Json], response: Json) -> None:
        encode, output = JSON_ENCODER.encode, response["output"]
        history = json.dumps([*input_items, *output])  # Notes that a client added to its items may hold NaN.
        text, items = encode(response), {item["id"]: encode(item) for item in output}
        size = _OVERHEAD_BYTES + sum(map(len, [text, history, salt or "", *items.values()]))
        with self._lock:
            self._by_id[response["id"]] = newest = _Stored(salt, text, history, items, size, next(self._clock))
            self._id_by_item |= dict.fromkeys(items, response["id"])
            self._num_bytes += size
            while self._num_bytes > limits.STORED_BYTES:
                now = newest.last_use + 1  # The newest has a cost too, or a huge one would push out all the others.
                costs = {name: stored.num_bytes * (now - stored.last_use) for name, stored in self._by_id.items()}
                self._drop(max(costs, key=costs.__getitem__))

    def response(self, salt: str | None, response_id: str) -> str:
        return self._use(salt, response_id, "the response").response

    def history(self, salt: str | None, response_id: str) -> list[Json]:
        param, code = "previous_response_id", "previous_response_not_found"
        return list(json.loads(self._use(salt, response_id, "the previous response", param, code).history))

    def item(self, salt: str | None, item_id: str, path: str) -> str:
        response_id = self._id_by_item.get(item_id, "")
        return self._use(salt, response_id, f"the item that {path} refers to", path).items[item_id]

    def delete(self, salt: str | None, response_id: str) -> None:
        with self._lock:
            self._use(salt, response_id, "the response")
            self._drop(response_id)

    def _use(self, salt: str | None, key: str, what: str, param: str | None = None, code: str = "not_found") -> _Stored:
        with self._lock:
            if (stored := self._by_id.get(key)) is not None and stored.salt == salt:
                stored.last_use = next(self._clock)
                return stored
        reason = "The server keeps only its latest responses, in memory, and none that said store: false"
        message = f"{what} was not found; send the whole conversation in input. {reason}"
        raise ApiError(404, message, param=param, code=code)

    def _drop(self, response_id: str) -> None:
        stored = self._by_id.pop(response_id)
        self._num_bytes -= stored.num_bytes
        for item_id in stored.items:
            del self._id_by_item[item_id]
