"""`pipecfg diff`: how each target would differ after a run, or after the runs of two versions."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import polars as pl

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.column import DATE, EMPTY, INTEGER, TEXT, type_name
from pipecfg.errors import DataError, UsageError
from pipecfg.preview.excerpts import Excerpt, Rows, excerpts
from pipecfg.preview.rehearsal import Rehearsal
from pipecfg.preview.report import Block, Grid, Heading, Report, Row, cell, is_number, masked, plain_rows
from pipecfg.preview.targets import Key, Tables, Target, targets_of
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import Secrets
from pipecfg.strategies.comparing import Comparison, RepeatedKey, differs, shared_names
from pipecfg.text import counting

SHOWN_CHANGES, SHOWN_OTHERS, SHOWN_COLUMNS, SHOWN_TARGETS = 5, 3, 7, 10
_SIGNS = {"changed": "~", "added": "+", "removed": "-"}
Number = int | float | Decimal


@dataclass(frozen=True)
class ColumnDiff:
    """A column that differs. A type is None where the table lacks the column, and a total unless it has numbers."""

    column: str
    type_before: str | None
    type_after: str | None
    total_before: Number | None
    total_after: Number | None
    changed: int  # in so many of the paired rows


@dataclass(frozen=True)
class RowDiff:
    status: Literal["changed", "added", "removed"]
    old: Row | None
    new: Row | None
    changed: list[str] = field(default_factory=list)  # the columns


@dataclass(frozen=True)
class TargetDiff:
    """A file, a sheet, a folder or a table that differs. One that holds no table has no rows."""

    target: str
    status: Literal["created", "changed", "deleted"]
    added: int = 0
    removed: int = 0
    changed: int = 0
    rows_before: int | None = None
    rows_after: int | None = None
    key: list[str] | None = None  # by which rows were paired; None if they were compared whole
    columns: list[ColumnDiff] = field(default_factory=list)
    rows: list[RowDiff] = field(default_factory=list)  # a few, with the largest differences
    note: str = ""


@dataclass(repr=False)
class Diff(Report):
    """The targets that differ, those with the most rows first."""

    targets: list[TargetDiff]
    unchanged: list[str]
    base: str | None = None

    def __iter__(self) -> Iterator[TargetDiff]:
        return iter(self.targets)

    @property
    def differs(self) -> bool:
        return bool(self.targets)

    def data(self) -> object:
        return self.targets

    def blocks(self) -> Iterator[Block]:
        for target in self.targets[:SHOWN_TARGETS]:
            yield Heading(f"{target.target}: {_summary(target)}")
            yield from [f"  {target.note}"] if target.note else ()
            yield from filter(None, [_column_grid(target), _row_grid(target)])
        if others := self.targets[SHOWN_TARGETS:]:
            yield Grid([f"{len(others):,} more", ""], [[target.target, _summary(target)] for target in others])
        if not self.targets:
            finding = f"No difference from {self.base}" if self.base else "No target would change"
            yield finding + (", except by the steps below." if self.left_out and not self.base else ".")


class Differ:
    """Compares what the targets hold after a rehearsal with what they hold now, or after another one."""

    def __init__(self, key: Sequence[str], secrets: Secrets) -> None:
        self._key, self._secrets = tuple(key), secrets
        self._found, self._unchanged, self._notes = list[TargetDiff](), list[str](), list[str]()
        self._columns: dict[str, None] = {}  # of all tables, until one has the key that was asked for
        self._has_key = not key

    def compare_targets(self, before: Rehearsal | None, after: Rehearsal) -> None:
        ours, theirs = targets_of(after), targets_of(before) if before else {}
        only_ours, only_theirs = (
            [own for place, own in one.items() if place not in other] for one, other in ((ours, theirs), (theirs, ours))
        )
        pairs = [(theirs.get(place, target), target) for place, target in (theirs | ours).items()]
        if len(only_ours) == len(only_theirs) == 1 and only_ours[0].is_table and only_theirs[0].is_table:
            pairs = [(theirs.get(place, only_theirs[0]), target) for place, target in ours.items()]
            self._notes.append(f"{only_ours[0].label} is compared with {only_theirs[0].label}, which the base writes.")
        else:
            self._notes += (f"Only the base writes {target.label}." for target in only_theirs)
        for old, new in pairs:
            count = len(self._found)
            if old.location.identity != new.location.identity or not new.has_same_bytes(before, after):
                self._compare_target(old, before, new, after)
                if len(self._found) == count and old.location == new.location and new.is_text_file:
                    self._notes.append(f"{new.label} would keep its values, but in another order or spelling.")
            else:
                self._has_key = True  # there is no telling without reading it
            self._unchanged += [new.label] * (len(self._found) == count)
            if (table := after.table_at(new.location)) and table.filled:
                names = ", ".join(sorted(table.filled))
                self._notes.append(f"The server would fill {names} in {new.label}, which cannot be foreseen.")

    def compare_results(self, old: object, new: object, keys: Sequence[Key]) -> None:
        if is_tabular(old) and is_tabular(new):
            self._compare_rows("the result", as_table(old).to("polars"), as_table(new).to("polars"), keys)
        elif to_json(old) != to_json(new):
            was, now = (cell(self._secrets.mask(to_json(value))) for value in (old, new))
            self._found.append(TargetDiff("the result", "changed", note=f"{was} → {now}"))

    def compare_left_out(self, before: Rehearsal, after: Rehearsal) -> None:
        """Count it as a difference if a step that is not run, such as an `execute`, gets other arguments."""
        old, new = before.calls_left_out, after.calls_left_out
        ours = dict.fromkeys(step for call, step in new.items() if call not in old)
        theirs = dict.fromkeys(f"the base's {step}" for call, step in old.items() if call not in new)
        note = "It was not run, but the two versions do not make the same calls."
        self._found += (TargetDiff(step, "changed", note=note) for step in ours or theirs)

    def result(self, before: Rehearsal | None, after: Rehearsal, base: str | None) -> Diff:
        if self._columns and not self._has_key:
            lacking = next((name for name in self._key if name not in self._columns), self._key[0])
            raise UsageError(
                f"--key: no target has {', '.join(self._key)} both before and after", lacking, self._columns
            )
        found = sorted(self._found, key=lambda target: -(target.added + target.removed + target.changed))
        functions = list((before.functions if before else {}) | after.functions)
        unchanged, notes = masked(self._unchanged, self._secrets), masked([*self._notes, *after.notes], self._secrets)
        return Diff(found, unchanged, base, left_out=after.left_out, functions=functions, notes=notes)

    def _compare_target(self, old: Target, before: Rehearsal | None, new: Target, after: Rehearsal) -> None:
        note = ""
        if new.is_table:
            try:
                self._compare_sheets(new, _read_before(old, before, after), new.read(after))
                return
            except (DataError, UsageError) as error:
                if new.location.kind == "database":
                    raise
                note = self._secrets.mask(f"Its rows cannot be compared: {str(error).splitlines()[0]}")
        was, is_now = old.exists(before), new.exists(after)
        if was or is_now:
            self._found.append(TargetDiff(self._secrets.mask(new.label), _status(was, is_now), note=note))

    def _compare_sheets(self, target: Target, old: Tables, new: Tables) -> None:
        names, keys = list(new | old), target.keys()
        if len(old) == len(new) == 1 and old.keys() != new.keys():
            self._notes.append(f"The sheet '{names[1]}' of {target.label} would be called '{names[0]}'.")
            old, names = {names[0]: old[names[1]]}, names[:1]
        is_named = len(names) > 1 or any(write.arguments.get("sheet") for write in target.writes)
        for name in names:
            self._compare_rows(target.label + f", sheet {name}" * is_named, old.get(name), new.get(name), keys)

    def _compare_rows(self, label: str, old: Rows | None, new: Rows | None, keys: Sequence[Key]) -> None:
        status, secrets = _status(old is not None, new is not None), self._secrets
        before, after = excerpts(old, new)
        is_single = max(before.height or 0, after.height or 0) <= 1  # so that it needs no key
        found, note = self._paired(after.rows, before.rows, [key for key in keys if key or is_single])
        columns = _column_diffs(found, before, after, secrets)
        counts = len(found.added), len(found.removed), len(found.changed)
        if any(counts) or any(column.type_before != column.type_after for column in columns) or status != "changed":
            label, key, note = masked([label, found.key, note or _suggested_key(found)], secrets)
            rows = _row_diffs(found, secrets)
            self._found.append(
                TargetDiff(label, status, *counts, before.height, after.height, key, columns, rows, note)
            )

    def _paired(self, new: pl.DataFrame, old: pl.DataFrame, keys: Sequence[Key]) -> tuple[Comparison, str]:
        """Compare by the first key that tells the rows of both tables apart, or else whole. Return also a note."""
        shared, note = list(shared_names(new.columns, old.columns)), ""
        self._columns |= dict.fromkeys(shared)
        for key in dict.fromkeys([self._key, *keys] if self._key else keys):
            names = list(shared_names(key, shared).values())
            if len(names) < len(key):
                continue
            self._has_key |= key == self._key
            try:
                return Comparison(new, old, names), note
            except RepeatedKey as error:
                note = note or f"The rows cannot be paired by --key, since {error}." * (key == self._key)
        return Comparison(new, old, None), note


def _suggested_key(found: Comparison) -> str:
    """Return advice if rows were compared whole, and the first column would show some of them as changed."""
    if found.key is not None or not (len(found.added) and len(found.removed)):
        return ""
    name, theirs = next(iter(found.shared.items()), ("", ""))
    sides = (found.new[name], found.old[theirs]) if name else ()
    is_key = sides and all(values.dtype in (INTEGER, TEXT, DATE) and values.is_unique().all() for values in sides)
    return f"To see which cells change, try --key {shlex.quote(name)}." if is_key else ""


def _read_before(target: Target, before: Rehearsal | None, after: Rehearsal) -> Tables:
    """A server's table has been fetched already."""
    if not (before and before.table_at(target.location)) and (table := after.table_at(target.location)):
        return {} if table.stored is None else {None: table.stored}
    return target.read(before)


def _status(was: bool, is_now: bool) -> Literal["created", "changed", "deleted"]:
    return "changed" if was and is_now else "deleted" if was else "created"


def _column_diffs(found: Comparison, was: Excerpt, now: Excerpt, secrets: Secrets) -> list[ColumnDiff]:
    """Return the columns that come, go or change their type, and then the others that differ, most changed first."""
    diffs = []
    for name in dict.fromkeys([*found.new.columns, *found.old.columns]):
        old, new = (rows.get_column(name, default=None) for rows in (found.old, found.new))
        types = [None if values is None else type_name(values.dtype) for values in (old, new)]
        if old is not None and new is not None and EMPTY in (old.dtype, new.dtype):  # which fits any type
            types = [types[old.dtype == EMPTY]] * 2
        before, after = (None if name in (found.key or ()) else side.total(name) for side in (was, now))
        changed = int(found.cells[name].sum()) if name in found.cells else 0
        if changed or types[0] != types[1] or _difference(before, after):
            before, after = masked([before, after], secrets)
            diffs.append(ColumnDiff(secrets.mask(name), types[0], types[1], before, after, changed))

    def rank(diff: ColumnDiff) -> tuple[bool, int, bool, float]:
        is_compared = diff.type_before and diff.type_after
        moved = float(_difference(diff.total_before, diff.total_after) or 0) if is_compared else 0
        is_count = bool(moved) and isinstance(diff.total_after, int)  # or an id, whose total tells little
        return diff.type_before == diff.type_after, -diff.changed, is_count, -abs(moved)

    return sorted(diffs, key=rank)


def _difference(before: Any, after: Any) -> Any:
    """Return how far a total has moved, or None if it has not or that cannot be told."""
    if not (is_number(before) and is_number(after)):
        return None
    if not (isinstance(before, float) or isinstance(after, float)):
        return after - before or None
    if not differs(pl.Series([float(before)]), pl.Series([float(after)])).item():
        return None
    is_finite = math.isfinite(before) and math.isfinite(after)
    return float(Decimal(str(after)) - Decimal(str(before))) if is_finite else float(after) - float(before)


def _row_diffs(found: Comparison, secrets: Secrets) -> list[RowDiff]:
    """Return a few rows of each kind: those whose numbers have moved most, or else are the largest."""

    def largest(places: pl.Series, sizes: Sequence[pl.Series], count: int) -> pl.Series:
        if not (sizes and len(places)):
            return places.head(count)
        size = max((size.fill_nan(None) for size in sizes), key=lambda size: size.sum())
        rows = pl.DataFrame({"size": size, "place": places})
        return rows.top_k(count, by=["size", "place"], reverse=[False, True]).sort(
            "size", "place", descending=[True, False], nulls_last=True
        )["place"]

    pairs = largest(found.changed, list(map(found.distances, found.cells)), SHOWN_CHANGES)
    olds, news = (
        plain_rows(rows[places.gather(pairs)], secrets)
        for rows, places in ((found.old, found.paired_old), (found.new, found.paired_new))
    )
    diffs = [
        RowDiff("changed", old, new, masked([name for name, cells in found.cells.items() if cells[pair]], secrets))
        for pair, old, new in zip(pairs, olds, news, strict=True)
    ]
    for is_added, rows, places in ((True, found.new, found.added), (False, found.old, found.removed)):
        amounts = [values for values in rows if values.dtype.is_numeric() and values.name not in (found.key or ())]
        amounts = [values for values in amounts if not values.dtype.is_integer()] or amounts
        sizes = [values.alias("").gather(places).cast(pl.Float64).abs() for values in amounts]
        for row in plain_rows(rows[largest(places, sizes, SHOWN_OTHERS)], secrets):
            diffs.append(RowDiff("added", None, row) if is_added else RowDiff("removed", row, None))
    return diffs


def _summary(target: TargetDiff) -> str:
    before, after = target.rows_before, target.rows_after
    if before is None or after is None:
        rows = after if before is None else before
        return target.status + ("" if rows is None else f", with {counting(rows, 'row')}")
    counts = [(getattr(target, name), name) for name in _SIGNS if getattr(target, name)]
    parts = [
        f"{f'{count:,}' if place else counting(count, 'row')} {name}" for place, (count, name) in enumerate(counts)
    ]
    size = counting(after, "row") if before == after else f"{before:,} → {counting(after, 'row')}"
    how = ", compared whole" if target.key is None else f", paired by {', '.join(target.key)}" * bool(target.key)
    return f"{', '.join(parts) or 'only columns change'} ({size}{how * bool(parts)})"


def _column_grid(target: TargetDiff) -> Grid | None:
    rows, is_changed = [], target.status == "changed"
    for diff in target.columns:
        old, new = diff.type_before, diff.type_after
        sign = "" if old == new or not is_changed else "~" if old and new else "+" if new else "-"
        kind = "" if old == new else f"{old} → {new}" if old and new else str(old or new)
        moved = _difference(diff.total_before, diff.total_after)
        totals = [_number(diff.total_before), _number(diff.total_after)] if moved or not (old and new) else ["", ""]
        ratio = float(moved) / abs(float(diff.total_before)) if moved and diff.total_before else 0
        share = f"{ratio:+,.1%}" if 0.0005 <= abs(ratio) < 100 else ""
        rows.append([sign, diff.column, kind, _number(diff.changed or None), *totals, _number(moved, "+"), share])
    header = ["", "column", "type", "rows changed", "total before", "total after", "difference", ""]
    return Grid(header, rows, range(3, 8), "  ").without_blank_columns() if rows else None


def _number(value: Any, sign: str = "") -> str:
    """Return a total for people.

    >>> _number(1200.5), _number(30.0, "+"), _number(Decimal("-0.50"), "+")
    ('1,200.5', '+30', '-0.50')
    """
    if not is_number(value):
        return value or ""
    return f"{_rounded(value):{sign},}".removesuffix(".0") if isinstance(value, float) else f"{value:{sign},}"


def _rounded(value: Any) -> Any:
    """Return a float with two decimals, or else with four digits.

    >>> _rounded(446.882141), _rounded(0.00123456)
    (446.88, 0.001235)
    """
    return (round(value, 2) if abs(value) >= 10 else float(f"{value:.4g}")) if isinstance(value, float) else value


def _row_grid(target: TargetDiff) -> Grid | None:
    if not target.rows:
        return None
    records = [diff.new or diff.old or {} for diff in target.rows]
    every = list(dict.fromkeys(name for record in records for name in record))
    telling = [name for diff in target.rows for name in diff.changed]
    telling += [diff.column for diff in target.columns if target.status == "changed"]
    wanted = list(dict.fromkeys([*(target.key or every[:1]), *telling, *every]))
    names = [name for name in every if name in wanted[: max(SHOWN_COLUMNS, len(target.key or ()) + 1)]]

    def shown(diff: RowDiff, record: Row, name: str) -> str:
        if name not in diff.changed or diff.old is None:
            return cell(record[name]) if name in record else ""
        pair = diff.old[shared_names([name], list(diff.old))[name]], record[name]
        short = list(map(_rounded, pair))
        return " → ".join(map(cell, pair if short[0] == short[1] else short))

    more = ["…"] * (len(every) > len(names))
    rows = [
        [_SIGNS[diff.status], *(shown(diff, record, name) for name in names), *more]
        for diff, record in zip(target.rows, records, strict=True)
    ]
    numbers = [place for place, name in enumerate(names, 1) if any(is_number(record.get(name)) for record in records)]
    return Grid(["", *names, *more], rows, numbers, "  ")
