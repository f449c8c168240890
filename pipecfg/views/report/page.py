"""Render a run as one HTML page, with no script and nothing to fetch."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from toolz import groupby

from pipecfg.views.report import formatting, layout
from pipecfg.views.report.formatting import HistoryRecord


def render_page(run: HistoryRecord) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    ends = [each["start"] + each["seconds"] for each in run["plans"]]
    ends += [step["end"] or step["start"] or 0 for step in run["steps"]]
    return template.render(
        run=run,
        fmt=formatting,
        layout=layout,
        diagram=layout.lay_out(run),
        span=max([run["seconds"] or 0, *ends, 1e-6]),
        plans_of=groupby(0, ((index, plan) for plan in run["plans"] for index in plan["steps"])),
        errors_at=groupby("line", run["errors"]),
        lines=run["config"].rstrip().split("\n") if run["config"] else [],
    )
