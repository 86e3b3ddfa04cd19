"""An analysis as one HTML page that needs no other file and runs no script."""

from pathlib import Path

import jinja2

from specrace.analysis.analyze import plots, tables
from specrace.analysis.analyze.findings import Analysis


def render_page(analysis: Analysis) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(analysis=analysis, plots=plots, tables=tables)
