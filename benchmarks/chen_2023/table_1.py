"""Table 1 of Chen et al. 2023: quality and time per token, plain against speculative sampling with K = 4.

python benchmarks/chen_2023/table_1.py --summaries xsum.jsonl --humaneval HumanEval.jsonl.gz --results table.jsonl
"""

from collections.abc import Sequence

import numpy as np
import sandbox
from rouge_score.rouge_scorer import RougeScorer
from samples import Sample, Sampler
from scipy.stats import binomtest
from tasks import CODE, SUMMARIES_GREEDY, SUMMARIES_NUCLEUS, Problem, parser_for, read_problems, run_script

from specrace.analysis.intervals import jackknife, ratio

LOOKAHEAD = 4
_HEADERS = ["Task", "Method", "Score", "Tokens a call", "ms a token", "P90", "P99", "Speed-up"]


def rouge_2(problem: Problem, text: str) -> float:
    return float(RougeScorer(["rouge2"], use_stemmer=True).score(problem.row["reference"], text)["rouge2"].fmeasure)


def passes(problem: Problem, text: str) -> float:
    row = problem.row
    return float(sandbox.finishes(f"{row['prompt']}{text}\n{row['test']}\ncheck({row['entry_point']})\n"))


def timing_cells(samples: Sequence[Sample], plain: Sequence[Sample]) -> list[str]:
    """The percentiles are of the samples' own times per token."""
    timed = [
        (each, other) for each, other in zip(samples, plain, strict=True) if each.target_calls and other.target_calls
    ]
    if not timed:
        return ["-"] * 5
    totals = np.array([[a.decoded_tokens, a.decode_s * 1e3, b.decoded_tokens, b.decode_s * 1e3] for a, b in timed])
    tokens, times_ms = totals[:, 0], totals[:, 1]
    speed_up = jackknife(totals, lambda sums: sums[0] / sums[1] * sums[3] / sums[2])
    return [
        ratio(tokens, [each.target_calls for each, _ in timed]).shown() if samples is not plain else "1",
        ratio(times_ms, tokens).shown(1),
        *(f"{value:.1f}" for value in np.percentile(times_ms / tokens, [90, 99])),
        speed_up.shown() if samples is not plain else "1",
    ]


def mean_score(scores: Sequence[float], num_problems: int) -> str:
    """Samples of one problem are alike, so they count as one in the margin."""
    problems = np.arange(len(scores)) % num_problems
    return ratio(np.bincount(problems, scores), np.bincount(problems)).shown(3)


def pass_rate(scores: Sequence[float], num_problems: int) -> str:
    """Return the rate with Wilson's interval, which holds near 0 and 1 too."""
    count, rate = min(len(scores), num_problems), sum(scores) / len(scores)
    interval = binomtest(round(rate * count), count).proportion_ci(method="wilson")
    return f"{rate:.0%} ({interval.low:.0%} to {interval.high:.0%})"


def main() -> None:
    parser = parser_for(__doc__, num_samples=20)
    parser.add_argument(
        "--run-code", action="store_true", help="score HumanEval by running the model's code, sandboxed"
    )
    args = parser.parse_args()
    problems = read_problems(args)
    if args.run_code:
        sandbox.check_sandbox()
    sampler, rows = Sampler(args, problems), [_HEADERS, ["---"] * len(_HEADERS)]
    for setting in [each for each in (SUMMARIES_NUCLEUS, SUMMARIES_GREEDY, CODE) if each.task in problems]:
        by_k = sampler.samples(setting, [0, LOOKAHEAD])
        for k, samples in by_k.items():
            score = "needs --run-code"
            if setting is not CODE or args.run_code:
                scorer, summary = (passes, pass_rate) if setting is CODE else (rouge_2, mean_score)
                scores = [scorer(sampler.problem(setting, each.index), each.text) for each in samples]
                score = summary(scores, len(problems[setting.task]))
            rows.append([setting.name, f"K = {k}" if k else "plain", score, *timing_cells(samples, by_k[0])])
    print("".join(f"| {' | '.join(row)} |\n" for row in rows))
    print(f"{args.samples} samples a row, with 95% intervals. Scores are ROUGE-2 and the pass rate.")


if __name__ == "__main__":
    run_script(main)
