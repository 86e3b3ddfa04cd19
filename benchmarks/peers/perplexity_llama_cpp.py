"""llama.cpp's perplexity on the token ids that `perplexity.py --save-ids` wrote: IDS.json MODEL.gguf ..."""

import json
import sys
from pathlib import Path

import numpy as np
from run_llama_cpp import ModelRunner


def main(ids_file: str, *paths: str) -> None:
    for path in paths:
        runner, logprobs = ModelRunner(path), []
        for tokens in json.loads(Path(ids_file).read_text()):
            runner.rewind(0)
            logits = runner.forward(tokens[:-1], len(tokens) - 1).astype(np.float64)
            logprobs += (logits[range(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))).tolist()
        print(f"{path} {np.exp(-np.mean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
