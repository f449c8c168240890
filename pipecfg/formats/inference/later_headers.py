"""Notices where a table's header comes again, and where a second table begins."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from pipecfg.errors import DataError
from pipecfg.formats.inference.footer import KEEP
from pipecfg.formats.inference.header import Head
from pipecfg.formats.inference.sheets import Row, value_columns
from pipecfg.formats.inference.signs import is_total
from pipecfg.formats.options import ReadOptions
from pipecfg.text import truncate

MAX_GAPS = 100  # in a sheet or a block of text, below which a second table is looked for


class Spot(NamedTuple):
    """Where some rows stand, for a message."""

    sheet: str
    number: Callable[[int], int]  # gives a row's number in the sheet, from its index among them
    rows_from: Callable[[int], int | None]  # counts the rows from a number to the sheet's end, if that is quick


class LaterHeaders:
    """Tells repeats of the header, and second tables, from the body's rows.

    `lines` are the rows above the body that may come again. It is empty if the names could as well be data.
    A title counts as one of each page only if it comes again within `rows`, the first 130 or so.
    """

    def __init__(self, rows: Sequence[Row], head: Head, options: ReadOptions, unit: str) -> None:
        titles, own, body = rows[: head.rows.start], rows[head.rows.start : head.body], rows[head.body :]
        self.header, self._unit, self._odd_rows = rows[head.rows[-1]], unit, options.odd_rows
        self.max_titles = max(len(titles), 1)  # above a repeat
        self.described = "the repeats of the header" + " and any titles above them" * (options.odd_rows == "drop")
        self._values = value_columns([*body[:1], *takewhile(lambda row: not row.after_gap, body[1:])])
        widths = [_width(row) for row in titles if not row.is_comment]
        self._title_width = max([2 * bool(options.skip), *widths])
        below = [row.texts for row in body] if titles else []
        paged = [row for row in titles if row.texts in below and own[0].texts in below]
        cells = {cell for row in body if row.texts != self.header.texts for cell in row.texts.items()}
        may_be_data = len(head.names) < 2 or len(cells & self.header.texts.items()) * 2 > len(self.header.texts)
        self.lines = [row for row in (*paged, *own) if row.words and (self._values or not may_be_data)]
        self._texts = [row.texts for row in self.lines]

    def repeat(self, above: Sequence[Row], rows: Sequence[Row], spot: Spot) -> int | None:
        """If the first of the rows is one of `lines`, return how many rows above it are left out too, as its titles.

        Whatever else begins a table there is an error.
        """
        if rows[0].texts in self._texts:
            last = next((row for row in above[-1:] if row.texts not in self._texts), None)
            if self._odd_rows is None and last and (self._is_title(last) or is_total(last)):
                raise DataError(
                    f"{spot.sheet}, {self._unit} {spot.number(0)} repeats the header below what looks like a title, "
                    f"a note or a total: {truncate(', '.join(last.filled.values()), 80)!r}; set `odd_rows: drop` to "
                    f"read all parts without their titles, `skip: {spot.number(0) - 1}` to read from there, or "
                    f"{KEEP} all as rows"
                )
            return self._count_titles(above) if self._odd_rows == "drop" else 0
        first = next((index for index, row in enumerate(rows) if _width(row) > 1), len(rows))
        if rows[0].after_gap and rows[first + 1 :] and self._heads(rows[first], rows[first + 1 :]):
            count = spot.rows_from(spot.number(0))
            footer = f"`footer: {count}`" if count else "`footer` to its number of rows"
            raise DataError(
                f"{spot.sheet}, {self._unit} {spot.number(first)} looks like the header of a second table; set `skip: "
                f"{spot.number(first) - 1}` to read it, {footer} to leave it out, or {KEEP} them"
            )
        return None

    def _count_titles(self, above: Sequence[Row]) -> int:
        """Count the titles that end these rows, as far as a blank row. A total is left to `unlike`."""
        for count, row in enumerate(reversed(above)):
            if not self._is_title(row) or _width(row) >= len(self.header.filled) or is_total(row):
                return count
            if row.after_gap:
                return count + 1
        return len(above)

    def _is_title(self, row: Row) -> bool:
        """Return whether a row is like the titles above the first header, or is a lone cell without separators."""
        is_lone = _width(row) == 1 and len(row.cells) < self.header.extent
        return bool(row.words) and self.header.extent > 1 and (is_lone or _width(row) <= self._title_width)

    def _heads(self, row: Row, below: Sequence[Row]) -> bool:
        """Return whether the row has other names where the header has them, and some stand over values."""
        lacks_names = bool(self.header.words - row.words) and row.extent <= self.header.extent
        if below[0].after_gap or not row.could_be_header or lacks_names or row.texts in self._texts:
            return False
        if any(row.filled.items() & other.filled.items() for other in below):
            return False  # a group's label, as in `B,ND` above `B,0.2`
        has_years = len(row.years) > 1 and all(row.filled[at] == self.header.filled.get(at) for at in row.years)
        return has_years or bool(row.words & (self._values | value_columns(below)))


def _width(row: Row) -> int:
    return 1 if row.is_prose else len(row.filled)
