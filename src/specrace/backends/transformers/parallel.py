"""Tensor parallelism under torchrun. transformers shards the model, and we only have to call it in step on all ranks.

The planner goes by the clock, so ranks that each ran it would drift apart. Rank 0 alone drafts, plans and samples.
Before each forward pass it broadcasts the inputs, with whatever has happened to the caches since the last one.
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

from specrace.backends.base import Cache, ForwardInput, ModelRunner, RunnerOutput, expect_length, num_ready
from specrace.errors import SpecraceError, first_line

_Change = tuple[str, int, int]  # The name of an operation, the id of the cache, and the argument.
_IDLE_TIMEOUT = timedelta(days=3650)  # A server may wait long for work. A rank that dies closes its sockets anyway.
_cache_ids = itertools.count()


def check_shardable(name: str, config: Any) -> None:
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        raise SpecraceError("tensor parallelism needs a process for each device; start them with torchrun")
    text, size = config.get_text_config(decoder=True), _world_size()
    if not text.base_model_tp_plan:
        raise SpecraceError(f"transformers has no plan for sharding {name}; use --device-map auto")
    if (heads := getattr(text, "num_key_value_heads", None) or text.num_attention_heads) % size:
        raise SpecraceError(f"{name} has {heads} key-value heads, which {size} ranks cannot share; use a divisor")


def distributed_config(device: torch.device) -> DistributedConfig:
    if torch.cuda.is_available() and device.type != "cuda":
        raise SpecraceError('transformers shards over the GPUs that it sees; hide them with CUDA_VISIBLE_DEVICES=""')
    return DistributedConfig(tp_size=_world_size())


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])


class _MirroredCache:
    """A cache on rank 0 that logs its changes, so that the other ranks can repeat them on their own copies."""

    min_slots = 0

    def __init__(self, inner: Cache, changes: deque[_Change], forked_from: "_MirroredCache | None" = None) -> None:
        self.inner = inner
        self.id: int = next(_cache_ids)
        self._changes = changes
        changes.append(("new", self.id, 0) if forked_from is None else ("fork", self.id, forked_from.id))
        weakref.finalize(self, changes.append, ("free", self.id, 0))

    def __len__(self) -> int:
        return len(self.inner)

    def keep(self, slot: int, /) -> None:
        self.inner.keep(slot)
        self._changes.append(("keep", self.id, slot))

    def trim(self, num_slots: int, /) -> None:
        self.inner.trim(num_slots)
        self._changes.append(("trim", self.id, num_slots))

    def expect_length(self, text_length: int, /) -> None:
        expect_length(self.inner, text_length)
        self._changes.append(("expect_length", self.id, text_length))

    def num_ready(self, text_length: int, /) -> int:
        return num_ready(self.inner, text_length)

    def fork(self) -> Cache:
        return _MirroredCache(self.inner.fork(), self._changes, self)


class ParallelRunner:
    """Every rank makes one. Rank 0 calls `forward`, and the others call `follow`."""

    def __init__(self, inner: ModelRunner) -> None:
        self._inner = inner
        self._group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._changes: deque[_Change] = deque()
        self._stop_followers = weakref.finalize(self, _stop_followers, self._group, rank())

    def new_cache(self) -> Cache:
        return _MirroredCache(self._inner.new_cache(), self._changes)

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]:
        if rank():
            raise SpecraceError(f"only rank 0 generates, and this is rank {rank()}; call engine.follow() here")
        if not self._stop_followers.alive:
            raise SpecraceError("the ranks are out of step since an earlier failure; start them again")
        own, sent = [], []
        for given in inputs:
            cache, rest = given.cache, given[1:4]
            assert isinstance(cache, _MirroredCache)
            own.append(given._replace(cache=cache.inner))
            sent.append((cache.id, *map(list, rest)))
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        with self._in_step():
            _broadcast(self._group, (changes, sent, list(taps)))
            return self._inner.forward(own, taps)

    def follow(self) -> None:
        """Repeat rank 0's calls, until it is done."""
        caches: dict[int, Cache] = {}
        with self._in_step():
            while (message := _broadcast(self._group, None)) is not None:
                changes, inputs, taps = message
                for operation, cache_id, argument in changes:
                    if operation == "free":
                        del caches[cache_id]
                    elif operation in ("new", "fork"):
                        caches[cache_id] = self._inner.new_cache() if operation == "new" else caches[argument].fork()
                    elif operation == "expect_length":
                        expect_length(caches[cache_id], argument)
                    else:
                        getattr(caches[cache_id], operation)(argument)
                self._inner.forward([ForwardInput(caches[cache_id], *rest) for cache_id, *rest in inputs], taps)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._stop_followers.detach()  # The others are in the middle of a call, and would not get the message.
            if not isinstance(error, RuntimeError):
                raise
            raise SpecraceError(f"a rank failed or died ({first_line(error)}); start them all again") from error


def _broadcast(group: Any, message: Any) -> Any:
    """Return rank 0's message on every rank."""
    dist.broadcast_object_list(box := [message], src=0, group=group)
    return box[0]


def _stop_followers(group: Any, own_rank: int) -> None:
    """Tell the other ranks that rank 0 is done. If it is dying of an exception, they are left to fail too."""
    if own_rank == 0 and not (hasattr(sys, "last_value") and not hasattr(sys, "ps1")):
        with suppress(RuntimeError, ValueError):  # The other ranks may be gone already.
            _broadcast(group, None)
