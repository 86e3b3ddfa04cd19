"""Draws the README's chart from the first table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (Q4_K_M|bf16) \| ([^|]+) \| ([\d.]+) \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    weights, engines, *columns = zip(*ROW.findall((DOCS / "performance.md").read_text()), strict=True)
    places = [index + 0.6 * list(dict.fromkeys(weights)).index(each) for index, each in enumerate(weights)]
    colours = ["#0f6e5a" if engine.startswith("specrace") else "#9aa5b1" for engine in engines]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(ncols=2, sharey=True)
    for axes, speeds, title in zip(panels, columns, ("Decoding", "Whole request"), strict=True):
        axes.bar_label(axes.barh(places, list(map(float, speeds)), color=colours), speeds, padding=3)
        axes.set(xlabel=f"{title}, tokens/s")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(places, [f"{each}: {engine}" for engine, each in zip(engines, weights, strict=True)])
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specrace"}):
        figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
