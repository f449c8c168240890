"""A column's type is that of the first spelling, from narrow to wide, that all of its values fit."""

from dataclasses import dataclass, replace
from functools import lru_cache

import polars as pl

from pipecfg.io.inference.dates import DateTimeSpelling, StrftimeSpelling
from pipecfg.io.inference.numbers import NumberSpelling, units_of
from pipecfg.io.inference.spellings import NULL_WORDS, BooleanSpelling, NoValues, Spelling, TextSpelling
from pipecfg.io.read_options import DATE_ORDERS, ReadOptions
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_MOMENTS = (DATE, TIMESTAMP, pl.Datetime("us", "UTC"), pl.Datetime("ns"), pl.Datetime("ns", "UTC"))


@dataclass(frozen=True)
class TypeGuess:
    """What is known of a column so far. It is final once every cell has been learned without changing it.

    `spellings` are those not yet ruled out; they are tried only as far as needed. `alternative` is one that fits
    as well as the first does, by the opposite convention, and `ambiguous_value` a value that the two read differently.
    `ambiguous_marks` are the marks that could as well group thousands as begin decimals.
    """

    spellings: tuple[Spelling, ...]
    allowed: tuple[Spelling, ...]  # before any was ruled out
    declared: pl.DataType | None = None
    ambiguous_marks: str = ".,"
    alternative: Spelling | None = None
    ambiguous_value: str | None = None
    unit: str = ""  # the first currency or percent sign among declared numbers

    @classmethod
    def start(
        cls, options: ReadOptions, ambiguous_marks: str = ".,", declared: pl.DataType | None = None
    ) -> "TypeGuess":
        dots = "." in ambiguous_marks or options.decimal == ","
        allowed = _spellings(options.decimal, options.dates, declared, dots)
        return cls((*allowed, TextSpelling()), allowed or (TextSpelling(),), declared, ambiguous_marks)

    def of_text_cells(self, is_all_text: bool) -> "TypeGuess":
        """Return the guess for cells that their file says are text. Unless the column is so too, they may be dates."""
        kept = (TextSpelling(),) if is_all_text else tuple(s for s in self.spellings if type(s) is not NumberSpelling)
        return self if self.declared else replace(self, spellings=kept)

    @property
    def spelling(self) -> Spelling:
        first = self._as_declared(self.spellings[0])
        return replace(first, unit=self.unit) if isinstance(first, NumberSpelling) else first

    @property
    def is_text(self) -> bool:
        """Return whether the column is text, in which case no further value can change the guess."""
        return isinstance(self.spellings[0], TextSpelling)

    def learn(self, cells: pl.Series) -> "TypeGuess":
        """Return the guess that also fits these cells."""
        if self.is_text:
            return self
        if self.declared is not None:
            cells = cells.filter(~self.unreadable(cells))
            if self.declared.is_numeric() and not self.unit and (unit := units_of(cells).drop_nulls().first()):
                return replace(self, unit=str(unit)).learn(cells)
        probe = _first_value(cells)
        spellings = list(self.spellings)

        def read(spelling: Spelling) -> pl.Series | None:
            nonlocal probe
            if probe is None or spelling.may_match(probe):
                values, mismatches = spelling.read(cells)
                if mismatches is None:
                    return values
                probe = _first_value(cells.filter(mismatches)) or probe
            spellings.remove(spelling)
            return None

        while (values := read(spellings[0])) is None:
            pass
        for alternative in self.alternatives(spellings):
            if (others := read(alternative)) is not None:
                is_same = (spellings[0], alternative) == (self.spellings[0], self.alternative)
                value = (is_same and self.ambiguous_value) or self._first_ambiguous_value(cells, values, others)
                return replace(self, spellings=tuple(spellings), alternative=alternative, ambiguous_value=value)
        return replace(self, spellings=tuple(spellings), alternative=None, ambiguous_value=None)

    def unreadable(self, cells: pl.Series, exactly: bool = False) -> pl.Series:
        """Return a mask of the cells that no convention reads as the declared kind, or `exactly` as that type."""
        mask = cells.is_not_null()
        for spelling in map(self._as_declared, self.allowed) if exactly else self.allowed:
            mismatches = spelling.read(cells)[1]
            if mismatches is None:
                return mask & False
            mask &= mismatches
        return mask

    def shows_convention(self, cells: pl.Series) -> pl.Series:
        """Return a mask of the cells that only the guessed convention can read, such as `2,5` or `25/3/2024`."""
        first, values = self.spellings[0], cells.drop_nulls().unique()
        for other in self.allowed:
            if type(other) is type(first) and other.convention not in ("", first.convention):
                values = values.filter(other.read(values)[0].is_null())
        values = values.filter(first.read(values)[0].is_not_null())
        return cells.is_in(values.implode()).fill_null(False)

    def _as_declared(self, spelling: Spelling) -> Spelling:
        if self.declared is not None and isinstance(spelling, NumberSpelling | DateTimeSpelling | StrftimeSpelling):
            return replace(spelling, dtype=self.declared)
        return spelling

    def alternatives(self, spellings: list[Spelling]) -> list[Spelling]:
        """Return those of the spellings that are of the first one's kind, but have another convention."""
        first = spellings[0]
        if not first.convention or (isinstance(first, NumberSpelling) and not self.ambiguous_marks):
            return []
        return [
            each for each in spellings if type(each) is type(first) and each.convention not in ("", first.convention)
        ]

    def _first_ambiguous_value(self, cells: pl.Series, values: pl.Series, others: pl.Series) -> str | None:
        if values.dtype.is_numeric():
            differ = (values.cast(FLOAT) != others.cast(FLOAT)) & cells.str.contains(f"[{self.ambiguous_marks}]")
        else:
            differ = values.cast(DATE) != others.cast(DATE)
        return _first_value(cells.filter(differ))


@lru_cache
def _spellings(
    decimal: str | None, dates: str | None, declared: pl.DataType | None, dots: bool
) -> tuple[Spelling, ...]:
    marks = decimal or ".,"
    told = dates in DATE_ORDERS
    orders = (dates,) if dates and told else ("", *DATE_ORDERS)
    own = [StrftimeSpelling.of(dates)] if dates and not told else []
    found: list[Spelling]
    if declared is None:
        found = [NoValues(), NoValues(TEXT), *own, BooleanSpelling(), NumberSpelling(INTEGER)]
        found += [NumberSpelling(dtype, mark, dots=dots) for mark in marks for dtype in (INTEGER, FLOAT)]
        found += [DateTimeSpelling(dtype, order, told, dots=dots) for order in orders for dtype in _MOMENTS]
    elif declared.is_numeric():
        # The convention is found first, or else 2.5 would be no integer but 2.500 would be 2500.
        found = [NumberSpelling(FLOAT, mark, declared=True, unit=None) for mark in marks]
    elif declared.is_temporal():
        found = [*own, *(DateTimeSpelling(TIMESTAMP, order, told, declared=True) for order in orders)]
    else:
        found = [BooleanSpelling("true|t|yes|y|1", "false|f|no|n|0")] if declared == BOOLEAN else []
    return tuple(found)


def _first_value(cells: pl.Series) -> str | None:
    values = (cell.strip() for cell in cells.drop_nulls().head(8).to_list())
    return next((value for value in values if value and value.lower() not in NULL_WORDS), None)


def missing_text_columns(sample: pl.DataFrame) -> list[int]:
    """Return the columns in which NA is no text: none, unless the file has NA among numbers; and no country codes."""
    others = [cells.alias("").filter(cells != "NA") for cells in sample]
    with_gaps = (each for each, cells in zip(others, sample, strict=True) if (cells == "NA").any())
    if not any(TypeGuess.start(ReadOptions()).learn(cells).spelling.dtype.is_numeric() for cells in with_gaps):
        return []
    are_codes = [cells.str.contains("^[A-Z]{2}$").sum() * 2 > len(cells) for cells in others]
    return [index for index, is_codes in enumerate(are_codes) if not is_codes]


def infer_column(cells: pl.Series) -> pl.Series:
    """Return a whole column in its inferred type, or unchanged if that is ambiguous.

    >>> infer_column(pl.Series(["1", " 2.5", "NA"])).to_list(), infer_column(pl.Series(["1", "02"])).to_list()
    ([1.0, 2.5, None], ['1', '02'])
    """
    guess = TypeGuess.start(ReadOptions(), ambiguous_marks=",").learn(cells)
    return cells if guess.ambiguous_value else guess.spelling.read(cells)[0]
