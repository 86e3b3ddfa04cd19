"""Tensor parallelism under torchrun. transformers shards the model; all that is left is to call it in step.

The planner goes by the clock, so ranks that each ran it would drift apart. Rank 0 alone drafts, plans and samples.
Before each forward pass it broadcasts the feeds, with whatever has happened to the caches since the last one.
"""

import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.transformers.reader import Reader
from specrace.errors import SpecraceError, first_line

_Change = tuple[str, int, int]  # a method of a cache, the cache's number, and the argument
_IDLE_TIMEOUT = timedelta(days=3650)  # a server may wait long for work. A rank that dies closes its sockets


def check_shardable(name: str, config: Any) -> None:
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        raise SpecraceError("tensor parallelism needs a process for each device; start them with torchrun")
    text, size = config.get_text_config(decoder=True), _world_size()
    if not text.base_model_tp_plan:
        raise SpecraceError(f"transformers has no plan for sharding {name}; use --device-map auto")
    if (heads := getattr(text, "num_key_value_heads", None) or text.num_attention_heads) % size:
        raise SpecraceError(f"{name} has {heads} key-value heads, which {size} ranks cannot share; use a divisor")


def join(device: torch.device) -> DistributedConfig:
    if torch.cuda.is_available() and device.type != "cuda":
        raise SpecraceError('transformers shards over the GPUs that it sees; hide them with CUDA_VISIBLE_DEVICES=""')
    return DistributedConfig(tp_size=_world_size())


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])


class _SharedCache:
    def __init__(self, inner: Cache, changes: deque[_Change], numbers: Iterator[int]) -> None:
        self.inner = inner
        self.number = next(numbers)
        self._changes = changes
        self._numbers = numbers
        weakref.finalize(self, changes.append, ("free", self.number, 0))

    def __len__(self) -> int:
        return len(self.inner)

    def keep(self, slot: int, /) -> None:
        self.inner.keep(slot)
        self._changes.append(("keep", self.number, slot))

    def trim(self, num_slots: int, /) -> None:
        self.inner.trim(num_slots)
        self._changes.append(("trim", self.number, num_slots))

    def fork(self) -> "_SharedCache":
        twin = _SharedCache(self.inner.fork(), self._changes, self._numbers)
        self._changes.append(("fork", twin.number, self.number))
        return twin


class SharedReader:
    """Every rank makes one. Rank 0 reads with it, and the others call `follow`."""

    def __init__(self, inner: Reader) -> None:
        self._inner = inner
        self._group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._changes: deque[_Change] = deque()
        self._numbers = itertools.count()
        self.rank = dist.get_rank()
        self._dismiss = weakref.finalize(self, _dismiss if self.rank == 0 else id, self._group)

    def new_cache(self) -> _SharedCache:
        cache = _SharedCache(self._inner.new_cache(), self._changes, self._numbers)
        self._changes.append(("new", cache.number, 0))
        return cache

    def read(self, feeds: Sequence[ForwardInput]) -> list[torch.Tensor]:
        if self.rank:
            raise SpecraceError(f"only rank 0 generates, and this is rank {self.rank}; call engine.follow() here")
        if not self._dismiss.alive:
            raise SpecraceError("the ranks are out of step since an earlier failure; start them again")
        own, sent = [], []
        for cache, *rest in feeds:
            assert isinstance(cache, _SharedCache)
            own.append(ForwardInput(cache.inner, *rest))
            sent.append((cache.number, *map(list, rest)))
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        with self._in_step():
            dist.broadcast_object_list([(changes, sent)], src=0, group=self._group)
            return self._inner.read(own)

    def follow(self) -> None:
        """Make rank 0's calls, until it is done."""
        caches: dict[int, Cache] = {}
        with self._in_step():
            while True:
                box: list[Any] = [None]
                dist.broadcast_object_list(box, src=0, group=self._group)
                if box[0] is None:
                    return
                changes, feeds = box[0]
                for method, number, argument in changes:
                    if method == "free":
                        del caches[number]
                    elif method in ("new", "fork"):
                        caches[number] = self._inner.new_cache() if method == "new" else caches[argument].fork()
                    else:
                        getattr(caches[number], method)(argument)
                self._inner.read([ForwardInput(caches[number], *rest) for number, *rest in feeds])

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._dismiss.detach()  # the others are in the middle of a call, and would not hear it
            if not isinstance(error, RuntimeError):
                raise
            raise SpecraceError(f"a rank failed or died ({first_line(error)}); start them all again") from error


def _dismiss(group: Any) -> None:
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return  # rank 0 is dying of an exception, so the others should fail too
    with suppress(RuntimeError, ValueError):  # they may be gone already
        dist.broadcast_object_list([None], src=0, group=group)
