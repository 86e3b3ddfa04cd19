"""The state of one request, from its prompt to its completion.

Tokens enter one at a time, however many a round accepted, and every stop rule is applied to each. So nothing is
emitted or counted past a stop.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specrace.backends.base import Logits
from specrace.backends.model import Model
from specrace.engine.prefix_cache import SequenceState
from specrace.engine.prompts import EncodedPrompt, checked_token_ids
from specrace.errors import SpecraceError
from specrace.outputs import Chunk, Completion, FinishReason, Logprob, Stats, TracedRound
from specrace.sampling.grammar import Grammar
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.speculation.drafters.source import RequestView
from specrace.speculation.tree import Shape, TokenTree
from specrace.structured.output_processor import OutputProcessor
from specrace.structured.output_spec import OutputSpec, output_spec
from specrace.structured.thinking_budget import ThinkingBudget
from specrace.tokenizer import TextStream
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.structured.validation import ReplyChecker

_ids = itertools.count()  # They are unique across engines, which may share a drafter.


class Request:
    def __init__(
        self, prompt: EncodedPrompt, params: SamplingParams, model: Model, max_length: int, choice: int
    ) -> None:
        """Requests that differ only in `choice` have independent noise."""
        params = with_defaults(params, model.generation_config)
        bias = params.logit_bias or {}
        checked_token_ids(list(bias), "logit_bias", model)
        if sum(value == -math.inf for value in bias.values()) == model.backend.vocab_size:
            raise SpecraceError("logit_bias bans every token; leave some")
        assert params.seed is not None

        self.id = next(_ids)
        self.tokens = list(prompt.tokens)  # The prompt, and then the output.
        self.stats = Stats(prompt_tokens=len(prompt.tokens))
        self.prediction = prompt.prediction
        self.new_chunks: list[Chunk] = []  # The core hands these to the request's owner after each step.
        self.sequence: SequenceState | None = None  # Set from the first prefill chunk until preemption.
        self.group: Sequence[Request] = ()  # The requests that were added together, and fail together.
        self.completion: Completion | None = None
        self.error: Exception | None = None  # A request that fails has this in place of a completion.
        self.prompt_logprobs: list[Logprob] | None = [] if params.prompt_logprobs else None
        self.rounds: Counter[tuple[int, int]] = Counter()  # The number of rounds, by their depth and their tokens.
        self.params = params
        self.shape: Shape | None = None  # If it is set, it replaces the planner's.
        self.trace: list[TracedRound] | None = [] if params.trace else None
        self.receipt: dict[str, Any] | None = None  # The part of a receipt that is known before the reply.
        self.claimed: Sequence[int] | None = None  # A receipt's reply. It is the draft, and a difference ends the text.

        # The defaults suit the engine's owner. The server's `prepare` sets all four for a client, before any work.
        self.is_speculative = True  # If not, it is decoded plainly, whatever others in its batch do.
        # Requests share the prefix cache and the draft sources' memory only within a scope. None shares with nobody.
        self.scope: str | None = ""
        self.traces_private_guesses = True  # If not, its trace omits rejected guesses that came from others' texts.
        self.checks_required_calls = True  # If so, their functions are checked without having to say `strict`.

        self._seed = params.seed
        self._max_length = min(max_length, len(prompt.tokens) + (params.max_tokens or 2**63))
        self._spec = spec = output_spec(params, prompt.chat, model.tokenizer)
        self.stop_tokens = set(checked_token_ids(params.stop_token_ids, "stop_token_ids", model))
        stops: Sequence[str] = params.stop
        if not spec.takes_stops:
            stops, self.stop_tokens = (), set()
        self._eos_token_ids = eos_token_ids = model.eos_token_ids if prompt.chat is None else model.chat_eos_token_ids
        if not params.ignore_eos:
            self.stop_tokens |= eos_token_ids
        self._tokenizer = model.tokenizer
        named_tokens = model.tokenizer.vocabulary.special_tokens_in(stops)
        named_stops = {token for token, text in named_tokens.items() if text in stops}
        rules = model.logit_rules.ending_at(eos_token_ids)
        self._sampling = SamplingSettings(params, prompt.tokens, choice, self.stop_tokens | named_stops, rules)
        self._grammar: Grammar | None = None
        self._checker: ReplyChecker | None = None
        if spec.needs_grammar:
            self._grammar, self._checker = _constraints(spec, model, eos_token_ids)
        if params.thinking_budget is not None and (spec.thinking or spec.is_harmony):
            banned = {token for token, value in bias.items() if value == -math.inf}
            self._grammar = ThinkingBudget(params.thinking_budget, spec, model, banned, self._grammar)
        text = TextStream(
            model.tokenizer,
            prompt.tokens,
            stops,
            continues_prompt=prompt.chat is None or spec.has_prefill,
            min_tokens=params.min_tokens,
            skips_special=params.skip_special_tokens,
            includes_stop=params.include_stop_str_in_output,
        )
        self._processor = OutputProcessor(text, spec, model.tokenizer.vocabulary, stops)
        self._num_top = params.logprobs
        self._logprobs: list[Logprob] = []

    @property
    def output(self) -> list[int]:
        return self.tokens[self.stats.prompt_tokens :]

    @property
    def num_tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def is_finished(self) -> bool:
        return self.completion is not None or self.error is not None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._processor.stop_string

    @property
    def is_cut_short(self) -> bool:
        """Whether the reply had to fit a format or be calls, and ran out of tokens."""
        return self._spec.has_fixed_form and self.completion is not None and self.completion.finish_reason == "length"

    @property
    def running_sequence(self) -> SequenceState:
        assert self.sequence is not None
        return self.sequence

    @property
    def is_decoding(self) -> bool:
        """A request is not decoding while it prefills its prompt, or recomputes its text after preemption."""
        is_computed = self.sequence is not None and len(self.sequence.target.computed) == len(self.tokens) - 1
        return is_computed and self.stats.new_tokens > 0

    def view(self) -> RequestView:
        tokens, state = tuple(self.tokens), self.sampling_state()
        return RequestView(self.id, tokens, self.stats.prompt_tokens, self.prediction, state, self.scope)

    def sampling_state(self) -> SamplingState:
        return self._sampling.state_after(self.output, self._grammar)

    def emit(self, token: int, logits: Logits, row: int, *, source: str | None) -> None:
        """Append a token that was drawn from this row, and finish if it is the last. A guess has a `source`."""
        completes_grammar = self._grammar is not None and self._grammar.ends_with(self.output, token)
        logprob = None if self._num_top is None else self._logprob(token, logits, row, self._num_top)
        self.tokens.append(token)  # Done first, so that a token without a chunk shows an unfinished call.
        if logprob is not None:
            self._logprobs.append(logprob)
        if self.claimed is not None and token not in self.claimed[self.stats.new_tokens : self.stats.new_tokens + 1]:
            self._max_length = len(self.tokens)
        self.stats.new_tokens += 1
        self.stats.accepted_tokens += source is not None

        processor, is_stop_token = self._processor, token in self.stop_tokens
        is_stop_token |= completes_grammar and token in self._eos_token_ids  # Even with ignore_eos, it adds no text.
        is_end = is_stop_token and (token in self._eos_token_ids or processor.ends_at_once(token))
        processor.push(None if is_end else token, is_stop_token=is_stop_token)
        finish_reason = None
        if is_end or completes_grammar or processor.is_complete or self.num_tokens_left == 0:
            shows_token = is_end and self.params.include_stop_str_in_output and self._spec.takes_stops
            processor.finish(token if shows_token else None)
            finish_reason = self._finish_reason(ends_itself=is_end or completes_grammar or processor.is_complete)
        text, parts = processor.latest()
        if self._checker is not None:
            self._checker.check_calls(parts.tool_calls, strict_by_default=self.checks_required_calls)
            if finish_reason == "stop":
                self._checker.check_content(processor.content)
        if finish_reason is not None:
            self.completion = Completion(
                text=processor.text,
                content=processor.content,
                reasoning=processor.reasoning,
                tool_calls=processor.tool_calls,
                token_ids=self.output,
                finish_reason=finish_reason,
                seed=self._seed,
                stats=self.stats,
                logprobs=None if logprob is None else self._logprobs,
                prompt_logprobs=self.prompt_logprobs,
                trace=self.trace,
                receipt=self._closed_receipt(finish_reason),
            )
        self._sampling.noise.forget_before(math.inf if self.completion else len(self.tokens))
        self.new_chunks.append(
            Chunk(
                text=text,
                content=parts.content,
                reasoning=parts.reasoning,
                tool_calls=parts.tool_calls,
                token_id=token,
                drafted=source is not None,
                source=source,
                logprob=logprob,
                completion=self.completion,
            )
        )

    def count_round(
        self, tree: TokenTree, traced: TokenTree, position: int, elapsed_s: float, draft_s: float, target_s: float
    ) -> None:
        """`traced` is the part of the round's tree that the trace may show."""
        stats, num_guesses = self.stats, len(tree) - 1
        self.rounds[max(tree.depths), len(self.tokens) - position] += 1
        stats.target_calls += 1
        stats.plain_calls += num_guesses == 0
        stats.drafted_tokens += num_guesses
        stats.decode_s += elapsed_s
        stats.draft_s += draft_s
        stats.target_s += target_s
        if self.trace is not None:
            output = self.tokens[position:]
            self.trace.append(
                TracedRound(
                    position=position,
                    tokens=traced.tokens,
                    parents=traced.parents,
                    output=output,
                    sources=[chunk.source for chunk in self.new_chunks[len(self.new_chunks) - len(output) :]],
                    elapsed_s=elapsed_s,
                    draft_s=draft_s,
                    target_s=target_s,
                )
            )

    def _closed_receipt(self, finish_reason: FinishReason) -> dict[str, Any] | None:
        if self.receipt is None:
            return None
        receipt = self.receipt | {
            "token_ids": self.output,
            "text": self._processor.text,
            "finish_reason": finish_reason,
        }
        is_at_engines_limit = finish_reason == "length" and self.stats.new_tokens != self.params.max_tokens
        return receipt | ({"max_length": self._max_length} if is_at_engines_limit else {})

    def _finish_reason(self, *, ends_itself: bool) -> FinishReason:
        if self.stop_string:
            return "stop"
        # A model's forced_eos_token_id ends a reply that reaches max_tokens, but that reply was still cut short.
        is_forced = self.num_tokens_left == 0 and self.tokens[-1] in self._sampling.rules.forced_last
        if not ends_itself or is_forced:
            return "length"
        return "tool_calls" if self._processor.tool_calls else "stop"

    def _logprob(self, token: int, logits: Logits, row: int, num_top: int) -> Logprob:
        (_, own), *others = logits.logprobs(row, token, num_top)
        text_of = self._tokenizer.token_text
        top = tuple(Logprob(token_id=other, text=text_of(other), logprob=value) for other, value in others)
        return Logprob(token_id=token, text=text_of(token), logprob=own, top=top)


def _constraints(spec: OutputSpec, model: Model, eos_token_ids: frozenset[int]) -> tuple[Grammar, "ReplyChecker"]:
    for package in "llguidance", "jsonschema":
        require_extra("a schema, choice, regex or grammar, or a required or strict tool call,", package, "serve")
    from specrace.structured.compiler import compile_spec
    from specrace.structured.validation import ReplyChecker

    return compile_spec(spec, model, eos_token_ids), ReplyChecker(spec)
