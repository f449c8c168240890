"""Workbooks: xlsx, xlsm, xlsb, xls and ods are read, and xlsx is written."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic.options import WriteOptions
from pipecfg.io.files import File
from pipecfg.io.formats.csv.sheet import CsvSheet
from pipecfg.io.formats.excel.cells import Cells, Workbook
from pipecfg.io.formats.excel.opening import open_workbook
from pipecfg.io.formats.excel.saving import check_target, save
from pipecfg.io.formats.excel.sheet import Worksheet
from pipecfg.io.inference.sheets import Sheet
from pipecfg.io.inference.source import TextSource
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Source

_COVER_NAME = re.compile(
    r"[\W\d_]*(cover|title|front|(table.of.)?contents|notes|read.?me|about|info(rmation)?|intro(duction)?"
    r"|instructions|metadata)(.?(sheet|page))?\W*",
    re.IGNORECASE,
)


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    return TextSource(label, [sheet for file in files for sheet in _sheets(file, options, len(files) > 1)], options)


def check_write(name: str, options: WriteOptions) -> None:
    check_target(name, [] if options.sheet is None else [options.sheet], adding=options.sheet is not None)


def write(rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None) -> None:
    """Write a workbook at `path`. If a `sheet` is named, it has the other sheets of `old` too."""
    name = "Sheet1" if options.sheet is None else options.sheet
    kept = None if options.sheet is None else old
    check_target(path.name, [name], adding=kept is not None)
    save({name: rows}, path, kept)


def _sheets(file: File, options: ReadOptions, several: bool) -> Iterator[Sheet]:
    book = open_workbook(file)
    if book is None:
        options.refuse(f"{file.label}, which holds CSV text", "sheet")
        yield CsvSheet(file, options)
        return
    options.refuse("workbooks", "separator", "encoding")
    found = False
    candidates = _candidates(file.label, book, options.sheet)
    for name in candidates:
        cells = book.cells(name)
        if cells.listed.height:
            found = True
            if options.sheet is None and _is_cover(name, cells):
                _refuse_cover(file.label, book, name, _width(cells), candidates)
            yield Worksheet(file, name, f"{file.label}/{name}" if several else name, cells, options)
            if options.sheet != "*":
                return
    if not found:
        where = "no visible sheet has any" if options.sheet in (None, "*") else f"sheet '{options.sheet}' has no"
        raise DataError(f"{file.label} is empty: {where} values (its sheets: {', '.join(book.names)})")


def _width(cells: Cells) -> int:
    """The most values in any one row."""
    return max(cells.listed["row"].unique_counts(), default=0)


def _is_cover(name: str, cells: Cells) -> bool:
    """Whether it is named like one, or holds nothing but lines of which the first is a title."""
    if _COVER_NAME.fullmatch(name):
        return True
    return _width(cells) == 1 and (cells.listed.height == 1 or " " in cells.listed.sort("row")["text"][0].strip())


def _refuse_cover(label: str, book: Workbook, name: str, width: int, later: Iterator[str]) -> None:
    for other in later:
        if _width(book.cells(other)) >= max(width, 2):
            raise UsageError(
                f"{label} begins with sheet '{name}', which looks like a cover or notes; "
                f"set `sheet:` to one of {', '.join(book.names)}"
            )


def _candidates(label: str, book: Workbook, wanted: str | None) -> Iterator[str]:
    if wanted is None or wanted == "*":
        return filter(book.is_visible, book.names)
    alike = [name for name in book.names if name.strip().casefold() == wanted.strip().casefold()]
    if wanted not in book.names and len(alike) != 1:
        raise UsageError(f"{label} has no sheet '{wanted}' (there are: {', '.join(book.names)})", wanted, book.names)
    return iter([wanted] if wanted in book.names else alike)
