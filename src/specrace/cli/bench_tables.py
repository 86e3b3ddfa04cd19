"""A benchmark's report as plain text, 100 columns wide at most."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specrace.analysis.report import Report
from specrace.analysis.summary import Speeds, Summary
from specrace.cli.streams import harmless

_WIDTH = 100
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

    page = io.StringIO()
    console = Console(file=page, width=_WIDTH, color_system=None, force_terminal=False)
    for part in _table(_SPEED_HEADERS, speed_rows), "", _table(_TIME_HEADERS, time_rows), "", _facts(report):
        console.print(part)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())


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


def _facts(report: Report) -> Table:
    engine, sampling, machine, memory = (
        report.settings["engine"],
        report.settings["sampling"],
        report.machine,
        report.memory,
    )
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
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        grid.add_row(name, _literal(fact))
    return grid


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    names = Column("Category", max_width=_NAME_WIDTH, overflow="fold")
    figures = [Column(header, justify="right", overflow="fold") for header in headers]
    table = Table(names, *figures, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_literal, row))
    return table


def _literal(text: str) -> Text:
    """Rich would read a string as markup."""
    return Text(harmless(" ".join(text.split())))


def _with_spread(speeds: Speeds) -> str:
    spread = speeds.tokens_per_s_spread
    return _rate(speeds.tokens_per_s) + (f" ({_rate(spread[0])}-{_rate(spread[1])})" if spread else "")


def _rate(value: float | None) -> str:
    return _figure("{:.0f}" if value and value >= 99.95 else "{:.1f}", value)


def _figure(form: str, value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else form.format(value * scale)
