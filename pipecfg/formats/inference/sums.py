"""Tells whether a row holds the sums of the rows above it, or of those since an earlier such row."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import polars as pl

from pipecfg.column import FLOAT
from pipecfg.formats.inference.numbers import NumberSpelling
from pipecfg.formats.inference.spellings import trim

_SPELLINGS = [NumberSpelling(FLOAT, mark, declared=True, unit=None) for mark in ".,"]
_SAMPLED = 1000  # cells, that show a column's decimal mark
_MAX_STARTS = 200  # earlier sums, from which a later one may count
_SURE_TERMS, _SURE_SIZE = 5, 100  # sums of so many values, with such a product, need no other sign
_NEAR = 0.02  # of a sum, by which a total of rounded numbers may miss it

Totals = list[tuple[float, int]]  # for each way to read a column, the sum and the number of values


@dataclass
class Fit:
    """How a row's numbers compare with the sums of some rows."""

    agrees: bool = False  # some number is its column's sum, if only of zeros or of one value
    count: int = 0  # the most values that add up to a number other than zero
    is_large: bool = False  # such a sum of several values has two digits, so it is hardly chance
    is_near: bool = False  # some number is nearly its column's sum
    has_other: bool = False  # some number is no sum or mean, but lies among its column's, as a rate or a year does
    has_wrong: bool = False  # some number is none of these

    def adds_up(self) -> bool:
        """Return whether some number is a sum, hardly by chance, and none is wrong."""
        return (self.is_large or self.count > 2) and not self.has_wrong

    def only_adds_up(self) -> bool:
        """Return whether a row without any label holds sums."""
        return self.adds_up() and not self.has_other

    def repeats_one_row(self) -> bool:
        """Return whether the numbers are those of the only row since the last sum, as the subtotal of one row is."""
        return self.count == 1 and not self.has_wrong and not self.has_other

    def holds_sums(self, is_bare: bool, has_sign: bool, has_key: bool) -> bool:
        """Judge a labelled row. The less else shows that it is a total, the less its sums may be due to chance."""
        if self.is_chance(is_bare, has_sign, has_key):
            return False
        if has_sign:
            return self.count > 1 or (self.agrees and not self.has_wrong)
        if is_bare:
            return (self.count > 1 or (self.agrees and not self.has_other)) and not self.has_wrong
        return self.is_large and not self.has_wrong

    def is_chance(self, is_bare: bool, has_sign: bool, has_key: bool) -> bool:
        """Return whether a full, labelled row is data that adds up by chance, as 1, 2, 3 or an early balance does."""
        if has_sign or self.count > 2:
            return False
        is_partial = self.has_other or self.has_wrong
        if is_bare:
            return has_key and (self.count == 1 or (self.count == 2 and is_partial))
        return (is_partial or self.count < 2) if has_key else (is_partial and self.count == 2 and not self.is_large)


class Stated(NamedTuple):
    """A row that may hold sums."""

    numbers: Sequence[str | None]  # as programs write them, for each way to read a column
    above: Totals  # of all rows above it


class Sums:
    """The running sums of a table's columns. A column whose decimal mark is in doubt is added up in both ways."""

    def __init__(self, cells: pl.DataFrame, places: Collection[int], lead: int | None) -> None:
        self._readings = [(place, way) for place in sorted(places) for way in _ways(cells.to_series(place))]
        self._lead = lead  # a column of ids or years, whose numbers prove little
        zero = [(0.0, 0)] * len(self._readings)
        self._all, self._taken, self._unlabelled = zero, zero, zero  # `_taken` are the rows found to be sums
        self._starts, self._last_label = [zero], zero
        self._ranges = [(math.inf, -math.inf)] * len(zero)

    def add(self, cells: pl.DataFrame, asked: pl.Series, usual: pl.Series) -> Iterator[Stated]:
        """Add the next rows, and yield each of those `asked` about. The `usual` ones show a column's range."""
        numbers, above, before = [], [], self._all
        self._all = []
        for index, (place, spelling) in enumerate(self._readings):
            column = cells.to_series(place).alias("")
            values = spelling.read(column)[0]
            values = values.set(~values.is_finite().fill_null(True), None)
            sums, counts = values.fill_null(0).cum_sum(), values.is_not_null().cum_sum()
            earlier = (running.shift(1, fill_value=0).filter(asked) for running in (sums, counts))
            total, count = before[index]
            above.append([(total + more, count + added) for more, added in zip(*earlier, strict=True)])
            numbers.append(spelling.digits(trim(column.filter(asked))).to_list())
            self._all.append((total + sums[-1], count + counts[-1]))
            if len(seen := values.filter(usual).drop_nulls()):
                low, high = self._ranges[index]
                self._ranges[index] = min(low, seen[seen.arg_min() or 0]), max(high, seen[seen.arg_max() or 0])
        for row in range(int(asked.sum())):
            yield Stated([column[row] for column in numbers], [column[row] for column in above])

    def match(self, row: Stated, holds: Callable[[Fit], bool], is_labelled: bool) -> tuple[int | None, list[Fit]]:
        """Return from which earlier sum the row counts, where 0 is the top; or None, and the fits that come near."""
        here, last = _minus(row.above, self._taken), len(self._starts) - 1
        starts = [(last, self._starts[last]), (0, self._starts[0])]
        if is_labelled or self._unlabelled != self._starts[0]:
            starts.append((0, self._unlabelled))
        if is_labelled:
            older = range(last - 1, max(last - _MAX_STARTS, 0), -1)
            starts += [(last, self._last_label), *((at, self._starts[at]) for at in older)]
        near = []
        for index, start in starts:
            if holds(fit := self._fit(row, _minus(here, start), is_labelled)):
                self._taken = _plus(self._taken, _own(row))
                self._unlabelled = self._unlabelled if is_labelled else _minus(self._unlabelled, _own(row))
                self._starts[index + 1 :] = [here]
                return index, [fit]
            if fit.is_near and index in (0, last):
                near.append(fit)
        if is_labelled:
            self._last_label = _plus(here, _own(row))
            if not any(count for _, count in row.above):  # a first row may be the total of all the others
                self._starts.append(self._last_label)
        return None, near

    def fit_of_rest(self, first: Stated) -> Fit:
        """Compare the first row with all the rows below it."""
        return self._fit(first, _minus(_minus(self._all, self._taken), _own(first)), True)

    def _fit(self, row: Stated, totals: Totals, is_labelled: bool) -> Fit:
        fit, ranks = Fit(), dict[int, int]()  # for each column, 0 if it is explained, 1 if it is in range, and else 2
        others = (stated for (place, _), stated in zip(self._readings, row.numbers, strict=True) if place != self._lead)
        counts_lead = is_labelled and not any(others)
        columns = zip(self._readings, row.numbers, totals, self._ranges, strict=True)
        for (place, _), stated, (total, count), (low, high) in columns:
            if stated is None or count < 1 or not math.isfinite(number := _number(stated)):
                continue
            is_near = count > 1 and abs(number - total) <= _NEAR * abs(total)
            if _agrees(stated, total, count) and (counts_lead or place != self._lead):
                rank, fit.agrees = 0, True
                if number:
                    fit.count, fit.is_large = max(fit.count, count), fit.is_large or (count > 1 and abs(number) >= 10)
                    fit.is_near |= count > 1
            elif place == self._lead or number == count or _agrees(stated, total / count, 0) or stated.endswith("e-2"):
                rank = 0  # a count, a mean or a percentage
            elif is_near and number in (1, 100):
                rank = 0  # rounded shares
            else:
                rank = 1 if low <= number <= high else 2
                fit.is_near |= is_near and rank == 2
            ranks[place] = min(rank, ranks.get(place, rank))
        fit.has_other, fit.has_wrong = 1 in ranks.values(), 2 in ranks.values()
        return fit


def sure_sums(cells: pl.DataFrame, places: Collection[int], has_end: bool = True) -> list[int]:
    """Return a whole table's first or last row if it holds too many sums for chance, and any subtotals with it."""
    texts = (cells.to_series(place).alias("") for place in places)
    columns = [way.read(column)[0].fill_null(0) for column in texts for way in _ways(column)[:1]]
    for end in [0, cells.height - 1][: 1 + has_end]:
        for levels in (1, 2, 3):  # each level of subtotals repeats the sum
            summed = [values for values in columns if _sums_the_others(values, end, levels)]
            terms = sum(int((values != 0).sum()) - 1 for values in summed)
            if terms >= _SURE_TERMS and math.prod(values[end] for values in summed) >= _SURE_SIZE:
                exact = [values for values in summed if values[end] != 100]  # shares are rounded
                return sorted({end, *(_subtotals(exact, end) if exact and levels > 1 else ())})
    return []


def _sums_the_others(values: pl.Series, end: int, levels: int) -> bool:
    is_largest = 10 <= (number := values[end]) < math.inf and (values >= number).sum() == 1
    return is_largest and _agrees(f"{number:.15g}", (values.sum() - number) / levels, 0)


def _subtotals(columns: Sequence[pl.Series], total: int) -> list[int]:
    """Return the rows that hold the sums of their neighbours, if the remaining ones add up to the total."""
    for is_below in (False, True):
        runs = [values.cum_sum(reverse=is_below) for values in columns]
        fits = (
            (run + values).round(6).is_in(run.round(6).implode()) for run, values in zip(runs, columns, strict=True)
        )
        found = (reduce(and_, fits) & reduce(or_, (values != 0 for values in columns))).scatter(total, True)
        if all(math.isclose(values.filter(~found).sum(), values[total]) for values in columns):
            return found.arg_true().to_list()
    return []


def _ways(cells: pl.Series) -> list[NumberSpelling]:
    """Return the spellings that read the most of a column's first cells, but only one if they read them alike."""
    first = cells.drop_nulls().head(_SAMPLED).alias("")
    if not first.str.contains("[.,]").any():
        return _SPELLINGS[:1]
    counts = [spelling.read(first)[0].count() for spelling in _SPELLINGS]
    return [spelling for spelling, count in zip(_SPELLINGS, counts, strict=True) if count == max(counts) > 0]


def _own(row: Stated) -> Totals:
    return [(number, 1) if math.isfinite(number) else (0.0, 0) for number in map(_number, row.numbers)]


def _number(stated: str | None) -> float:
    try:
        return float(stated or "")
    except ValueError:  # such as 1e3%
        return math.nan


def _plus(one: Totals, other: Totals) -> Totals:
    return [(left[0] + right[0], left[1] + right[1]) for left, right in zip(one, other, strict=True)]


def _minus(one: Totals, other: Totals) -> Totals:
    return _plus(one, [(-total, -count) for total, count in other])


def _agrees(stated: str, total: float, count: int) -> bool:
    """Compare a stated number with a sum of so many values, which may have been rounded to as many decimals."""
    last_place = min(int(Decimal(stated).as_tuple().exponent), 0)
    rounding = 10.0**last_place / 2 * (1 + math.sqrt(count) * (last_place < 0))
    return math.isclose(float(stated), total, rel_tol=1e-11, abs_tol=rounding)
