"""Draws the README's chart from the first table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (\d+-bit) \| (\S+?),? .*?\| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    weights, engines, speeds = zip(*ROW.findall((DOCS / "performance.md").read_text()), strict=True)
    places = [index + 0.6 * list(dict.fromkeys(weights)).index(each) for index, each in enumerate(weights)]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#d55e00" if engine == "specrace" else "#9aa5b1" for engine in engines]
    axes.bar_label(axes.barh(places, list(map(float, speeds)), color=colours), speeds, padding=3)
    axes.set_yticks(places, [f"{engine}, {each}" for engine, each in zip(engines, weights, strict=True)])
    axes.set(xlabel="Tokens/s while decoding SmolLM2-1.7B on two cores, each engine at its best")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specrace"}):
        figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
