"""Perplexity at each weight format, over the first tokens of the longest prompts in a prompts file.

python benchmarks/perplexity.py PROMPTS
python benchmarks/perplexity.py PROMPTS --model MODEL.gguf --weights stored
"""

import argparse
import json
import math
from pathlib import Path

from specrace import SamplingParams
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.entrypoints.input_files.prompt_files import read_prompts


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
        core = EngineCore.load(EngineConfig(model=args.model, draft="none", weights=weights, backend="native"))
        encoded = [core.target.tokenizer.encode(text)[: args.tokens] for text in texts]
        if args.save_ids:
            args.save_ids.write_text(json.dumps(encoded))
        completions = engine_over(core).generate_many(encoded, SamplingParams(max_tokens=1, prompt_logprobs=True))
        logprobs = [each.logprob for completion in completions for each in completion.prompt_logprobs or ()]
        print(f"{weights:7} {math.exp(-sum(logprobs) / len(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
