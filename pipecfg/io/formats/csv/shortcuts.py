"""Spares a file the search for its layout if it begins like an earlier one. That matters where files are many."""

import re

from pipecfg.io.formats.csv.layout import CsvLayout, filled_rows
from pipecfg.io.formats.csv.parser import Dialect
from pipecfg.io.formats.csv.quotes import escapes_with_backslashes
from pipecfg.io.inference.footer import TOTAL
from pipecfg.io.inference.rows import Row
from pipecfg.io.read_options import ReadOptions

_QUOTED_DECIMAL_COMMA = re.compile(r'"-?[\d.]*\d,\d+"')
_DECIMAL_COMMA = re.compile(r",(?<=\d,)\d")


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
    row = _only_row(line := text[len(header) : text.find("\n", len(header)) + 1 or None], layout.dialect)
    return row is not None and len(row.cells) == len(layout.names) and row.has_data and not TOTAL.match(line)


def _only_row(line: str, dialect: Dialect) -> Row | None:
    found = [] if "\r" in line.rstrip("\r\n") else list(filled_rows(line, dialect))
    return found[0][1] if found and found[0][0].unclosed is None else None
