"""Writes workbooks. XlsxWriter makes blank sheets, which are filled and put into a new workbook or an old one."""

import io
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.formats.excel.cells import column_letters
from pipecfg.formats.excel.charts import SheetChart, data_sheet_prefix
from pipecfg.formats.excel.conditions import formula_of
from pipecfg.formats.excel.editor import WorkbookEditor, old_columns
from pipecfg.formats.excel.package import XlsxPackage, explain_damage
from pipecfg.formats.excel.sheet import Sheet, check_height, sheet_xml
from pipecfg.formats.options import Layout, WriteOptions
from pipecfg.formats.registry import COMPRESSIONS

_TITLE = {"bold": True, "font_size": 15, "font_color": "#1F3864"}
_HEADER = {"bold": True, "font_color": "#1F3864", "bg_color": "#DDE6F2", "bottom": 1, "bottom_color": "#1F3864"}
_TOTAL = {"bold": True, "top": 1, "top_color": "#1F3864"}
_SUBTOTAL = {"bold": True, "bg_color": "#F2F2F2"}
_HIGHLIGHT = {"bg_color": "#FFEB9C", "font_color": "#7F4F00"}
_PORTRAIT_WIDTH = 95  # characters that fit across a page
_SHORT_TABLE = 25  # rows, up to which charts stand below the table and not beside it
_CHART_ROWS = 19


def check_write(name: str, options: WriteOptions) -> WriteOptions:
    check_target(name, [] if options.sheet is None else [options.sheet], adding=options.sheet is not None)
    return options


def save(rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None) -> None:
    """Write a workbook at `path`. If a `sheet` is named, it has the other sheets of `old` too."""
    name = "Sheet1" if options.sheet is None else options.sheet
    kept = None if options.sheet is None else old
    check_target(path.name, [name], adding=kept is not None)
    layout = options.layout(rows.collect_schema()) if options.layout else Layout()
    check_height(name, rows.select(pl.len()).collect().item(), layout)  # before they are all in memory
    sheet = Sheet(name, rows.collect(), layout)
    if kept:
        add_sheet(sheet, path, kept)
    else:
        save_sheets([sheet], path)


def check_target(location: str, sheets: Iterable[str], adding: bool = False) -> None:
    """Refuse names that Excel would not open. A workbook with macros can only be added to."""
    suffix = PurePath(location).suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", *COMPRESSIONS) or (suffix == ".xlsm" and not adding):
        raise UsageError(f"workbooks are written as .xlsx, not {suffix}", location)
    seen = set()
    for name in sheets:
        if not name.strip() or len(name.encode("utf-16-le")) > 2 * 31:
            raise UsageError(f"a sheet's name has 1 to 31 characters, unlike '{name}'", name)
        if re.search(r"[\[\]:*?/\\\x00-\x1f\ufffe\uffff]|^'|'$", name):
            raise UsageError(f"a sheet's name has none of []:*?/\\ and no ' at either end, unlike {name!r}", name)
        if name.lower() == "history":
            raise UsageError(f"a sheet cannot be named '{name}', which Excel keeps for itself", name)
        if name.lower() in seen:
            raise UsageError(f"two sheets cannot be named '{name}', whatever their case", name)
        seen.add(name.lower())


def save_sheets(sheets: Sequence[Sheet], path: Path | io.BytesIO) -> None:
    """Write a new workbook."""
    sheets, blank = _make_blank(sheets, from_1904=False)
    parts = {blank.tabs[sheet.name].link.part: sheet for sheet in sheets}
    with _create(path) as new:
        _copy(blank.archive, new, without=parts)
        for part, sheet in parts.items():
            _fill(new, part, sheet, blank.archive.read(part).decode(), from_1904=False)


def add_sheet(sheet: Sheet, path: Path, old: Path) -> None:
    """Write a copy of `old` with this sheet added or replaced. Parts that need not change are copied byte for byte."""
    with ExitStack() as files:
        with explain_damage(path.name):
            package = XlsxPackage(files.enter_context(ZipFile(old)))
            editor = WorkbookEditor(path.name, package)
            sheet = replace(sheet, old=old_columns(package, sheet.name, sheet.rows.columns))
        earlier = [name for name in package.tabs if name.startswith(data_sheet_prefix(sheet.name))]
        sheets, blank = _make_blank([sheet], package.from_1904, earlier)
        new = files.enter_context(_create(path))
        with explain_damage(path.name):
            placed = [(page, *editor.take_sheet(page, blank)) for page in sheets]
            changes = editor.changes()
            _copy(package.archive, new, without=changes)
        for part, content in changes.items():
            if content is not None:
                new.writestr(part, content)
        for page, part, xml in placed:
            _fill(new, part, page, xml, package.from_1904)


def _make_blank(
    sheets: Sequence[Sheet], from_1904: bool, earlier_data: Iterable[str] = ()
) -> tuple[list[Sheet], XlsxPackage]:
    """Return the sheets with those of their charts' data, and their blank workbook. Earlier such data is emptied."""
    charts = [
        SheetChart(sheet, number, from_1904)
        for sheet in sheets
        for number in range(len(sheet.layout.charts) if sheet.rows.height else 0)
    ]
    data = {name: Sheet(name, pl.DataFrame(), hidden=True) for name in earlier_data}
    data |= {chart.data.name: chart.data for chart in charts if chart.data.hidden}
    every = [*sheets, *data.values()]
    return every, XlsxPackage(ZipFile(_blank_workbook(every, charts)))


def _create(path: Path | io.BytesIO) -> ZipFile:
    return ZipFile(path, "w", ZIP_DEFLATED, compresslevel=3)


def _copy(old: ZipFile, new: ZipFile, without: Mapping[str, object]) -> None:
    for part in dict.fromkeys(old.namelist()):
        if part not in without:
            with old.open(part) as source, new.open(part, "w") as copy:
                shutil.copyfileobj(source, copy)


def _fill(archive: ZipFile, part: str, sheet: Sheet, blank: str, from_1904: bool) -> None:
    try:
        with archive.open(part, "w") as stream:
            for piece in sheet_xml(sheet, blank, from_1904):
                stream.write(piece.encode())
    except RuntimeError as error:  # from zipfile; larger parts need a form of zip that few spreadsheets read
        raise UsageError(f"sheet '{sheet.name}' would take more than 2 GB; write CSV or Parquet") from error


def _blank_workbook(sheets: Sequence[Sheet], charts: Sequence[SheetChart]) -> io.BytesIO:
    """Return the workbook. Where values belong it has empty cells, in the first and the last row of each table."""
    import xlsxwriter  # type: ignore[import-untyped]

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        style = cache(lambda **properties: book.add_format(properties))
        for sheet in sheets:
            page = book.add_worksheet(sheet.name)
            if sheet.layout.title:
                page.write_blank(0, 0, None, style(**_TITLE))
                page.set_row(0, 22)
            if sheet.columns:
                _add_table(page, sheet, style)
            if sheet.hidden:
                page.hide()
            _place_charts(page, sheet, [chart.draw(book) for chart in charts if chart.sheet is sheet])
    return content


def _add_table(page: Any, sheet: Sheet, style: Any) -> None:
    header, last = sheet.header_row - 1, sheet.last_row - 1  # XlsxWriter counts from 0
    for index, column in enumerate(sheet.columns.values()):
        page.set_column_pixels(index, index, round(column.width * 7), None, {"hidden": column.old.hidden})
        is_right = column.values.dtype.is_numeric() or column.values.dtype.is_temporal()
        # The indents keep a name from under the filter's button, and text from the number to its left.
        follows_number = index and not is_right and not sheet.rows.dtypes[index - 1].is_(column.values.dtype)
        side = {"align": "right", "indent": 2} if is_right else {"align": "left", "indent": int(follows_number)}
        page.write_blank(header, index, None, style(**_HEADER, **side))
        body = {"num_format": column.format} | ({} if is_right else side)
        for row in {header + 1, last} if sheet.rows.height else ():
            page.write_blank(row, index, None, style(**body, **_SUBTOTAL if sheet.groups and row == last else {}))
        if sheet.has_totals and column.total is None:
            page.write_blank(last + 1, index, None, style(**_TOTAL, **({} if is_right else side)))
        elif sheet.has_totals:
            formula = sheet.sum_formula(column_letters(index + 1), sheet.header_row + 1, sheet.last_row)
            page.write_formula(last + 1, index, formula, style(**_TOTAL, **body), column.total)
    if sheet.groups:  # an outline takes the filter's place, since sorting would scramble the groups
        page.set_row(header + 1, None, None, {"level": 1})
    else:
        page.autofilter(header, 0, last, len(sheet.columns) - 1)
    if sheet.rows.height:
        _add_highlights(page, sheet, style)
    page.freeze_panes(header + 1, 0)
    page.repeat_rows(header)
    page.fit_to_pages(1, 0)
    if sum(column.width for column in sheet.columns.values()) > _PORTRAIT_WIDTH:
        page.set_landscape()


def _add_highlights(page: Any, sheet: Sheet, style: Any) -> None:
    cells = {name: f"${column_letters(number)}{sheet.header_row + 1}" for number, name in enumerate(sheet.columns, 1)}
    for name, condition in sheet.layout.highlight.items():
        formula, index = formula_of(condition, cells), sheet.rows.get_column_index(name)
        if sheet.groups:
            formula = f"AND(NOT(_xlfn.ISFORMULA({cells[sheet.layout.totals[0]]})),{formula})"
        rule = {"type": "formula", "criteria": f"={formula}", "format": style(**_HIGHLIGHT)}
        page.conditional_format(sheet.header_row, index, sheet.last_row - 1, index, rule)


def _place_charts(page: Any, sheet: Sheet, charts: Sequence[Any]) -> None:
    is_short = sheet.last_row - sheet.header_row <= _SHORT_TABLE
    row, column = (sheet.last_row + sheet.has_totals + 1, 0) if is_short else (sheet.header_row, sheet.rows.width + 1)
    for chart in charts:
        page.insert_chart(row, column, chart, {"object_position": 3})  # a filter neither moves nor shrinks it
        row += max(_CHART_ROWS, chart.height // 20 + 2)
