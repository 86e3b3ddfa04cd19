"""Keeps as many models loaded as the memory allows.

One model loads at a time, in a thread, while the others go on replying. To make room for it, the idle model that was
used longest ago is closed. If none becomes idle, one takes no more requests until its own have ended. Those that come
for it meanwhile wait for its next load, so no model starves another.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from specrace.backends.resources import HOST, RESOURCES, Device, Reservation
from specrace.checkpoints.downloads import no_downloads
from specrace.config import EngineConfig
from specrace.engine import room
from specrace.engine.core import EngineCore
from specrace.engine.loading import pull_model
from specrace.entrypoints.server import encoders
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.catalog import ModelEntry
from specrace.entrypoints.server.encoders import Encoder
from specrace.entrypoints.server.model_card import loaded_card
from specrace.errors import MachineError, SpecraceError
from specrace.speculation.drafters.registry import Keyword, parse_draft

_log = logging.getLogger("specrace")
_PATIENCE_S = 2  # A load waits this long for any model to become idle, before it picks a busy one.
_FOLDERS = re.compile(r"(?<![\w:/.])/\S*/")


@dataclass(eq=False)
class _Slot:
    """One stay of a model in memory, from the first request for it until it is closed."""

    entry: ModelEntry
    model: EngineCore | Encoder | None = None
    device: Device = HOST
    num_users: int = 0  # The requests that run on the model, or wait for it.
    loading: asyncio.Task[None] | None = None
    closing: asyncio.Task[None] | None = None
    resources: ExitStack = field(default_factory=ExitStack)


class ModelPool:
    """Apart from `preload`, call the methods in the event loop."""

    def __init__(self, load: Callable[[EngineConfig], EngineCore]) -> None:
        self._load_engine = load
        self._slots: dict[str, _Slot] = {}  # The slot that a new request for each model joins.
        self._resident: list[_Slot] = []  # The least recently used comes first.
        self._turn = asyncio.Lock()
        self._became_idle = asyncio.Event()

    def preload(self, named: Sequence[ModelEntry], others: Sequence[ModelEntry] = ()) -> None:
        """Load as many of the named models as fit, and download the rest, as no request may. One must load."""
        for index, entry in enumerate([*named, *others]):
            try:
                if index >= len(named) or not self._preload(_Slot(entry)):
                    _download(entry)
            except SpecraceError as error:
                if index == len(named) - 1 and not self._resident:
                    raise
                _log.error("Going on without %s: %s", entry.name, error)

    def loaded(self) -> dict[str, tuple[ModelEntry, EngineCore | Encoder]]:
        """Return the models that a request would not have to wait for, by name."""
        slots = (slot for slot in self._slots.values() if slot.loading is None)
        return {slot.entry.name: (slot.entry, slot.model) for slot in slots if slot.model is not None}

    async def use(self, entry: ModelEntry, lease: ExitStack) -> EngineCore | Encoder:
        """Return the model, once it is loaded. It stays so until `lease` is closed."""
        slot = self._slots.get(entry.name)
        if slot is not None and isinstance(slot.model, Encoder) and not slot.model.is_alive():
            self._start_closing(slot)
        if (slot := self._slots.get(entry.name)) is None:
            slot = self._slots[entry.name] = _Slot(entry)
            slot.loading = asyncio.create_task(self._load(slot))
        slot.num_users += 1
        lease.callback(self._release, slot)
        if slot.loading is not None:
            await asyncio.shield(slot.loading)
        assert slot.model is not None
        return slot.model

    async def unload(self, entry: ModelEntry | None = None) -> bool:
        """Close this model if it is idle, or with None the least recently used idle one. Return whether one was."""
        slot = next((slot for slot in self._idle() if entry is None or slot.entry.name == entry.name), None)
        if slot is not None:
            await asyncio.shield(self._start_closing(slot))
        return slot is not None

    def _preload(self, slot: _Slot) -> bool:
        if self._resident and not self._room_check(slot.entry)():
            return False
        if slot.entry.task != "text":
            _download(slot.entry)
        self._open(slot)
        if self._resident and not _has_room_for_caches(slot):
            slot.resources.close()
            return False
        self._slots[slot.entry.name] = slot
        self._resident.insert(0, slot)  # The default model is the last to go.
        return True

    async def _load(self, slot: _Slot) -> None:
        try:
            async with self._turn:
                with no_downloads():  # The threads inherit this.
                    if self._resident:
                        await self._make_room(await asyncio.to_thread(self._room_check, slot.entry))
                    await asyncio.to_thread(self._open, slot)
                await self._make_room(lambda: _has_room_for_caches(slot))
                for _, other in self.loaded().values():  # Their shares of the memory have shrunk.
                    if isinstance(other, EngineCore):
                        await asyncio.to_thread(other.trim_cache)
                self._resident.append(slot)
                slot.loading = None
        except Exception as error:
            del self._slots[slot.entry.name]
            await asyncio.to_thread(slot.resources.close)
            raise load_error(slot.entry, error) from None

    def _open(self, slot: _Slot) -> None:
        config, task = slot.entry.config, slot.entry.task
        if task == "text":
            slot.model = core = self._load_engine(config)
            slot.resources.callback(core.close)
            slot.device = core.target.device
            # The files may be replaced later, and probing the template would hold up the event loop.
            _ = core.fingerprint, loaded_card(slot.entry, core)
        else:
            slot.model = encoder = Encoder(config.model, task, config.threads)
            slot.resources.callback(encoder.close)
            held = Reservation(HOST, used_bytes=encoders.memory_needed(config.model))
            slot.resources.callback(RESOURCES.reserve(held, encoder))

    def _room_check(self, entry: ModelEntry) -> Callable[[], bool]:
        if entry.task != "text":
            needs = {HOST: encoders.memory_needed(entry.config.model)}
            return lambda: room.has_room(needs) or room.never_fits(needs)
        has_room_beside = room.room_check(entry.config)
        return lambda: has_room_beside([slot.device for slot in list(self._resident)])

    async def _make_room(self, has_room: Callable[[], bool]) -> None:
        while self._resident and not await asyncio.to_thread(has_room):
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    await self._until(lambda: not all(slot.num_users for slot in self._resident) or not self._resident)
            if self._resident:
                await self._start_closing(min(self._resident, key=lambda slot: slot.num_users > 0))

    def _idle(self) -> list[_Slot]:
        return [slot for slot in self._resident if not slot.num_users and slot.closing is None]

    def _start_closing(self, slot: _Slot) -> asyncio.Task[None]:
        async def close() -> None:
            await self._until(lambda: not slot.num_users)
            _log.info("Closing %s", slot.entry.name)
            try:
                await asyncio.to_thread(slot.resources.close)
            finally:
                self._resident.remove(slot)

        if slot.closing is None:
            del self._slots[slot.entry.name]
            slot.closing = asyncio.create_task(close())
        return slot.closing

    def _release(self, slot: _Slot) -> None:
        slot.num_users -= 1
        if slot in self._resident and slot.closing is None:
            self._resident.remove(slot)
            self._resident.append(slot)
        if not slot.num_users:
            self._became_idle.set()
            self._became_idle = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._became_idle.wait()


def load_error(entry: ModelEntry, error: Exception) -> ApiError:
    """The log has the whole cause. The client gets it without the server's folders."""
    if not isinstance(error, SpecraceError | OSError):
        return api_error_for(error)
    _log.error("%s could not be loaded: %s", entry.name, error)
    cause = _FOLDERS.sub("", str(error).replace(str(entry.config.model), entry.name))
    status = 503 if isinstance(error, MachineError) else 400  # Agents send a request that got a 503 dozens of times.
    return ApiError(status, f"{entry.name} could not be loaded: {cause}", param="model", code="model_not_loaded")


def _has_room_for_caches(slot: _Slot) -> bool:
    """Only once a model is loaded is the size of its cache known."""
    return room.has_room({slot.device: 0})


def _download(entry: ModelEntry) -> None:
    if entry.task == "text":
        list(pull_model(entry.config.model, with_draft=parse_draft(entry.config.draft) == [Keyword.AUTO]))
    else:
        encoders.download(entry.config.model)
