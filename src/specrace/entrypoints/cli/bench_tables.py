"""A benchmark's report as plain text."""

from specrace.analysis.bench.report import Report, Speeds, Summary
from specrace.entrypoints.cli import layout

_NAME_WIDTH = 16
_SPEED_HEADERS = [
    "Prompts",
    "Plain\ntokens/s",
    "Speculative\ntokens/s",
    "Speed-up",
    "With\nprompt",
    "Tokens\na call",
    "Same\ntext",
]
_TIME_HEADERS = [
    "Mode",
    "Tokens/s\nwith prompt",
    "Prompt\ntokens/s",
    "First\ntoken ms",
    "Round\nms",
    "Draft",
    "Target",
    "Rest",
    "Weights\nGB/s",
]


def render(report: Report) -> str:
    summaries = [*report.categories.items()] if len(report.categories) > 1 else []
    summaries.append(("Overall", report.overall))
    speed_rows = [[name, *_speed_cells(summary, report.expects_identical)] for name, summary in summaries]
    time_rows = []
    for name, summary in summaries:
        time_rows += [[name, "plain", *_time_cells(summary.plain)], ["", "spec.", *_time_cells(summary.speculative)]]

    return layout.page(
        layout.table(["Category", *_SPEED_HEADERS], speed_rows, _NAME_WIDTH),
        layout.table(["Category", *_TIME_HEADERS], time_rows, _NAME_WIDTH),
        layout.facts(_facts(report)),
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


def _facts(report: Report) -> dict[str, str]:
    engine, sampling = report.settings["engine"], report.settings["sampling"]
    machine, memory = report.machine, report.memory
    facts = {
        "Model": f"{engine['model']} (weights {engine['weights']})",
        "Drafter": f"{report.drafter} (rule {engine['rule']}, tree {engine['tree']})",
        "Settings": f"temperature {sampling['temperature']:g}, seed {sampling['seed']}, "
        f"max tokens {sampling['max_tokens']}, repeats {report.settings['repeats']}",
        "Machine": f"{machine.processor}, {machine.isa}, threads {machine.threads}",
        "Memory": f"{memory.peak_bytes / 1e9:.2f} GB at the peak; the target's weights take "
        f"{memory.target_weight_bytes / 1e9:.2f} GB and the draft's {memory.draft_weight_bytes / 1e9:.2f} GB",
        "Last plan": report.plan,
    }
    if report.overall.plain.tokens_per_s_spread:
        facts["Brackets"] = "the slowest repeat and the fastest"
    if not report.expects_identical:
        facts["Texts"] = "not expected to be the same: with sampling, this rule keeps only the distribution"
    return facts


def _with_spread(speeds: Speeds) -> str:
    spread = speeds.tokens_per_s_spread
    return _rate(speeds.tokens_per_s) + (f" ({_rate(spread[0])}-{_rate(spread[1])})" if spread else "")


def _rate(value: float | None) -> str:
    return _figure("{:.0f}" if value and value >= 99.95 else "{:.1f}", value)


def _figure(form: str, value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else form.format(value * scale)
