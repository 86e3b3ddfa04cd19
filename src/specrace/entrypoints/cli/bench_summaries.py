"""The results of `bench` as plain text: one method in detail, or several side by side."""

from specrace.analysis.bench.report import Comparison, Report, Speeds, Summary
from specrace.entrypoints.cli.layout import grid, page, table

_NAME_WIDTH = 16
_SPEED_HEADERS = ["Prompts", "Plain\ntokens/s", "Speculative\ntokens/s", "Speed-up", "With\nprompt", "Tokens\na call"]
_TIME_HEADERS = ["Mode", "Tokens/s\nwith prompt", "Prompt\ntokens/s", "First\ntoken ms", "Round\nms"]
_METHOD_WIDTH = 28
_METHOD_HEADERS = ["Method", "Tokens/s", "Speed-up", "With\nprompt", "Tokens\na call", "Draft\nshare", "Same\ntext"]
_CATEGORIES_PER_TABLE = 7


def comparison_summary(comparison: Comparison) -> str:
    reports = {name + " (lossy)" * report.lossy: report for name, report in comparison.methods.items()}
    first = next(iter(reports.values()))
    plain = first.overall.plain
    rows = [["plain decoding", _with_spread(plain), "", "", _figure("{:.2f}", plain.tokens_per_call), "", ""]]
    for name, report in reports.items():
        _, _, *figures, is_same = _speed_cells(report.overall, report.expects_identical)
        rows.append([name, *figures, _figure("{:.0%}", report.overall.speculative.draft_share), is_same])
    tables = [table(_METHOD_HEADERS, rows, _METHOD_WIDTH)]

    categories = list(first.categories) if len(first.categories) > 1 else []
    for start in range(0, len(categories), _CATEGORIES_PER_TABLE):
        shown = categories[start : start + _CATEGORIES_PER_TABLE]
        rows = [
            [name, *(_figure("{:.2f}x", report.categories[category].speed_up) for category in shown)]
            for name, report in reports.items()
        ]
        tables.append(table(["Speed-up", *(category.replace("_", " ") for category in shown)], rows, _METHOD_WIDTH))

    facts = _common_facts(first) | {"Memory": f"{first.memory.peak_bytes / 1e9:.2f} GB at the peak, with all drafters"}
    if any(not report.expects_identical for report in reports.values()):
        facts["n/a"] = "this rule may give another text; unless it is lossy, it keeps the distribution"
    skipped = [f"Skipped {name}: {reason}" for name, reason in comparison.skipped.items()]
    return page(*tables, grid(facts), *skipped)


def bench_summary(report: Report) -> str:
    summaries = [*report.categories.items()] if len(report.categories) > 1 else []
    summaries.append(("Overall", report.overall))
    speed_rows = [[name, *_speed_cells(summary, report.expects_identical)] for name, summary in summaries]
    time_rows = []
    for name, summary in summaries:
        time_rows += [[name, "plain", *_time_cells(summary.plain)], ["", "spec.", *_time_cells(summary.speculative)]]

    return page(
        table(["Category", *_SPEED_HEADERS, "Same\ntext"], speed_rows, _NAME_WIDTH),
        table(["Category", *_TIME_HEADERS, "Draft", "Target", "Rest", "Weights\nGB/s"], time_rows, _NAME_WIDTH),
        grid(_bench_facts(report)),
    )


def _speed_cells(summary: Summary, expects_identical: bool) -> list[str]:
    return [
        str(summary.num_prompts),
        _with_spread(summary.plain),
        _with_spread(summary.speculative),
        _figure("{:.2f}x", summary.speed_up),
        _figure("{:.2f}x", summary.speed_up_with_prompt),
        _figure("{:.2f}", summary.speculative.tokens_per_call),
        "yes" if summary.identical else "NO" if expects_identical else "n/a",
    ]


def _time_cells(speeds: Speeds) -> list[str]:
    return [
        _rate(speeds.tokens_per_s_with_prompt),
        _rate(speeds.prompt_tokens_per_s),
        _figure("{:.0f}", speeds.first_token_s, scale=1e3),
        _figure("{:.1f}", speeds.round_s, scale=1e3),
        *(_figure("{:.0%}", share) for share in (speeds.draft_share, speeds.target_share, speeds.rest_share)),
        _figure("{:.1f}", speeds.weight_bytes_per_s, scale=1e-9),
    ]


def _common_facts(report: Report) -> dict[str, str]:
    engine, sampling, machine = report.settings["engine"], report.settings["sampling"], report.machine
    facts = {
        "Model": f"{engine['model']} (weights {engine['weights']})",
        "Settings": f"temperature {sampling['temperature']:g}, seed {sampling['seed']}, "
        f"max tokens {sampling['max_tokens']}, prompts {report.overall.num_prompts}, "
        f"turns up to {1 + max(run.turn for run in report.runs)}, repeats {report.settings['repeats']}",
        "Machine": f"{machine.processor}, {machine.isa}, threads {machine.threads}",
    }
    if report.overall.plain.tokens_per_s_spread:
        facts["Brackets"] = "the slowest repeat and the fastest"
    return facts


def _bench_facts(report: Report) -> dict[str, str]:
    engine, memory = report.settings["engine"], report.memory
    facts = _common_facts(report) | {
        "Drafter": f"{report.drafter} (rule {engine['rule']}, tree {engine['tree']})",
        "Memory": f"{memory.peak_bytes / 1e9:.2f} GB at the peak; the target's weights take "
        f"{memory.target_weight_bytes / 1e9:.2f} GB and the draft's {memory.draft_weight_bytes / 1e9:.2f} GB",
        "Last plan": report.plan,
    }
    if report.lossy:
        facts["Texts"] = "not the target's: this rule is lossy, so it changes their distribution"
    elif not report.expects_identical:
        facts["Texts"] = "not expected to be the same: with sampling, this rule keeps only the distribution"
    return facts


def _with_spread(speeds: Speeds) -> str:
    spread = speeds.tokens_per_s_spread
    return _rate(speeds.tokens_per_s) + (f" ({_rate(spread[0])}-{_rate(spread[1])})" if spread else "")


def _rate(value: float | None) -> str:
    return _figure("{:.0f}" if value and value >= 99.95 else "{:.1f}", value)


def _figure(form: str, value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else form.format(value * scale)
