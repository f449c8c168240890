"""Puts sheets into a workbook, new or old. Every part that need not change is copied byte for byte."""

import io
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.io.formats.excel.editor import WorkbookEditor
from pipecfg.io.formats.excel.package import XlsxPackage, explain_damage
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
    save_sheets({name: rows}, path, kept)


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


def save_sheets(sheets: Mapping[str, pl.LazyFrame], path: Path, old: Path | None = None) -> None:
    with explain_damage(path.name):
        archive = ZipFile(old or _blank(sheets))
    with archive, ZipFile(path, "w", ZIP_DEFLATED, compresslevel=3) as new:
        with explain_damage(path.name):
            editor = WorkbookEditor(path.name, XlsxPackage(archive))
            parts = {name: editor.prepare_sheet(name) for name in sheets}
            styles = editor.styles()
            for part in dict.fromkeys(archive.namelist()):
                if part in editor.changed:
                    new.writestr(part, editor.changed[part].toxml("UTF-8"))
                elif part not in editor.removed:
                    with archive.open(part) as source, new.open(part, "w") as copy:
                        shutil.copyfileobj(source, copy)
        for name, rows in sheets.items():
            try:
                with new.open(parts[name], "w") as stream:
                    for piece in sheet_xml(name, rows, styles, editor.package.from_1904):
                        stream.write(piece.encode())
            except RuntimeError as error:  # from zipfile; larger parts need a form of zip that few spreadsheets read
                raise UsageError(f"sheet '{name}' would take more than 2 GB; write CSV or Parquet") from error


def _blank(sheets: Iterable[str]) -> io.BytesIO:
    import xlsxwriter  # type: ignore[import-untyped]

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        for name in sheets:
            book.add_worksheet(name)
    return content
