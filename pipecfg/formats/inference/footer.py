"""Finds the notes below and beside a table, and settles what becomes of its marked rows."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, takewhile

from pipecfg.errors import DataError
from pipecfg.formats.inference.sheets import Row, value_columns
from pipecfg.formats.inference.signs import is_text, is_total
from pipecfg.formats.inference.unlike import Kind, Mark
from pipecfg.formats.options import ReadOptions
from pipecfg.text import truncate

LAST_ROWS = 100  # among which notes are looked for
KEEP = "`footer: 0` to keep"
_NAMED_ROWS = 3  # of each kind that is left out

_NOTE = re.compile(
    r"(?i)[*†‡©¹²³]|# |\(c\)|\(?\d+ (?:rows?|records?)\b|[-=_`]{3}|(?:copyright|end of \w+)\b"
    r"|\d\d? +(?:\S+ +){4,}\S+\.$|(?:total[\w ]*|(?:row|record|line)s?(?: count)?|count) ?: *\d"
    r"|(?:(?:data )?sources?|(?:foot)?notes?|quelle|stand|fuente|fonte|bron|(?:generated|exported|created)[\w ]*) ?:"
)


@dataclass(frozen=True)
class Place:
    """Where a table stands in its sheet."""

    sheet: str
    unit: str  # line or row
    number: Callable[[int], int]  # gives a row's number in the sheet, from its index in the table
    names: Sequence[str]
    header_rows: int  # with any units
    below: int  # the rows that are left out at its end


def settle(marks: Sequence[Mark], height: int, place: Place, options: ReadOptions) -> tuple[list[int], list[str]]:
    """Return the indexes of the rows to leave out, and the words for them. A row that may be data is an error."""
    odd = [mark for mark in marks if mark.kind is Kind.ODD]
    if odd and options.odd_rows is None:
        shown = truncate(", ".join(odd[0].row.filled.values()), 80)
        others = f" (also unlike the others: {_listed(odd[1:], place)})" if odd[1:] else ""
        where = f"{place.sheet}, {place.unit} {place.number(odd[0].index)}"
        is_open = place.unit == "row" and options.range is None
        advice = _advice(marks, odd, height, place) + "; `range` reads a part of a sheet" * is_open
        raise DataError(f"{where} {odd[0].problem}: {shown!r}{others}; {advice}")
    gone = [mark for mark in marks if mark.kind is not Kind.ODD or options.odd_rows == "drop"]
    said = []
    for kind in (Kind.NOTE, Kind.ODD, Kind.TOTAL):
        if alike := [mark for mark in gone if mark.kind is kind]:
            said.append(f"the {kind.value}{'s' * (len(alike) > 1)} in {_listed(alike, place)}")
    return [mark.index for mark in gone], said


def _listed(marks: Sequence[Mark], place: Place) -> str:
    numbers = ", ".join(str(place.number(mark.index)) for mark in marks[:_NAMED_ROWS])
    more = f" and {len(marks) - _NAMED_ROWS:,} more" * (len(marks) > _NAMED_ROWS)
    return f"{place.unit}{'s' * (len(marks) > 1)} {numbers}{more}"


def _advice(marks: Sequence[Mark], odd: Sequence[Mark], height: int, place: Place) -> str:
    """Name options that settle all the odd rows at once, so that following the advice gives the right table."""
    first, them = odd[0], "them" if odd[1:] else "it"
    to_end = place.below + height - first.index
    keep = f"{KEEP} {them}" if len(marks) == len(odd) and not place.below else f"`odd_rows: keep` to keep {them}"
    if first.index and sum(mark.index >= first.index for mark in marks) == height - first.index:
        return f"set `footer: {to_end}` to leave {them} out, or {keep}"
    if not first.index and not odd[1:]:
        drop = skip_settings(place.number(0), place.names)
    else:
        drop, keep = "`odd_rows: drop`", f"`odd_rows: keep` to keep {them}"
    names = ""
    if first.may_be_names and not first.index:
        top = [mark for index, mark in enumerate(odd) if mark.index == index]
        if place.header_rows and all(mark.may_be_names for mark in top):
            names = f"`header_rows: {place.header_rows + len(top)}` if it holds names, "
    elif first.may_be_names and len(set(first.row.filled.values())) == len(first.row.filled):
        above = place.number(first.index) - 1
        names = f"`footer: {to_end}` if a second table begins there (`skip: {above}` reads it), "
    are_alike = len({mark.problem for mark in odd}) == 1
    some = "" if are_alike else "; if only some are data, keep them all, and `filter` the others"
    return f"set {names}{drop} to leave {them} out, or {keep}{some}"


def skip_settings(lines: int, names: Sequence[str]) -> str:
    """Return the options that read a table from below so many lines."""
    return f"`skip: {lines}` and `header: {json.dumps(list(names), ensure_ascii=False)}`"


def describe_notes(count: int, unit: str) -> list[str]:
    return [f"{count} {unit}{'s' * (count > 1)} at the end"] * bool(count)


def may_end_in_note(row: Row, width: int) -> bool:
    """Return whether a table's last row could be a note, whatever stands above it."""
    return len(row.cells) < width or _could_be_note(replace(row, after_gap=True), width, {0})


def count_notes(rows: Sequence[Row], width: int) -> int:
    """Return how many of the last rows below a header are notes. A row that merely has few values is data."""
    could_be_note = partial(_could_be_note, width=width, columns=value_columns(rows))
    sparse = list(takewhile(could_be_note, reversed(rows)))[::-1]
    body = rows[: len(rows) - len(sparse)]
    if not body or width < 2:
        return 0
    columns = value_columns(body)
    # Notes may be scattered over a sheet's cells, where no row of the table would have its only values.
    is_scattered = any(0 not in row.filled and row.words & columns for row in sparse)
    if is_scattered and len(sparse) > 2 and all(0 in row.filled for row in body):
        return len(sparse)
    is_spaced = sum(row.after_gap for row in body) * 2 >= len(body)
    is_ragged = any(len(row.cells) < width for row in body)
    for index, row in enumerate(sparse):
        place, text = next(iter(row.filled.items()))
        is_marked = not place and _NOTE.match(text) and not any(_NOTE.match(other.cells[0]) for other in body)
        is_short, misfits = len(row.cells) < width and not is_ragged, place in row.words & columns
        is_sentence, is_alone = text.count(" ") > (width == 2), len(row.filled) == 1 and is_text(text)
        if row.after_gap and not is_spaced and place in row.words:
            is_note = is_short or misfits or is_sentence or ":" in text
        else:
            is_note = not row.values and ((misfits and (" " in text or is_alone)) or (is_short and ": " in text))
        if is_marked or is_note:
            return len(sparse) - index
    return 0


def _could_be_note(row: Row, width: int, columns: set[int]) -> bool:
    first, *others = row.filled.values()
    if is_total(row):
        return False
    if not others or (row.is_prose and 0 not in row.values):
        return True
    if len(row.filled) == width:
        return not row.values and row.after_gap and bool(_NOTE.match(first))
    is_sparse = not row.values and len(row.filled) * 2 <= width
    is_numbered = len(first) < 3 and row.extent == 2 and others[0].count(" ") > 1
    return first.endswith(":") or is_numbered or 0 in row.words & columns or is_sparse


def first_column_beside(names: Mapping[int, str], rows: Sequence[Mapping[int, str]], used: Sequence[int]) -> int | None:
    """Return the column in which notes begin, to the right of the table and of an empty column.

    >>> first_column_beside({1: "who", 2: "pay"}, [{1: "Ann", 2: "5", 4: "ask Bo"}], [1, 2, 4])
    4
    """
    for left, right in pairwise(used):
        if right - left < 2 or sum(column <= left for column in names) < 2:
            continue
        beside = [row for row in rows if max(row) >= right]
        cells = Row([cell for row in beside for column, cell in row.items() if column >= right])
        headings = Row([name for column, name in names.items() if column >= right])
        is_dense, has_values = len(beside) * 2 > len(rows), len(cells.values) > len(cells.words)
        if not headings.cells and not (is_dense and has_values):
            return right
        reaches_further = len(headings.cells) == 1 and not has_values and any(min(row) >= right for row in beside)
        is_remark = headings.has_data or any(re.search(r": |:$|\.$", name) for name in headings.cells)
        if reaches_further or (is_remark and len(headings.cells) < 3 and not is_dense):
            return right
    return None
