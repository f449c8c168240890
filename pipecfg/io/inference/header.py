"""Finds the header below titles, comments and preambles. In doubt it is the first row, which loses nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from pipecfg.errors import DataError
from pipecfg.io.inference.spellings import NULL_WORDS
from pipecfg.io.notices import report

MAX_ROWS_ABOVE = 100
_ROWS_BELOW = 20
_VALUE = re.compile(r"[-+−]?[.,]?\d[\d.,:/'’ \u00a0\u202f-]*(?:[eE][-+]?\d+|T[\d:.+Z-]+)?%?|(?i:true|false)")
_DATE = re.compile(r"\d+[-/.:]\d+[-/.:]\d")
_COLUMN_NAME = re.compile("[a-z][a-z0-9_]*")
_SERIAL = re.compile(r"\d{3}|\d\.\d")  # as in the number of an account, a model or a version
_LABEL = re.compile(
    r"(?i):\s*$|\b(account|balance|total|currency|period|from|to|date|time|created|generated|exported|iban|konto\w*|saldo"
    r"|operator|instrument|device|model|serial|version|site|sample|rate|gain|interval|units?)\b"
)
_YEAR = re.compile(r"(?:19|20)\d\d(?:[-/]\d\d)?")


@dataclass(frozen=True)
class Row:
    """A row that has at least one value."""

    cells: Sequence[str]
    after_gap: bool = False  # there is a blank row above it
    is_prose: bool = False  # its separators look like punctuation, as in "Sales, March"

    @cached_property
    def filled(self) -> dict[int, str]:
        return {place: cell.strip() for place, cell in enumerate(self.cells) if cell.strip()}

    @cached_property
    def extent(self) -> int:
        return max(self.filled) + 1

    @cached_property
    def values(self) -> set[int]:
        """Return the positions of numbers, dates and the like."""
        return {place for place, cell in self.filled.items() if _VALUE.fullmatch(cell)}

    def kind(self, place: int) -> str | None:
        cell = self.filled.get(place, "")
        if cell.lower() in NULL_WORDS or not any(map(str.isalnum, cell)):
            return None
        return "word" if place not in self.values else "date" if _DATE.match(cell) else "number"

    @property
    def is_comment(self) -> bool:
        return self.cells[0].lstrip().startswith(("#", "//", "%"))

    @property
    def years(self) -> set[str]:
        return {self.filled[place] for place in self.values if _YEAR.fullmatch(self.filled[place])}

    @property
    def could_be_header(self) -> bool:
        """Return whether the row holds only words and, as in a table by year, different years."""
        return len(self.values) == len(self.years) and (0 not in self.values)


def find_header(rows: Sequence[Row]) -> int:
    """Return the index of the header among the first rows of a sheet."""
    header = _below_comments(rows)
    top = header
    for index in range(top + 1, min(len(rows), top + MAX_ROWS_ABOVE)):
        above = rows[top:index]
        if _ends_in_data(above):
            break
        if _heads_table(rows[index], above, rows[index + 1 : index + 1 + _ROWS_BELOW]):
            if _holds_table(above):
                break
            header = index
    return header


def report_skipped_rows(place: str, above: Sequence[Row]) -> None:
    """Log the rows above the header. Finding it is a guess, so rows with values get a warning."""
    if above:
        rows = f"the {len(above)} rows above it were" if len(above) > 1 else "the row above it was"
        had_values = any(len(row.filled) > 1 and not row.is_comment for row in above)
        report(f"{place} was taken for the header, and {rows} passed over; `skip:` settles it", warn=had_values)


def check_header(place: str, header: Row, below: Sequence[Row]) -> None:
    """Refuse a header that is just like the row below it: taking it for names would lose a row."""
    if not below or header.values != below[0].values or _stands_out(header, below):
        return
    values = [(header.filled[each], below[0].filled[each]) for each in header.values]
    if any(bool(_DATE.match(name)) != bool(_DATE.match(value)) for name, value in values):
        return
    others = [name for name, _ in values if not _YEAR.fullmatch(name)]
    numbered = header.filled.get(0) in others and len(header.values) < len(header.filled)
    if numbered or any(_DATE.match(name) or re.search(r"[.,]\d", name) for name in others):
        options = "`header: false`, `header: [the, names]` or `header: true`"
        raise DataError(f"{place} looks like values, not names; set {options}")


def _stands_out(row: Row, below: Sequence[Row]) -> bool:
    """Return whether the row has a word on top of a column of values."""
    for place in row.filled.keys() - row.values:
        column = [place in other.values for other in below if place in other.filled]
        if column and sum(column) * 2 > len(column):
            return True
    return False


def _below_comments(rows: Sequence[Row]) -> int:
    count = next((index for index, row in enumerate(rows) if not row.is_comment), len(rows))
    if count in (0, len(rows)):
        return 0
    last, first, below = rows[count - 1], rows[count], rows[count + 1 : count + _ROWS_BELOW]
    if len(last.cells) < len(first.cells) or (last.extent == 1 and first.extent > 1):
        return count
    if (
        len(last.cells) > len(first.cells)
        and first.could_be_header
        and all(len(r.cells) < len(last.cells) for r in below)
    ):
        return count
    # As wide as the table, so it may be a header such as "#,name" or "# time,volts".
    is_remark = re.match(r"\W+ ", last.cells[0].lstrip()) or count > 1
    if is_remark and first.could_be_header and _stands_out(first, below):
        return count
    is_tag = re.match(r"\W+\w", last.cells[0].strip()) and not re.match(r"\W+ ", last.cells[0].strip())
    return 0 if is_tag and len(rows[0].cells) == len(last.cells) else count - 1  # "#id", then rows "#1", "#2"


def _ends_in_data(rows: Sequence[Row]) -> bool:
    """Return whether these rows have stopped looking like titles, or like labels with their values."""
    last = rows[-1]
    if len(rows) > 1 and 0 in last.values and (len(last.filled) > 1 or 0 in rows[-2].values):
        return True
    table = rows[-4:]
    return len(table) == 4 and all(len(row.filled) > 2 and row.values and not row.is_prose for row in table)


def _heads_table(row: Row, above: Sequence[Row], below: Sequence[Row]) -> bool:
    # A title may hold a comma, and a comment anything.
    wide = [each for each in above if len(each.filled) > 1 and not each.is_comment]
    wide = [each for each in wide if row.is_prose or not each.is_prose]
    most = max((len(each.filled) for each in wide), default=1)
    if len(row.filled) < max(most, 2):
        return False
    clear = row.could_be_header and (_stands_out(row, below) or len(row.years) > 1)
    if len(row.filled) == most:
        turns_numeric = most == 2 and bool(below) and all(0 in each.values for each in below)
        return clear and row.after_gap and (turns_numeric or not wide[0].could_be_header)
    if not below:
        return row.could_be_header and row.after_gap and not wide
    if not any(len(each.filled) > 1 and len(each.cells) > most for each in below[:3]):
        return False
    if not wide:
        return clear or _follows_titles(row, above)
    if row.after_gap:
        return clear or (row.could_be_header and sum(len(each.cells) > most for each in below) * 2 > len(below))
    labelled = all(each.filled.get(0, "").endswith(":") for each in wide)
    return clear and (labelled or len(above[0].filled) == 1 or len(row.filled) > most + 1)


def _holds_table(above: Sequence[Row]) -> bool:
    """Return whether the rows above a header are a table of their own, not titles or labels with values."""
    for index, first in enumerate(above):
        starts = index == 0 or first.after_gap or len(first.filled) > len(above[index - 1].filled)
        if starts and not first.is_comment and not first.is_prose:
            body = list(takewhile(lambda row: not row.after_gap, above[index + 1 :]))
            if body and _is_table(first, body):
                return True
    return False


def _is_table(first: Row, body: Sequence[Row]) -> bool:
    names = list(first.filled.values())
    if not first.could_be_header or any(
        name.endswith(":") or _SERIAL.search(name) for name in set(names) - first.years
    ):
        return False
    if len(names) == 1:
        return bool(_COLUMN_NAME.fullmatch(names[0])) and all(len(row.filled) == 1 for row in body)
    body = [row for row in body if len(row.filled) > 1]
    if not body or len(names) > 2:
        return len(body) > 1 or any(row.values for row in body)
    if sum(bool(_LABEL.search(row.cells[0])) for row in body) * 2 > len(body):
        return False
    kinds = [{row.kind(place) for row in body} - {None} for place in first.filled]
    if all(len(each) < 2 for each in kinds):
        return True
    # The values of labels are of all kinds, whereas a column of numbers has a stray word at most.
    return len(body) > 3 and sum(bool(row.values) for row in body) >= len(body) - 1 and "date" not in kinds[1]


def _follows_titles(row: Row, above: Sequence[Row]) -> bool:
    """Return whether a row below single cells is a header, where nothing further down shows it."""
    if row.after_gap:
        return 0 not in row.values
    if row.is_prose or 0 not in above[0].filled or _COLUMN_NAME.fullmatch(above[0].cells[0]):
        return False  # the first row may be a header such as ",total" or "tags"
    unpadded = all(len(each.cells) < len(row.cells) or each.is_prose for each in above)
    if len(above) > 1 and " " not in above[0].filled[0]:
        return False  # one word with lines below it is more likely a column than a title
    if not row.could_be_header:  # such as dates for names
        return 0 not in row.values and unpadded and len(above) == 1
    return len(above) <= 5 and (unpadded or len(row.filled) > 2)
