"""Figure 1 of Chen et al. 2023: time, acceptance and round time against the lookahead K.

    python benchmarks/chen_2023/figure_1.py --summaries xsum.jsonl --humaneval HumanEval.jsonl.gz \\
        --results figure.jsonl --plot figure.svg
"""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from samples import Sample, Sampler
from tasks import CODE, SUMMARIES_NUCLEUS, parser_for, read_problems, run_script

from specrace import SpecraceError
from specrace.analysis.intervals import Estimate, ratio

LOOKAHEADS = range(8)
PANELS = ["Seconds for 128 tokens", "Tokens a round over K + 1", "Milliseconds a round"]


def measures(samples: Sequence[Sample], k: int) -> list[Estimate]:
    timed = [each for each in samples if each.target_calls]
    if not timed:
        raise SpecraceError("every reply ended at its first token, so there is nothing to time")
    tokens, calls = [each.decoded_tokens for each in timed], [each.target_calls for each in timed]
    times_s = [each.decode_s for each in timed]
    return [
        ratio(times_s, tokens).scaled(128),
        ratio(tokens, calls).scaled(1 / (k + 1)),
        ratio(times_s, calls).scaled(1e3),
    ]


def plot(curves: Mapping[str, Sequence[Sequence[Estimate]]]) -> Figure:
    figure = Figure(figsize=(9, 3), layout="constrained")
    for panel, axes in enumerate(figure.subplots(1, len(PANELS))):
        for name, by_k in curves.items():
            values, margins = [each[panel].value for each in by_k], [each[panel].margin or 0 for each in by_k]
            axes.errorbar(LOOKAHEADS, values, margins, marker=".", capsize=2, elinewidth=0.7, label=name)
        axes.set(xlabel="K", title=PANELS[panel], xticks=LOOKAHEADS, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, num_samples=6)
    parser.add_argument("--plot", metavar="FILE", help="an .svg, .png or .pdf file")
    args = parser.parse_args()
    if args.plot and not args.plot.endswith((".svg", ".png", ".pdf")):
        raise SpecraceError(f"--plot is {args.plot}; its name must end in .svg, .png or .pdf")
    problems = read_problems(args)
    sampler = Sampler(args, problems, max_tokens=128)
    curves = {
        setting.name: [measures(samples, k) for k, samples in sampler.samples(setting, LOOKAHEADS).items()]
        for setting in (SUMMARIES_NUCLEUS, CODE)
        if setting.task in problems
    }
    print(f"| Task | K | {' | '.join(PANELS)} |\n" + "|---" * 5 + "|")
    for name, by_k in curves.items():
        for k, estimates in enumerate(by_k):
            print(f"| {name} | {k} | {' | '.join(map(Estimate.shown, estimates))} |")
    print(f"\n{args.samples} samples a row, with 95% intervals.")
    if args.plot:
        plot(curves).savefig(args.plot)


if __name__ == "__main__":
    run_script(main)
