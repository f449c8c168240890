"""Writes workbooks. XlsxWriter makes blank sheets, which are filled and put into a new workbook or an old one."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePath
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.io.formats.excel.blank import blank_workbook
from pipecfg.io.formats.excel.charts import SheetChart, data_sheet_prefix
from pipecfg.io.formats.excel.editor import WorkbookEditor
from pipecfg.io.formats.excel.old_columns import old_columns
from pipecfg.io.formats.excel.package import XlsxPackage, explain_damage
from pipecfg.io.formats.excel.sheet import Layout, Sheet, check_height
from pipecfg.io.formats.excel.sheet_xml import sheet_xml
from pipecfg.io.formats.registry import COMPRESSIONS
from pipecfg.io.write_options import WriteOptions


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
        if name.lower() in seen:
            raise UsageError(f"two sheets cannot be named '{name}', whatever their case", name)
        seen.add(name.lower())


def save_sheets(sheets: Sequence[Sheet], path: Path) -> None:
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
            placed = [(each, *editor.take_sheet(each, blank)) for each in sheets]
            changes = editor.changes()
            _copy(package.archive, new, without=changes)
        for part, content in changes.items():
            if content is not None:
                new.writestr(part, content)
        for each, part, xml in placed:
            _fill(new, part, each, xml, package.from_1904)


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
    return every, XlsxPackage(ZipFile(blank_workbook(every, charts)))


def _create(path: Path) -> ZipFile:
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
