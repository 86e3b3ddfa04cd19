"""Keeps as many models loaded as the memory allows.

One model loads at a time, in a thread, while the others go on replying. To make room for it, or for a text that
outgrows its model's share of the memory, the idle model that was used longest ago is closed. If none becomes idle, one
takes no more requests until its own have ended. Those that come for it meanwhile wait for its next load.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from specrace.backends.resources import HOST, RESOURCES, Device, Reservation
from specrace.checkpoints.downloads import no_downloads
from specrace.checkpoints.resolve import is_gguf, tokenizer_folder
from specrace.config import EngineConfig
from specrace.engine import room
from specrace.engine.core import EngineCore
from specrace.engine.loading import pull_model
from specrace.entrypoints.server import encoders
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.catalog import Catalog, ModelEntry
from specrace.entrypoints.server.encoders import Encoder
from specrace.entrypoints.server.model_card import loaded_card
from specrace.errors import MachineError, SpecraceError
from specrace.speculation.drafters.registry import Keyword, Pretrained, parse_draft

_log = logging.getLogger("specrace")
_PATIENCE_S = 2  # A load waits this long for any model to become idle, before it picks a busy one.
_FOLDERS = re.compile(r"(?<![\w:/.])/[^:;,]*/")  # A model's files may lead to other folders, such as a cache.


@dataclass(eq=False)
class _Slot:
    """One stay of a model in memory, from the first request for it until it is closed."""

    entry: ModelEntry
    model: EngineCore | Encoder | None = None
    device: Device = HOST
    num_users: int = 0  # The requests that run on the model, or wait for it to load.
    is_leaving: bool = False  # It takes no more requests, and is closed once it has none.
    loading: asyncio.Task[None] | None = None
    growing: asyncio.Task[None] | None = None  # The latest effort to make room for its texts.
    resources: ExitStack = field(default_factory=ExitStack)


class ModelPool:
    """Apart from `preload`, call the methods in the event loop."""

    def __init__(self, load: Callable[[EngineConfig], EngineCore]) -> None:
        self._load_engine = load
        self._slots: dict[str, _Slot] = {}  # The least recently used comes first.
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    def preload(self, catalog: Catalog, num_named: int) -> None:
        """Load as many of the first listed models as fit, and download the rest, as no request may."""
        for index, entry in enumerate(catalog.listed):
            try:
                fits = index < num_named and (not self._slots or self._room_check(entry)())
                if not fits or entry.task != "text":
                    _download(entry)
                if fits:
                    self._open(slot := _Slot(entry))
                    self._slots = {entry.name: slot} | self._slots  # The default model is the last to go.
            except SpecraceError as error:
                if index == num_named - 1 and not self._slots and len(catalog.entries()) == num_named:
                    raise  # There is nothing else to serve.
                _log.error("Going on without %s: %s", entry.name, error)

    def loaded(self) -> dict[str, tuple[ModelEntry, EngineCore | Encoder]]:
        """Return the models that a request would not have to wait for, by name."""
        slots = (slot for slot in self._resident() if not slot.is_leaving)
        return {slot.entry.name: (slot.entry, slot.model) for slot in slots if slot.model is not None}

    async def use(self, entry: ModelEntry, lease: ExitStack) -> EngineCore | Encoder:
        """Return the model, once it is loaded. It stays so until `lease` is closed."""
        _, model = self.loaded().get(name := entry.name, (None, None))
        if isinstance(model, Encoder) and not model.is_alive():
            await asyncio.shield(self._close(self._slots[name]))
        await self._until(lambda: name not in self._slots or not self._slots[name].is_leaving)
        if (slot := self._slots.get(name)) is None:
            slot = self._slots[name] = _Slot(entry)
            slot.loading = asyncio.create_task(self._load(slot))
        slot.num_users += 1
        lease.callback(self._release, slot)
        if slot.loading is not None:
            await asyncio.shield(slot.loading)
        assert slot.model is not None
        return slot.model

    async def unload(self, entry: ModelEntry) -> None:
        """Close the model if it is idle."""
        if (slot := self._slots.get(entry.name)) in self._resident() and slot and not slot.num_users:
            await asyncio.shield(self._close(slot, lambda: not slot.num_users))

    def make_room_for_text(self, entry: ModelEntry, length: int) -> asyncio.Task[None] | None:
        """Return None if a model in use has room for a text this long, and otherwise the task that closes others."""
        slot = self._slots[entry.name]
        assert isinstance(slot.model, EngineCore)
        budget = slot.model.budget
        budget.longest_text = max(budget.longest_text, length)
        if not self._rivals(slot) or length <= budget.share_length:
            return None
        if slot.growing is None or slot.growing.done():
            slot.growing = asyncio.create_task(
                self._make_room(slot, lambda: budget.longest_text <= budget.share_length)
            )
        return slot.growing

    async def _load(self, slot: _Slot) -> None:
        try:
            async with self._turn:
                with no_downloads():  # The threads inherit this.
                    if slot.num_users and self._resident():
                        await self._make_room(slot, await asyncio.to_thread(self._room_check, slot.entry))
                    if not slot.num_users:  # All who asked for it have left.
                        del self._slots[slot.entry.name]
                        return
                    await asyncio.to_thread(self._open, slot)
                for _, other in self.loaded().values():  # Their shares of the memory have shrunk.
                    if isinstance(other, EngineCore):
                        await asyncio.to_thread(other.trim_cache)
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
            return lambda: room.has_room(needs, has_cache=False) or room.never_fits(needs)
        has_room_beside = room.room_check(entry.config)
        return lambda: has_room_beside([slot.device for slot in self._resident()])

    async def _make_room(self, slot: _Slot, has_room: Callable[[], bool]) -> None:
        """Close others while the model is wanted. One that is leaving gives up, so no two wait for each other."""

        def is_wanted() -> bool:
            return slot.num_users > 0 and not slot.is_leaving

        others = partial(self._rivals, slot)
        while is_wanted() and others() and not await asyncio.to_thread(has_room):
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    await self._until(lambda: not is_wanted() or min((o.num_users for o in others()), default=0) == 0)
            if is_wanted() and others():
                await self._close(min(others(), key=lambda other: other.num_users > 0), is_wanted)

    async def _close(self, slot: _Slot, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Close a model once its requests have ended, unless that is no longer wanted by then."""
        if slot.is_leaving or slot not in self._resident():
            return await self._until(lambda: not slot.is_leaving or not is_wanted())
        slot.is_leaving = True
        self._notify()
        try:
            await self._until(lambda: not slot.num_users or not is_wanted())
            if is_wanted():
                _log.info("Closing %s", slot.entry.name)
                try:
                    await asyncio.to_thread(slot.resources.close)
                finally:
                    del self._slots[slot.entry.name]
        finally:
            slot.is_leaving = False
            self._notify()

    def _release(self, slot: _Slot) -> None:
        slot.num_users -= 1
        if self._slots.get(slot.entry.name) is slot:
            self._slots[slot.entry.name] = self._slots.pop(slot.entry.name)
        if not slot.num_users:
            if isinstance(slot.model, EngineCore):
                slot.model.budget.longest_text = 0
            self._notify()

    def _resident(self) -> list[_Slot]:
        return [slot for slot in list(self._slots.values()) if slot.loading is None]

    def _rivals(self, slot: _Slot) -> list[_Slot]:
        """Return the models whose closing may give this one memory. Until it is loaded, its device is unknown."""
        others = (other for other in self._resident() if other is not slot)
        return [other for other in others if slot.model is None or (slot.device == HOST) == (other.device == HOST)]

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


def load_error(entry: ModelEntry, error: Exception) -> ApiError:
    """The log has the whole cause. The client gets it without the server's folders."""
    if not isinstance(error, SpecraceError | OSError):
        return api_error_for(error)
    _log.error("%s could not be loaded: %s", entry.name, error)
    status = 503 if isinstance(error, MachineError) else 400  # Agents send a request that got a 503 dozens of times.
    message = f"{entry.name} could not be loaded: {_FOLDERS.sub('', entry.without_folders(str(error)))}"
    return ApiError(status, message, param="model", code="model_not_loaded")


def _download(entry: ModelEntry) -> None:
    config, parts = entry.config, parse_draft(entry.config.draft)
    if entry.task != "text":
        return encoders.download(config.model)
    if config.tokenizer is not None and not is_gguf(config.tokenizer):
        tokenizer_folder(config.tokenizer)
    for name in config.model, *(part.model for part in parts if isinstance(part, Pretrained)):
        list(pull_model(name, with_draft=parts == [Keyword.AUTO]))
    return None
