"""An analysis as one HTML page with plots. The page needs no other file and runs no script.

No text of the user's goes into a plot, so its SVG is safe to put in the page.
"""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from specrace.analysis.analyze import tables
from specrace.analysis.analyze.findings import Analysis, DraftFindings, RuleFindings
from specrace.analysis.intervals import Estimate
from specrace.speculation.trees.fixed import Ranks
from specrace.speculation.trees.optimal import node_weight

_COLOURS = {"chain": "#0072b2", "batch": "#009e73", "optimal": "#d55e00", "dynamic": "#cc79a7"}
_COLOURS |= {"race": "#5e3c99", "rejection": "#e69f00"}
_RANKS_SHOWN = 16


def render_page(analysis: Analysis) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    plots = {plot.__name__: plot for plot in (as_svg, tokens_per_call, speed_up, acceptance, tree)}
    return template.render(analysis=analysis, plots=plots, tables=tables)


def as_svg(figure: Figure) -> str:
    page = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specrace"}):
        figure.savefig(page, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return page.getvalue()[page.getvalue().index("<svg") :]


def tokens_per_call(draft: DraftFindings) -> Figure:
    figure, panels = _by_rule(draft, "Tokens per target call")
    for axes, found in panels:
        for shape, points in found.shapes.items():
            sizes = [point.k for point in points]
            _band(axes, sizes, [point.measured for point in points], shape)
            predicted = [point.predicted.value if point.predicted else math.nan for point in points]
            axes.plot(sizes, predicted, "--", color=_COLOURS[shape], linewidth=1)
        axes.plot([], [], "--", color="grey", linewidth=1, label="predicted from R")
        axes.plot(sizes, [limit.tunstall_bound for limit in found.limits], color="black", label="Tunstall bound")
        axes.plot(sizes, [limit.asymptote for limit in found.limits], ":", color="black", label="log(k + 1) / H[R]")
    highest = max(points[-1].measured.value for found in draft.rules.values() for points in found.shapes.values())
    panels[0][0].set_ylim(0, min(panels[0][0].get_ylim()[1], 2 * highest))
    panels[0][0].legend(frameon=False, fontsize=9, loc="upper left", ncols=2)
    return figure


def speed_up(draft: DraftFindings) -> Figure:
    figure, panels = _by_rule(draft, "Predicted speed over plain decoding")
    for axes, found in panels:
        for shape, points in found.shapes.items():
            _band(axes, [point.k for point in points], [point.speed_up for point in points], shape)
        axes.axhline(1, color="black", linewidth=0.8)
    panels[0][0].set_ylim(bottom=0)
    panels[0][0].legend(frameon=False, fontsize=9)
    return figure


def acceptance(draft: DraftFindings) -> Figure:
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = _styled(figure.subplots())
    for shift, (rule, found) in zip((-0.2, 0.2), draft.rules.items(), strict=False):
        chances = found.acceptance[:_RANKS_SHOWN]
        places = [rank + shift for rank in range(1, len(chances) + 1)]
        margins = [margin or 0 for margin in found.acceptance_margins[:_RANKS_SHOWN]]
        axes.bar(places, chances, 0.4, yerr=margins, color=_COLOURS[rule], label=rule, error_kw={"linewidth": 0.8})
    axes.set(xlabel="Rank of the output among the draft's guesses", ylabel="R", ylim=(1e-4, 1), yscale="log")
    axes.set_xticks(range(1, _RANKS_SHOWN + 1))
    axes.legend(frameon=False)
    return figure


def tree(found: RuleFindings) -> Figure:
    """Draw the optimal tree from left to right, with each node's chance of being reached."""
    nodes = sorted([(), *found.optimal_tree])
    heights: dict[Ranks, int] = {}
    for node in nodes:  # This order is depth first, and a first child stays level with its parent.
        heights[node] = heights[node[:-1]] if node and node[-1] == 1 else max(heights.values(), default=-1) + 1
    depth, height = max(map(len, nodes)), max(heights.values())
    figure = Figure(figsize=(min(0.75 * depth + 1, 9), 0.42 * height + 0.6))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.6, depth + 0.6), ylim=(height + 0.6, -0.6))
    axes.set_axis_off()
    for node in nodes:
        weight = node_weight(node, found.acceptance)
        if node:
            corner = [len(node) - 1, len(node) - 1, len(node)], [heights[node[:-1]], heights[node], heights[node]]
            axes.plot(*corner, color="grey", linewidth=1)
        colour = matplotlib.colormaps["Oranges"](0.05 + weight / 2)
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "grey"}
        label = f"{weight:.0%}" if node else "root"
        axes.text(len(node), heights[node], label, ha="center", va="center", bbox=box, size=min(9, 130 / (depth + 1)))
    return figure


def _by_rule(draft: DraftFindings, measure: str) -> tuple[Figure, list[tuple[Axes, RuleFindings]]]:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = list(
        zip(figure.subplots(1, len(draft.rules), sharey=True, squeeze=False)[0], draft.rules.values(), strict=True)
    )
    for (axes, _), rule in zip(panels, draft.rules, strict=True):
        _styled(axes).set(title=rule, xlabel="Guesses per round, k")
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    panels[0][0].set_ylabel(measure)
    return figure, panels


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _band(axes: Axes, sizes: Sequence[int], estimates: Sequence[Estimate], shape: str) -> None:
    axes.plot(sizes, [point.value for point in estimates], ".-", color=_COLOURS[shape], label=shape, markersize=3)
    low, high = ([point.value + sign * (point.margin or math.nan) for point in estimates] for sign in (-1, 1))
    axes.fill_between(sizes, low, high, color=_COLOURS[shape], alpha=0.15, linewidth=0)
