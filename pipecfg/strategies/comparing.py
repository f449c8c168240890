"""Compares two tables, for the step `compare` and for `pipecfg diff`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_

import polars as pl

from pipecfg.column import EMPTY, TEXT, find_column
from pipecfg.databases.column_types import cast_lossless
from pipecfg.errors import DataError, UsageError
from pipecfg.plugins import strategy
from pipecfg.protocols import StrategyContext
from pipecfg.spec.scalars import as_text
from pipecfg.strategies.arguments import Names, about, find_columns, listed
from pipecfg.tables.combining import shared_type, widen
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.printing import printable
from pipecfg.tables.rules import quoted
from pipecfg.tables.table import LazyTable, to_table, unknown_table
from pipecfg.write.description import comparable, format_key, gathered

_OUTPUTS = ("status", "column", "old", "new")
Pair = tuple[pl.Series, pl.Series]  # of the new table and of the old


class RepeatedKey(DataError):
    """A key does not tell a table's rows apart."""


class Comparison:
    """How a new table differs from an old one in the columns that both have. Rows are given by their places.

    Rows are paired by the `key`, in which a null equals a null. Without one, only equal rows are paired.
    """

    def __init__(self, new: pl.DataFrame, old: pl.DataFrame, key: Sequence[str] | None) -> None:
        self.new, self.old, self.key = new, old, key
        self.shared = shared_names(new.columns, old.columns)
        self._values = {name: _in_one_type(new[name], old[theirs]) for name, theirs in self.shared.items()}
        self.paired_new, self.paired_old = self._equal_rows() if key is None else self._by_key(key)
        self.added, self.removed = _others(self.paired_new, new.height), _others(self.paired_old, old.height)
        cells = {} if key is None else self._differences(self.paired_new, self.paired_old, without=key)
        self.cells = {name: differs for name, differs in cells.items() if differs.any()}  # for each pair of rows
        self.changed = _any(list(self.cells.values()), len(self.paired_new)).arg_true()  # the places among the pairs

    def _by_key(self, key: Sequence[str]) -> Pair:
        pairs, hashes = [self._values[name] for name in key], list[pl.Series]()
        for side, (rows, which) in enumerate([(self.new, "new"), (self.old, "old")]):
            keys = _frame([pair[side] for pair in pairs]) if pairs else pl.zeros(rows.height, eager=True).to_frame()
            if (own := keys.hash_rows()).n_unique() == rows.height:
                hashes.append(own)
            elif (repeated := keys.filter(keys.is_duplicated())).height:
                example = format_key(repeated.rename(dict(zip(keys.columns, key, strict=False))))
                raise RepeatedKey(f"{quoted(key)} is repeated in the {which} table ({example})")
        if all(ours.equals(theirs) for ours, theirs in pairs):
            return (places := _places(min(self.new.height, self.old.height))), places
        # One number is far quicker to join by than several columns. Two keys may share it, so the pairs are verified.
        found = places_among([(hashes[0], hashes[1])] if len(hashes) == 2 else pairs)
        ours, theirs = found.is_not_null().arg_true(), found.drop_nulls()
        is_same = ~_any([_at(new, ours).ne_missing(_at(old, theirs)) for new, old in pairs], len(ours))
        return ours.filter(is_same), theirs.filter(is_same)

    def _equal_rows(self) -> Pair:
        """Pair the rows that are equal: those at the same place, then by their values, and then by rounded floats."""
        ours = theirs = _places(min(self.new.height, self.old.height) if self.shared else 0)
        paired = ours.clear(), theirs.clear()
        has_floats = any(values.dtype.is_float() for values, _ in self._values.values())
        # Two near values that round apart at one number of digits do not at the next.
        attempts: list[int | None] = [None, 8, 7] if has_floats else [None] if self.shared else []
        while True:
            is_equal = ~_any(list(self._differences(ours, theirs).values()), len(ours))
            paired = pl.concat([paired[0], ours.filter(is_equal)]), pl.concat([paired[1], theirs.filter(is_equal)])
            free = _others(paired[0], self.new.height), _others(paired[1], self.old.height)
            if not (attempts and len(free[0]) and len(free[1])):
                return paired
            digits = attempts.pop(0)
            hashes = (self._hashes(side, places, digits) for side, places in enumerate(free))
            found = places_among(list(zip(*hashes, strict=True)))
            ours, theirs = free[0].filter(found.is_not_null()), free[1].gather(found.drop_nulls())

    def _hashes(self, side: int, places: pl.Series, digits: int | None) -> Pair:
        """Return a hash of each of these rows, and how many rows before it have the same."""
        columns = (_at(pair[side], places) for pair in self._values.values())
        rounded = [
            values.round(11).round_sig_figs(digits) if digits and values.dtype.is_float() else values
            for values in columns
        ]
        hashes = _frame(rounded).hash_rows()
        if hashes.n_unique() == len(hashes):
            return hashes, pl.zeros(len(hashes), pl.Int64, eager=True)
        return hashes, hashes.to_frame("hash").select(pl.int_range(pl.len()).over("hash")).to_series()

    def _differences(self, ours: pl.Series, theirs: pl.Series, without: Sequence[str] = ()) -> dict[str, pl.Series]:
        values = ((name, pair) for name, pair in self._values.items() if name not in without)
        return {name: differs(_at(new, ours), _at(old, theirs)) for name, (new, old) in values}

    def distances(self, name: str) -> pl.Series:
        """Return how far a column's numbers have moved in each changed row; null for other values."""
        new, old = self._values[name]
        if not new.dtype.is_numeric():
            return pl.repeat(None, len(self.changed), dtype=pl.Float64, eager=True)
        new, old = new.gather(self.paired_new[self.changed]), old.gather(self.paired_old[self.changed])
        return (new.cast(pl.Float64).fill_null(0) - old.cast(pl.Float64).fill_null(0)).abs()

    def to_frame(self) -> pl.DataFrame:
        """Return a row for each row that is added or removed, and for each changed cell."""
        key = self.key or ()

        def rows(side: int, places: pl.Series, status: str, *cell: pl.Expr) -> pl.DataFrame:
            keys = (self._values[name][side].gather(places) for name in key)
            texts = (pl.lit(status), *(cell or [pl.lit(None, TEXT)] * 3))
            found = _frame([places.cast(pl.Int64) + side * self.new.height, *keys])
            return found.with_columns(text.alias(name) for name, text in zip(_OUTPUTS, texts, strict=True))

        parts = [rows(0, self.added, "added"), rows(1, self.removed, "removed")]
        for name, is_changed in self.cells.items():
            ours, theirs = self.paired_new.filter(is_changed), self.paired_old.filter(is_changed)
            old, new = _texts(gathered(self.old[self.shared[name]], theirs)), _texts(gathered(self.new[name], ours))
            parts.append(rows(0, ours, "changed", pl.lit(name), pl.lit(old), pl.lit(new)))
        found = pl.concat(parts).sort("0", maintain_order=True).drop("0")
        return pl.DataFrame([values.alias(name) for values, name in zip(found, (*key, *_OUTPUTS), strict=True)])


def shared_names(new: Sequence[str], old: Sequence[str]) -> dict[str, str]:
    """Return the old table's name for each new column that it has, in any letter case if only one fits."""
    shared: dict[str, str] = {}
    for name in new:
        with suppress(UsageError):
            if (theirs := find_column(name, old)) == name or (theirs not in new and theirs not in shared.values()):
                shared[name] = theirs
    return shared


def places_among(keys: Sequence[Pair]) -> pl.Series:
    """Return for each new row the place of an old row with the same keys, or null."""
    ours, theirs = (_frame(side) for side in zip(*keys, strict=True))
    found = ours.join(theirs.with_row_index(), on=ours.columns, how="left", nulls_equal=True, maintain_order="left")
    return found["index"]


def differs(new: pl.Series, old: pl.Series) -> pl.Series:
    """Return for each pair of values of one type whether they differ. Floats are equal to nine digits."""
    unequal = new.ne_missing(old)
    if new.dtype.is_float() and unequal.any():
        is_residue = ((new == 0) | (old == 0)) & ((new - old).abs() < 1e-12)  # as of 0.1 + 0.2 - 0.3
        return unequal & ~(new.is_close(old, rel_tol=1e-9) | is_residue).fill_null(False)
    return unequal


def _in_one_type(new: pl.Series, old: pl.Series) -> Pair:
    new, old = new.alias(""), old.alias("")
    if new.dtype == old.dtype:
        return (new.cast(TEXT), old.cast(TEXT)) if new.dtype == EMPTY else (new, old)
    try:
        return comparable(new, old)
    except DataError:
        return _texts(new), _texts(old)


def _texts(values: pl.Series) -> pl.Series:
    values = values.alias("")
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Duration):
        items = printable(values.to_frame("it")).to_series().to_list()
        return pl.Series([None if item is None else as_text(item) for item in items], dtype=TEXT)
    return cast_lossless(values, TEXT)


def _frame(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Return the columns named by their position, since Polars takes a name such as * for a pattern."""
    return pl.DataFrame([values.alias(str(place)) for place, values in enumerate(columns)])


def _places(count: int) -> pl.Series:
    return pl.int_range(count, dtype=pl.get_index_type(), eager=True)


def _at(values: pl.Series, places: pl.Series) -> pl.Series:
    """Return the values at these places, which are all different. Mostly they are the first ones, in order."""
    is_head = not len(places) or (places[-1] == len(places) - 1 and places.is_sorted())
    return values.head(len(places)) if is_head else values.gather(places)


def _others(places: pl.Series, count: int) -> pl.Series:
    if len(places) == count:
        return places.clear()
    return pl.ones(count, pl.Int8, eager=True).scatter(places, 0).cast(pl.Boolean).arg_true()


def _any(masks: Sequence[pl.Series], count: int) -> pl.Series:
    return reduce(or_, masks, pl.repeat(False, count, eager=True))


def _with_one_key(input: LazyTable, table: LazyTable, key: Names) -> tuple[list[str], LazyTable, LazyTable]:
    """Return the key's columns, and the two tables with those in the same types."""
    names = listed(key, input.columns)
    if not names:
        raise UsageError("'compare' needs a 'key': the columns that identify a row", "key")
    new, old = (reduce(LazyTable.assuming, names, rows) if rows.open else rows for rows in (input, table))

    def widened(ours: Plan, theirs: Plan) -> Plan:
        outputs = ours.kept()
        for name in find_columns(list(names), ours.columns):
            if name in _OUTPUTS:
                raise UsageError(f"'compare' gives a column '{name}' itself; rename the key in both tables", name)
            ours.require_keys([name])
            both = [(name, ours.columns[name]), (name, theirs.columns[find_column(name, theirs.columns)])]
            outputs[name] = widen(outputs[name], shared_type(both, "cast one of them to compare"))
        return Select(ours, outputs)

    with about("key"):
        new, old = new.then(widened, old), old.then(widened, new)
    return find_columns(list(names), new.columns), new, old


def _check_compare(context: StrategyContext, input: LazyTable, table: LazyTable, key: Names) -> LazyTable:
    names, new, _ = _with_one_key(input, table, key)
    keys: Mapping[str, pl.DataType | None] = {name: new.columns[name] if new.types_known else None for name in names}
    return unknown_table(context.spec, {**keys, **dict.fromkeys(_OUTPUTS, TEXT)})


@strategy(effects=False, check=_check_compare)
def compare(context: StrategyContext, input: LazyTable, table: LazyTable, key: Names) -> LazyTable:
    """List how the input differs from an older `table`, pairing their rows by `key`.

    The output has the key and a `status`: `added`, `removed` or `changed`. A changed row gives a row for each changed
    cell, with its `column` and its `old` and `new` value as text. Floats are equal to nine digits, and a null equals a
    null. A repeated key is an error. A column that only one table has is named in a warning, and not compared.

    - compare: {table: "context:orders", key: id}
    """
    names, new, old = _with_one_key(input, table, key)
    old.schedule(None)  # so that one pass computes both
    try:
        found = Comparison(new.collect(), old.collect(), names)
    except RepeatedKey as error:
        raise DataError(f"{error}; add to 'key', or keep one row for each, as `distinct` does") from None
    for rows, shared, which in ((new, found.shared.keys(), "new"), (old, found.shared.values(), "old")):
        if (own := [name for name in rows.columns if name not in shared]) and len(found.paired_new):
            context.note(f"only the {which} table has {quoted(own)}, which is not compared")
    return to_table(found.to_frame())
