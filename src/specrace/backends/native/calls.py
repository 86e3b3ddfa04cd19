"""The limits of a call into C++: its number of rows, and the memory for its caches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specrace.backends.base import ForwardInput
from specrace.errors import OutOfMemoryError

MAX_ROWS = 4096


@contextmanager
def reporting_out_of_memory(what: str = "the cache; use a shorter text, or --weights q4") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise OutOfMemoryError(f"out of memory for {what}") from None


def split_into_calls(inputs: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
    """Split inputs among as few calls as the decoder allows. A row's logits are the same in any call."""
    call: list[ForwardInput] = []
    room = MAX_ROWS
    for given in inputs:
        while len(given.tokens) > room:
            cache, tokens, parents, indices, num_committed = given
            first, rest = [row for row in indices if row < room], [row - room for row in indices if row >= room]
            if room:
                call.append(ForwardInput(cache, tokens[:room], parents[:room], first, min(num_committed, room)))
            yield call
            given = ForwardInput(cache, tokens[room:], parents[room:], rest, max(num_committed - room, 0))
            call, room = [], MAX_ROWS
        call.append(given)
        room -= len(given.tokens)
    yield call
