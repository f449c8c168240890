"""Finds how a column that stays text is read by its value, and reads it so."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Generic, TypeVar

import polars as pl

from pipecfg.column import DATE, FLOAT, TEXT, TIMESTAMP, Reading, Written
from pipecfg.errors import DataError
from pipecfg.formats.inference.dates import DateTimeSpelling, StrftimeSpelling
from pipecfg.formats.inference.guess import TypeGuess, ambiguous, mixed, place_of, quote_value, unclear_cast
from pipecfg.formats.inference.numbers import NumberSpelling, narrowest_type, round_trips, units_of
from pipecfg.formats.inference.sheets import TextBatch, unnamed_column
from pipecfg.formats.inference.spellings import Spelling, trim
from pipecfg.formats.options import ReadOptions

_SAMPLE_CELLS = 1000
_FEW_COLUMNS = 4

Key = TypeVar("Key")


@dataclass(eq=False)
class WrittenColumn(Written):
    """A column of a file."""

    _name: str
    _sample: pl.Series
    _batches: Callable[[], Iterable[TextBatch]]
    _options: ReadOptions
    _marks: str  # that are ambiguous
    _floats: Spelling | None  # its spelling, if it is guessed to hold floats
    _different_cells: Callable[[int | None], pl.Series]  # gives its `different_cells`, up to a limit
    _spellings: dict[int | None, pl.DataFrame] = field(default_factory=dict)  # by limit

    def reading(self) -> Reading | None:
        return self._reading

    def spellings(self, limit: int | None = None) -> pl.DataFrame:
        assert self._floats
        if limit not in self._spellings:
            cells = self._different_cells(limit).str.strip_chars()
            self._spellings[limit] = pl.DataFrame({"cell": cells, "value": self._floats.read(cells)[0]}).drop_nulls()
        return self._spellings[limit]

    def convention_shown(self) -> str:
        """Return the convention that the first cells show, if they spell numbers or dates such as $1.200,50."""
        may_show = self._sample.str.contains("[0-9][.,][0-9]|[0-9][-/][0-9]+[-/][0-9]").any()
        guess = self._usual_kind() if may_show else None
        return guess.learn(self._sample).convention_shown(self._sample) if guess else ""

    @cached_property
    def _reading(self) -> Reading | None:
        if (guess := self._usual_kind()) is None:
            return None
        cells = self._different_cells(None)
        guess = guess.learn(cells)
        if guess.is_text:
            return Reading(guess.allowed[0].dtype, "", doubt=mixed("`read`", self._name, guess))
        spelling = guess.spelling
        values, mismatches = spelling.read(cells)
        doubt = guess.ambiguous_value and ambiguous(self._name, guess, self._batches())
        odd_cell = None
        if mismatches is not None:
            cell = cells.filter(mismatches)[0]
            quoted = f"{quote_value(cell)} ({place_of(self._name, cell, self._batches())})"
            if guess.unreadable(pl.Series([cell]))[0]:
                odd_cell = f"column '{self._name}' is text because of {quoted}"
            else:
                doubt = f"column '{self._name}' has values in {guess.unit}, but also {quoted}"
        if isinstance(spelling, NumberSpelling):
            dtype = narrowest_type(spelling.digits(trim(cells)))
        else:
            dtype = DATE if (values == values.dt.truncate("1d")).all() else TIMESTAMP
        return Reading(dtype, _convention(spelling), guess.unit, odd_cell, doubt)

    def _usual_kind(self) -> TypeGuess | None:
        """Return a guess for numbers or for dates, if most of the first values are such."""
        samples = (trim(cells).drop_nulls().head(_SAMPLE_CELLS) for cells in chain([self._sample], self._cells()))
        first = next((sample for sample in samples if len(sample)), None)
        if first is None or first.str.contains("[0-9０-９]").sum() * 2 <= len(first):
            return None
        guesses = (TypeGuess.start(self._options, self._marks, dtype, self._name) for dtype in (FLOAT, TIMESTAMP))
        return next((guess for guess in guesses if guess.unreadable(first).sum() * 2 < len(first)), None)

    def _cells(self) -> Iterable[pl.Series]:
        return (unnamed_column(batch.cells, self._name) for batch in self._batches())


def different_cells(parts: Iterable[pl.Series], limit: int | None = None) -> pl.Series:
    """Return each cell that is not null once, in order of first appearance. Stop reading at `limit` such cells."""
    return different_cells_of(([cells] for cells in parts), 1, limit)[0]


def different_cells_of(parts: Iterable[Iterable[pl.Series]], width: int, limit: int | None) -> list[pl.Series]:
    """Return the `different_cells` of several columns. Each part has some cells of each."""
    found = {place: [pl.Series(dtype=TEXT)] for place in range(width)}
    done = set()
    for part in parts:
        for place, cells in enumerate(part):
            if place not in done:
                found[place].append(cells.alias("").drop_nulls().unique(maintain_order=True))
                if limit and sum(map(len, found[place])) >= limit:
                    found[place] = [pl.concat(found[place]).unique(maintain_order=True)]
                    if len(found[place][0]) >= limit:
                        done.add(place)
        if len(done) == width:
            break
    return [pl.concat(cells).unique(maintain_order=True)[:limit] for cells in found.values()]


class ReadAhead(Generic[Key]):
    """Finds the different cells of one column after another, without a pass over the files for each.

    A step that has asked about many columns will ask about more, so each pass takes as many others along.
    """

    def __init__(self) -> None:
        self._asked: set[tuple[Key, int | None]] = set()
        self._ready: dict[tuple[Key, int | None], pl.Series] = {}

    def cells(
        self, column: Key, limit: int | None, alike: Iterable[Key], read: Callable[[list[Key]], list[pl.Series]]
    ) -> pl.Series:
        """`alike` gives the columns that may be asked about next, and `read` the different cells of some."""
        self._asked.add((column, limit))
        if (column, limit) not in self._ready and len(self._asked) > _FEW_COLUMNS:
            keys = ((other, limit) for other in alike)
            others = (key[0] for key in keys if key not in self._asked and key not in self._ready)
            columns = [column, *islice(others, len(self._asked))]
            with suppress(DataError):  # which may be about a column that nothing uses
                self._ready |= {(one, limit): cells for one, cells in zip(columns, read(columns), strict=True)}
        cells = self._ready.pop((column, limit), None)
        return read([column])[0] if cells is None else cells


def declared_reading(name: str, cells: pl.Series, dtype: pl.DataType, options: ReadOptions) -> Reading:
    """Return how the `cast` step reads these cells as a number or date type. Cells of another kind have no say."""
    cells = cells.alias("")
    guess = TypeGuess.start(options, ",", dtype).learn(cells)
    if guess.is_text or guess.ambiguous_value:
        return Reading(dtype, "", doubt=unclear_cast(name, guess))
    if guess.unit:
        units = units_of(trim(cells.filter(~guess.unreadable(cells)))).drop_nulls().unique(maintain_order=True)
        if len(units) > 1:
            return Reading(dtype, "", doubt=f"column '{name}' has values in {units[0]}, but also in {units[1]}")
    return Reading(dtype, _convention(guess.spelling), guess.unit)


def _convention(spelling: Spelling) -> str:
    return spelling.format if isinstance(spelling, StrftimeSpelling) else spelling.convention


def read_text(cells: pl.Series, dtype: pl.DataType, convention: str, unit: str) -> pl.Series:
    """Read text as a number or date type, with null where it does not fit, or needs a convention and has none.

    >>> read_text(pl.Series(["(€1.200,50)", "$5"]), FLOAT, ",", "€").to_list()
    [-1200.5, None]
    >>> read_text(pl.Series(["1.200", "1,200"]), FLOAT, "", "").to_list()
    [1.2, None]
    """
    cells = cells.alias("")
    if "%" in convention:
        return replace(StrftimeSpelling.of(convention), dtype=dtype).read(cells)[0]
    if dtype.is_temporal():
        return DateTimeSpelling(dtype, convention, told=True, declared=True).read(cells)[0]
    spelling = NumberSpelling(dtype, convention or ".", declared=True, unit=unit)
    if (values := spelling.parse_plain(cells)) is not None:
        return values
    if not convention:
        cells = cells.set(cells.str.contains(",", literal=True).fill_null(False), None)
    values = spelling.read(cells)[0]
    if dtype == FLOAT and len(large := cells.filter(values.abs() >= 2**53).unique()):  # where whole numbers round
        rounded = [not round_trips(digits) for digits in spelling.digits(trim(large))]
        values = values.set(cells.is_in(large.filter(rounded).implode()).fill_null(False), None)
    return values
