"""Tells from the end of a CSV file whether it is plain, or may have a footer or be cut off."""

import re
from collections.abc import Sequence

from pipecfg.formats.csv.layout import CsvLayout, filled_rows
from pipecfg.formats.csv.parser import LINE
from pipecfg.formats.inference import footer
from pipecfg.formats.inference.sheets import Row
from pipecfg.formats.inference.signs import SUMMARY_ROWS, has_total_word, is_total

_GAP = re.compile(r"\n[ \t\r,;|]*\n")


def ends_plainly(text: str, layout: CsvLayout) -> bool:
    """Parse the last line alone, which is all that most files need."""
    text = text.rstrip("\r\n")
    *above, line = text.rsplit("\n", SUMMARY_ROWS)[-SUMMARY_ROWS:]
    rows = [row for _, row in filled_rows(line, layout.dialect)]
    if len(rows) != 1 or line.count('"') % 2 or footer.may_end_in_note(rows[0], len(layout.names)):
        return False
    lines, lacks_value = "\n".join(above), len(rows[0].filled) < (layout.width or len(layout.names))
    if lacks_value and _GAP.search(text):
        return False
    if lacks_value or has_total_word(lines):
        rows[:0] = (row for _, row in filled_rows(lines, layout.dialect))
    return not layout.watch.sees_end(rows)


def is_cut_off(tail: str, rows: Sequence[Row], width: int) -> bool:
    is_open = bool(tail.rpartition("\n")[2].rpartition("\r")[2].strip(" \t,;|"))
    is_short = len(rows) > 1 and len(rows[-1].cells) < width <= min(
        len(row.cells) for row in rows[-footer.LAST_ROWS : -1]
    )
    return is_open and is_short and not is_total(rows[-1])


def from_a_row(tail: str, multiline: bool) -> str:
    """Return the end of a file from the first line that begins a row: one with an even number of quotes after it."""
    quotes, start = tail.count('"'), 0
    for line in LINE.finditer(tail):
        quotes, start = quotes - line[0].count('"'), line.end()
        if quotes % 2 == 0 or not multiline:
            break
    return tail[start:]
