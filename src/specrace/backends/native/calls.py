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


def split_into_calls(inputs: Sequence[ForwardInput], max_rows: int = MAX_ROWS) -> Iterator[list[ForwardInput]]:
    """Split inputs among as few calls as the decoder allows. A row's logits are the same in any call."""
    call: list[ForwardInput] = []
    room = max_rows
    for given in inputs:
        while len(given.tokens) > room:
            cache, tokens, parents, indices, num_committed = given
            first, rest = [row for row in indices if row < room], [row - room for row in indices if row >= room]
            if room:
                call.append(ForwardInput(cache, tokens[:room], parents[:room], first, min(num_committed, room)))
            yield call
            given = ForwardInput(cache, tokens[room:], parents[room:], rest, max(num_committed - room, 0))
            call, room = [], max_rows
        call.append(given)
        room -= len(given.tokens)
    yield call


def whole_inputs_in_calls(
    inputs: Sequence[ForwardInput], max_rows: int = MAX_ROWS
) -> Iterator[tuple[list[ForwardInput], slice]]:
    """Yield each call with its rows. No input is divided, since the tokens of a block may see the later ones."""
    call, first, end = list[ForwardInput](), 0, 0
    for entry in inputs:
        if end + len(entry.tokens) - first > max_rows and call:
            yield call, slice(first, end)
            call, first = [], end
        call.append(entry)
        end += len(entry.tokens)
    yield call, slice(first, end)
