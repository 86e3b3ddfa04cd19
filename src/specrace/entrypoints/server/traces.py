"""What a request gets for `"trace": true`: where each token came from, and each round's tree."""

import bisect
import codecs
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from specrace.engine.request import Request
from specrace.outputs import Chunk, TracedRound
from specrace.tokenizer import Tokenizer

_PLAIN_NAME = re.compile(r"\w[\w -]*")
_MAX_PENDING_BYTES = 3  # A character has at most four bytes in UTF-8.
_ESCAPED_BYTES = {0xDC00 + byte: f"<{byte:02X}>" for byte in range(0x80, 0x100)}  # See Python's "surrogateescape".


def trace_of(request: Request, chunks: Sequence[Chunk], start: int, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the trace of some chunks, of which the first is token `start` of the reply.

    The engine hands out whole rounds, but by now it may have recorded later ones too.
    """
    rounds, num_prompt = request.trace or [], request.stats.prompt_tokens
    first, end = (
        bisect.bisect_left(rounds, num_prompt + index, key=lambda traced: traced.position)
        for index in (start, start + len(chunks))
    )
    completion = chunks[-1].completion
    return {
        "tokens": [
            {
                "id": chunk.token_id,
                "content": chunk.content,
                "reasoning": chunk.reasoning,
                "source": _kind_of(chunk.source),
            }
            for chunk in chunks
        ],
        "rounds": [_round_fields(traced, request, tokenizer) for traced in rounds[first:end]],
        "stats": completion and asdict(completion.stats),
    }


def _round_fields(traced: TracedRound, request: Request, tokenizer: Tokenizer) -> dict[str, Any]:
    root = traced.position - 1
    before = b"".join(_bytes_of(token, tokenizer) for token in request.tokens[max(0, root - _MAX_PENDING_BYTES) : root])
    path = [traced.tokens[0], *traced.output]
    return asdict(traced) | {
        "start": traced.position - request.stats.prompt_tokens,
        "sources": list(map(_kind_of, traced.sources)),
        "texts": list(map(tokenizer.token_text, traced.tokens)),
        "output_texts": list(map(tokenizer.token_text, traced.output)),
        "labels": _labels(traced.tokens, traced.parents, before, tokenizer),
        "output_labels": _labels(path, [0, *range(len(traced.output))], before, tokenizer)[1:],
    }


def _labels(tokens: Sequence[int], parents: Sequence[int], before: bytes, tokenizer: Tokenizer) -> list[str]:
    """Return how each token of a tree reads after its ancestors, and after the bytes that come `before` the root.

    A character belongs to the token that completes it. A token's other bytes are written in hexadecimal, as in <E4>.
    """
    labels: list[str] = []
    pending_after: list[bytes] = []
    for token, parent in zip(tokens, parents, strict=True):
        pending = pending_after[parent] if labels else _incomplete_end(before)
        data = pending + _bytes_of(token, tokenizer)
        text = data.decode(errors="surrogateescape").removeprefix(pending.decode(errors="surrogateescape"))
        labels.append(text.translate(_ESCAPED_BYTES))
        pending_after.append(_incomplete_end(data))
    return labels


def _bytes_of(token: int, tokenizer: Tokenizer) -> bytes:
    return tokenizer.vocabulary.token_bytes(token) or tokenizer.token_text(token).encode()


def _incomplete_end(data: bytes) -> bytes:
    """Return the bytes at the end that begin a character without completing it."""
    _, num_decoded = codecs.utf_8_decode(data, "ignore", False)
    return data[num_decoded:]


def _kind_of(source: str | None) -> str | None:
    """A corpus or a user's drafter may cite a path or a file on this machine, which clients must not learn."""
    return source if source is None or _PLAIN_NAME.fullmatch(source) else "corpus"
