"""Perplexity at each weight format, over the first tokens of the longest prompts in a prompts file.

python benchmarks/perplexity.py PROMPTS
python benchmarks/perplexity.py PROMPTS --model MODEL.gguf --weights stored
"""

import argparse
import json
import math
from pathlib import Path

from specrace import _native
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.token_cache import TokenCache
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.utils.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", default=["stored", "q8", "q4"])
    parser.add_argument("--texts", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--save-ids", type=Path, metavar="FILE", help="for peers/perplexity_llama_cpp.py")
    args = parser.parse_args()

    texts = sorted((each.text for each in read_prompts(args.prompts)), key=len, reverse=True)[: args.texts]
    for weights in args.weights:
        model, logprobs = NativeLoader(args.model, weights).load(_native.ThreadPool(usable_cores())), []
        encoded = [model.tokenizer.encode(text)[: args.tokens] for text in texts]
        if args.save_ids:
            args.save_ids.write_text(json.dumps(encoded))
        for tokens in encoded:
            rows = range(len(tokens) - 1)
            feed = TokenCache(model.backend).input_for(tokens[:-1], [row - 1 for row in rows], rows)
            ((logits, _),) = model.backend.forward([feed])
            logprobs += [logits.logprobs(row, tokens[row + 1], 0)[0][1] for row in rows]
        print(f"{weights:7} {math.exp(-sum(logprobs) / len(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
