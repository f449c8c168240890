"""Headers within a table's body: its own again, as in joined files and paged exports, or a second table's."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from pipecfg.errors import DataError
from pipecfg.io.inference.footer import KEEP, is_total
from pipecfg.io.inference.header import Head
from pipecfg.io.inference.rows import Row, value_columns

MAX_GAPS = 100  # in a sheet or a block of text, below which a second table is looked for
ROWS_AHEAD = 8  # that tell whether a table begins
REPEATS = "the repeats of the header"


class LaterHeaders:
    """`lines` are those above the body that may come again. Names that could be their columns' words are none."""

    def __init__(self, rows: Sequence[Row], head: Head, skips: bool, unit: str) -> None:
        titles, own, body = rows[: head.rows.start], rows[head.rows.start : head.body], rows[head.body :]
        self.header, self._unit = rows[head.rows[-1]], unit
        self._values = value_columns([*body[:1], *takewhile(lambda row: not row.after_gap, body[1:])])
        widths = [_width(row) for row in titles if not row.is_comment]
        self._title_width = max([2 * skips, *widths])
        below = [row.texts for row in body] if titles else []
        paged = [row for row in titles if row.texts in below and own[0].texts in below]
        cells = {cell for row in body if row.texts != self.header.texts for cell in row.texts.items()}
        may_be_data = len(head.names) < 2 or len(cells & self.header.texts.items()) * 2 > len(self.header.texts)
        self.lines = [row for row in (*paged, *own) if row.words and (self._values or not may_be_data)]
        self._texts = [row.texts for row in self.lines]

    def is_repeat(self, above: Row | None, rows: Sequence[Row], sheet: str, number: Callable[[int], int]) -> bool:
        """Return whether the first of the rows is one of `lines`. Whatever else begins a table there is an error.

        `number` gives the number of one of the rows in the sheet.
        """
        if rows[0].texts in self._texts:
            if above and (self._is_title(above) or is_total(above)) and above.texts not in self._texts:
                raise DataError(
                    f"{sheet}, {self._unit} {number(0)} repeats the header below what looks like a title, a note or "
                    f"a total; save each part as a file and read their folder, or set {KEEP} all as rows"
                )
            return True
        first = next((index for index, row in enumerate(rows) if _width(row) > 1), len(rows))
        if rows[0].after_gap and rows[first + 1 :] and self._heads(rows[first], rows[first + 1 :]):
            raise DataError(
                f"{sheet}, {self._unit} {number(first)} looks like the header of a second table; set `skip: "
                f"{number(first) - 1}` to read it, `footer` to its number of rows to leave it out, or {KEEP} them"
            )
        return False

    def _is_title(self, row: Row) -> bool:
        """Return whether a row is like the titles above the first header, or is a lone cell without separators."""
        is_lone = _width(row) == 1 and len(row.cells) < self.header.extent
        return bool(row.words) and self.header.extent > 1 and (is_lone or _width(row) <= self._title_width)

    def _heads(self, row: Row, below: Sequence[Row]) -> bool:
        """Return whether the row has other names where the header has them, and some stand over values."""
        if below[0].after_gap or not row.could_be_header or self.header.words - row.words or row.texts in self._texts:
            return False
        if any(row.filled.items() & other.filled.items() for other in below):
            return False  # a group's label, as in `B,ND` above `B,0.2`
        has_years = len(row.years) > 1 and all(row.filled[each] == self.header.filled.get(each) for each in row.years)
        return has_years or bool(row.words & (self._values | value_columns(below)))


def _width(row: Row) -> int:
    return 1 if row.is_prose else len(row.filled)
