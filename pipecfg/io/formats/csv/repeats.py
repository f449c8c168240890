"""Finds later headers in a block of text, of which it parses only the lines around them."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from pipecfg.io.formats.csv.layout import CsvLayout, filled_rows
from pipecfg.io.formats.csv.parser import CsvRecord, count_lines
from pipecfg.io.formats.csv.splitter import Splitter
from pipecfg.io.inference.later_headers import MAX_GAPS, ROWS_AHEAD, LaterHeaders

_REACH = 64 << 10  # characters that are parsed at most from one place


def without_repeats(block: bytes, later: LaterHeaders, layout: CsvLayout, label: str, lines_above: int) -> bytes:
    """Blank the lines that repeat the header, so that the others keep their numbers. A second table is an error."""
    line_end, fillers = "\n" if b"\n" in block else "\r", f" \t\r{layout.dialect.separator}"
    text, blank = line_end + block.decode(), f'[{re.escape(fillers)}"\ufeff]*'
    words = (re.findall(r'[^\s"\\]+', " ".join(line.cells)) for line in later.lines)
    lines = "|".join(r"\W*".join(map(re.escape, each)) for each in words) or "(?!)"
    gaps = islice(re.finditer(f"{line_end}(?={blank}{line_end})", text), MAX_GAPS)
    repeats = re.finditer(f"{line_end}(?={blank}(?:{lines}){blank}(?:{line_end}|$))", text)

    def number(start: int, records: Sequence[CsvRecord], index: int) -> int:
        return lines_above + count_lines(text[1:start]) + records[index].line + 1

    kept, done = [], 1
    for start in _outside_quotes(text, sorted(match.end() for match in (*gaps, *repeats)), layout):
        if start >= done and (
            found := [*islice(filled_rows(text[start : start + _REACH], layout.dialect), ROWS_AHEAD)]
        ):
            records, rows = zip(*found, strict=True)
            before = text[max(done, start - _REACH) : start]
            last = before[before.rstrip(fillers + "\n").rfind(line_end) + 1 :].partition(line_end)[0]
            above = next((row for _, row in filled_rows(last, layout.dialect) if last.count('"') % 2 == 0), None)
            if later.is_repeat(above, rows, label, partial(number, start, records)):
                kept += [text[done:start], re.sub("[^\r\n]+", " ", text[start : (done := start + records[0].end)])]
    return "".join([*kept, text[done:]]).encode() if kept else block


def _outside_quotes(text: str, starts: Sequence[int], layout: CsvLayout) -> Iterator[int]:
    splitter, row_start = Splitter(layout, ()), 1
    for start in starts:
        above = text[row_start:start]
        row_start = start - len(splitter.split(above.encode()).rest.decode() if '"' in above else "")
        if row_start == start:
            yield start
