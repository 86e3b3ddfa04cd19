"""AMUSD (McDanel 2024, arXiv 2410.17375): the draft model writes in the background, also while the target verifies.

The target never waits. It takes whatever the draft has written beyond the text. When the text departs from the draft's,
the draft rolls back and goes on from there, which its engine's prefix cache makes cheap. The draft is greedy, and the
text stays the same. Each model needs cores or a device of its own.

specrace generate "Why is the sky blue?" --draft examples/methods/amusd.py:Amusd --tree chain:16 --threads 1
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from specrace import Budget, Drafter, DraftRequest, Engine, SamplingParams, TargetOutput, TokenTree

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


class Writer:
    """The draft's own version of one request's text, which a thread keeps extending."""

    def __init__(self, engine: Engine, text: Sequence[int]) -> None:
        self.engine, self.thread = engine, ThreadPoolExecutor(max_workers=1)
        self.roll_back(text)

    def roll_back(self, text: Sequence[int]) -> None:
        self.tokens = list(text)
        self.writing = self.thread.submit(self.write, self.tokens)

    def write(self, tokens: list[int]) -> None:
        with closing(self.engine.stream(list(tokens), GREEDY)) as chunks:
            while tokens is self.tokens and (chunk := next(chunks, None)):  # A rollback replaces the list.
                tokens.append(chunk.token_id)

    def stop(self) -> None:
        self.tokens = []
        self.thread.shutdown()


class Amusd(Drafter):
    def __init__(self, draft: Engine | None = None) -> None:
        """The draft must have the target's tokenizer, and a context that is as long."""
        self.draft = draft or Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "none", weights="q8", threads=1)
        self.writers: dict[int, Writer] = {}

    def start(self, request: DraftRequest) -> None:
        self.writers[request.id] = Writer(self.draft, request.tokens)

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> list[TokenTree]:
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, budget, tree in zip(requests, budgets, trees, strict=True):
            writer = self.checked_writer(request)
            tree.add_chain(writer.tokens[len(request.tokens) :][: budget.max_guesses])
        return trees

    def observe_target(self, request: DraftRequest, output: TargetOutput) -> None:
        self.checked_writer(request)

    def checked_writer(self, request: DraftRequest) -> Writer:
        """Roll the draft back if it disagrees with the text. One that only lags behind may catch up."""
        writer = self.writers[request.id]
        if writer.writing.done():
            writer.writing.result()  # This raises whatever went wrong in the background.
        if any(own != token for own, token in zip(writer.tokens, request.tokens, strict=False)):
            writer.roll_back(request.tokens)
        return writer

    def finish(self, request: DraftRequest) -> None:
        self.writers.pop(request.id).stop()

    def clear_cache(self) -> None:
        self.draft.clear_cache()
