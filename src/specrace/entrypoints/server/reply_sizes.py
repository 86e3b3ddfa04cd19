"""About how much memory a response takes while it is being made, which is several times the size of its JSON.

The figures were measured with tracemalloc on SmolLM2. They cover the engine's results and their encoding.
"""

from typing import NamedTuple

from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import CompletionBody

_TOKEN_BYTES = 300
_ECHOED_TOKEN_BYTES = 30
_LOGPROB_BYTES = 350  # A token has one of these for each alternative, and two for itself.
_CHAT_LOGPROB_BYTES = 700  # A chat lists each alternative as an object, with its bytes.
_TRACED_TOKEN_BYTES = 3000


class ReplySize(NamedTuple):
    before_work: int  # The echoed prompts take this much.
    per_token: int  # Each new token adds this much.
    least: int  # The response cannot be had with less.


def reply_size(prepared: PreparedRequest) -> ReplySize:
    body, requests = prepared.body, prepared.requests
    params, is_completion = requests[0].params, isinstance(body, CompletionBody)
    entry_bytes = _LOGPROB_BYTES if is_completion else _CHAT_LOGPROB_BYTES
    logprob_bytes = 0 if params.logprobs is None else (params.logprobs + 2) * entry_bytes
    per_token = _TOKEN_BYTES + logprob_bytes + _TRACED_TOKEN_BYTES * body.trace
    echoes = isinstance(body, CompletionBody) and body.echo
    before_work = echoes * (_ECHOED_TOKEN_BYTES + logprob_bytes) * sum(each.stats.prompt_tokens for each in requests)
    # A stream is of use to its client however far it gets, so only a whole response must fit to its end.
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids or params.response_format or params.tools
    num_certain = sum(min(each.num_tokens_left, params.min_tokens if may_stop else 2**63) for each in requests)
    return ReplySize(before_work, per_token, before_work + (0 if body.stream else per_token * num_certain))
