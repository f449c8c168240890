"""Picks the sheets and the cells that a `read` of workbooks asks for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.formats.csv.sheet import CsvSheet
from pipecfg.formats.excel.cells import Area, Cells, Kind, Workbook, column_number, without_covered
from pipecfg.formats.excel.reader import Worksheet, open_workbook
from pipecfg.formats.excel.xlsx import FastexcelWorkbook, XlsxWorkbook
from pipecfg.formats.inference.sheets import Sheet, renamed_headers
from pipecfg.formats.inference.source import TextSource
from pipecfg.formats.options import ReadOptions
from pipecfg.storage.files import File

_COVER_NAME = re.compile(
    r"[\W\d_]*(cover|title|front|(table.of.)?contents|notes|read.?me|about|info(rmation)?|intro(duction)?"
    r"|index|instructions|metadata)(.?(sheet|page))?\W*",
    re.IGNORECASE,
)
_RANGE = re.compile(r"([A-Z]{1,3})([1-9]\d{0,6})?:([A-Z]{1,3})([1-9]\d{0,6})?")
_LAST_ROW = 10**7
_HEAD_CELLS = 5000  # of a sheet, that tell what it holds


class _Tab(NamedTuple):
    """A sheet that has values."""

    file: File
    name: str
    cells: Cells
    options: ReadOptions


class _WorkbookSource(TextSource):
    choices: Sequence[str] = ()  # say which sheets were taken or left out

    def note(self) -> str | None:
        return "; ".join(filter(None, [*self.choices[:3], super().note()])) or None


def open_excel(label: str, files: Sequence[File], options: ReadOptions) -> TextSource:
    sheets, choices = list[Sheet](), list[str]()
    for file in files:
        if (book := open_workbook(file, options.encoding)) is None:
            options.refuse(f"{file.label}, which holds CSV text", "sheet", "range")
            sheets.append(CsvSheet(file, options, {}))
            continue
        options.refuse("workbooks", "separator", "multiline", "widths")
        if isinstance(book, FastexcelWorkbook):
            options.refuse("workbooks other than xls", "encoding")
        tabs = _chosen(file, book, options, choices)
        prefix = f"{file.label}/" if len(files) > 1 else ""
        sheets += _related(tabs, prefix, choices) if options.sheet == "*" else (_opened(tab, prefix) for tab in tabs)
    source = _WorkbookSource(label, sheets, options)
    source.choices = choices
    if files[0].is_preview:  # the library parses a sheet whole, and the step that needs its cells may never run
        for sheet in sheets:
            if isinstance(sheet, Worksheet):
                sheet.spill()
    return source


def _opened(tab: _Tab, prefix: str) -> Worksheet:
    return Worksheet(tab.file, tab.name, prefix + tab.name, tab.cells, tab.options)


def _chosen(file: File, book: Workbook, options: ReadOptions, choices: list[str]) -> list[_Tab]:
    """Return the sheets that `sheet` and `range` name, or else the first that has values."""
    area = None
    if options.range is not None:
        area, options = _area(file.label, book, options)
    names = _names(file.label, book, options.sheet)

    def filled() -> Iterator[_Tab]:
        for name in names:
            if (cells := _within(without_covered(book.cells(name)), area)).listed.height:
                yield _Tab(file, name, cells, options)

    tabs = filled()
    if (first := next(tabs, None)) is None:
        where = f"sheet '{names[0]}' has no" if options.sheet and len(names) == 1 else "no visible sheet has any"
        within = f" in {options.range}" if area else ""
        raise DataError(f"{file.label} is empty: {where} values{within} (its sheets: {', '.join(book.names)})")
    if options.sheet is not None:
        return [first, *tabs]
    if len(names) > 1:
        _refuse_cover(first, tabs, book)
        choices.append(f"{file.label}: read sheet '{first.name}', one of {len(names)}")
    return [first]


def _names(label: str, book: Workbook, wanted: str | tuple[str, ...] | None) -> list[str]:
    """Return the sheets that names and globs stand for. A hidden one is taken only by its name."""
    found = []
    for name in wanted if isinstance(wanted, tuple) else ["*" if wanted is None else wanted]:
        folded = name.strip().casefold()
        if re.search(r"[*?\[]", name):  # which no sheet's name holds
            alike = [own for own in book.names if fnmatchcase(own.strip().casefold(), folded) and book.is_visible(own)]
            is_found = bool(alike) or name == "*"
        else:
            alike = [name] if name in book.names else [own for own in book.names if own.strip().casefold() == folded]
            is_found = len(alike) == 1
        if not is_found:
            raise UsageError(f"{label} has no sheet '{name}' (there are: {', '.join(book.names)})", name, book.names)
        found += alike
    return list(dict.fromkeys(found))


def _area(label: str, book: Workbook, options: ReadOptions) -> tuple[Area, ReadOptions]:
    """Return the cells that `range` names, and the options that take its first row for the header."""
    wanted = str(options.range)
    if corners := _RANGE.fullmatch(wanted.upper().replace("$", "")):
        top, bottom = sorted((int(corners[2] or 1), int(corners[4] or _LAST_ROW)))
        left, right = sorted(map(column_number, (corners[1], corners[3])))
        skip = top - 1 if corners[2] and options.skip is None else options.skip
        return Area(range(top, bottom + 1), range(left, right + 1)), replace(options, skip=skip)
    tables = book.tables() if isinstance(book, XlsxWorkbook) else {}
    name = next((name for name in tables if name.casefold() == wanted.casefold()), None)
    if name is None:
        known = f"{label} has: {', '.join(tables) or 'none'}"
        message = f"`range` is cells such as B3:F40, or the name of an Excel table ({known}), not '{wanted}'"
        raise UsageError(message, wanted, tables)
    sheet, area, has_header = tables[name]
    if sheet not in _names(label, book, options.sheet or sheet):
        raise UsageError(f"the table '{name}' of {label} is on sheet '{sheet}'; leave `sheet` out", wanted)
    header = has_header if options.header is None else options.header
    return area, replace(options, sheet=sheet, skip=area.rows[0] - 1, header=header)


def _within(cells: Cells, area: Area | None) -> Cells:
    if area is None:
        return cells
    rows, columns = area
    is_inside = pl.col("row").is_between(rows[0], rows[-1]) & pl.col("column").is_between(columns[0], columns[-1])

    def meeting(areas: Sequence[Area]) -> list[Area]:
        return [
            other
            for other in areas
            if other.rows[0] in rows and other.columns[0] <= columns[-1] and columns[0] <= other.columns[-1]
        ]

    return Cells(cells.listed.filter(is_inside), meeting(cells.merges), meeting(cells.totals))


def _refuse_cover(first: _Tab, later: Iterator[_Tab], book: Workbook) -> None:
    """Ask for `sheet` if the first sheet seems to be notes, and a later one a table."""
    listed, width, is_typed = first.cells.listed, _width(first.cells), _has_typed_column(first.cells)
    is_titled = width == 1 and (listed.height == 1 or " " in listed.sort("row")["text"][0].strip())
    is_cover = bool(_COVER_NAME.fullmatch(first.name)) or is_titled
    if is_cover or not is_typed:
        for other in later:
            is_larger = _width(other.cells) >= (2 if other.cells.listed.height > listed.height else max(width, 2))
            if (is_cover and is_larger) or (not is_typed and _has_typed_column(other.cells)):
                raise UsageError(
                    f"{first.file.label} begins with sheet '{first.name}', which looks like a cover or notes; "
                    f"set `sheet:` to one of {', '.join(book.names)}"
                )


def _width(cells: Cells) -> int:
    """Return the largest number of values in one row."""
    return max(cells.listed["row"].unique_counts(), default=0)


def _has_typed_column(cells: Cells) -> bool:
    """Return whether half of some column is numbers, dates or booleans. One date among notes does not count."""
    is_value = (pl.col("kind") != Kind.STRING) | pl.col("text").str.contains(r"^\W*\d[\d\W]*$")
    counts = cells.listed.group_by("column").agg(values=is_value.sum(), cells=pl.len())
    least = 2 if cells.listed["row"].n_unique() > 2 else 1
    return any(values >= max(least, filled / 2) for _, values, filled in counts.iter_rows())


def _related(tabs: Sequence[_Tab], prefix: str, choices: list[str]) -> list[Worksheet]:
    """Open the sheets, without those that share no column with the others."""
    opened: dict[str, Worksheet | DataError] = {}
    columns: dict[str, set[str]] = {}
    for tab in tabs:
        try:
            opened[tab.name] = sheet = _opened(tab, prefix)
            names = renamed_headers([sheet.names], tab.options)[0]
        except DataError as error:  # notes need not make a table, and any of their cells may be a name
            opened[tab.name], names = error, tab.cells.listed.sort("row")["text"].head(_HEAD_CELLS).to_list()
        unnamed = r"column_\d+" if tab.options.header is not False else ""
        columns[tab.name] = {name.strip().casefold() for name in names if not re.fullmatch(unnamed, name)}
    kept = [name for name in columns if any(columns[name] & columns[other] for other in columns if other != name)]
    kept = kept or [tab.name for tab in tabs if _has_typed_column(tab.cells)] or list(columns)
    if left_out := ", ".join(f"'{name}'" for name in columns if name not in kept):
        choices.append(f"{tabs[0].file.label}: left out sheet {left_out}, with no column of the other sheets")
    sheets = []
    for name in kept:
        if isinstance(found := opened[name], DataError):
            raise found
        sheets.append(found)
    return sheets
