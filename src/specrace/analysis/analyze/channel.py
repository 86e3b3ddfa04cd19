"""Speculation as a code (Kobus & Gündüz 2025).

A sender who has the target and a receiver who has only the draft share the noise. For each token, the sender says where
the target's winner finished in the draft's race. The receiver runs that race too and looks the token up. So a text
travels in about H[R] bits a token, and arrives exactly, since the kernels give the same bits on any machine.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence

from specrace.analysis.replay import Step, replay
from specrace.backends.base import Backend
from specrace.sampling.params import SamplingParams

_NUM_CLASSES = 24  # Ranks are classed by their number of binary digits.


def encode(
    draft: Backend, prompt: Sequence[int], output: Sequence[int], params: SamplingParams, vocab_size: int
) -> list[int]:
    """Return the ranks of a text. `params` hold the seed and the settings with which the target wrote it."""
    steps = replay(draft, prompt, output[:-1], params, vocab_size)
    return [code_rank(step, token, vocab_size) for token, step in zip(output, steps, strict=False)]


def decode(
    draft: Backend, prompt: Sequence[int], ranks: Sequence[int], params: SamplingParams, vocab_size: int
) -> list[int]:
    """Return the text that has these ranks."""
    output: list[int] = []
    for rank, step in zip(ranks, replay(draft, prompt, output, params, vocab_size), strict=False):
        output.append(next(itertools.islice(_finishing_order(step, vocab_size), rank - 1, None)))
    return output


def code_rank(draft: Step, token: int, vocab_size: int) -> int:
    return next(rank for rank, other in enumerate(_finishing_order(draft, vocab_size), 1) if other == token)


def _finishing_order(draft: Step, vocab_size: int) -> Iterator[int]:
    """Yield every token once: those that the draft's truncation keeps, those that it cuts, and those that it lacks."""
    untruncated = copy.copy(draft.state.settings)
    untruncated.truncates = False
    seen: set[int] = set()

    def unseen(tokens: Iterable[int]) -> list[int]:
        fresh = [token for token in tokens if token not in seen]
        seen.update(fresh)
        return fresh

    for state in draft.state, draft.state._replace(settings=untruncated):
        for count in (16**power for power in itertools.count(1)):
            ranking, _ = draft.logits.gumbel_top_k(draft.row, state, min(count, vocab_size))
            yield from unseen(ranking)
            if len(ranking) < count:
                break
    yield from unseen(range(vocab_size))


def pack(ranks: Sequence[int]) -> bytes:
    """Compress ranks with rANS on one long integer. The code learns R as it goes, so that R need not be sent."""
    counts, shares = [1] * _NUM_CLASSES, list[tuple[int, int, int]]()
    for rank in ranks:
        digits = rank.bit_length() - 1
        shares += (sum(counts[:digits]), counts[digits], sum(counts)), (rank - 2**digits, 1, 2**digits)
        counts[digits] += 2
    state = 0
    for start, width, whole in reversed(shares):
        state = state // width * whole + start + state % width
    return state.to_bytes((state.bit_length() + 7) // 8, "little")


def unpack(data: bytes, num_ranks: int) -> list[int]:
    counts, state, ranks = [1] * _NUM_CLASSES, int.from_bytes(data, "little"), []
    for _ in range(num_ranks):
        state, slot = divmod(state, sum(counts))
        digits = sum(end <= slot for end in itertools.accumulate(counts))
        state, rest = divmod(state * counts[digits] + slot - sum(counts[:digits]), 2**digits)
        ranks.append(2**digits + rest)
        counts[digits] += 2
    return ranks
