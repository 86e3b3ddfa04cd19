"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(kw_only=True)
class Stats:
    """Times count the engine's work, not a stream's waits for its reader. In a batch, requests share them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which an earlier request had read
    new_tokens: int = 0
    target_calls: int = 0  # after the first token
    drafted_tokens: int = 0  # guesses that the target checked
    accepted_tokens: int = 0
    prefill_s: float = 0.0  # up to the first token, for both models
    decode_s: float = 0.0  # from there
    draft_s: float = 0.0  # the part of decode_s spent on drafting
    target_s: float = 0.0  # and in the target's forward passes
    plain_calls: int = 0  # target calls without a guess
    plan: str = ""  # what the planner chose, and why

    @property
    def tokens_per_s(self) -> float:
        """While decoding."""
        return (self.new_tokens - 1) / self.decode_s if self.decode_s else 0.0

    @property
    def tokens_per_call(self) -> float:
        return (self.new_tokens - 1) / self.target_calls if self.target_calls else 1.0


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """The target's own log-probability of a token, before bias, penalties, temperature and truncation."""

    token_id: int
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position


@dataclass(frozen=True, kw_only=True)
class TracedRound:
    """One target call after the first token."""

    position: int  # of its first new token, in the prompt and the output together
    tokens: list[int]  # of the tree: the text's last token, and then the guesses, with siblings in order of rank
    parents: list[int]  # each node's, as an index into `tokens`; the root is its own
    output: list[int]  # the accepted guesses and the target's own token, up to any stop
    elapsed_s: float
    draft_s: float
    target_s: float


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str  # all that the model wrote, less special tokens. The next three fields are its parts.
    content: str
    reasoning: str | None  # None if it did not think
    tool_calls: list[ToolCall]
    token_ids: list[int]  # with the token that stopped it, which `text` leaves out
    finish_reason: FinishReason
    seed: int
    stats: Stats
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # from its second token on
    trace: list[TracedRound] | None = None


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One token of a stream."""

    text: str  # empty while a character or a possible stop string is incomplete
    content: str  # this and the next two hold what became certain with this token
    reasoning: str
    tool_calls: tuple[ToolCall, ...]  # each comes whole
    token_id: int
    drafted: bool  # whether the drafter had guessed it
    logprob: Logprob | None = None
    completion: Completion | None = None  # on the last chunk
