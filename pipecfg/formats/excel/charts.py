"""A workbook's own charts.

A chart refers to the table's cells, and so follows them when they are edited. Where it needs them in another shape (in
order, split by colour, counted in bins, without gaps or subtotals), it refers to a hidden sheet that holds them so.
"""

import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any
from zlib import crc32

import polars as pl

from pipecfg.column import FLOAT, TEXT
from pipecfg.formats.charts import (
    COLORS,
    NO_VALUE,
    Chart,
    bin_edges,
    check_readable,
    in_order,
    is_continuous,
    is_date_or_timestamp,
)
from pipecfg.formats.excel.cells import DAY, epoch
from pipecfg.formats.excel.number_formats import show_date, show_number
from pipecfg.formats.excel.sheet import Sheet, has_few_digits
from pipecfg.formats.options import Layout
from pipecfg.spec.scalars import as_text
from pipecfg.text import counting

CHART_NAME = "pipecfg chart"  # by which a later write knows that it may replace the chart
_GREY = {"color": "#595959"}
_NO_LINE = {"none": True}


def data_sheet_prefix(sheet: str) -> str:
    """Return how the names of the hidden sheets for this sheet's charts begin."""
    return f"chart_{crc32(sheet.lower().encode()):08x}_"


class SheetChart:
    def __init__(self, sheet: Sheet, number: int, from_1904: bool) -> None:
        self.sheet, self._from_1904 = sheet, from_1904
        self._chart = chart = sheet.layout.charts[number]
        rows = sheet.rows.select(pl.nth([sheet.rows.get_column_index(name) for name in chart.columns]))
        check_readable(chart, rows)
        self._x_format = chart.x_format or sheet.columns[chart.x].format
        self._y_format = chart.y_format or _axis_format(sheet, chart)
        self._by_name = chart.kind == "bar" or not is_continuous(rows[chart.x].dtype)
        placed = [*chart.y, *([] if self._by_name else [chart.x])]
        self._missing = rows.height - pl.DataFrame([rows[name] for name in set(placed)]).drop_nulls().height
        table = self._table(rows.with_columns(_as_numbers(rows[name]) for name in set(placed)))
        table = self._without_null_positions(table)
        self.data = sheet
        if chart.color or sheet.groups or table.schema != rows.schema or not table.equals(rows):
            formats = {table.columns[0]: self._x_format} if is_continuous(table.dtypes[0]) else {}
            self.data = Sheet(f"{data_sheet_prefix(sheet.name)}{number + 1}", table, Layout("", formats), hidden=True)
        self._x, *self._series = table.columns

    def _table(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the positions, and then a column for each series."""
        chart, x = self._chart, rows[self._chart.x].alias("")  # Polars would take ^a$ for a pattern
        if isinstance(x.dtype, pl.Datetime):  # a cell holds a clock's time, to the millisecond
            rows = rows.with_columns(x.dt.replace_time_zone(None).dt.truncate("1ms").alias(chart.x))
        if chart.kind == "hist":
            return self._histogram(rows)
        rows = rows if chart.kind == "scatter" else in_order(rows, chart.x)
        if not chart.color:
            series = [rows[name] for name in chart.y]
            return _frame(rows[chart.x], series)
        y = rows[chart.y[0]].alias("")
        series = [y.set(~is_member, None).alias(name) for name, is_member in self._colors(rows)]
        table = _frame(rows[chart.x], series)
        if chart.kind == "scatter":
            return table
        return table.group_by(pl.nth(0), maintain_order=True).max()  # each series has at most one value there

    def _without_null_positions(self, table: pl.DataFrame) -> pl.DataFrame:
        """Give a null among names a name. Leave out one among numbers or dates, which a spreadsheet may draw at 0."""
        x = table.to_series()
        if self._by_name and x.has_nulls():
            return table.with_columns(pl.Series(x.name, list(map(self._name, x)), TEXT))
        return table.filter(pl.nth(0).is_not_null()) if x.count() else table

    def _colors(self, rows: pl.DataFrame) -> list[tuple[str, pl.Series]]:
        """Return each series' name, and which rows belong to it."""
        if not self._chart.color:
            return [("rows", pl.repeat(True, rows.height, eager=True))]
        colors = rows[self._chart.color].alias("color")
        values = in_order(colors.unique(maintain_order=True).to_frame(), "color").to_series()
        names = [NO_VALUE if value is None else as_text(value) for value in values]
        return [(name, colors.eq_missing(values.slice(index, 1))) for index, name in enumerate(names)]

    def _histogram(self, rows: pl.DataFrame) -> pl.DataFrame:
        import numpy as np

        x = rows[self._chart.x]
        numbers = self._numbers(x.alias(""))
        edges = bin_edges(numbers.filter(numbers.is_finite()).to_numpy())
        is_whole = (numbers % 1 == 0).all()

        def show(number: float) -> str:
            if is_date_or_timestamp(x.dtype):
                return show_date(epoch(self._from_1904) + timedelta(number), self._x_format)
            return show_number(number, self._x_format)

        spans = [(low + 0.5, high - 0.5) if is_whole else (low, high) for low, high in pairwise(edges)]
        names = [show(low) if low == high else f"{show(low)} to {show(high)}" for low, high in spans]
        counts = [
            pl.Series(name, np.histogram(numbers.filter(is_member & numbers.is_finite()).to_numpy(), edges)[0])
            for name, is_member in self._colors(rows)
        ]
        return _frame(pl.Series(x.name, names), counts)

    def _numbers(self, values: pl.Series) -> pl.Series:
        if not is_date_or_timestamp(values.dtype):
            return values.cast(FLOAT)
        return values.dt.epoch("ms") / DAY + (datetime(1970, 1, 1) - epoch(self._from_1904)).days

    def draw(self, book: Any) -> Any:
        """Return the chart as XlsxWriter takes it."""
        chart, x = self._chart, self.data.rows[self._x]
        names = [self._name(label) for label in x] if chart.kind == "bar" else []
        is_horizontal = chart.is_horizontal(names)
        options = {"type": chart.kind, "name": CHART_NAME}
        if chart.kind in ("bar", "hist"):
            options["type"] = "bar" if is_horizontal else "column"
            options |= {"subtype": "stacked"} if chart.stacked or chart.kind == "hist" else {}
        drawn = book.add_chart(options)
        for index, name in enumerate(self._series):
            drawn.add_series(self._references(name) | self._marks(name, COLORS[index % len(COLORS)]))
        if any(self.sheet.columns[name].old.hidden for name in chart.columns):
            drawn.show_hidden_data()
        if chart.color:  # a series has no cell where only another has a row
            drawn.show_blanks_as("span" if chart.kind == "line" else "gap")
        x_axis, y_axis = self._axes(is_horizontal)
        drawn.set_x_axis(y_axis if is_horizontal else x_axis)
        drawn.set_y_axis(x_axis if is_horizontal else y_axis)
        font = {"size": 12, "bold": True} | _GREY
        drawn.set_title({"name": _as_text(chart.title), "name_font": font} if chart.title else {"none": True})
        drawn.set_legend({"font": _GREY} if chart.color or len(self._series) > 1 else {"none": True})
        drawn.set_chartarea({"border": _NO_LINE})
        lanes = 1 if chart.stacked else len(self._series)
        drawn.set_size({"width": 640, "height": max(340, is_horizontal * (90 + len(names) * max(20, 9 * lanes)))})
        return drawn

    def _name(self, value: Any) -> str:
        if value is None:
            return NO_VALUE
        if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            return show_number(float(value), self._x_format)
        return show_date(value, self._x_format) if isinstance(value, date) else as_text(value)

    def _references(self, series: str) -> dict[str, Any]:
        """Return a series' cells, with a copy of their values for programs that do not calculate."""
        data = self.data
        x, y = map(data.rows.get_column_index, (self._x, series))
        positions = data.columns[self._x].values
        names = (
            self._numbers(positions).to_list() if is_continuous(positions.dtype) else list(map(self._name, positions))
        )
        return {
            "name": [data.name, data.header_row - 1, y],
            "name_data": [series],
            "categories": [data.name, data.header_row, x, data.last_row - 1, x],
            "categories_data": names,
            "values": [data.name, data.header_row, y, data.last_row - 1, y],
            "values_data": data.columns[series].values.cast(FLOAT).to_list(),
        }

    def _marks(self, series: str, color: str) -> dict[str, Any]:
        kind, count = self._chart.kind, self.data.rows.height
        fill = {"fill": {"color": color}, "border": _NO_LINE}
        if kind in ("bar", "hist"):
            return fill | {"gap": 5 if kind == "hist" else 50}
        dot = {"type": "circle", "size": 3 if count > 2_000 else 5} | fill
        if kind == "scatter":
            return {"marker": dot}
        values = self.data.columns[series].values
        is_alone = values.is_not_null() & values.shift(1).is_null() & values.shift(-1).is_null()  # no line reaches it
        is_dotted = values.count() <= 60 or (not self._chart.color and is_alone.any())
        return {"line": {"color": color, "width": 2}, "marker": dot if is_dotted else {"type": "none"}}

    def _axes(self, is_horizontal: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        kind, dtype = self._chart.kind, self.data.rows[self._x].dtype
        x_label, y_label = self._chart.axis_labels
        if self._missing:
            rows = counting(self.sheet.rows.height, "row")
            x_label += f" ({self._missing:,} of {rows} not drawn in full: a value is missing)"
        x, y = (
            {"name": _as_text(label), "name_font": _GREY | {"bold": False}, "num_font": _GREY}
            for label in (x_label, y_label)
        )
        along: dict[str, Any] = {"label_position": "low", "line": {"color": "#BFBFBF"}, "reverse": is_horizontal}
        along["major_gridlines"] = {"visible": False}
        if is_continuous(dtype):
            along |= {
                "num_format": self._x_format,
                "date_axis" if kind == "line" and dtype == pl.Date else "text_axis": True,
            }
        if is_horizontal:  # the names run downwards, which would put the numbers on top
            along["crossing"] = "max"
        grid = {"visible": True, "line": {"color": "#E5E5E5"}}
        up: dict[str, Any] = {"num_format": self._y_format, "line": _NO_LINE, "major_gridlines": grid}
        if kind == "bar" and not any((self.data.columns[name].values.cast(FLOAT) < 0).any() for name in self._series):
            up["min"] = 0  # Excel would cut off the foot of bars that are alike
        return x | along, y | up


def _axis_format(sheet: Sheet, chart: Chart) -> str:
    """Return the format of the first series, without decimals where the ticks need none."""
    if not chart.y:
        return "General"
    column = sheet.columns[chart.y[0]]
    values = column.values.cast(FLOAT).drop_nulls().to_list()
    spread = max(values, default=0) - min(values, default=0)
    if spread * (100 if "%" in column.format else 1) >= 20 and not re.search(r",(?![0#])|[eE][-+]", column.format):
        return re.sub(r"(?<=0)\.[0#]+", "", column.format)
    return "General" if column.is_default else column.format


def _as_numbers(values: pl.Series) -> pl.Series:
    """Return floats if some numbers are so long that their cells hold text, which a chart draws as 0."""
    if values.dtype.is_integer() or values.dtype.is_decimal():
        return values if pl.select(has_few_digits(pl.lit(values.alias(""))).all()).item() else values.cast(FLOAT)
    return values


def _frame(x: pl.Series, series: list[pl.Series]) -> pl.DataFrame:
    """Return the columns as a table, with spaces after a name that is taken."""
    columns: dict[str, pl.Series] = {}
    for values in (x, *series):
        name = values.name
        while name in columns:
            name += " "
        columns[name] = values
    return pl.DataFrame(columns)


def _as_text(text: str) -> str:
    """Keep XlsxWriter from taking text such as `Sold!Q1` for a reference, by a space without width."""
    return re.sub(r"!(?=\$?[A-Z])", "!\u200b", text)
