"""Works out a CSV file's separator and header from its first lines, and splits its later lines by that layout."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import polars as pl

from pipecfg.column import TEXT
from pipecfg.errors import DataError
from pipecfg.formats.csv.parser import (
    LINE,
    CsvRecord,
    Dialect,
    count_lines,
    escapes_with_backslashes,
    records,
    runs_to_end,
)
from pipecfg.formats.csv.widths import find_gaps, gaps_between
from pipecfg.formats.inference.footer import first_column_beside, skip_settings
from pipecfg.formats.inference.header import (
    MAX_ROWS_ABOVE,
    describe_head,
    find_header,
    read_head,
)
from pipecfg.formats.inference.later_headers import LaterHeaders
from pipecfg.formats.inference.sheets import DECIMAL_COMMA, Row, column_names
from pipecfg.formats.inference.signs import Watch
from pipecfg.formats.options import ReadOptions, parse_separator
from pipecfg.formats.scans import make_frame
from pipecfg.scanner import CellFormat, Scanner

_SEPARATORS = "\t;|,"  # on a tie, the one that is rarer in text wins
_LONG_SEPARATORS = ("|~|", "~|~", "\t|\t", "||", "::")
_STAND_IN = "\x1f"  # for a separator of several characters, which the scanner does not take
_ROWS = 30  # that are looked at, besides comments and whatever may stand above a header
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r*\n|\r)', re.IGNORECASE)
_CUT_QUOTE = re.compile(r'^[^"]*[\t;|,]"[^"]*$|"[\t;|]"')  # in a cell, where another separator is the true one

_QUOTED_DECIMAL_COMMA = re.compile(r'"-?[\d.]*\d,\d+"')
_DECIMAL_COMMA = re.compile(r",(?<=\d,)\d")


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: Sequence[str]
    start: int  # bytes above the first row
    lines: int  # lines above the first row
    ambiguous_marks: str
    left_out: Sequence[str] = ()  # describes the lines above the first row that are no header, unless `skip` names them
    advice: str = ""  # for rows that are too long
    later: LaterHeaders | None = None
    header_rows: int = 0  # with any units
    watch: Watch = field(default_factory=lambda: Watch(frozenset()))
    starts_oddly: bool = False  # the first rows call for a search for unlike ones
    width: int | None = None  # of the table, if there are notes beside it


@dataclass(frozen=True)
class _Candidate:
    """The first lines, as parsed with one candidate separator."""

    dialect: Dialect
    found: list[CsvRecord]
    rows: list[Row]
    header: int

    @cached_property
    def score(self) -> float:
        """Rate the separator. Rows as wide as the header count most; wider rows and broken quotes count least."""
        head = self.rows[self.header]
        if len(head.cells) < 2:
            return 0
        score = 0.0
        for row, record in zip(self.rows[self.header :], self.found[self.header :], strict=True):
            cuts_quote = any(map(_CUT_QUOTE.search, row.cells))
            if record.unclosed is not None or cuts_quote or row.extent > len(head.cells):
                score += 0.1
            elif len(row.cells) > 1:
                score += 1 if len(row.cells) >= head.extent else 0.6
        return score * (0.9 if head.values or head.is_prose else 1)


def find_layout(label: str, text: str, options: ReadOptions, suffix_separator: str | None) -> CsvLayout:
    """Return the layout of a file that begins with `text`, and whose suffix may imply a separator."""
    start, separator = 0, None if options.separator is None else parse_separator(options.separator)
    if declared := _SEPARATOR_LINE.match(text):
        start, separator = declared.end(), separator or declared[1]
    if options.skip:
        start = max(start, *(line.end() for line in islice(LINE.finditer(text), options.skip)))
    has_header = options.header in (None, True)
    search, multiline = has_header and options.skip is None, options.multiline is not False
    if options.widths:
        candidate = _parse_with(text[start:], Dialect(" ", multiline=False, gaps=gaps_between(options.widths)), search)
    else:
        candidate = _best_candidate(
            text[start:], separator or _long_separator(text[start:]), suffix_separator, search, multiline
        )
        if candidate and separator is None and (suffix_separator is None or candidate.score == 0):
            candidate = _lined_up(text[start:], candidate, options, search) or candidate
    if candidate is None:
        if isinstance(options.header, tuple):
            return CsvLayout(Dialect(","), options.header, len(text.encode()), 0, "")
        raise DataError(f"{label} is empty" + (f" below the {options.skip} lines of `skip`" if options.skip else ""))
    found, lines_above = candidate.found, count_lines(text[:start])
    record, body = found[candidate.header], candidate.rows
    place = f"{label}, line {lines_above + record.line + 1}"
    if "\0" in text[start + record.start : start + record.end]:
        raise DataError(f"{place}: this is not text, or it is UTF-16 without a mark; set `format:` or `encoding:`")
    left_out, advice, later, header_rows, width = list[str](), "", None, 0, None
    if isinstance(options.header, tuple):
        header = list(options.header)
    elif has_header:
        if record.unclosed is not None:
            raise DataError(f"{place}: a quote opens and is never closed")
        head = read_head(candidate.rows, candidate.header, options, place, lines_above + record.line)
        body, header_rows = candidate.rows[head.body :], head.body - head.rows.start
        if options.footer != 0:
            later = LaterHeaders(candidate.rows, head, options, "line")
            width = _width_without_notes(head.names, body)
        start += found[head.body - 1].end
        header = _header_cells(candidate, head.names, body)
        numbers = [lines_above + parsed.line + 1 for parsed in found]
        left_out = describe_head("line", numbers, head) + ["the notes beside the table"] * bool(width)
        if body and header[1:] and all(len(row.cells) == len(header) + 1 for row in body):
            settings = skip_settings(count_lines(text[:start]), column_names(label, ["row", *header]))
            advice = f"If the header lacks a name for the first column, set {settings}"
        elif len(longer := [row.extent for row in body if row.extent > len(header)]) * 2 > max(len(body), 2):
            names = column_names(label, [*header, *[""] * (max(longer) - len(header))])
            advice = f"If the header lacks the last names, set {skip_settings(count_lines(text[:start]), names)}"
    else:
        header = [""] * max(row.extent for row in body)
    header = header[: len(options.widths)] if options.widths and not isinstance(options.header, tuple) else header
    above = text[:start]
    ambiguous_marks = _ambiguous_marks(candidate.dialect, body)
    columns, size, dialect = column_names(label, header), len(above.encode()), candidate.dialect
    if dialect.gaps:
        dialect, advice = replace(dialect, in_body=True), "It does not fit the columns; set `widths:` or `footer:`"
    layout = CsvLayout(dialect, columns, size, count_lines(above), ambiguous_marks, left_out, advice, later)
    watch = Watch.of(body, width or len(columns))
    starts_oddly = bool(width) or watch.sees_start(body)
    return replace(layout, header_rows=header_rows, watch=watch, starts_oddly=starts_oddly, width=width)


def _width_without_notes(names: Sequence[str], body: Sequence[Row]) -> int | None:
    named = Row(names).filled
    used = sorted({*named, *(place for row in body for place in row.filled)})
    if (
        not body
        or used[-1] >= len(names)
        or not (start := first_column_beside(named, [row.filled for row in body], used))
    ):
        return None
    return used[used.index(start) - 1] + 1


def _long_separator(text: str) -> str | None:
    """Return a separator such as `::` that each of the first lines has equally often, if no usual one is so."""
    lines = [line for line in re.split("[\r\n]+", text, maxsplit=_ROWS)[:_ROWS] if line.strip()]

    def is_steady(mark: str, lines: Sequence[str]) -> bool:
        return len(lines) > 1 and mark in lines[0] and len({line.count(mark) for line in lines}) == 1

    for mark in (mark for mark in _LONG_SEPARATORS if is_steady(mark, lines)):
        if not any(is_steady(usual, [line.replace(mark, "") for line in lines]) for usual in _SEPARATORS):
            return mark
    return None


def _lined_up(text: str, separated: _Candidate, options: ReadOptions, search: bool) -> _Candidate | None:
    """Return the lines cut into columns of fixed width, if they are lined up and no separator is in all of them."""
    if (mark := separated.dialect.separator) == " ":
        return None
    gaps, lines = find_gaps(text, options.header in (None, True))
    if not gaps or all(mark in line for line in lines):
        return None
    if isinstance(options.header, tuple) and len(options.header) != len(gaps) + 1:
        return None
    return _parse_with(text, Dialect(" ", multiline=False, gaps=gaps), search)


def filled_rows(text: str, dialect: Dialect) -> Iterator[tuple[CsvRecord, Row]]:
    """Yield the records that have a value."""
    gap = False
    for record in records(text, dialect):
        if is_filled := any(map(str.strip, record.cells)):
            is_prose = any(record.cells[1:]) and all(cell[:1] in ("", " ") for cell in record.cells[1:])
            yield record, Row(record.cells, gap, is_prose)
        gap = not is_filled


def _best_candidate(
    text: str, separator: str | None, suffix_separator: str | None, search: bool, multiline: bool
) -> _Candidate | None:
    first_line = re.split("[\r\n]", text.lstrip(), maxsplit=1)[0]
    is_unseparated = not set(first_line) & set(_SEPARATORS) and str(suffix_separator) not in text
    if is_unseparated and suffix_separator not in (None, ","):
        separator = separator or suffix_separator  # a single column, whose values may hold anything
    marks = [separator] if separator else [mark for mark in _SEPARATORS if mark in text or mark == ","]
    dialects = [Dialect(mark, backslashes=escapes_with_backslashes(text, mark), multiline=multiline) for mark in marks]
    candidates = [candidate for dialect in dialects if (candidate := _parse_with(text, dialect, search))]
    if len(candidates) < len(marks):  # nothing but separators
        return None
    top = max(candidate.score for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.score == top]
    best = max(tied, key=lambda one: sum(bool(row.values) for row in one.rows[one.header + 1 :]) if tied[1:] else 0)
    if best.score == 0 and separator is None:
        aligned = _parse_with(text, Dialect(" ", multiline=multiline), search)
        may_align = suffix_separator is None or "  " in text or text.startswith("#")
        return aligned if aligned and may_align and _is_aligned_numbers(aligned) else candidates[-1]
    if _is_spaced(text, best):
        return _parse_with(text, replace(best.dialect, spaced=True), search)
    return best


def _parse_with(text: str, dialect: Dialect, search: bool) -> _Candidate | None:
    found: list[CsvRecord] = []
    rows: list[Row] = []
    left = MAX_ROWS_ABOVE + _ROWS
    for record, row in filled_rows(text, dialect):
        found.append(record)
        rows.append(row)
        left -= not row.is_comment or len(rows) > 1000
        if left == 0:
            break
    return _Candidate(dialect, found, rows, find_header(rows, dialect.separator) if search else 0) if rows else None


def _is_spaced(text: str, candidate: _Candidate) -> bool:
    """Return whether a space follows the separators of the header and of the rows, as in `name, n`."""
    mark = re.escape(candidate.dialect.separator)
    lines = (re.sub('"[^"]*"', " ", text[record.start : record.end]) for record in candidate.found[candidate.header :])
    return candidate.rows[candidate.header].is_prose and not re.search(rf"{mark}[^\s{mark}]", "".join(lines))


def _is_aligned_numbers(candidate: _Candidate) -> bool:
    """Return whether this is a table of numbers, as instruments write. Only there do spaces separate."""
    body = [row for row in candidate.rows[candidate.header + 1 :] if not row.is_comment]
    width = len(_header_cells(candidate, candidate.rows[candidate.header].cells, body))
    numbers = all(len(row.cells) == width and len(row.values) > 1 for row in body)
    return numbers and any(sum("." in row.cells[place] for place in row.values) > (width == 2) for row in body)


def _header_cells(candidate: _Candidate, names: Sequence[str], body: Sequence[Row]) -> list[str]:
    cells = list(names[: max(row.extent for row in (Row(names), *body))])
    if candidate.dialect.separator == " " and cells[0] == "#" and not candidate.dialect.gaps:
        return cells[1:]
    if candidate.header > 0 and candidate.rows[candidate.header - 1].is_comment:
        cells[0] = cells[0].removeprefix("# ")
    return cells


def _ambiguous_marks(dialect: Dialect, body: Sequence[Row]) -> str:
    """Return the marks that may group thousands or begin decimals. Semicolons suggest decimal commas; commas do not."""
    cells = (cell for row in body for cell in row.cells if "," in cell)
    if dialect.separator == ";" or any(map(DECIMAL_COMMA.fullmatch, cells)):
        return ".,"
    return "" if dialect.separator == "," else ","


def is_plain(text: str, line: str, layout: CsvLayout, options: ReadOptions) -> bool:
    """Return whether the file's first line is the whole header, and has a word for each column."""
    if options.header not in (None, True) or layout.lines != 1 or layout.start != len(line.encode()):
        return False
    if layout.dialect != Dialect(layout.dialect.separator) or layout.dialect.separator == " ":
        return False
    row = _only_row(line, layout.dialect)
    if row is None or row.values or row.is_prose or row.is_comment:
        return False
    return len(row.filled) == len(row.cells) == len(layout.names) > 1 and has_same_layout(text, line, layout)


def has_same_layout(text: str, header: str, layout: CsvLayout) -> bool:
    """Return whether a file with another's plain header has data right below it, and no convention of its own."""
    separator = layout.dialect.separator
    if escapes_with_backslashes(text, separator):
        return False
    decimal_comma = _QUOTED_DECIMAL_COMMA if separator == "," else _DECIMAL_COMMA
    if separator != ";" and decimal_comma.search(text, len(header)):
        return False
    row = _only_row(text[len(header) : text.find("\n", len(header)) + 1 or None], layout.dialect)
    return row is not None and len(row.cells) == len(layout.names) and row.has_data and not layout.watch.sees(row)


def _only_row(line: str, dialect: Dialect) -> Row | None:
    found = [] if "\r" in line.rstrip("\r\n") else list(filled_rows(line, dialect))
    return found[0][1] if found and found[0][0].unclosed is None else None


@dataclass(frozen=True)
class Split:
    cells: pl.DataFrame
    lines: int  # that were used up
    rest: bytes = b""  # the start of a row whose quote is still open
    too_long: list[tuple[int, CsvRecord]] = field(default_factory=list)  # each with the number of good rows before it
    unclosed: int | None = None  # the number of lines before a quote that cannot be closed
    may_join: bool = True  # a line that begins within quotes may be as wide as a row
    may_repeat: bool = True  # a line from above the body may be among the rows


class Splitter:
    """Extracts `columns` from blocks that begin at the start of a row. See `Sheet.batches` for `formats`."""

    def __init__(self, layout: CsvLayout, columns: Sequence[int], formats: Mapping[int, CellFormat] = {}) -> None:
        self._dialect, self._count, self._columns = layout.dialect, len(layout.names), columns
        # The scanner gets a column in which each line that may be repeated would show.
        lines = layout.later.lines if layout.later else ()
        places = [(line, min(line.words.intersection(columns) or line.words)) for line in lines]
        self._words = [(place, line.cells[place]) for line, place in places if place < self._count]
        self._words += [(0, f"\ufeff{q}{word}{q}") for place, word in self._words if not place for q in ("", '"')]
        self._scanned = list(dict.fromkeys([*columns, *(place for place, _ in self._words)]))
        self._scanner = self._scanner_of(self._scanned, formats)

    def split(self, block: bytes) -> Split:
        return self.split_fast(block) or self.split_strict(block)[0]

    def split_fast(self, block: bytes) -> Split | None:
        """Split the block with the scanner. Return None if it needs the strict parser."""
        if self._dialect.backslashes and b"\\" in block:
            return None
        if len(separator := self._dialect.separator) > 1:
            if b'"' in block or _STAND_IN.encode() in block:
                return None
            block = block.replace(separator.encode(), _STAND_IN.encode())
        if b"\n" not in block and b'"' not in block:
            block = block.replace(b"\r", b"\n")
        if (found := self._scanner.scan(block)) is None:
            return None
        may_wrap = found.lines > found.rows or found.used < len(block) or not block.endswith(b"\n")
        if may_wrap and not self._dialect.multiline:
            return None
        columns = dict(zip(self._scanned, found.columns, strict=True))
        if untyped := [position for position, cells in columns.items() if cells is None]:
            texts = self._scanner_of(untyped, {}).scan(block)
            assert texts
            columns |= zip(untyped, texts.columns, strict=True)
        cells = {position: series.alias(str(position)) for position, series in columns.items() if series is not None}
        may_join = found.wrapped_separators >= self._count - 1
        may_repeat = any(holds(cells[place], word) for place, word in self._words)
        rows = make_frame([cells[position] for position in self._columns], found.rows)
        return Split(rows, found.lines, block[found.used :], may_join=may_join, may_repeat=may_repeat)

    def split_strict(self, block: bytes) -> tuple[Split, list[int]]:
        """Split the block with the strict parser. Also return the number of lines before each row."""
        text, count = block.decode(), self._count
        rows: list[list[str]] = []
        lines, too_long = [], []
        end, unclosed = len(text), None
        for record in records(text, self._dialect):
            if record.unclosed is not None:
                end = record.start
                if not runs_to_end(text, record.unclosed):
                    unclosed = count_lines(text[: record.unclosed])
                break
            cells = record.cells
            if len(cells) > count and "".join(cells[count:]).strip():
                too_long.append((len(rows), record))
            elif "".join(cells).strip():
                rows.append(cells + [""] * (count - len(cells)))
                lines.append(record.line)
        columns = [pl.Series(str(place), [row[place] or None for row in rows], TEXT) for place in self._columns]
        split = Split(make_frame(columns, len(rows)), count_lines(text[:end]), text[end:].encode(), too_long, unclosed)
        return split, lines

    def offsets(self, block: bytes, split: Split) -> Sequence[int]:
        """Return the number of lines before each of the block's rows."""
        is_plain = split.lines == split.cells.height and block.endswith(b"\n")
        return range(split.lines) if is_plain else self.split_strict(block)[1]

    def _scanner_of(self, columns: Sequence[int], formats: Mapping[int, CellFormat]) -> Scanner:
        requests = [(position, formats.get(position, CellFormat())) for position in columns]
        separator = _STAND_IN if len(self._dialect.separator) > 1 else self._dialect.separator
        return Scanner(separator, self._dialect.spaced, self._count, requests)


def holds(cells: pl.Series, text: str) -> bool:
    return cells.dtype == TEXT and (cells == text).any()
