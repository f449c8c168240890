"""A column's type is that of the first spelling, from narrow to wide, that all of its values fit."""

from dataclasses import dataclass, replace
from functools import lru_cache

import polars as pl

from pipecfg.io.inference.dates import Formatted, Moment
from pipecfg.io.inference.numbers import Number
from pipecfg.io.inference.spellings import NULL_WORDS, Boolean, NoValues, Spelling, Text
from pipecfg.io.read_options import DATE_ORDERS, ReadOptions
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_MOMENTS = (DATE, TIMESTAMP, pl.Datetime("us", "UTC"), pl.Datetime("ns"), pl.Datetime("ns", "UTC"))


@dataclass(frozen=True)
class Guess:
    """What is known of a column so far. It is final once every cell has been learned without changing it.

    `spellings` are those not yet ruled out; they are tried only as far as needed. `rival` is one that fits
    as well as the first does, by the opposite convention, and `clash` a value that the two read differently.
    `doubts` are the marks that could as well group thousands as begin decimals.
    """

    spellings: tuple[Spelling, ...]
    allowed: tuple[Spelling, ...]  # before any was ruled out
    declared: pl.DataType | None = None
    doubts: str = ".,"
    rival: Spelling | None = None
    clash: str | None = None

    @classmethod
    def start(cls, options: ReadOptions, doubts: str = ".,", declared: pl.DataType | None = None) -> "Guess":
        allowed = _spellings(options.decimal, options.dates, declared)
        return cls((*allowed, Text()), allowed or (Text(),), declared, doubts)

    @property
    def spelling(self) -> Spelling:
        return self._as_declared(self.spellings[0])

    @property
    def is_text(self) -> bool:
        """Then no further value can change the guess."""
        return isinstance(self.spellings[0], Text)

    def learn(self, cells: pl.Series) -> "Guess":
        """The guess that also allows for these cells."""
        if self.is_text:
            return self
        if self.declared is not None:
            cells = cells.filter(~self.unreadable(cells))
        probe = _first_value(cells)
        spellings = list(self.spellings)

        def read(spelling: Spelling) -> pl.Series | None:
            nonlocal probe
            if probe is None or spelling.may_spell(probe):
                values, misfits = spelling.read(cells)
                if misfits is None:
                    return values
                probe = _first_value(cells.filter(misfits)) or probe
            spellings.remove(spelling)
            return None

        while (values := read(spellings[0])) is None:
            pass
        for rival in self._rivals(spellings):
            if (others := read(rival)) is not None:
                known = self.clash if (spellings[0], rival) == (self.spellings[0], self.rival) else None
                clash = known or self._first_clash(cells, values, others)
                return replace(self, spellings=tuple(spellings), rival=rival, clash=clash)
        return replace(self, spellings=tuple(spellings), rival=None, clash=None)

    def unreadable(self, cells: pl.Series, exactly: bool = False) -> pl.Series:
        """A mask of the cells that by no convention spell a value of the declared kind, or `exactly` of that type."""
        mask = cells.is_not_null()
        for spelling in map(self._as_declared, self.allowed) if exactly else self.allowed:
            misfits = spelling.read(cells)[1]
            if misfits is None:
                return mask & False
            mask &= misfits
        return mask

    def _as_declared(self, spelling: Spelling) -> Spelling:
        if self.declared is not None and isinstance(spelling, Number | Moment | Formatted):
            return replace(spelling, dtype=self.declared)
        return spelling

    def _rivals(self, spellings: list[Spelling]) -> list[Spelling]:
        first = spellings[0]
        if not first.convention or (isinstance(first, Number) and not self.doubts):
            return []
        return [
            each for each in spellings if type(each) is type(first) and each.convention not in ("", first.convention)
        ]

    def _first_clash(self, cells: pl.Series, values: pl.Series, others: pl.Series) -> str | None:
        if values.dtype.is_numeric():
            differ = (values.cast(FLOAT) != others.cast(FLOAT)) & cells.str.contains(f"[{self.doubts}]")
        else:
            differ = values.cast(DATE) != others.cast(DATE)
        return _first_value(cells.filter(differ))


@lru_cache
def _spellings(decimal: str | None, dates: str | None, declared: pl.DataType | None) -> tuple[Spelling, ...]:
    marks = decimal or ".,"
    told = dates in DATE_ORDERS
    orders = (dates,) if dates and told else ("", *DATE_ORDERS)
    own = [Formatted.of(dates)] if dates and not told else []
    found: list[Spelling]
    if declared is None:
        found = [NoValues(), NoValues(TEXT), *own, Boolean(), Number(INTEGER)]
        found += [Number(dtype, mark) for mark in marks for dtype in (INTEGER, FLOAT)]
        found += [Moment(dtype, order, told) for order in orders for dtype in _MOMENTS]
    elif declared.is_numeric():
        # The convention is found first, or else 2.5 would be no integer but 2.500 would be 2500.
        found = [Number(FLOAT, mark, declared=True) for mark in marks]
    elif declared.is_temporal():
        found = [*own, *(Moment(TIMESTAMP, order, told, declared=True) for order in orders)]
    else:
        found = [Boolean("true|t|yes|y|1", "false|f|no|n|0")] if declared == BOOLEAN else []
    return tuple(found)


def _first_value(cells: pl.Series) -> str | None:
    values = (cell.strip() for cell in cells.drop_nulls().head(8).to_list())
    return next((value for value in values if value and value.lower() not in NULL_WORDS), None)


def typed_values(cells: pl.Series) -> pl.Series:
    """A whole column in its own type, or as it is where that is ambiguous.

    >>> typed_values(pl.Series(["1", " 2.5", "NA"])).to_list(), typed_values(pl.Series(["1", "02"])).to_list()
    ([1.0, 2.5, None], ['1', '02'])
    """
    guess = Guess.start(ReadOptions(), doubts=",").learn(cells)
    return cells if guess.clash else guess.spelling.read(cells)[0]
