"""One step of the decoding loop: plan, draft, forward, verify and commit, with one forward pass of the target.

Plain decoding is a tree with only its root, and a single request is a batch of one. A request that is still in prefill
takes part with a chunk of its prompt.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Backend, ForwardInput, ForwardOutput, Logits
from specrace.backends.head_ops import head_ops_of
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.engine.prefix_cache import SequenceState
from specrace.engine.request import Request
from specrace.engine.scheduler import Batch
from specrace.errors import SpecraceError
from specrace.speculation.drafters.source import TargetStep, TreeRequest
from specrace.speculation.drafters.tree_drafter import TreeDrafter
from specrace.speculation.planner.planner import Planner, Round
from specrace.speculation.rules.verifier import Verifier
from specrace.speculation.tree import DraftTree, ModelViews


@dataclass
class _Work:
    """One request's part in a step."""

    request: Request
    sequence: SequenceState
    start: int  # The position of the input's first token.
    input: ForwardInput
    tree: DraftTree | None = None  # Prefill has no tree.
    was_drafted: bool = False
    traced_tree: DraftTree | None = None  # The part of `tree` that the trace may show, if not all.


class StepRunner:
    def __init__(self, target: Backend, drafter: TreeDrafter, verifier: Verifier, planner: Planner) -> None:
        self._target = target
        self._drafter = drafter
        self._verifier = verifier
        self._planner = planner

    def run(self, batch: Batch) -> None:
        """Advance the batch by one target call. If this raises, its requests must give up their caches."""
        started_s = time.perf_counter()
        prefills = [self._prefill(request, size) for request, size in batch.prefilling.items() if size]
        speculative = [request for request in batch.decoding if request.is_speculative]
        # To the planner, the row of a request that wants no drafts is like a prompt's: it is there in any case.
        num_fixed_rows = sum(batch.prefilling.values()) + len(batch.decoding) - len(speculative)
        drafts = self._plan_and_draft(speculative, num_prompt_rows=num_fixed_rows)
        drafts |= self._claimed_chains([request for request in batch.decoding if request.claimed is not None])
        rounds = [self._round(request, drafts.get(request)) for request in batch.decoding]
        work = prefills + rounds
        drafted_s = time.perf_counter()

        outputs = self._target.forward([part.input for part in work], taps=self._drafter.taps) if work else []
        computed_s = time.perf_counter()
        for part, output in zip(work, outputs, strict=True):
            self._verify(part, output.logits)
            part.sequence.target.commit(part.request.tokens)
        verified_s = time.perf_counter()
        self._inform_drafter(work, outputs, len(batch.decoding) + len(batch.prefilling))
        draft_s = drafted_s - started_s + time.perf_counter() - verified_s
        self._record(batch, rounds, draft_s, forward_s=computed_s - drafted_s, verify_s=verified_s - computed_s)

    def explain(self, request: Request) -> str:
        """Return the text of `Stats.plan`."""
        stats, choice = request.stats, "plain decoding"
        if not request.is_speculative:
            return f"{choice}: the request asked for it"
        if num_drafted := stats.target_calls - stats.plain_calls:
            choice = f"{stats.drafted_tokens / num_drafted:.1f} guesses in {num_drafted} of {stats.target_calls} calls"
        return f"{choice}: " + "; ".join(filter(None, [self._planner.explain(), self._drafter.explain()]))

    def _prefill(self, request: Request, num_tokens: int) -> _Work:
        sequence = request.running_sequence
        chunk = sequence.target.prefill_input(request.tokens, num_tokens)
        if sequence.scores is not None:
            chunk = chunk._replace(logits_indices=range(len(chunk.tokens)))
        return _Work(request, sequence, len(sequence.target.computed), chunk)

    def _plan_and_draft(self, requests: list[Request], num_prompt_rows: int) -> dict[Request, DraftTree]:
        def is_copying() -> bool:
            views = ((request.view(), request.running_sequence.sources) for request in requests)
            return any(self._drafter.is_copying(view, sources) for view, sources in views)

        lengths = [len(request.tokens) for request in requests]
        planned = self._planner.plan(lengths, num_prompt_rows, is_copying) if requests else None
        wanted = {
            request: TreeRequest(request.view(), request.running_sequence.sources, shape, max_depth)
            for request in requests
            if (shape := request.shape or planned) and shape.size and (max_depth := self._max_depth(request)) > 0
        }
        if not wanted:
            return {}
        return dict(zip(wanted, self._planner.prune(self._drafter.propose(list(wanted.values()))), strict=True))

    def _claimed_chains(self, requests: list[Request]) -> dict[Request, DraftTree]:
        """The replies of receipts are their own drafts. Together they get as many rows as a chunk of a prompt."""
        chains = {request: DraftTree(request.tokens[-1]) for request in requests}
        for request, chain in chains.items():
            depth = min(PREFILL_CHUNK_TOKENS // len(requests), request.num_tokens_left) - 1
            guesses = (request.claimed or ())[request.stats.new_tokens :][: max(depth, 0)]
            chain.add_chain(takewhile(range(self._target.vocab_size).__contains__, guesses))
        return chains

    def _max_depth(self, request: Request) -> int:
        """A round always adds one token of the target's own, so the last token is never worth a guess."""
        if self._verifier.is_drafter_invariant:
            return request.num_tokens_left - 1
        # Under the other rules the tree decides the text, so a tree cut to max_tokens would change how a text ends.
        return self._target.max_positions - len(request.tokens) - 1

    def _round(self, request: Request, draft: DraftTree | None) -> _Work:
        sequence, tree = request.running_sequence, draft or DraftTree(request.tokens[-1])
        root = sequence.target.next_slot
        parents = [root - 1] + [root + parent for parent in tree.parents[1:]]
        tree_input = sequence.target.input_for(tree.tokens, parents, range(len(tree)))
        return _Work(request, sequence, root, tree_input, tree, was_drafted=draft is not None)

    def _verify(self, work: _Work, logits: Logits) -> None:
        """Emit the tokens that the logits decide. An error here belongs to this request, so the others go on."""
        request, tree, num_rows = work.request, work.tree, len(work.input.logits_indices)
        num_tokens, num_chunks, sources = len(request.tokens), len(request.new_chunks), work.sequence.sources
        request.stats.lossy = self._verifier.lossy
        try:
            if tree is None:
                if (scores := work.sequence.scores) is not None:
                    scores.extend(logits, request.tokens[work.start + 1 : work.start + 1 + num_rows])
                if work.start + len(work.input.tokens) < len(request.tokens):
                    return
                if scores is not None:
                    request.prompt_logprobs = scores.logprobs()
                tree, logits = DraftTree(request.tokens[-1]), logits.from_row(num_rows - 1)
            if not self._verifier.is_drafter_invariant:
                tree.models = ModelViews(partial(self._drafter.draft_logits, request.view(), sources), self._embeddings)
            for node, token in self._verifier.verify(tree, logits, request.sampling_state()):
                guess = tree.children[node].get(token)
                source = None if guess is None else self._source_of(request, tree, guess)
                request.emit(token, logits, node, source=source)
                if request.completion is not None:
                    break
            if request.trace is not None and not request.traces_private_guesses:
                work.traced_tree = self._drafter.without_private_guesses(request.id, tree, request.tokens[num_tokens:])
        except Exception as error:
            request.error = error
        except BaseException:
            # Ctrl-C may hit another caller's request. It cannot resume from half a token or, if the tree decides its
            # text, from half a round.
            num_whole = len(request.new_chunks) - num_chunks if self._verifier.is_drafter_invariant else 0
            if len(request.tokens) > num_tokens + num_whole:
                request.error = SpecraceError("another caller was interrupted in this request's step; send it again")
            raise

    def _source_of(self, request: Request, tree: DraftTree, guess: int) -> str:
        return "receipt" if request.claimed is not None else self._drafter.source_of(request.id, tree.path(guess))

    def _embeddings(self, token_ids: list[int]) -> NDArray[np.float32]:
        ops = head_ops_of(self._target, "stored")
        return ops.to_host(ops.embedding.look_up(token_ids))

    def _inform_drafter(self, work: list[_Work], outputs: Sequence[ForwardOutput], batch_size: int) -> None:
        for part, output in zip(work, outputs, strict=True):
            if part.sequence.sources:
                view, (cache, tokens, *_) = part.request.view(), part.input
                step = TargetStep(view, part.start, tokens, part.tree, part.was_drafted, output, cache)
                self._drafter.observe(part.sequence.sources, step, will_draft=self._planner.may_draft(batch_size))

    def _record(self, batch: Batch, rounds: list[_Work], draft_s: float, forward_s: float, verify_s: float) -> None:
        """Give the step's times to the planner and to the requests' statistics."""
        if planned := [part for part in rounds if part.request.is_speculative]:
            num_rows = sum(len(part.input.tokens) for part in planned)
            num_tokens = sum(len(part.request.tokens) - part.start - 1 for part in planned)
            self._planner.observe(Round(num_rows, num_tokens, draft_s, forward_s + verify_s))
        elapsed_s = draft_s + forward_s + verify_s
        for request in (requests := [*batch.prefilling, *batch.decoding]):
            request.stats.shared_calls += len(requests) > 1
        for request in batch.prefilling:
            request.stats.prefill_s += elapsed_s
        for part in rounds:
            assert part.tree is not None
            traced = part.traced_tree or part.tree
            part.request.count_round(part.tree, traced, part.start + 1, elapsed_s, draft_s, forward_s)
