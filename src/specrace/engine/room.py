"""Whether another model can be loaded beside those that are loaded already, without crowding any of them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from specrace.backends.loader import WORKING_BYTES, PendingModel, load_configs
from specrace.backends.resources import HOST, RESOURCES, Device, free_bytes
from specrace.config import EngineConfig
from specrace.engine.budget import SPARE_TOKENS, CacheBudget
from specrace.errors import SpecraceError
from specrace.speculation.drafters.registry import Pretrained, parse_draft

LEAST_TOKENS = 8192  # A newcomer must leave each engine a cache for a text this long, and for those that it is writing.
_WITH_DEFAULT_DRAFT = 1.25  # A default draft or a head adds less than a quarter to the target's weights.


def room_check(config: EngineConfig) -> Callable[[Collection[Device]], bool]:
    """Read a model's small files, and return a function that says whether it has room now.

    The function takes the devices that other models use. If a back end does not tell where the weights will go, they
    need room on all of those.
    """
    target_config, draft_config = load_configs(config)
    target, drafts = PendingModel(config.model, target_config), []
    for part in parse_draft(config.draft):
        with suppress(SpecraceError):  # It is a head, or loading will say what is wrong with it.
            drafts += [PendingModel(part.model, draft_config)] if isinstance(part, Pretrained) else []

    def has_room_beside(devices: Collection[Device]) -> bool:
        if getattr(target.loader, "spills_to_cpu", False) and any(device != HOST for device in devices):
            return False
        needs = {HOST: 0.0}
        for model in target, *drafts:
            for device, size in (model.loader.memory() or dict.fromkeys([HOST, *devices], _file_bytes(model))).items():
                needs[device] = needs.get(device, 0) + size * (1 if drafts else _WITH_DEFAULT_DRAFT)
        return has_room(needs) or never_fits({device: size / _WITH_DEFAULT_DRAFT for device, size in needs.items()})

    return has_room_beside


def has_room(needs: Mapping[Device, float], *, has_cache: bool = True) -> bool:
    """Return whether each device can take so many more bytes, and leave its engines their least caches."""
    for device, needed in needs.items():
        budgets = [other for other in RESOURCES.reservations(device) if isinstance(other, CacheBudget)]
        lengths = {other: min(other.context, max(LEAST_TOKENS, other.longest_text)) for other in budgets}
        least = [other.bytes_for(length + SPARE_TOKENS) for other, length in lengths.items()]
        limits = [other.limit_bytes for other in budgets if other.limit_bytes]
        # The engines without a limit have equal shares of half the free memory.
        shared = 2 * (len(budgets) - len(limits) + has_cache) * max(least) if len(limits) < len(budgets) else 0
        to_come = max(sum(limits) + shared - sum(other.used_bytes for other in budgets), 0)
        if (room := free_bytes(device)) is not None and room < needed + max(to_come, WORKING_BYTES):
            return False
    return True


def never_fits(needs: Mapping[Device, float]) -> bool:
    """Return whether closing all other models would not help, so that none should be closed for this one."""
    rooms = {device: free_bytes(device) for device in needs}
    return any(
        room is not None and needs[device] > room + sum(other.used_bytes for other in RESOURCES.reservations(device))
        for device, room in rooms.items()
    )


def _file_bytes(model: PendingModel) -> int:
    checkpoint = model.info.checkpoint
    return 0 if checkpoint is None else sum(file.stat().st_size for file in checkpoint.files() if file.exists())
