"""Picks the sheets of a workbook that a `read` asks for."""

import re
from collections.abc import Iterator, Sequence

from pipecfg.errors import DataError, UsageError
from pipecfg.io.files import File
from pipecfg.io.formats.csv.sheet import CsvSheet
from pipecfg.io.formats.excel.cells import Cells, Workbook
from pipecfg.io.formats.excel.opening import open_workbook
from pipecfg.io.formats.excel.sheet import Worksheet
from pipecfg.io.inference.sheets import Sheet
from pipecfg.io.inference.source import TextSource
from pipecfg.io.read_options import ReadOptions

_COVER_NAME = re.compile(
    r"[\W\d_]*(cover|title|front|(table.of.)?contents|notes|read.?me|about|info(rmation)?|intro(duction)?"
    r"|instructions|metadata)(.?(sheet|page))?\W*",
    re.IGNORECASE,
)


def open_excel(label: str, files: Sequence[File], options: ReadOptions) -> TextSource:
    sheets = [sheet for file in files for sheet in _sheets(file, options, len(files) > 1)]
    source = TextSource(label, sheets, options)
    if files[0].is_preview:  # the library parses a sheet whole, and the step that needs its cells may never run
        for sheet in sheets:
            if isinstance(sheet, Worksheet):
                sheet.spill()
    return source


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
