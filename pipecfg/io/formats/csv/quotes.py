"""Finds what quote marks mean in files that do not keep to the standard."""

import re
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from pipecfg.io.formats.csv.parser import Dialect, count_lines, records
from pipecfg.io.inference.rows import Row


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
    are_rows: bool  # by their numbers or dates, or by ditto marks; the lines of a letter or an address have neither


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
        one, other = (Row(dialect.split(each.replace('"', " "))) for each in both)
        are_dittos = all('"' in map(str.strip, each.split(dialect.separator)) for each in both)
        if one.values == other.values:
            found.append(JoinedRows(first, last, bool(one.values) or are_dittos))
    if not found:
        return None
    whole = block.decode()  # only the parser can tell a quote that opens a cell from one in `3" pipe`
    above = takewhile(lambda record: record.line <= found[-1].first, records(whole, dialect))
    spans = {(each.line, each.line + count_lines(whole[each.start : each.end].rstrip("\r\n"))) for each in above}
    joined = (each for each in found if (each.first, each.last) in spans)
    return max(joined, key=lambda each: each.are_rows, default=None)
