"""Checks the words with which `write` lays out a sheet against the table's columns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.io.charts import is_continuous
from pipecfg.io.formats.excel.display import check_format, suits
from pipecfg.io.formats.excel.sheet import MAX_CHARACTERS, Layout
from pipecfg.io.formats.registry import EXCEL, format_of
from pipecfg.io.write_options import WriteOptions
from pipecfg.strategies.arguments import find_columns
from pipecfg.strategies.charts import measures, resolve_chart, with_values
from pipecfg.strategies.specs import ChartSpec, SheetSpec
from pipecfg.tables.columns import EMPTY, TEXT, Columns, find_column, type_name
from pipecfg.tables.plan import Plan
from pipecfg.tables.table import LazyTable

LaidOut = tuple[LazyTable, Callable[[Columns], Layout]]


def lay_out_all(sheets: Mapping[str, LazyTable | SheetSpec], beside_path: Mapping[str, Any]) -> dict[str, LaidOut]:
    for word in beside_path:
        raise UsageError(f"with `sheets`, `{word}` goes beside a sheet's `table`", word)
    return {name: _lay_out(each if isinstance(each, dict) else {"table": each}) for name, each in sheets.items()}


def lay_out_one(
    rows: LazyTable, words: Mapping[str, Any], path: str, options: WriteOptions
) -> tuple[LazyTable, WriteOptions]:
    if format_of(path, options.format) is not EXCEL:
        word = next(iter(words))
        raise UsageError(f"`{word}` needs a workbook, such as an .xlsx file", word)
    rows, layout = _lay_out(cast(SheetSpec, {"table": rows, **words}))
    return rows, replace(options, layout=layout)


def _lay_out(spec: SheetSpec) -> LaidOut:
    """Return the sheet's table, checked against its words, and a function from the final columns to its layout."""

    def checked(plan: Plan) -> Plan:
        try:
            plan = with_values(plan, _calculated(spec, plan.columns))
            _resolve(spec, plan.columns)
        except UsageError as error:
            error.argument = None  # a chart's words are not arguments of `write`
            raise
        return plan

    return spec["table"].then(checked), partial(_resolve, spec)


def _charts(spec: SheetSpec) -> list[ChartSpec]:
    charts = spec.get("chart", [])
    return charts if isinstance(charts, list) else [charts]


def _calculated(spec: SheetSpec, columns: Columns) -> list[str]:
    """Return the columns that must be numbers or dates in the sheet."""
    formatted = [
        find_column(name, columns) for name, format in spec.get("formats", {}).items() if not suits(format, TEXT)
    ]
    charted = [name for chart in _charts(spec) for name in measures(chart, columns)]
    return formatted + charted + find_columns(spec.get("totals"), columns)


def _resolve(spec: SheetSpec, columns: Columns) -> Layout:
    title = spec.get("title", "")
    if len(title.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
        raise UsageError(f"a 'title' has at most {MAX_CHARACTERS:,} characters", "title")
    formats = {find_column(name, columns): format for name, format in spec.get("formats", {}).items()}
    for name, format in formats.items():
        check_format(format, name, columns[name])
    totals = find_columns(spec.get("totals"), columns)
    for name in totals:
        if not (columns[name].is_numeric() or columns[name] == EMPTY):
            message = f"'totals' needs numbers, but '{name}' is {type_name(columns[name])}; `cast` it first"
            raise ColumnTypeError(message, name)
    charts = [resolve_chart(each, columns) for each in _charts(spec)]
    for chart in charts:
        if chart.kind == "scatter" and not (is_continuous(columns[chart.x]) or columns[chart.x] == EMPTY):
            message = f"a sheet's scatter chart needs numbers or dates for 'x', but '{chart.x}' is not"
            raise ColumnTypeError(message, chart.x)
    return Layout(title, formats, tuple(totals), tuple(charts))
