"""The `plot` strategy, which draws a table as a chart."""

import io
import sys
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

import polars as pl

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.io.atomic.staging import StagingFolder
from pipecfg.io.atomic.targets import LocalTarget
from pipecfg.io.charts import Chart, is_continuous, is_date_or_timestamp
from pipecfg.io.formats.excel.display import check_format
from pipecfg.io.locations import is_url
from pipecfg.plugins import Location, WritePath, strategy
from pipecfg.protocols import StrategyContext
from pipecfg.strategies.arguments import Names, about, find_columns
from pipecfg.strategies.figures import draw
from pipecfg.strategies.specs import ChartKind, ChartSpec
from pipecfg.tables.actions import Write
from pipecfg.tables.columns import EMPTY, FLOAT, TEXT, Columns, find_column, type_name
from pipecfg.tables.expr.by_value import by_value
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.table import LazyTable


@strategy(lazy=True, passes_on=True, repeatable=True)
def plot(
    context: StrategyContext,
    input: LazyTable,
    path: WritePath,
    kind: ChartKind | None = None,
    x: str | None = None,
    y: Names | None = None,
    color: str | None = None,
    title: str = "",
    stacked: bool = False,
    horizontal: bool | None = None,
    x_label: str | None = None,
    y_label: str | None = None,
    x_format: str | None = None,
    y_format: str | None = None,
) -> LazyTable:
    """Draw the table as a PNG, SVG or PDF chart, and hand it on. It needs the extra `plot`.

    `x` is by default the first column that is not a number, and `y` the last that is. `kind` follows `x`: lines over
    dates, bars for text, points for numbers, and a histogram of a lone number. Each value of `color`, or each of
    several `y`, is a series. Bars may be `stacked` or `horizontal`. The axes' formats are a spreadsheet's, such as
    `0.0%`. See [charts](pictures.md#charts).

    - plot: {path: out/amounts.png, x: ordered, y: amount, color: country}
    - plot: {path: out/amounts.pdf, kind: bar, x: ordered, y: amount, color: country, stacked: true, y_format: $0}
    - plot: {path: out/amounts.svg, kind: hist, x: amount, title: Order sizes}
    """
    with about("path"):
        if is_url(path.text) or PurePath(path.text).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError("a chart's 'path' is a local file that ends in .png, .svg or .pdf")
    if find_spec("matplotlib") is None:
        raise UsageError("'plot' needs the extra of that name: pip install 'path/to/pipecfg[plot]'")
    sink = _ChartSink(context, path)
    spec = ChartSpec(kind=kind, x=x, y=y, color=color, title=title, stacked=stacked, horizontal=horizontal)
    spec |= ChartSpec(x_label=x_label, y_label=y_label, x_format=x_format, y_format=y_format)

    def build(plan: Plan) -> Plan:
        plan = with_values(plan, measures(spec, plan.columns))
        sink.chart = chart = resolve_chart(spec, plan.columns)
        return Select(plan, plan.kept(chart.columns))

    Write(input.then(build), sink).defer()
    return input


def measures(spec: ChartSpec, columns: Columns) -> list[str]:
    """Return the columns whose values the chart measures, or formats."""
    is_measured = spec.get("kind") in ("scatter", "hist") or spec.get("x_format")
    with about("x"):
        names = [find_column(x, columns)] if is_measured and (x := spec.get("x")) else []
    with about("y"):
        return names + find_columns(spec.get("y"), columns)


def with_values(plan: Plan, names: list[str]) -> Plan:
    """Read those of the columns that are text such as `$1,200.50` by their values."""
    values = {name: by_value(plan.column(name)) for name in names if plan.columns[name] == TEXT}
    return Select(plan, plan.kept() | values) if values else plan


def resolve_chart(spec: ChartSpec, columns: Columns) -> Chart:
    """Fill in the defaults, and refuse what cannot be drawn from these columns."""
    kind, x, y, color = spec.get("kind"), spec.get("x"), spec.get("y"), spec.get("color")
    with about("color"):
        color = None if color is None else find_column(color, columns)
    with about("y"):
        ys = find_columns(y, columns)
    with about("x"):
        unused = {name: dtype for name, dtype in columns.items() if name not in (color, *ys) and not dtype.is_nested()}
        x = _default_x(unused, kind) if x is None else find_column(x, columns)
    if kind == "hist" and ys:
        raise UsageError("a histogram counts the values of 'x', so it takes no 'y'", "y")
    if kind != "hist" and not ys:
        numbers = [name for name in unused if name != x and unused[name].is_numeric()]
        ys = (numbers or [name for name in unused if name != x and unused[name] == EMPTY])[-1:]
        if not ys and (kind or not is_continuous(columns[x])):
            raise ColumnTypeError("there is no column of numbers for 'y'; make one, as `aggregate` does with count(*)")
    if color and len(ys) > 1:
        raise UsageError("'color' goes with a single 'y'; several are each given a colour already", "color")
    bar_words = [word for word in ("stacked", "horizontal") if spec.get(word)]
    if bar_words and kind not in (None, "bar"):
        raise UsageError(f"'{bar_words[0]}' goes with `kind: bar`", bar_words[0])
    if kind is None:
        kind = "line" if is_date_or_timestamp(columns[x]) else "scatter" if columns[x].is_numeric() else "bar"
        kind = "hist" if not ys else "bar" if bar_words else kind
    for name in ys:
        _require("y", name, columns, "numbers", fits=columns[name].is_numeric())
    if kind == "hist":
        _require("x", x, columns, "numbers or dates in a histogram", fits=is_continuous(columns[x]))
    for argument, name in {"x": x, "color": color or x}.items():
        _require(argument, name, columns, "single values", fits=not columns[name].is_nested())
    for argument, name, dtype in (("x_format", x, columns[x]), ("y_format", ", ".join(ys) or "rows", FLOAT)):
        with about(argument):
            if (format := spec.get(argument)) is not None:
                check_format(str(format), name, dtype)
    resolved: dict[str, Any] = {**spec, "kind": kind, "x": x, "y": tuple(ys), "color": color}
    return Chart(**resolved)


def _default_x(columns: Columns, kind: ChartKind | None) -> str:
    def is_suitable(dtype: pl.DataType) -> bool:
        if kind in ("scatter", "hist"):
            return dtype.is_numeric()
        return is_date_or_timestamp(dtype) if kind == "line" else not dtype.is_numeric()

    if not columns:
        raise UsageError("no column is left for 'x'; for a histogram, name the column as 'x'")
    return next((name for name, dtype in columns.items() if is_suitable(dtype)), next(iter(columns)))


def _require(argument: str, name: str, columns: Columns, needs: str, *, fits: bool) -> None:
    with about(argument):
        if not fits and columns[name] != EMPTY:
            raise ColumnTypeError(f"'{argument}' needs {needs}, but '{name}' is {type_name(columns[name])}", name)


def _show_in_notebook(figure: Any) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
        ipython.display.display(ipython.display.Image(picture.getvalue()))


class _ChartSink(Sink):
    chart: Chart  # set with the plan, since it depends on the columns' types

    def __init__(self, context: StrategyContext, path: Location) -> None:
        self.label, self._context, self._place = path.text, context, LocalTarget(path.text, path.path)
        self._stage: StagingFolder | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._stage = self._place.stage(as_folder=False)
        return rows

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._stage
        figure, omission = draw(self.chart, staged, self._context.mask)
        figure.savefig(self._stage.path, format=PurePath(self.label).suffix[1:].lower(), dpi=150)
        self._place.commit(self._stage)
        _show_in_notebook(figure)
        if omission:
            self._context.log.warning(f"{self.label}: {omission}")

    def discard(self) -> None:
        if self._stage:
            self._stage.remove()
        self._stage = None
