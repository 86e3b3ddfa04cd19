"""What the default drafter costs or saves over a whole request, the prompt included.

    python benchmarks/whole_request.py long.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct

The two engines share no cache. They take turns step by step, so that a drifting machine slows both alike.
"""

import argparse
import time

from specrace import SamplingParams
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.speculation.speculative_config import LoadedModels

SHORT_REPLY = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", help="its first prompt is used")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    default = EngineCore.load(EngineConfig(model=args.model))
    cores = {"default": default, "plain": EngineCore(LoadedModels(default.target), EngineConfig())}
    chat = [{"role": "user", "content": read_prompts(args.prompts)[0].text}]
    params = SamplingParams(temperature=0, max_tokens=max(args.max_tokens, SHORT_REPLY), ignore_eos=True)
    requests = {name: core.make_request(chat, params) for name, core in cores.items()}
    spent_s, token_times_s = dict.fromkeys(cores, 0.0), {name: list[float]() for name in cores}
    for name, core in cores.items():
        core.add([requests[name]])
    while running := [name for name, request in requests.items() if request.completion is None]:
        name = min(running, key=lambda name: (len(token_times_s[name]), spent_s[name]))
        started_s = time.perf_counter()
        cores[name].advance([requests[name]])
        spent_s[name] += time.perf_counter() - started_s
        if error := requests[name].error:
            raise error
        token_times_s[name] += [spent_s[name]] * (requests[name].stats.new_tokens - len(token_times_s[name]))

    assert requests["default"].tokens == requests["plain"].tokens, "the texts differ"
    print(
        f"{requests['plain'].stats.prompt_tokens} tokens of prompt; seconds for the default, for plain, and the ratio"
    )
    spans_s = {
        "first token": [times_s[0] for times_s in token_times_s.values()],
        f"request with {SHORT_REPLY} tokens": [times_s[SHORT_REPLY - 1] for times_s in token_times_s.values()],
        f"decoding {params.max_tokens} tokens": [times_s[-1] - times_s[0] for times_s in token_times_s.values()],
    }
    for span, (default_s, plain_s) in spans_s.items():
        print(f"{span:28}{default_s:8.2f}{plain_s:8.2f}{plain_s / default_s:7.2f}x")


if __name__ == "__main__":
    main()
