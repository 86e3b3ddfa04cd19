"""The results of `bench`, `analyze` and `audit` as plain text, at most 100 columns wide."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specrace.analysis import NamedPrompt
from specrace.entrypoints.cli.console import escape_controls

if TYPE_CHECKING:  # Importing the engine would delay --help, and `analyze` needs an extra.
    from specrace.analysis.analyze.findings import Analysis
    from specrace.analysis.audit import AuditResult, Fault
    from specrace.analysis.bench import Comparison, Report, Speeds, Summary

_WIDTH = 100
_FAULTS_SHOWN = 5
_NAME_WIDTH = 16
_SPEED_HEADERS = ["Prompts", "Plain\ntokens/s", "Speculative\ntokens/s", "Speed-up", "With\nprompt", "Tokens\na call"]
_TIME_HEADERS = ["Mode", "Tokens/s\nwith prompt", "Prompt\ntokens/s", "First\ntoken ms", "Round\nms"]
_METHOD_WIDTH = 28
_METHOD_HEADERS = ["Method", "Tokens/s", "Speed-up", "With\nprompt", "Tokens\na call", "Draft\nshare", "Same\ntext"]
_CATEGORIES_PER_TABLE = 7


def bench_summary(comparison: "Comparison") -> str:
    """Show a lone method in detail, and several side by side."""
    if len(comparison.methods) == 1 and not comparison.skipped:
        return _method_summary(*comparison.methods.values())
    reports = {name + " (lossy)" * report.lossy: report for name, report in comparison.methods.items()}
    first = next(iter(reports.values()))
    plain = first.overall.plain
    rows = [["plain decoding", _with_spread(plain), "", "", _figure("{:.2f}", plain.tokens_per_call), "", ""]]
    for name, report in reports.items():
        _, _, *figures, is_same = _speed_cells(report.overall, report.expects_identical)
        rows.append([name, *figures, _figure("{:.0%}", report.overall.speculative.draft_share), is_same])
    tables = [_table(_METHOD_HEADERS, rows, _METHOD_WIDTH)]

    categories = list(first.categories) if len(first.categories) > 1 else []
    for start in range(0, len(categories), _CATEGORIES_PER_TABLE):
        shown = categories[start : start + _CATEGORIES_PER_TABLE]
        rows = [
            [name, *(_figure("{:.2f}x", report.categories[category].speed_up) for category in shown)]
            for name, report in reports.items()
        ]
        tables.append(_table(["Speed-up", *(category.replace("_", " ") for category in shown)], rows, _METHOD_WIDTH))

    facts = _common_facts(first) | {"Memory": f"{first.memory.peak_bytes / 1e9:.2f} GB at the peak, with all drafters"}
    if any(not report.expects_identical for report in reports.values()):
        facts["n/a"] = "this rule may give another text; unless it is lossy, it keeps the distribution"
    skipped = [f"Skipped {name}: {reason}" for name, reason in comparison.skipped.items()]
    return _page(*tables, _grid(facts), *skipped)


def _method_summary(report: "Report") -> str:
    summaries = [*report.categories.items()] if len(report.categories) > 1 else []
    summaries.append(("Overall", report.overall))
    speed_rows = [[name, *_speed_cells(summary, report.expects_identical)] for name, summary in summaries]
    time_rows = []
    for name, summary in summaries:
        time_rows += [[name, "plain", *_time_cells(summary.plain)], ["", "spec.", *_time_cells(summary.speculative)]]

    return _page(
        _table(["Category", *_SPEED_HEADERS, "Same\ntext"], speed_rows, _NAME_WIDTH),
        _table(["Category", *_TIME_HEADERS, "Draft", "Target", "Rest", "Weights\nGB/s"], time_rows, _NAME_WIDTH),
        _grid(_bench_facts(report)),
    )


def _speed_cells(summary: "Summary", expects_identical: bool) -> list[str]:
    return [
        str(summary.num_prompts),
        _with_spread(summary.plain),
        _with_spread(summary.speculative),
        _figure("{:.2f}x", summary.speed_up),
        _figure("{:.2f}x", summary.speed_up_with_prompt),
        _figure("{:.2f}", summary.speculative.tokens_per_call),
        "yes" if summary.identical else "NO" if expects_identical else "n/a",
    ]


def _time_cells(speeds: "Speeds") -> list[str]:
    return [
        _rate(speeds.tokens_per_s_with_prompt),
        _rate(speeds.prompt_tokens_per_s),
        _figure("{:.0f}", speeds.first_token_s, scale=1e3),
        _figure("{:.1f}", speeds.round_s, scale=1e3),
        *(_figure("{:.0%}", share) for share in (speeds.draft_share, speeds.target_share, speeds.rest_share)),
        _figure("{:.1f}", speeds.weight_bytes_per_s, scale=1e-9),
    ]


def _common_facts(report: "Report") -> dict[str, str]:
    engine, sampling = report.settings["engine"], report.settings["sampling"]
    facts = {
        "Model": f"{engine['model']} (weights {engine['weights']})",
        "Settings": f"temperature {sampling['temperature']:g}, seed {sampling['seed']}, "
        f"max tokens {sampling['max_tokens']}, prompts {report.overall.num_prompts}, "
        f"turns up to {1 + max(run.turn for run in report.runs)}, repeats {report.settings['repeats']}",
        "Machine": str(report.machine),
    }
    if report.overall.plain.tokens_per_s_spread:
        facts["Brackets"] = "the slowest repeat and the fastest"
    return facts


def _bench_facts(report: "Report") -> dict[str, str]:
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


def _with_spread(speeds: "Speeds") -> str:
    spread = speeds.tokens_per_s_spread
    return _rate(speeds.tokens_per_s) + (f" ({_rate(spread[0])}-{_rate(spread[1])})" if spread else "")


def _rate(value: float | None) -> str:
    return _figure("{:.0f}" if value and value >= 99.95 else "{:.1f}", value)


def _figure(form: str, value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else form.format(value * scale)


def analysis_summary(analysis: "Analysis") -> str:
    from specrace.analysis.analyze import tables

    parts: list[Table | str] = [analysis.recommendation, _table(*tables.side_by_side(analysis))]
    parts += tables.HOW_TO_READ, _grid(tables.facts(analysis))
    for draft in analysis.ranking:
        parts += (
            f"In detail: {draft.name}",
            _table(*tables.speed_ups(draft)),
            *([tables.WITHOUT_PROBABILITIES] if draft.kl_bits is None else []),
            _table(*tables.first_guess(draft)),
            _table(*tables.information(draft)),
            "Tokens per target call: measured (and predicted from R), with the Tunstall bound",
            *(_table(*tables.tokens_per_call(draft, rule)) for rule in draft.rules),
        )
    return _page(*parts)


def audit_summary(result: "AuditResult", prompts: Sequence[NamedPrompt], drafter: str) -> str:
    sample = f"{result.num_tokens} tokens in {result.num_texts} text(s), of which {result.num_accepted} were guessed"
    facts = {"Drafter": drafter, "Sample": sample + ("" if result.num_accepted else ", so this says little")}
    if result.forks is None:
        facts["Same text"] = "not checked: with sampling, this rule keeps only the distribution"
    else:
        facts["Same text"] = f"NO: {len(result.forks)} text(s) differ from plain ones" if result.forks else "yes"
        if result.rounding_forks:
            facts["Same text"] += f"; {len(result.rounding_forks)} differ only because of rounding in a close race"
    facts["Impossible tokens"] = str(len(result.impossible_tokens) or "none")
    if result.p_value is None:
        facts["Distribution"] = "not checked: greedy decoding has none"
    else:
        verdict = "fits" if result.p_value > result.false_alarm_rate else "DOES NOT FIT"
        facts["Distribution"] = (
            f"{verdict}: p = {result.p_value:.2g}, at a false-alarm rate of {result.false_alarm_rate:g}"
        )
        shares = [f"{fit.detectable_share:.1%} from {fit.rival}" for fit in result.fits if fit.detectable_share]
        facts["Power"] = "too low to find a fault; raise --tokens or the temperature"
        if shares:
            facts["Power"] = f"90% against a fault that takes this share of the tokens: {', or '.join(shares)}"
    faults = [*(result.forks or [])[:_FAULTS_SHOWN], *result.impossible_tokens[:_FAULTS_SHOWN]]
    lines = [_described(fault, prompts[fault.prompt_index]) for fault in faults]
    return _page(_grid(facts), *lines, "PASSED" if result.passed else "FAILED")


def _described(fault: "Fault", prompt: NamedPrompt) -> str:
    place = f"Prompt {prompt.id}, seed {fault.seed}, position {fault.position}: token {fault.token_id}"
    if fault.margin is None:
        return f"{place} cannot occur there"
    return f"{place}, where plain decoding's {fault.plain_token_id} leads by {fault.margin:.3g} logits"


def _page(*parts: Table | str) -> str:
    """Render the parts, with a blank line between them."""
    file = io.StringIO()
    console = Console(file=file, width=_WIDTH, color_system=None, force_terminal=False)
    for part in parts:
        console.print(_literal(part) if isinstance(part, str) else part)
        console.print()
    return "".join(line.rstrip() + "\n" for line in file.getvalue().splitlines()[:-1])


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], name_width: int | None = None) -> Table:
    names = Column(headers[0], max_width=name_width, overflow="fold")
    lines = [Text("\n").join(map(_literal, header.split("\n"))) for header in headers[1:]]
    figures = [Column(header, justify="right", overflow="fold") for header in lines]
    result = Table(names, *figures, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*map(_literal, row))
    return result


def _grid(by_name: Mapping[str, str]) -> Table:
    result = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, fact in by_name.items():
        result.add_row(name, _literal(fact))
    return result


def _literal(text: str) -> Text:
    """Rich would read a string as markup."""
    return Text(escape_controls(" ".join(text.split())))
