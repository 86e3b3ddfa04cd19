"""llama-cpp-python as a contestant, greedy: run_llama_cpp.py TARGET.gguf [DRAFT.gguf ...]

llama-cpp-python has no draft models, so the chain is drafted and checked here, through its C interface. Without a
draft model, the `k` guesses come from its prompt lookup.
"""

import os
import sys

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from numpy.typing import NDArray
from protocol import Stopwatch, serve

MAX_POSITIONS = 2048


class ModelRunner:
    """A model with one sequence. LLAMA_FLASH=0 and LLAMA_MMAP=1 change the settings that matter for speed."""

    def __init__(self, path: str) -> None:
        threads = len(os.sched_getaffinity(0))
        self.llama = llama_cpp.Llama(
            path,
            n_ctx=MAX_POSITIONS,
            n_batch=MAX_POSITIONS,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=os.environ.get("LLAMA_FLASH") != "0",
            use_mmap=os.environ.get("LLAMA_MMAP") == "1",
            verbose=False,
        )
        self.length = 0
        self._batch = llama_cpp.llama_batch_init(MAX_POSITIONS, 0, 1)

    def rewind(self, length: int) -> None:
        self.length = min(self.length, length)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.llama.ctx), 0, self.length, -1)

    def forward(self, text: list[int], num_rows: int = 1) -> NDArray[np.float32]:
        """Compute the new tokens of `text`, and return the logits of its last rows."""
        batch, uncomputed = self._batch, text[self.length :]
        batch.n_tokens = len(uncomputed)
        for row, token in enumerate(uncomputed):
            batch.token[row], batch.pos[row] = token, self.length + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = len(uncomputed) - row <= num_rows
        if status := llama_cpp.llama_decode(self.llama.ctx, batch):
            sys.exit(f"llama_decode gave {status}")
        self.length = len(text)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.llama.ctx), (num_rows, self.llama.n_vocab()))

    def chain(self, text: list[int], length: int, least_chance: float) -> list[int]:
        guesses: list[int] = []
        self.rewind(len(text) - 1)
        for _ in range(length):
            (logits,) = self.forward(text + guesses)
            guesses.append(int(logits.argmax()))
            if least_chance and np.exp(logits - logits[guesses[-1]]).sum() * least_chance > 1:
                break
        return guesses


def main(*paths: str) -> None:
    target, *drafts = map(ModelRunner, paths)

    def generate(
        prompt: list[int],
        max_tokens: int,
        stopwatch: Stopwatch,
        k: int = 0,
        p_min: float = 0,
        draft: int = 0,
        ngram: int = 2,
    ) -> None:
        lookup = LlamaPromptLookupDecoding(max_ngram_size=ngram, num_pred_tokens=k)
        if k and drafts:
            drafts[draft].forward(prompt)
        text = [*prompt, int(target.forward(prompt).argmax())]
        stopwatch.tick()
        while (room := len(prompt) + max_tokens - len(text)) and text[-1] != target.llama.token_eos():
            guesses: list[int] = []
            if k:
                guesses = (
                    drafts[draft].chain(text, min(k, room - 1), p_min)
                    if drafts
                    else lookup(np.array(text)).tolist()[: room - 1]
                )
            for row, token in enumerate(target.forward(text + guesses, len(guesses) + 1).argmax(axis=1).tolist()):
                text.append(token)
                stopwatch.tick()
                if guesses[row : row + 1] != [token] or token == target.llama.token_eos():
                    break
            target.rewind(len(text) - 1)
        for runner in (target, *drafts):
            runner.rewind(0)

    serve(generate)


if __name__ == "__main__":
    main(*sys.argv[1:])
