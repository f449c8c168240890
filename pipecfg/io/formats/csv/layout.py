"""Works out a CSV file's separator and header from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from pipecfg.errors import DataError
from pipecfg.io.formats.csv.records import LINE, Dialect, Record, count_lines, records
from pipecfg.io.inference.header import MAX_ROWS_ABOVE, Row, check_header, find_header, report_passed_over
from pipecfg.io.inference.sheets import column_names
from pipecfg.io.read_options import ReadOptions, separator_named

_SEPARATORS = "\t;|,"  # on a tie, the one that is rarer in text wins
_ROWS = 30  # that are looked at, besides comments and whatever may stand above a header
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r*\n|\r)', re.IGNORECASE)
_OPENING_QUOTE = re.compile(r'[\t;|,]"[^"]*$')
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,(?:\d{1,2}|\d{4,})")


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: Sequence[str]
    width: int  # cells in a usual row, which counts any empty ones at its end
    start: int  # bytes above the first row
    lines: int  # lines above the first row
    doubts: str


@dataclass(frozen=True)
class _Reading:
    """The first lines as they would be with one separator."""

    dialect: Dialect
    found: list[Record]
    rows: list[Row]
    header: int

    @property
    def score(self) -> float:
        """Rows as wide as the header count most. Rows that are wider, or have broken quotes, count against it."""
        head = self.rows[self.header]
        if len(head.cells) < 2:
            return 0
        score = 0.0
        for row, record in zip(self.rows[self.header :], self.found[self.header :], strict=True):
            cuts_quote = any(cell.count('"') == 1 and _OPENING_QUOTE.search(cell) for cell in row.cells)
            if record.unclosed is not None or cuts_quote or row.extent > len(head.cells):
                score += 0.1
            elif len(row.cells) > 1:
                score += 1 if len(row.cells) >= head.extent else 0.6
        return score * (0.9 if head.values or head.is_prose else 1)

    @property
    def typed_rows(self) -> int:
        return sum(bool(row.values) for row in self.rows[self.header + 1 :])


def find_layout(label: str, text: str, options: ReadOptions, promised: str | None) -> Layout:
    """`text` is the beginning of the file, and `promised` the separator that its name stands for."""
    start, separator = 0, None if options.separator is None else separator_named(options.separator)
    if declared := _SEPARATOR_LINE.match(text):
        start, separator = declared.end(), separator or declared[1]
    if options.skip:
        start = max(start, *(line.end() for line in islice(LINE.finditer(text), options.skip)))
    has_header = options.header in (None, True)
    reading = _best_reading(text[start:], separator, promised, search=has_header and options.skip is None)
    if reading is None:
        if isinstance(options.header, tuple):
            return Layout(Dialect(","), options.header, len(options.header), len(text.encode()), 0, "")
        raise DataError(f"{label} is empty" + (f" below the {options.skip} lines of `skip`" if options.skip else ""))
    record, body = reading.found[reading.header], reading.rows[reading.header + has_header :]
    place = f"{label}, line {count_lines(text[: start + record.start]) + 1}"
    if "\0" in text[start + record.start : start + record.end]:
        raise DataError(f"{place}: this is not text, or it is UTF-16 without a mark; set `format:` or `encoding:`")
    report_passed_over(place, reading.rows[: reading.header])
    if isinstance(options.header, tuple):
        header = list(options.header)
    elif has_header:
        if record.unclosed is not None:
            raise DataError(f"{place}: a quote opens and is never closed")
        if options.header is None:
            check_header(place, reading.rows[reading.header], body)
        header = _header_cells(reading, body)
    else:
        header = [""] * max(row.extent for row in body)
    start += record.end if has_header else 0
    widths = Counter(len(row.cells) for row in body).most_common(1)
    width = max(len(header), min(widths[0][0], 2 * len(header) + 100) if widths else 0)
    above = text[:start]
    doubts = _doubts(reading.dialect, body)
    return Layout(reading.dialect, column_names(label, header), width, len(above.encode()), count_lines(above), doubts)


def _best_reading(text: str, separator: str | None, promised: str | None, search: bool) -> _Reading | None:
    first_line = re.split("[\r\n]", text.lstrip(), maxsplit=1)[0]
    if promised not in (None, ",") and not set(first_line) & set(_SEPARATORS) and str(promised) not in text:
        separator = separator or promised  # a single column, whose values may hold anything
    marks = separator or [mark for mark in _SEPARATORS if mark in text or mark == ","]
    readings = [reading for mark in marks if (reading := _read(text, Dialect(mark), search))]
    if len(readings) < len(marks):  # nothing but separators
        return None
    best = max(readings, key=lambda reading: (reading.score, reading.typed_rows))
    if best.score == 0 and separator is None:
        aligned = _read(text, Dialect(" "), search)
        may_align = promised is None or "  " in text or text.startswith("#")
        return aligned if aligned and may_align and _is_aligned_numbers(aligned) else readings[-1]
    if _is_spaced(text, best):
        return _read(text, replace(best.dialect, spaced=True), search)
    return best


def _read(text: str, dialect: Dialect, search: bool) -> _Reading | None:
    found: list[Record] = []
    rows: list[Row] = []
    gap, left = False, MAX_ROWS_ABOVE + _ROWS
    for record in records(text, dialect):
        if not any(map(str.strip, record.cells)):
            gap = True
            continue
        is_prose = len(record.cells) > 1 and all(cell[:1] in ("", " ") for cell in record.cells[1:])
        row = Row(record.cells, gap and bool(rows), is_prose and any(record.cells[1:]))
        found.append(record)
        rows.append(row)
        gap, left = False, left - (not row.is_comment or len(rows) > 1000)
        if left == 0:
            break
    return _Reading(dialect, found, rows, find_header(rows) if search else 0) if rows else None


def _is_spaced(text: str, reading: _Reading) -> bool:
    """Whether a space follows the separators of the header and of the rows, as in `name, n`."""
    mark = re.escape(reading.dialect.separator)
    lines = [re.sub('"[^"]*"', " ", text[each.start : each.end]) for each in reading.found[reading.header :]]
    return reading.rows[reading.header].is_prose and not any(re.search(rf"{mark}[^\s{mark}]", line) for line in lines)


def _is_aligned_numbers(reading: _Reading) -> bool:
    """Spaces separate only in tables of numbers, as instruments write them; elsewhere they are part of a value."""
    body = reading.rows[reading.header + 1 :]
    width = len(_header_cells(reading, body))
    numbers = all(len(row.cells) == width and len(row.values) > 1 for row in body)
    return numbers and any(sum("." in row.cells[place] for place in row.values) > (width == 2) for row in body)


def _header_cells(reading: _Reading, body: Sequence[Row]) -> list[str]:
    row = reading.rows[reading.header]
    cells = list(row.cells[: max([row.extent, *(each.extent for each in body)])])
    if reading.dialect.separator == " " and cells[0] == "#":
        return cells[1:]
    if reading.header > 0 and reading.rows[reading.header - 1].is_comment:
        cells[0] = cells[0].removeprefix("# ")
    return cells


def _doubts(dialect: Dialect, body: Sequence[Row]) -> str:
    """Semicolons are used where commas are decimal marks, and commas where they are not."""
    if dialect.separator == ";" or any(
        "," in cell and _DECIMAL_COMMA.fullmatch(cell) for row in body for cell in row.cells
    ):
        return ".,"
    return "" if dialect.separator == "," else ","
