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
from pipecfg.io.locations import is_url
from pipecfg.plugins import Location, WritePath, strategy
from pipecfg.protocols import StrategyContext
from pipecfg.strategies.arguments import Names, about, find_columns
from pipecfg.strategies.figures import Chart, ChartKind, draw, is_date_or_timestamp
from pipecfg.tables.actions import Write
from pipecfg.tables.columns import EMPTY, Columns, find_column, type_name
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
) -> LazyTable:
    """Draw the table as a PNG, SVG or PDF chart, and hand it on. It needs the extra `plot`.

    `x` is by default the first column that is not a number, and `y` the last that is. `kind` follows `x`: lines over
    dates, bars for text, points for numbers, and a histogram of a lone number. Each value of `color`, or each of
    several `y`, is a series. See [charts](pictures.md#charts).

    - plot: {path: out/amounts.png, x: ordered, y: amount, color: country}
    - plot: {path: out/amounts.svg, kind: hist, x: amount, title: Order sizes}
    """
    with about("path"):
        if is_url(path.text) or PurePath(path.text).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError("a chart's 'path' is a local file that ends in .png, .svg or .pdf")
    if find_spec("matplotlib") is None:
        raise UsageError("'plot' needs the extra of that name: pip install 'path/to/pipecfg[plot]'")
    sink = _ChartSink(context, path)

    def build(plan: Plan) -> Plan:
        sink.chart = chart = _resolve_chart(plan.columns, kind, x, y, color, title)
        return Select(plan, plan.kept([chart.x, *chart.y, *([chart.color] if chart.color else [])]))

    Write(input.then(build), sink).defer()
    return input


def _resolve_chart(
    columns: Columns, kind: ChartKind | None, x: str | None, y: Names | None, color: str | None, title: str
) -> Chart:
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
        if not ys and (kind or not _is_continuous(columns[x])):
            raise ColumnTypeError("there is no column of numbers for 'y'; make one, as `aggregate` does with count(*)")
    if color and len(ys) > 1:
        raise UsageError("'color' goes with a single 'y'; several are each given a colour already", "color")
    if kind is None:
        kind = "line" if is_date_or_timestamp(columns[x]) else "scatter" if columns[x].is_numeric() else "bar"
        kind = kind if ys else "hist"
    for name in ys:
        _require("y", name, columns, "numbers", fits=columns[name].is_numeric())
    if kind == "hist":
        _require("x", x, columns, "numbers or dates in a histogram", fits=_is_continuous(columns[x]))
    for argument, name in {"x": x, "color": color or x}.items():
        _require(argument, name, columns, "single values", fits=not columns[name].is_nested())
    return Chart(kind, x, tuple(ys), color, title)


def _default_x(columns: Columns, kind: ChartKind | None) -> str:
    def is_suitable(dtype: pl.DataType) -> bool:
        if kind in ("scatter", "hist"):
            return dtype.is_numeric()
        return is_date_or_timestamp(dtype) if kind == "line" else not dtype.is_numeric()

    if not columns:
        raise UsageError("no column is left for 'x'; for a histogram, name the column as 'x'")
    return next((name for name, dtype in columns.items() if is_suitable(dtype)), next(iter(columns)))


def _is_continuous(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or is_date_or_timestamp(dtype)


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
