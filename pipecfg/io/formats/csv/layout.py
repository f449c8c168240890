"""Works out a CSV file's separator and header from its first lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from pipecfg.errors import DataError
from pipecfg.io.formats.csv.parser import LINE, CsvRecord, Dialect, count_lines, records
from pipecfg.io.formats.csv.quotes import escapes_with_backslashes
from pipecfg.io.inference.footer import is_total
from pipecfg.io.inference.header import MAX_ROWS_ABOVE, describe_head, find_header, read_head, skip_settings
from pipecfg.io.inference.later_headers import LaterHeaders
from pipecfg.io.inference.rows import DECIMAL_COMMA, Row
from pipecfg.io.inference.sheets import column_names
from pipecfg.io.read_options import ReadOptions, parse_separator

_SEPARATORS = "\t;|,"  # on a tie, the one that is rarer in text wins
_ROWS = 30  # that are looked at, besides comments and whatever may stand above a header
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r*\n|\r)', re.IGNORECASE)
_OPENING_QUOTE = re.compile(r'[\t;|,]"[^"]*$')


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
    total: tuple[Row, str] | None = None  # the first row if it is labelled so, and the text up to its end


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
            cuts_quote = any(cell.count('"') == 1 and _OPENING_QUOTE.search(cell) for cell in row.cells)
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
    candidate = _best_candidate(text[start:], separator, suffix_separator, search, multiline)
    if candidate is None:
        if isinstance(options.header, tuple):
            return CsvLayout(Dialect(","), options.header, len(text.encode()), 0, "")
        raise DataError(f"{label} is empty" + (f" below the {options.skip} lines of `skip`" if options.skip else ""))
    found, lines_above = candidate.found, count_lines(text[:start])
    record, body = found[candidate.header], candidate.rows
    place = f"{label}, line {lines_above + record.line + 1}"
    if "\0" in text[start + record.start : start + record.end]:
        raise DataError(f"{place}: this is not text, or it is UTF-16 without a mark; set `format:` or `encoding:`")
    left_out, advice, later, total = list[str](), "", None, None
    if isinstance(options.header, tuple):
        header = list(options.header)
    elif has_header:
        if record.unclosed is not None:
            raise DataError(f"{place}: a quote opens and is never closed")
        head = read_head(candidate.rows, candidate.header, options, place)
        body = candidate.rows[head.body :]
        if options.footer != 0:
            later = LaterHeaders(candidate.rows, head, bool(options.skip), "line")
            total = (body[0], text[: start + found[head.body].end]) if body and is_total(body[0]) else None
        start += found[head.body - 1].end
        header = _header_cells(candidate, head.names, body)
        numbers = [lines_above + each.line + 1 for each in found]
        left_out = describe_head("line", numbers, head)
        if body and header[1:] and all(len(row.cells) == len(header) + 1 for row in body):
            settings = skip_settings(count_lines(text[:start]), column_names(label, ["row", *header]))
            advice = f"If the header lacks a name for the first column, set {settings}"
    else:
        header = [""] * max(row.extent for row in body)
    above = text[:start]
    ambiguous_marks = _ambiguous_marks(candidate.dialect, body)
    columns, size = column_names(label, header), len(above.encode())
    return CsvLayout(
        candidate.dialect, columns, size, count_lines(above), ambiguous_marks, left_out, advice, later, total
    )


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
    marks = separator or [mark for mark in _SEPARATORS if mark in text or mark == ","]
    dialects = [Dialect(mark, backslashes=escapes_with_backslashes(text, mark), multiline=multiline) for mark in marks]
    candidates = [candidate for dialect in dialects if (candidate := _parse_with(text, dialect, search))]
    if len(candidates) < len(marks):  # nothing but separators
        return None
    top = max(candidate.score for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.score == top]
    best = max(tied, key=lambda each: sum(bool(r.values) for r in each.rows[each.header + 1 :]) if tied[1:] else 0)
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
    return _Candidate(dialect, found, rows, find_header(rows) if search else 0) if rows else None


def _is_spaced(text: str, candidate: _Candidate) -> bool:
    """Return whether a space follows the separators of the header and of the rows, as in `name, n`."""
    mark = re.escape(candidate.dialect.separator)
    lines = (re.sub('"[^"]*"', " ", text[each.start : each.end]) for each in candidate.found[candidate.header :])
    return candidate.rows[candidate.header].is_prose and not re.search(rf"{mark}[^\s{mark}]", "".join(lines))


def _is_aligned_numbers(candidate: _Candidate) -> bool:
    """Return whether this is a table of numbers, as instruments write. Only there do spaces separate."""
    body = [row for row in candidate.rows[candidate.header + 1 :] if not row.is_comment]
    width = len(_header_cells(candidate, candidate.rows[candidate.header].cells, body))
    numbers = all(len(row.cells) == width and len(row.values) > 1 for row in body)
    return numbers and any(sum("." in row.cells[place] for place in row.values) > (width == 2) for row in body)


def _header_cells(candidate: _Candidate, names: Sequence[str], body: Sequence[Row]) -> list[str]:
    cells = list(names[: max(row.extent for row in (Row(names), *body))])
    if candidate.dialect.separator == " " and cells[0] == "#":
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
