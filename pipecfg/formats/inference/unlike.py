"""Finds the rows of a table that are unlike the others. There are three signs of one:

1. It has text in a column of numbers or dates where hardly any other row has. Two such columns count twice.
2. It holds the sums of the rows above it, or of those since the last such row.
3. It lacks a value that the other rows have.

It takes two signs, or one and a total's label. A first or last row without the leading number or date needs no more.
Nor does one that holds many sums, the headings of sections if the table begins with one, or last rows below a gap.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import reduce
from operator import add, methodcaller, or_

import polars as pl

from pipecfg.formats.inference.sheets import Row
from pipecfg.formats.inference.signs import (
    SUMMARY_ROWS,
    is_bare_label,
    is_label,
    is_statistic,
    is_text,
    is_trailer,
    labels_in,
    stands_for_all,
    texts_in,
)
from pipecfg.formats.inference.spellings import USUAL_NULLS
from pipecfg.formats.inference.sums import Fit, Stated, Sums, sure_sums
from pipecfg.formats.options import ReadOptions

PART_CELLS = 1_000_000  # "the other rows" are those in the same part of a large table
_HARDLY_ANY = 0.02  # of the rows
_SAMPLED = 60  # cells, that show whether a column holds values
_MAX_GAPS = 1000  # rows of a part that lack a value; more than these are not held against the sums
_MAX_STATISTICS = 12  # last rows, among which a mean or the like is looked for
_NO_VALUE = r"^[\s\-–—.:?*/_=]*$"


class Kind(Enum):
    TOTAL = "total"
    NOTE = "note"  # a single cell of text
    BLANK = "blank"  # it only has notes beside the table
    ODD = "odd row"  # it may be data


@dataclass
class Mark:
    index: int  # among the table's rows
    row: Row
    kind: Kind
    problem: str = ""  # why an odd row is one, as the end of a sentence
    may_be_names: bool = False


@dataclass
class _Labelled:
    """A row with a total's label. What it is may depend on the other such rows."""

    mark: Mark
    stated: Stated
    has_sign: bool  # other than its sums
    has_key: bool  # it begins with a date of its own, or with the next id
    start: int | None  # see `Sums.match`
    is_near: bool

    @property
    def label(self) -> str:
        return next(filter(is_label, self.mark.row.cells)).strip()

    @property
    def is_dated(self) -> bool:
        return self.mark.row.kind(0) == "date"

    @property
    def form(self) -> tuple[bool, bool]:
        """Return whether the label is bare, and whether it begins with the word. Subtotals are labelled alike."""
        return is_bare_label(self.label), is_label(self.label.split()[0])


def find_unlike(
    batches: Iterable[pl.DataFrame], names: Sequence[str], options: ReadOptions, is_whole: bool = True, apart: int = 0
) -> tuple[list[Mark], int]:
    """Return the marked rows among these cells of text, in order, and the number of rows.

    So many last rows stand `apart`, as `count_apart` has found.
    """
    marks: dict[int, Mark] = {}
    labelled: list[_Labelled] = []
    sums, height, cells = None, 0, pl.DataFrame()
    has_end = is_whole and options.footer is None
    first: _Labelled | None = None
    for cells, is_last in _parts(batches, max(PART_CELLS // len(names), 1000)):
        has_start = is_whole and not height and options.header_rows is None
        part = _Part(cells, names, options, has_start, is_last and has_end)
        if is_whole and not height:
            part.find_lone_signs(is_last, has_end)
        sums = sums or Sums(cells, part.number_columns, part.lead)
        labelled += part.find_sums(sums, height)
        first = first or part.first_of_all
        marks |= {mark.index: mark for mark in part.marks(height)}
        height += cells.height
    if sums and first and sums.fit_of_rest(first.stated).adds_up():
        marks[0] = first.mark
    if sums and labelled:
        last = next(index for index in reversed(range(height)) if index not in marks)
        marks |= {mark.index: mark for mark in _judge(labelled, sums, last, is_whole, has_end)}
        totals = [row for row in labelled if row.start is not None and row.mark.index in marks]
        if has_end and totals and totals[-1].start == 0 and is_bare_label(totals[-1].label):
            below = range(totals[-1].mark.index + 1, height)
            for index in below if len(below) < SUMMARY_ROWS and below.start > 2 else ():  # such as a mean or a tax
                marks.setdefault(index, Mark(index, row_at(cells, index - height), Kind.ODD, "stands below the total"))
    for index in range(height)[height - min(apart, cells.height) :] if has_end else ():
        problem = "stands below a blank row, and lacks a value that the rows above have"
        marks.setdefault(index, Mark(index, row_at(cells, index - height), Kind.ODD, problem))
    return [marks[index] for index in sorted(marks)], height


def _judge(labelled: Sequence[_Labelled], sums: Sums, end: int, is_whole: bool, has_end: bool) -> Iterator[Mark]:
    """Yield those of the labelled rows that are no data. `end` is the last row that is not marked otherwise."""
    counts = Counter(row.label for row in labelled)
    held = Counter(row.label for row in labelled if row.start is not None)
    # Where a label is a category, as in Total, Men and Women, its row may hold a sum by chance.
    categories = {label for label, count in counts.items() if count > 2 and held[label] * 2 < count}
    rows = [row for row in labelled if row.has_sign or row.label not in categories]
    last = [row for row in rows[-1:] if has_end and row.mark.index == end]
    undated = [row for row in last if not (row.has_key or row.is_dated)]  # a booking's payee may be called TOTAL
    is_unproven = any(row.start is None and is_bare_label(row.label) for row in undated)
    has_subtotals = any(row.start is not None and not row.has_sign and row.mark.index < end for row in rows)
    forms = Counter({row.label: row.form for row in rows}.values())
    for row in rows:
        may_be_subtotal = is_bare_label(row.label) or held[row.label] or forms[row.form] > 1
        mark, fit = row.mark, sums.fit_of_rest(row.stated) if is_whole and not row.mark.index else Fit()
        sums_the_rest = fit.count > 1 and not fit.has_wrong
        is_booking = row.is_dated and not row.has_sign and not is_bare_label(row.label)
        if row.start is not None and is_booking and held.total() == 1 and mark.index < end:
            mark.problem = "holds the sums of the rows above it"  # perhaps by chance, since no later row has a total
        elif row.start is not None or (sums_the_rest and (row.has_sign or is_bare_label(row.label))):
            mark.kind = Kind.TOTAL
        elif sums_the_rest:  # Total revenue, above costs and profit
            mark.problem = "holds the sums of the rows below it"
        elif row.has_sign or row.is_near or (may_be_subtotal and (has_subtotals or is_unproven)):
            mark.problem = "is labelled as a total, but does not hold the sums of the rows above it"
        else:
            continue
        yield mark


class _Part:
    """Consecutive rows of a table, with a mask of them for each sign."""

    def __init__(
        self, cells: pl.DataFrame, names: Sequence[str], options: ReadOptions, has_start: bool, has_end: bool
    ) -> None:
        self._cells, self._names, self._rejects = cells, names, options.rejects
        self._none = pl.repeat(False, cells.height, eager=True)
        cell = pl.all().str.strip_chars()
        lacks = cell.str.contains(_NO_VALUE) | cell.is_in([*USUAL_NULLS, *options.nulls])
        self._gaps = cells.select(lacks.fill_null(True)).get_columns()
        self._sizes = len(names) - self._count(self._gaps)
        self._labelled = self._with_labels()
        self._single = (self._sizes == 1) & (len(names) > 1)
        # Labels of sections and totals are not what the other rows are like, unless most rows are such.
        few = [mask for mask in (self._single, self._labelled) if mask.sum() * 2 <= cells.height + 1]
        self._apart = self._any([self._sizes == 0, *few])
        types = {name.casefold(): kind for name, kind in options.types}
        self._declared = [place for place, name in enumerate(names) if name.casefold() in types]
        self._texts: dict[int, pl.Series] = {}
        self.number_columns: list[int] = []
        for place, name in enumerate(names):
            self._classify(place, types.get(name.casefold()) == "text")
        first = next((place for place, gaps in enumerate(self._gaps) if not gaps.all()), None)
        self.lead = first if first in self._texts and len(names) > 1 else None
        last = range(cells.height)[-_MAX_STATISTICS:] if has_end else ()
        self._statistics = self._mask([index for index in last if is_statistic(row_at(cells, index))])
        self._trailer = self._mask([index for index in last[-1:] if is_trailer(row_at(cells, index))])
        ends = [index for index, is_end in ((0, has_start), (cells.height - 1, has_end)) if is_end]
        self._of_all = self._mask([index for index in ends if stands_for_all(row_at(cells, index))])
        self.first_of_all: _Labelled | None = None  # such a first row, which may hold the sums of the others
        self._at_ends = self._without_lead(has_start, has_end)
        self._apart |= self._at_ends
        self._summed = self._sure_sums = self._headings = self._none

    def find_lone_signs(self, is_all: bool, has_end: bool) -> None:
        """Note the rows of a table's first part for which one sign is enough."""
        cells, places = self._cells, [place for place in self.number_columns if place != self.lead]
        if is_all:
            self._sure_sums = self._mask(sure_sums(cells, places, has_end))
        has_number = self._any(cells.to_series(place).is_not_null() for place in self.number_columns)
        bare = self._sizes.is_between(1, 2) & ~has_number
        is_list = cells.to_series(0).is_sorted() and not cells.to_series(0).has_nulls()  # of names, some without values
        if places[1:] and bare[0] and not bare[-1] and 1 < bare.sum() <= len(bare) / 2 and not is_list:
            self._headings = bare

    def find_sums(self, sums: Sums, offset: int) -> list[_Labelled]:
        """Note which rows without a label hold sums, and return those with one."""
        texts, lacks = self._signs()
        has_sign = (texts > 0) | lacks | self._at_ends
        gappy = self._any(gaps for gaps in self._gaps if gaps.sum() * 2 <= len(gaps))
        asked = self._labelled | self._of_all | has_sign | (gappy if gappy.sum() <= _MAX_GAPS else self._none)
        found, summed, repeats = [], list[int](), list[int]()
        has_labels = self._labelled.any()
        for index, stated in zip(asked.arg_true(), sums.add(self._cells, asked, ~self._apart), strict=True):
            if self._labelled[index]:
                row = row_at(self._cells, index)
                has_key = self._has_key(index, row)
                facts = any(map(is_bare_label, row.cells)), has_sign[index], has_key
                start, near = sums.match(stated, methodcaller("holds_sums", *facts), True)
                is_near = not all(fit.is_chance(*facts) for fit in near)
                mark = Mark(offset + index, row, Kind.ODD, may_be_names=_may_be_names(row, texts[index]))
                found.append(_Labelled(mark, stated, has_sign[index], has_key, start, is_near))
            elif self._of_all[index] and not offset + index:
                mark = Mark(0, row_at(self._cells, 0), Kind.ODD, "holds the sums of the rows below it")
                self.first_of_all = _Labelled(mark, stated, False, False, None, False)
            elif sums.match(stated, Fit.adds_up if self._of_all[index] else Fit.only_adds_up, False)[0] is not None:
                summed.append(index)
            elif not has_labels and index - 2 in (-1, *summed[-1:], *repeats[-1:]):
                repeats += [index] * (sums.match(stated, Fit.repeats_one_row, False)[0] is not None)
        gaps = {tuple(gaps[index] for gaps in self._gaps) for index in summed} if repeats else set()
        summed += [index for index in repeats if tuple(column[index] for column in self._gaps) in gaps]
        self._summed = self._mask(summed)
        self._apart |= self._summed
        return found

    def marks(self, offset: int) -> Iterator[Mark]:
        """Yield the marked rows that have no total's label."""
        texts, lacks = self._signs()
        named = self._statistics | self._trailer
        signs = texts + self._count([lacks, self._summed, self._summed & self._of_all, named])
        is_alone = self._trailer & (self._cells.height == 1)  # as on a day without rows
        marked = ((signs > 1) | self._at_ends | is_alone) & ~self._labelled
        # A cell that does not fit a declared type has an error of its own, or goes to `rejects`.
        misfits = self._any(self._texts[place] for place in self._declared if place in self._texts)
        for index in ((marked | ((self._sure_sums | self._headings) & ~self._labelled)) & (self._sizes > 0)).arg_true():
            row = row_at(self._cells, index)
            is_note = marked[index] and len(row.filled) == 1 and is_text(*row.filled.values())
            if misfits[index] and (self._rejects or not is_note):
                continue
            kind = Kind.NOTE if is_note else Kind.ODD
            yield Mark(
                offset + index, row, kind, self._problem(index), marked[index] and _may_be_names(row, texts[index])
            )
        for index in self._cells.select(pl.all_horizontal(pl.all().is_null())).to_series().arg_true():
            yield Mark(offset + index, Row(()), Kind.BLANK)

    def _has_key(self, index: int, row: Row) -> bool:
        if self.lead is None or not index:
            return False
        own, above = row.cells[self.lead], self._cells[index - 1, self.lead] or ""
        if row.kind(self.lead) == "date":
            return own != above
        return own.isdecimal() and above.isdecimal() and Decimal(own) - Decimal(above) == 1

    def _problem(self, index: int) -> str:
        if self._summed[index]:
            return "holds the sums of the rows above it"
        if self._sure_sums[index]:
            return "holds the sums of other rows"
        if self._trailer[index]:
            return "looks like a trailer"
        if places := [place for place, texts in self._texts.items() if texts[index]]:
            return f"has text in '{self._names[places[0]]}', unlike the other rows"
        if self._headings[index]:
            return "looks like the heading of a section"
        lacking = (place for place, gaps in enumerate(self._gaps) if gaps[index] and gaps.sum() * 2 <= len(gaps))
        return f"has no '{self._names[next(lacking, self.lead or 0)]}', unlike the other rows"

    def _signs(self) -> tuple[pl.Series, pl.Series]:
        """Return for each row in how many columns it has rare text, and whether it lacks what the others have."""
        usual = ~(self._apart | self._statistics)
        size, texts, lacks = int(usual.sum()), [], []
        for place, mask in self._texts.items():
            count = int((mask & usual).sum())
            values = int((~self._gaps[place] & usual).sum()) - count
            if values > 1 and count <= 1 + values * _HARDLY_ANY:
                texts.append(mask)
        for gaps in self._gaps:
            count = int((gaps & usual).sum())
            if count <= size * _HARDLY_ANY and size:
                lacks.append(gaps)
            elif count <= 1 + size * _HARDLY_ANY and size > 2:  # a row is not among its own others
                lacks.append(gaps & usual)
        return self._count(texts), self._any(lacks)

    def _classify(self, place: int, is_declared_text: bool) -> None:
        """Note whether the column holds values, and where it has text if so."""
        cells, filled = self._cells.to_series(place), ~self._gaps[place]
        usual = cells.filter(filled & ~self._apart)
        sample = Row(usual.gather_every(len(usual) // _SAMPLED + 1).to_list())
        values = len(sample.values)
        if not values or values * 3 < len(sample.cells):
            return
        if "number" in map(sample.kind, sample.values):
            self.number_columns.append(place)
        if not is_declared_text and values >= 0.8 * (len(sample.cells) - sum(map(is_text, sample.cells))):
            self._texts[place] = cells.is_in(texts_in(cells)).fill_null(False) & filled

    def _with_labels(self) -> pl.Series:
        masks = [cells.is_in(found).fill_null(False) for cells in self._cells if (found := labels_in(cells))]
        if not masks:
            return self._none
        digits = self._cells.select(pl.all().str.contains(r"^(?:[^A-Za-z]*|[A-Z]{0,3}\$? ?|kr\.? ?)[0-9]"))
        return self._any(masks) & self._any(column.fill_null(False) for column in digits) & (self._sizes > 1)

    def _without_lead(self, has_start: bool, has_end: bool) -> pl.Series:
        """Return a mask of the first and last rows that lack the number or date with which the others begin."""
        if self.lead is None:
            return self._none
        texts = self._texts[self.lead]
        has_lead = ~(texts | self._gaps[self.lead])
        above, below = has_lead.cum_sum() == 0, has_lead.cum_sum(reverse=True) == 0
        explained = self._apart & (texts | ~self._single)
        between = ~(above | below | explained)
        size = int(between.sum())
        if size < 2 or (between & ~has_lead).sum() > size * _HARDLY_ANY + (size >= 10):
            return self._none
        # Many such rows are data that was sorted, unless one is a mean, or their words are labels:
        # those of short rows, or different ones in place of dates.
        has_dates = row_at(self._cells, has_lead.arg_true()[0]).kind(self.lead) == "date"
        is_own = self._cells.to_series(self.lead).is_unique() if has_dates else self._none
        are_labels = texts & (is_own | (self._sizes < self._sizes.filter(between).median()))
        ends = [end for end, has_it in ((above, has_start), (below, has_end)) if has_it]
        few = (end for end in ends if (end & ~explained & ~are_labels).sum() < min(3, size))
        return self._any([*few, below] if (below & self._statistics).any() else few)

    def _any(self, masks: Iterable[pl.Series]) -> pl.Series:
        return reduce(or_, masks, self._none)

    def _count(self, masks: Iterable[pl.Series]) -> pl.Series:
        return reduce(add, (mask.cast(pl.Int32) for mask in masks), self._none.cast(pl.Int32))

    def _mask(self, indexes: Sequence[int]) -> pl.Series:
        return self._none.clone().scatter(indexes, True) if indexes else self._none


def _may_be_names(row: Row, texts: int) -> bool:
    return len(row.words) > max(len(row.values), 1) and (texts > 1 or not row.values)


def row_at(cells: pl.DataFrame, index: int) -> Row:
    return Row([cell or "" for cell in cells.row(index)])


def _parts(batches: Iterable[pl.DataFrame], size: int) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Cut the rows alike however they were batched, and say of each part whether it is the last, and so the longest."""
    held: list[pl.DataFrame] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += batch.height
        while count >= 2 * size:
            rows = pl.concat(held)
            yield rows.head(size).rechunk(), False
            held, count = [rows.slice(size)], count - size
    if count:
        yield pl.concat(held, rechunk=True), True
