"""What a request gives back. The engine never changes a result after it has handed it out."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
Outcome = Literal["valid", "invalid", "other_model", "other_arithmetic", "other_release", "not_checked"]


@dataclass(kw_only=True)
class Stats:
    """Times count the engine's work, not a stream's waits for its reader. In a batch, requests share them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # This many of the prompt came from the prefix cache.
    new_tokens: int = 0
    target_calls: int = 0  # This counts from the first token on.
    drafted_tokens: int = 0  # The target checked this many guesses.
    accepted_tokens: int = 0
    prefill_s: float = 0.0  # This is the time up to the first token, for both models.
    decode_s: float = 0.0  # This is the time from the first token on.
    draft_s: float = 0.0  # This part of decode_s went into drafting.
    target_s: float = 0.0  # This part went into the target's forward passes.
    plain_calls: int = 0  # This many target calls had no guess.
    shared_calls: int = 0  # This many target calls, those of prefill included, also served other requests.
    plan: str = ""  # This says what the planner chose, and why.
    lossy: bool = False  # It is True if the rule says that it changes the target's distribution.

    @property
    def tokens_per_s(self) -> float:
        """This is the speed of decoding, from the first token on."""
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
    top: tuple["Logprob", ...] = ()  # These are the likeliest tokens at this position.
    rank: int | None = None  # Only a prompt's own tokens have it. The likeliest token's is 1.


@dataclass(frozen=True, kw_only=True)
class TracedRound:
    """This records one target call after the first token."""

    position: int  # This is its first new token's index, in the prompt and the output together.
    tokens: list[int]  # The tree has the text's last token and then the guesses, with siblings in order of rank.
    parents: list[int]  # Each node's parent is an index into `tokens`. The root is its own parent.
    output: list[int]  # These are the accepted guesses and the target's own token, up to any stop.
    sources: list[str | None] = field(default_factory=list)  # This has `Chunk.source` for each token of `output`.
    elapsed_s: float
    draft_s: float
    target_s: float


@dataclass(frozen=True)
class ToolCall:
    """The model asks for a function to be called."""

    name: str
    arguments: str  # This is a JSON object, as text.


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. Its lists are None unless the `SamplingParams` asked for them."""

    text: str  # This is all that the model wrote, without special tokens. The next three fields are its parts.
    content: str
    reasoning: str | None  # It is None if the model did not think.
    tool_calls: list[ToolCall]
    token_ids: list[int]  # These include the token that stopped the reply, which `text` leaves out.
    finish_reason: FinishReason
    seed: int
    stats: Stats
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # These start at the prompt's second token.
    trace: list[TracedRound] | None = None
    receipt: dict[str, Any] | None = None  # It is plain JSON, and `Engine.verify` checks it.


@dataclass(frozen=True)
class Verification:
    """What checking a receipt found. It is true only if the receipt is valid, and only "invalid" means a forgery."""

    outcome: Outcome
    message: str
    index: int | None = None  # This is the place in `token_ids` of the first token that does not follow.
    prompt: str | None = None  # A valid receipt has its prompt's text, with the special tokens, and its reply.
    completion: Completion | None = None

    def __bool__(self) -> bool:
        return self.outcome == "valid"


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One token of a stream. Joined, the chunks' texts and parts are those of the `Completion`."""

    text: str  # It is empty while a character or a possible stop string is incomplete.
    content: str  # This field and the next two hold what became certain with this token.
    reasoning: str
    tool_calls: tuple[ToolCall, ...]  # Each call comes whole.
    token_id: int
    drafted: bool  # It is True if the drafter had guessed the token.
    source: str | None = None  # A guessed token came from this, such as "lookup", "model" or a corpus's file and line.
    logprob: Logprob | None = None
    completion: Completion | None = None  # Only the last chunk has it.
