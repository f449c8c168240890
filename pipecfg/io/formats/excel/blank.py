"""Has XlsxWriter make a workbook with all but its values: styles, widths, filters, totals, charts and page set-up."""

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

from pipecfg.io.formats.excel.cells import column_letters
from pipecfg.io.formats.excel.charts import SheetChart
from pipecfg.io.formats.excel.sheet import Sheet

_TITLE = {"bold": True, "font_size": 15, "font_color": "#1F3864"}
_HEADER = {"bold": True, "font_color": "#1F3864", "bg_color": "#DDE6F2", "bottom": 1, "bottom_color": "#1F3864"}
_TOTAL = {"bold": True, "top": 1, "top_color": "#1F3864"}
_PORTRAIT_WIDTH = 95  # characters that fit across a page
_SHORT_TABLE = 25  # rows, up to which charts stand below the table and not beside it
_CHART_ROWS = 19


def blank_workbook(sheets: Sequence[Sheet], charts: Sequence[SheetChart]) -> io.BytesIO:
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
            page.write_blank(row, index, None, style(**body))
        if sheet.has_totals and column.total is None:
            page.write_blank(last + 1, index, None, style(**_TOTAL))
        elif sheet.has_totals:
            letter = column_letters(index + 1)
            formula = f"=SUBTOTAL(109,{letter}{sheet.header_row + 1}:{letter}{sheet.last_row})"  # it follows the filter
            page.write_formula(last + 1, index, formula, style(**_TOTAL, **body), column.total)
    page.autofilter(header, 0, last, len(sheet.columns) - 1)
    page.freeze_panes(header + 1, 0)
    page.repeat_rows(header)
    page.fit_to_pages(1, 0)
    if sum(column.width for column in sheet.columns.values()) > _PORTRAIT_WIDTH:
        page.set_landscape()


def _place_charts(page: Any, sheet: Sheet, charts: Sequence[Any]) -> None:
    is_short = sheet.rows.height <= _SHORT_TABLE
    row, column = (sheet.last_row + sheet.has_totals + 1, 0) if is_short else (sheet.header_row, sheet.rows.width + 1)
    for chart in charts:
        page.insert_chart(row, column, chart, {"object_position": 3})  # a filter neither moves nor shrinks it
        row += max(_CHART_ROWS, chart.height // 20 + 2)
