"""How far specrace's and llama.cpp's distributions from one GGUF file lie from those of the unquantised model.

    python benchmarks/peers/divergence.py PROMPTS HuggingFaceTB/SmolLM2-1.7B-Instruct peers/1.7B-Q4_K_M.gguf

It needs specrace and llama-cpp-python in one environment, and scores the first tokens of the longest prompts.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from run_llama_cpp import ModelRunner

from specrace.backends.base import Backend, ForwardInput
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.input_files.prompt_files import read_prompts


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def our_logits(backend: Backend, tokens: list[int]) -> NDArray[np.float32]:
    rows = range(len(tokens))
    ((logits, _),) = backend.forward([ForwardInput(backend.new_cache(), tokens, [row - 1 for row in rows], rows)])
    return np.array([logits.row(row) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("reference")
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    reference, ours = (EngineCore.load(EngineConfig(model=name, draft="none")) for name in (args.reference, args.model))
    peer = ModelRunner(args.model)
    divergences: dict[str, list[float]] = {"specrace": [], "llama.cpp": []}
    for text in sorted((prompt.text for prompt in read_prompts(args.prompts)), key=len, reverse=True)[: args.texts]:
        tokens = reference.target.tokenizer.encode(text)[: args.tokens]
        expected = log_softmax(our_logits(reference.target.backend, tokens))
        peer.rewind(0)
        found = our_logits(ours.target.backend, tokens), peer.forward(tokens, len(tokens))
        for values, logits in zip(divergences.values(), found, strict=True):
            values += (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1).tolist()
    for name, values in divergences.items():
        print(f"{name:10} mean KL divergence {np.mean(values):.4f} over {len(values)} tokens")


if __name__ == "__main__":
    main()
