"""What sets a row apart from the others: the label of a total, text among values, or a missing value.

Most tables have no such row, so the tests here are quick. `unlike` judges the tables that fail them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from pipecfg.formats.inference.sheets import MONTH, Row
from pipecfg.scanner import is_ascii

SUMMARY_ROWS = 5  # the last ones, among which a total is looked for, since a mean or a tax may follow it

_STEMS = "tota|sum|soma|somm|gesamt|ergebnis|zusammen|ensemble|razem|celkem|spolu|ukupno|skupaj|i alt|toplam"
_LATIN = (
    "total(?:s|e|es|i|t)?|totaal|sum|summ?a|summe|somm?a|somme|gesamt(?:summe|ergebnis|betrag)?|ergebnis|zusammen|ensemble"
    "|razem|celkem|spolu|ukupno|skupaj|i alt|toplam"
)
_OTHERS = "ogółem|összesen|yhteensä|σύνολο|итого?|всего|всього|разом|合計|合计|总计|總計|総計|小計|小计|합계|총계"
_TOTAL = re.compile(
    rf"(?i)\W*(?:(?:grand|gran|overall|sub|sous|eind|end|ins|zwischen|genel)[ -]?)?(?:{_LATIN}|{_OTHERS})(?!\w)"
)
_ENDS_IN_TOTAL = re.compile(rf"(?i)\W(?:(?:sub)?total[se]?|totaal|summe|gesamt|ergebnis|{_OTHERS})\W*(?:\(.*\))?$")
# These find the words in a whole text at once. Polars is quicker with three spellings than with any letter case.
_ASCII_WORDS, _OTHER_WORDS = _STEMS.split("|"), re.compile(_OTHERS)
_ASCII_HINT = f"{_STEMS}|{_STEMS.upper()}|{'|'.join(map(str.capitalize, _ASCII_WORDS))}"
_OTHER_HINT = f"{_OTHERS}|{_OTHERS.upper()}|{_OTHERS.title()}"
_LONG_BYTES = 1 << 20
_MAX_LABEL = 60  # characters
_MAX_SUMMED = 20  # columns, in which a sum without a label is looked for

_LETTER_FIRST = r"^[^0-9]*[A-Za-z[^\x00-\x7f]]"  # for Polars; all text has this
_BOUND = "(?i:under|over|below|above|(?:less|more) than|up to|unter|über|bis|(?:moins|plus) de|(?:menos|más) de)"
# Such as <0.5, A-17, May 2024, Under 5, -inf or #REF!
_NOT_TEXT = re.compile(rf"\W*\d|\S*\d\S*$|(?:{MONTH}|{_BOUND})\W+\d|#[A-Z]+[!?]$|[-+]?(?i:inf|infinity)$")
_OF_ALL = re.compile(
    r"T|TRL|(?i:(?:all|alle|tous|toutes|todos|todas|overall|trailer)\b.*"
    r"|(?:full |whole )?year(?: \d{4})?|annual|ytd|jahr)"
)
_TRAILER = re.compile(r"TRL|(?i:trailer)")
_STATISTIC = re.compile(
    r"(?i)\W*(?:mean|average|avg|median|sd|std|st(?:d|andard)?\W*dev\w*|mittelwert|durchschnitt|moyenne|promedio)\W*"
)


def is_label(cell: str) -> bool:
    """Return whether a cell begins or ends with a word such as Total.

    >>> is_label("Total Energies"), is_label("HR Total"), is_label("Dim Sum")
    (True, True, False)
    """
    return len(cell) <= _MAX_LABEL and bool(_TOTAL.match(cell) or _ENDS_IN_TOTAL.search(cell))


def is_bare_label(cell: str) -> bool:
    """Return whether a cell says Total, or the like, and no more."""
    found = _TOTAL.match(cell)
    return found is not None and bool(re.fullmatch(r"\W*(?:\(.*\))?\W*", cell[found.end() :]))


def is_statistic(row: Row) -> bool:
    """Return whether the row begins with a word such as Mean, and has a value."""
    return bool(row.values and _STATISTIC.fullmatch(next(iter(row.filled.values()))))


def is_trailer(row: Row) -> bool:
    """Return whether a row is like the record that ends a feed: a word such as TRAILER, and mostly empty cells."""
    return len(row.filled) * 2 <= len(row.cells) + 1 and bool(_TRAILER.fullmatch(row.filled.get(0, "")))


def stands_for_all(row: Row) -> bool:
    """Return whether a row begins with a word such as All or Year, which names a total only if it holds the sums."""
    return bool(_OF_ALL.fullmatch(next(iter(row.filled.values()), "")))


def is_total(row: Row) -> bool:
    """Return whether the row is labelled as a total, and has a number."""
    has_label = has_total_word(" ".join(row.cells)) and any(is_label(row.filled[place]) for place in row.words)
    return has_label and "number" in map(row.kind, row.values)


def is_text(cell: str) -> bool:
    """Return whether a cell holds words, as opposed to a value, a code or the mark of a missing value."""
    return bool(Row([cell]).words) and not _NOT_TEXT.match(cell.strip())


def count_apart(rows: Sequence[Row]) -> int:
    """Return how many last rows stand below a blank one, if they all lack a value that all those above it have."""
    first = next((index for index, row in enumerate(rows) if index and row.after_gap), 0)
    above, below = rows[:first], rows[first:]
    if not 1 < len(below) < len(above):
        return 0
    usual = {place for place in above[0].filled if all(place in row.filled for row in above)}
    return len(below) * bool(usual.difference(*(row.filled for row in below)))


def has_total_word(text: str) -> bool:
    text = text.lower()
    return any(map(text.__contains__, _ASCII_WORDS)) or (not text.isascii() and bool(_OTHER_WORDS.search(text)))


def may_have_label(text: bytes) -> bool:
    """Do as `has_total_word` does, for a block. In a long one only the commonest word is worth the time."""
    whole = pl.Series([text]).cast(pl.String)
    if len(text) > _LONG_BYTES:
        return whole.str.contains("[Tt]otal|TOTAL").any()
    return whole.str.contains(_ASCII_HINT).any() or (not is_ascii(text) and whole.str.contains(_OTHER_HINT).any())


def labels_in(cells: pl.Series) -> list[str]:
    return list(filter(is_label, cells.filter(cells.str.contains(f"{_ASCII_HINT}|{_OTHER_HINT}")).unique()))


def texts_in(cells: pl.Series) -> list[str]:
    """Return the different texts in a column that holds mostly values."""
    if cells.dtype != pl.String or not cells.count() or (str(cells.min()) >= "0" and str(cells.max()) < ":"):
        return []
    return list(filter(is_text, cells.filter(cells.str.contains(_LETTER_FIRST)).unique()))


@dataclass(frozen=True)
class Watch:
    """The columns that hold numbers or dates in a table's first rows."""

    columns: frozenset[int]

    @classmethod
    def of(cls, body: Sequence[Row], width: int) -> "Watch":
        rows = [row for row in body if len(row.filled) > 1]
        values = Counter(place for row in rows for place in row.values)
        words = Counter(place for row in rows for place in row.words)
        return cls(frozenset(place for place, count in values.items() if place < width and count * 3 > words[place]))

    def sees(self, row: Row) -> bool:
        """Return whether a first or last row has a total's label, text among values, or no leading value."""
        odd = {place: cell for place, cell in enumerate(row.cells) if place in self.columns and not cell[:1].isdigit()}
        lacks_lead = 0 in odd and row.kind(0) is None
        return any(map(is_text, odd.values())) or lacks_lead or is_total(row) or stands_for_all(row)

    def sees_start(self, rows: Sequence[Row]) -> bool:
        """Return whether a table that begins with these rows has to be judged."""
        may_be_headings = [len(row.filled) <= 2 <= len(self.columns) and not row.values for row in rows]
        return bool(rows) and (self.sees(rows[0]) or (may_be_headings[0] and any(may_be_headings[1:])))

    def may_sum(self, first: Sequence[Row], last: Sequence[Row]) -> list[int]:
        """Return the columns in which a table's first or last row is large enough to hold the sum of the others."""

        def stands_out(place: int, rows: Sequence[Row]) -> bool:
            own, *others = (_size(row, place) for row in rows[:SUMMARY_ROWS])
            return own > max([9, *others]) and own * 2 >= sum(others)  # some may be subtotals

        places = sorted(self.columns - {0})[:_MAX_SUMMED] if first[2:] else ()
        return [place for place in places if stands_out(place, first) or stands_out(place, last[::-1])]

    def sees_end(self, rows: Sequence[Row]) -> bool:
        """Return whether a table that ends with these rows has to be judged."""
        if not rows:
            return False
        *above, last = rows[-SUMMARY_ROWS:]
        has_label = any(map(is_total, above)) or any(map(is_statistic, [*above, last]))
        return self.sees(last) or has_label or _may_hold_sums(last, above)


def _may_hold_sums(row: Row, above: Sequence[Row]) -> bool:
    """Return whether a row has no label and numbers, or lacks a value and is mostly larger than those above."""
    if not above or not (numbers := [place for place in row.values if place and row.kind(place) == "number"]):
        return False
    # Rows with the same gaps may be subtotals. Those below the last of them are the ones that this row would sum.
    alike = [index for index, other in enumerate(above[:-1]) if other.filled.keys() == row.filled.keys()]
    if above[-1].filled.keys() == row.filled.keys():
        above = above[:-1] if len(alike) < 2 and above[1:] else above
    elif alike:
        above = above[alike[-1] + 1 :]
    if row.kind(0) is None and not row.words and above[-1].kind(0):
        return True
    if all(row.kind(place) or not above[-1].kind(place) for place in above[-1].filled):
        return False
    larger = sum(all(_size(row, place) >= _size(other, place) for other in above[-2:]) for place in numbers)
    return larger * 2 >= len(numbers)


def _size(row: Row, place: int) -> int:
    """Return a number's whole part without its sign, in whatever way it is spelled."""
    whole = re.sub(r"[.,](?:\d\d?|\d{4,})(?!\d)", "", row.filled.get(place, ""))
    return int(re.sub("[^0-9]", "", whole)[:30] or 0)
