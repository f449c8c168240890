"""Checks what `write` asks of a sheet against its table, and works out the sheet's layout."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from pipecfg.column import EMPTY, TEXT, Columns, find_column, reading_of, type_name
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.expressions.tree import Call, Column, Expression, walk
from pipecfg.formats.charts import is_continuous
from pipecfg.formats.excel.number_formats import IDENTIFIER, check_format, suits
from pipecfg.formats.excel.sheet import MAX_CHARACTERS
from pipecfg.formats.options import Layout
from pipecfg.strategies.arguments import ChartSpec, SheetSpec, about, find_columns
from pipecfg.strategies.charts import measures, resolve_chart, with_values
from pipecfg.tables.plan import Plan
from pipecfg.tables.table import LazyTable

if TYPE_CHECKING:
    from pipecfg.write.single_file import LaidOut


def sheet_specs(sheets: Mapping[str, LazyTable | SheetSpec], beside_path: Mapping[str, Any]) -> dict[str, SheetSpec]:
    if word := next(iter(beside_path), None):
        raise UsageError(f"with `sheets`, `{word}` goes beside a sheet's `table`", word)
    if "" in sheets:
        raise UsageError("a sheet's name has 1 to 31 characters, unlike ''", "sheets")
    return {name: sheet if isinstance(sheet, dict) else {"table": sheet} for name, sheet in sheets.items()}


def lay_out(spec: SheetSpec) -> "LaidOut":
    """Return the sheet's table, checked against its words, and a function from the final columns to its layout."""
    is_known = spec["table"].types_known and not spec["table"].open

    def checked(plan: Plan) -> Plan:
        try:
            plan = with_values(plan, _calculated(spec, plan.columns))
            _resolve(spec, is_known, plan.columns)
        except UsageError as error:
            error.argument = None  # a chart's words are not arguments of `write`
            raise
        return plan

    return spec["table"].then(checked), partial(_resolve, spec, is_known)


def _charts(spec: SheetSpec) -> list[ChartSpec]:
    charts = spec.get("chart", [])
    return charts if isinstance(charts, list) else [charts]


def _highlights(spec: SheetSpec, columns: Columns) -> dict[str, Expression]:
    found = {}
    for name, condition in spec.get("highlight", {}).items():
        from pipecfg.sql.bind import bind_condition

        column = find_column(name, columns)
        with about(None, condition):
            found[column] = bind_condition(condition, columns)
    return found


def _calculated(spec: SheetSpec, columns: Columns) -> list[str]:
    """Return the columns that must be numbers or dates in the sheet."""
    formatted = [
        find_column(name, columns) for name, format in spec.get("formats", {}).items() if not suits(format, TEXT)
    ]
    charted = [name for chart in _charts(spec) for name in measures(chart, columns)]
    calls = (part for test in _highlights(spec, columns).values() for part in walk(test) if isinstance(part, Call))
    by_value = (part.arguments[0] for part in calls if part.function == "read_text")
    compared = [text.name for text in by_value if isinstance(text, Column) and not _is_code(text.type)]
    return formatted + charted + compared + _totals(spec, columns)


def _is_code(dtype: pl.DataType) -> bool:
    """Return whether this is text such as `007`, which a highlight must not turn into a number."""
    return (reading := reading_of(dtype)) is not None and reading.dtype.is_integer() and not reading.unit


def _totals(spec: SheetSpec, columns: Columns) -> list[str]:
    """Return the columns to sum. Subtotals without `totals` take all numbers that are no ids or years."""
    if "totals" in spec or "subtotals" not in spec:
        return find_columns(spec.get("totals"), columns)
    others = (name for name in columns if name != find_column(spec["subtotals"], columns))
    amounts = (
        name
        for name in others
        if columns[name].is_numeric() or getattr(reading_of(columns[name]), "unit", "") not in ("", "%")
    )
    return [name for name in amounts if not IDENTIFIER.search(name)]


def _resolve(spec: SheetSpec, is_known: bool, columns: Columns) -> Layout:
    from pipecfg.formats.excel.conditions import formula_of

    title = spec.get("title", "")
    if len(title.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
        raise UsageError(f"a 'title' has at most {MAX_CHARACTERS:,} characters", "title")
    formats = {find_column(name, columns): format for name, format in spec.get("formats", {}).items()}
    for name, format in formats.items():
        check_format(format, name, columns[name])
    totals = _totals(spec, columns)
    for name in totals:
        if not (columns[name].is_numeric() or columns[name] == EMPTY):
            message = f"'totals' needs numbers, but '{name}' is {type_name(columns[name])}; `cast` it first"
            raise ColumnTypeError(message, name)
    groups = find_column(spec["subtotals"], columns) if "subtotals" in spec else None
    if groups in totals:
        raise UsageError(
            f"`subtotals` names the column that groups the rows, so '{groups}' cannot be in `totals`", groups
        )
    if groups is not None and not totals and is_known and EMPTY not in columns.values():
        raise ColumnTypeError("`subtotals` finds no column of numbers to sum; name them in `totals`", "subtotals")
    highlight = _highlights(spec, columns)
    for condition in highlight.values():
        formula_of(condition, dict.fromkeys(columns, "$XFD3"))  # for its faults
    charts = [resolve_chart(chart, columns) for chart in _charts(spec)]
    for chart in charts:
        if chart.kind == "scatter" and not (is_continuous(columns[chart.x]) or columns[chart.x] == EMPTY):
            message = f"a sheet's scatter chart needs numbers or dates for 'x', but '{chart.x}' is not"
            raise ColumnTypeError(message, chart.x)
    return Layout(title, formats, tuple(totals), tuple(charts), groups if totals else None, highlight)
