"""Takes the repeats of the header out of a block of CSV text, and refuses a second table in it."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from pipecfg.formats.csv.layout import CsvLayout, Splitter, filled_rows
from pipecfg.formats.csv.parser import CsvRecord, count_lines
from pipecfg.formats.inference.header import ROWS_AHEAD
from pipecfg.formats.inference.later_headers import MAX_GAPS, Spot
from pipecfg.formats.inference.sheets import Row

_REACH = 64 << 10  # characters that are parsed at most from one place


def without_repeats(
    block: bytes, layout: CsvLayout, label: str, lines_above: int, rows_from: Callable[[int], int | None]
) -> bytes:
    """Blank the lines that repeat the header, so that the others keep their numbers. A second table is an error."""
    if (later := layout.later) is None:
        return block
    line_end, fillers = "\n" if b"\n" in block else "\r", f" \t\r{layout.dialect.separator}"
    text, blank = line_end + block.decode(), f'[{re.escape(fillers)}"\ufeff]*'
    words = (re.findall(r'[^\s"\\]+', " ".join(line.cells)) for line in later.lines)
    lines = "|".join(r"\W*".join(map(re.escape, line_words)) for line_words in words) or "(?!)"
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
            titles, above = _rows_above(text, max(done, start - _REACH), start, layout, later.max_titles)
            spot = Spot(label, partial(number, start, records), rows_from)
            if (count := later.repeat(above, rows, spot)) is not None:
                start, end = titles[-count] if count else start, start + records[0].end
                kept += [text[done:start], re.sub("[^\r\n]+", " ", text[start:end])]
                done = end
    return "".join([*kept, text[done:]]).encode() if kept else block


def _rows_above(text: str, top: int, end: int, layout: CsvLayout, count: int) -> tuple[list[int], list[Row]]:
    """Return the starts and the rows of the last lines with values above `end`. A cell of several lines stops them."""
    line_end = "\n" if "\n" in text else "\r"
    starts, start = list[int](), end
    while start > top and len(starts) <= count:  # one more shows whether a blank line lies between
        stop, start = start, max(text.rfind(line_end, top, start - 1) + 1, top)
        if text.count('"', start, stop) % 2:
            break
        starts += [start for _ in filled_rows(text[start:stop], layout.dialect)]
    first = min(starts, default=end)
    found = list(filled_rows(text[first:end], layout.dialect))[-count:]
    return [first + record.start for record, _ in found], [row for _, row in found]


def _outside_quotes(text: str, starts: Sequence[int], layout: CsvLayout) -> Iterator[int]:
    splitter, row_start = Splitter(layout, ()), 1
    for start in starts:
        above = text[row_start:start]
        row_start = start - len(splitter.split(above.encode()).rest.decode() if '"' in above else "")
        if row_start == start:
            yield start
