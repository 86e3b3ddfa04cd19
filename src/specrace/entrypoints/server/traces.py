"""What a request gets for `"trace": true`: where each token came from, and each round's tree."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from specrace.engine.request import Request
from specrace.outputs import Chunk
from specrace.tokenizer import Tokenizer


def trace_of(request: Request, chunks: Sequence[Chunk], start: int, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the trace of some chunks, of which the first is token `start` of the reply.

    The engine hands out whole rounds, but by now it may have recorded later ones too.
    """
    rounds, num_prompt = request.trace or [], request.stats.prompt_tokens
    first, end = (
        bisect.bisect_left(rounds, num_prompt + index, key=lambda each: each.position)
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
        "rounds": [
            asdict(each)
            | {
                "start": each.position - num_prompt,
                "sources": list(map(_kind_of, each.sources)),
                "texts": list(map(tokenizer.token_text, each.tokens)),
                "output_texts": list(map(tokenizer.token_text, each.output)),
            }
            for each in rounds[first:end]
        ],
        "stats": completion and asdict(completion.stats),
    }


def _kind_of(source: str | None) -> str | None:
    """A source may cite a file and a line on this machine, which clients must not learn."""
    return "corpus" if source and re.search(r":\d+$", source) else source
