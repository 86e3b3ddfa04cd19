"""llama-cpp-python as a contestant, greedy and without drafts: run_llama_cpp.py MODEL.gguf"""

import os
import sys

import llama_cpp
import numpy as np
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


def main(path: str) -> None:
    runner = ModelRunner(path)

    def generate(prompt: list[int], max_tokens: int, stopwatch: Stopwatch) -> None:
        text = list(prompt)
        for _ in range(max_tokens):
            text.append(int(runner.forward(text).argmax()))
            stopwatch.tick()
            if text[-1] == runner.llama.token_eos():
                break
        runner.rewind(0)

    serve(generate)


if __name__ == "__main__":
    main(*sys.argv[1:])
