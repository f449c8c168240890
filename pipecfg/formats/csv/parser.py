"""The strict CSV parser. It defines what a file means; the compiled scanner is only used where it gives the same."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from pipecfg.formats.csv.widths import Gap, cut
from pipecfg.formats.inference.sheets import Row

# Two CRs before the LF are what CRLF becomes when Windows translates it once more.
LINE = re.compile(r"([^\r\n]*)(?:\r{0,2}\n|\r|\Z)")
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_NEVER_CLOSED = re.compile(r' *"(?:(?:[^"]++|"")*+|(?:[^"\\]++|\\[\s\S])*+)\Z')
# What a spreadsheet would run, which `write` marks with a '. Text that has marks gets one more, to read back as it was.
FORMULA = r"'*(?:=|[-+@](?s:.*)(?:\||[^\W\d]\w*\())"
_ESCAPE = re.compile(r'\\(["\\])')


@dataclass(frozen=True)
class Dialect:
    """How cells are separated. A space stands for any run of spaces and tabs; `spaced` means `a, b`."""

    separator: str
    spaced: bool = False
    backslashes: bool = False  # within quotes, they escape a quote or a backslash
    multiline: bool = True  # if not, a quote that does not close on its line is part of the cell
    gaps: tuple[Gap, ...] = ()  # between columns of fixed width, whose cells have no quotes
    in_body: bool = False  # so a line that runs through a gap is a row too long, not a title

    def split(self, line: str) -> list[str]:
        """Split a line into cells, ignoring quotes."""
        if self.gaps:
            return cut(line, self.gaps, self.in_body) or [*[""] * (len(self.gaps) + 1) * self.in_body, line.strip()]
        if self.separator == " ":
            return re.split("[ \t]+", line.strip(" \t"))
        cells = line.split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells

    @cached_property
    def cell(self) -> re.Pattern[str]:
        """Return the pattern for a quoted or bare cell, and the separator after it, if any."""
        if self.separator == " ":
            marks, before, after, following = " \t", "[ \t]*+", "", r"(?:[ \t]*+(?=[\r\n]|\Z)|([ \t]))"
        else:
            marks, before = re.escape(self.separator), " *+" if self.spaced else ""
            after = " *+" if "\t" in self.separator else "[ \t]*+"
            following = rf"(?:({marks})|(?=[\r\n]|\Z))"
        other = rf"[^{marks}\r\n]" if len(self.separator) == 1 else rf"(?:(?!{marks})[^\r\n])"
        no_quote = rf'[^"{marks}\r\n]' if len(self.separator) == 1 else rf'(?:(?!"){other})'
        ends, unquoted = ("", '(?!")') if self.multiline else (r"\r\n", "")
        quoted = rf'"((?:[^"{ends}]++|"")*+)"{after}'
        escaped = rf'"((?:[^"\\{ends}]++|\\[\s\S])*+)"{after}'
        # In a file that has shown no backslashes so far, they still explain a line that nothing else does.
        on_one_line = rf'"((?:[^"\\\r\n]++|\\.)*+)"{after}'
        forms = f"(?!)()|{escaped}" if self.backslashes else f"{quoted}|{on_one_line}"
        with_quotes = rf'(?:"[^"\r\n]*+"{no_quote}*+)++'  # such as "Big" Joe, which is kept as it stands
        return re.compile(rf"{before}(?:{forms}|({with_quotes}|{unquoted}{other}*+)){following}")


class CsvRecord(NamedTuple):
    line: int  # the number of lines before it
    start: int
    end: int
    cells: list[str]
    unclosed: int | None = None  # where a quote opens that does not close; the record is then just its first line


def records(text: str, dialect: Dialect) -> Iterator[CsvRecord]:
    r"""Parse the text into records.

    >>> [record.cells for record in records('1,"a,""b""\nc"\r\n3" pipe,"Big" Joe', Dialect(","))]
    [['1', 'a,"b"\nc'], ['3" pipe', '"Big" Joe']]
    """
    line = start = 0
    while start < len(text) and (first := LINE.match(text, start)):
        if '"' in first[1] and not dialect.gaps:
            record = _with_quotes(text, dialect, line, first)
        else:
            record = CsvRecord(line, start, first.end(), dialect.split(first[1]))
        yield record
        line += 1 if record.end == first.end() else count_lines(text[start : record.end])
        start = record.end


def _with_quotes(text: str, dialect: Dialect, line: int, first: re.Match[str]) -> CsvRecord:
    cells, position = [], first.start()
    while cell := dialect.cell.match(text, position):
        quoted, escaped, bare, separator = cell.groups()
        if escaped is not None:
            cells.append(_ESCAPE.sub(r"\1", escaped))
        else:
            cells.append(bare if quoted is None else quoted.replace('""', '"'))
        position = cell.end()
        if separator is None:
            end = _LINE_END.match(text, position)
            return CsvRecord(line, first.start(), end.end() if end else position, cells)
    return CsvRecord(line, first.start(), first.end(), dialect.split(first[1]), unclosed=position)


def runs_to_end(text: str, quote: int) -> bool:
    """Return whether more text could still close this quote."""
    return bool(_NEVER_CLOSED.match(text, quote))


def count_lines(text: str) -> int:
    return len(_LINE_END.findall(text))


def escapes_with_backslashes(text: str, separator: str) -> bool:
    r"""Return whether more of the text's quoted cells close properly if a backslash escapes a quote.

    >>> escapes_with_backslashes(r'1,"5\" nail"', ","), escapes_with_backslashes(r'"C:\",1', ",")
    (True, False)
    """
    if '\\"' not in text:
        return False
    mark = re.escape(separator)
    doubled, escaped = (
        re.compile(rf'(?:(?: *"(?:{inside})*+" *|[^"{mark}]*+)(?:{mark}|$))*+')
        for inside in (r'[^"]|""', r'[^"\\]|\\.')
    )
    lines = [line for line in text.splitlines() if '\\"' in line]
    return sum(bool(escaped.fullmatch(line)) - bool(doubled.fullmatch(line)) for line in lines) > 0


class JoinedRows(NamedTuple):
    """The lines, from 0, in which a quoted cell opens and closes."""

    first: int
    last: int
    are_rows: bool  # by their numbers or dates, by ditto marks, or as each line is a full row


def joined_rows(block: bytes, dialect: Dialect, width: int) -> JoinedRows | None:
    r"""Return the likeliest quoted cell whose lines could each be a row with a stray quote.

    >>> joined_rows(b'1,"a,5\n2,b",6\n', Dialect(","), 3), joined_rows(b'1,"a\nb",6\n', Dialect(","), 3)
    (JoinedRows(first=0, last=1, are_rows=True), None)
    """
    if width < 2 or b'"' not in block:
        return None
    text, number = pl.col("text"), pl.col("number")
    lines = pl.Series([block]).cast(pl.String).str.split("\n").explode(empty_as_null=False).to_frame("text")
    odd = lines.with_row_index("number").filter(text.str.count_matches('"', literal=True) % 2 == 1)
    unquoted = text.str.replace_all('"[^"]*"', "")
    odd = odd.with_columns(is_full=unquoted.str.count_matches(dialect.separator, literal=True) == width - 1)
    pairs = odd.select(number, "is_full", last=number.shift(-1), closes_full=pl.col("is_full").shift(-1))
    found = []
    for first, last in pairs.filter("is_full", "closes_full").select(number, "last").head(100).rows():
        both = lines["text"][first], lines["text"][last]
        one, other = (Row(dialect.split(line.replace('"', " "))) for line in both)
        are_dittos = all('"' in map(str.strip, line.split(dialect.separator)) for line in both)
        between = lines["text"][first : last + 1].str.replace_all('"[^"]*"', "")
        are_full = (between.str.count_matches(dialect.separator, literal=True) == width - 1).all()
        # In a letter or an address, a space or the line's end follows each comma.
        quoted = "\n".join(between).split('"')[1]
        are_rows = are_full and (dialect.spaced or bool(re.search(rf"{re.escape(dialect.separator)}\S", quoted)))
        if one.values == other.values:
            found.append(JoinedRows(first, last, bool(one.values) or are_dittos or are_rows))
    if not found:
        return None
    whole = block.decode()  # only the parser can tell a quote that opens a cell from one in `3" pipe`
    above = takewhile(lambda record: record.line <= found[-1].first, records(whole, dialect))
    spans = {
        (record.line, record.line + count_lines(whole[record.start : record.end].rstrip("\r\n"))) for record in above
    }
    joined = (pair for pair in found if (pair.first, pair.last) in spans)
    return max(joined, key=lambda pair: pair.are_rows, default=None)


def unmark_name(name: str) -> str:
    return name[1:] if name[:1] == "'" and re.match(FORMULA, name[1:]) else name


def unmark(batch: pl.DataFrame) -> pl.DataFrame:
    """Take the marks off the text cells."""
    for cells in batch.get_columns():
        if cells.dtype == pl.String and cells.alias("").str.starts_with("'").any():
            batch = batch.with_columns(cells.alias("").str.replace(f"^'({FORMULA})", "$1").alias(cells.name))
    return batch
