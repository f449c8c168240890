"""The first and last rows of a sheet, as the search for its table sees them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pipecfg.io.inference.numbers import UNIT
from pipecfg.io.inference.spellings import NULL_WORDS

DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,(?:\d{1,2}|\d{4,})")  # a comma that cannot group thousands

_DIGITS = r"[-+−]?[.,]?\d[\d.,:/'’ \u00a0\u202f-]*(?:[eE][-+]?\d+|T[\d:.+Z-]+| ?[AP]M)?"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_DAY = rf"\d\d?[- ]{_MONTH}[- ]\d\d+|{_MONTH} \d\d?, \d{{4}}"
_VALUE = re.compile(rf"[-(]?(?:{UNIT}\s?)?{_DIGITS}(?:\s?{UNIT})?\)?|{_NAMED_DAY}|(?i:true|false)")
_DATE = re.compile(rf"\d+[-/:]\d+[-/:]\d|\d\d?\.\d\d?\.\d|{_NAMED_DAY}")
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
    def texts(self) -> dict[int, str]:
        """Return the filled cells as written, but for the byte order mark of a file that was appended."""
        cells = ((place, self.cells[place]) for place in self.filled)
        return {place: cell[1:].strip('"') if cell[0] == "\ufeff" else cell for place, cell in cells}

    @cached_property
    def extent(self) -> int:
        return max(self.filled) + 1

    @cached_property
    def values(self) -> set[int]:
        """Return the positions of numbers, dates and the like."""
        return {place for place, cell in self.filled.items() if _VALUE.fullmatch(cell)}

    @cached_property
    def words(self) -> set[int]:
        """Return the positions of text, other than marks for a missing value."""
        return {place for place in self.filled if self.kind(place) == "word"}

    @cached_property
    def years(self) -> set[int]:
        return {place for place in self.values if _YEAR.fullmatch(self.filled[place])}

    def kind(self, place: int) -> str | None:
        cell = self.filled.get(place, "")
        if cell.lower() in NULL_WORDS or not any(map(str.isalnum, cell)):
            return None
        return "word" if place not in self.values else "date" if _DATE.match(cell) else "number"

    @property
    def has_data(self) -> bool:
        """Return whether the row has a number, date or the like that could not be a name, as a year can."""
        return any(_VALUE.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in map(str.strip, self.cells))

    @property
    def is_comment(self) -> bool:
        return self.cells[0].lstrip().startswith(("#", "//", "%"))

    @property
    def could_be_header(self) -> bool:
        """Return whether the row holds only words and, as in a table by year, different years."""
        return len(self.values) == len({self.filled[place] for place in self.years}) and 0 not in self.values


def value_columns(body: Sequence[Row]) -> set[int]:
    """Return the positions at which these rows hold more numbers and dates than words."""
    values = Counter(place for row in body for place in row.values)
    words = Counter(place for row in body for place in row.words)
    return {place for place, count in values.items() if count > words[place]}
