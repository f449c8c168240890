"""The planner: what each `mode` means, and the change that a write's rows make to a target.

A target describes its table as a `TargetTable`, gets a `Change` from `plan_change`, and applies it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from pipecfg.column import EMPTY, Columns, only
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.options import Condition, WriteOptions
from pipecfg.storage.locations import LoopItem
from pipecfg.write import history
from pipecfg.write.columns import ColumnChange, new_table, plan_columns, used_by, values_of
from pipecfg.write.description import (
    Selection,
    TargetTable,
    comparable,
    format_key,
    gathered,
    group_numbers,
    is_empty,
    is_true,
)


class Effect(NamedTuple):
    """What a write does to the rows that its target has. With none of these, it replaces them all."""

    must_be_new: bool  # it fails if there is a table
    spares_partitions: bool  # it replaces all, but fails rather than delete a partition for which it has no rows
    appends: bool
    by_key: bool  # an upsert, or a history
    keeps_versions: bool
    by_partition: bool
    by_condition: bool
    needs_old_rows: bool  # a target that cannot update a row must show the old rows of the batch's keys

    @property
    def replaces_parts(self) -> bool:
        return self.by_partition or self.by_condition

    @property
    def keeps_rows(self) -> bool:
        return self.appends or self.by_key or self.replaces_parts


def effect_of(write: WriteOptions | Mapping[str, Any]) -> Effect:
    """Return the effect of a write that has these options, or these arguments."""
    arguments = vars(write) if isinstance(write, WriteOptions) else write
    mode = arguments.get("mode")
    return Effect(
        must_be_new=mode == "create",
        spares_partitions=mode is None,
        appends=mode == "append",
        by_key=mode in ("upsert", "history"),
        keeps_versions=mode == "history",
        by_partition=mode == "replace_partitions",
        by_condition=bool(arguments.get("where")),
        needs_old_rows=mode == "history" or arguments.get("missing_columns") == "keep",
    )


def check_options(options: WriteOptions, *, has_key: bool) -> None:
    """Refuse an option that does not go with the `mode`."""
    effect, mode, with_key = effect_of(options), options.mode, "`mode: upsert` or `mode: history`"
    if effect.by_key and not has_key:
        raise UsageError(f"`mode: {mode}` and `key`, the columns that identify a row, go together", mode)
    for name, is_set, fits, modes in (
        ("key", has_key, effect.by_key, with_key),
        ("delete_when", options.delete_when, effect.by_key, with_key),
        ("delete_missing", options.delete_missing, effect.by_key, with_key),
        ("missing_columns", options.missing_columns, effect.by_key, with_key),
        ("at", options.at, effect.keeps_versions, "`mode: history`"),
        ("where", options.where, mode == "replace", "`mode: replace`"),
    ):
        if is_set and not fits:
            raise UsageError(f"`{name}` goes with {modes}", name)


@dataclass(frozen=True)
class Change:
    """What a target is to do, in this order and all or nothing. All names are the target's.

    The values of `insert` fit their columns, but still have the types of the write's rows.
    """

    columns: ColumnChange  # to add and to widen
    delete: Selection | None
    # A target that `updates_rows` sets these values in the old row that has the same `key`. Any other inserts them:
    # they are then whole rows, and `delete` has those that they replace.
    update: pl.DataFrame | None
    insert: pl.LazyFrame
    # What identifies a row, if anything does. A target that `updates_rows` does so with each row of `insert` whose
    # key it has. For any other, `delete` has those keys.
    key: tuple[str, ...] = ()
    replaces_all: bool = False  # all old rows go, and the table gets the columns of the new ones

    @property
    def new_rows(self) -> list[pl.LazyFrame]:
        """The rows that a target which cannot update any is to add, in parts that are not empty."""
        parts = [self.insert] if self.update is None else [self.update.lazy(), self.insert]
        return [rows for rows in parts if not is_empty(rows)]


def plan_change(
    rows: pl.LazyFrame, target: TargetTable, options: WriteOptions, planned: Columns | None = None
) -> Change:
    """Work out what a write does to a target. `planned` has the rows' types with their readings."""
    effect = effect_of(options)
    if effect.must_be_new and target.columns is not None:
        raise exists_error(target.label)
    if not effect.keeps_rows:
        return Change(new_table(rows.collect_schema()), None, None, rows, replaces_all=True)
    deletes = deletions_in(rows, options)
    if effect.keeps_versions:
        rows = history.dated(rows, target, options)
    staying = rows if deletes is None else rows.filter(pl.lit(~deletes))
    own = dict(rows.collect_schema())
    own |= {name: dtype for name, dtype in (planned or {}).items() if own.get(name) == dtype}
    # Of a deletion only the key and the time count.
    counted = (*options.key, history.VALID_FROM, history.VALID_TO) if effect.keeps_versions else options.key
    has_rows = not is_empty(staying)

    try_all, try_staying = values_of(rows), values_of(staying)

    def try_values(name: str, attempt: Any) -> object:
        return (try_all if name in counted else try_staying)(name, attempt)

    columns = plan_columns(own, target, options, try_values if has_rows else None, by_key=effect.by_key)
    if effect.by_key and options.key:
        planner = _plan_history if effect.keeps_versions else _plan_upsert
        return planner(rows, deletes, target, columns, options)
    delete = None
    if target.columns is not None and options.where:
        delete = selection_where(options.where, own, columns)
    elif target.columns is not None and effect.by_partition and has_rows:
        partitions = renamed(only(rows, options.partition_by).unique().collect(), columns)
        delete = Selection(history.stored_keys(partitions, target, columns))
    return Change(columns, delete, None, columns.select(rows))


def _plan_upsert(
    rows: pl.LazyFrame, deletes: pl.Series | None, target: TargetTable, columns: ColumnChange, options: WriteOptions
) -> Change:
    keys = history.stored_keys(renamed(only(rows, options.key).collect(), columns), target, columns)
    require_unique(keys)
    key, insert = tuple(keys.columns), columns.select(rows if deletes is None else rows.filter(pl.lit(~deletes)))
    staying = keys if deletes is None else keys.filter(~deletes)
    if target.columns is None or not keys.height:
        return Change(columns, None, None, insert, key)
    if not target.updates_rows:
        insert = _with_old_values(insert, staying, target, columns.kept) if columns.kept else insert
        return Change(columns, replaced_by(keys, options), None, insert, key)
    if options.delete_missing:
        return Change(columns, Selection(staying, others=True), None, insert, key)
    return Change(columns, None if deletes is None else Selection(keys.filter(deletes)), None, insert, key)


def _with_old_values(rows: pl.LazyFrame, keys: pl.DataFrame, target: TargetTable, names: Sequence[str]) -> pl.LazyFrame:
    """Return the rows with these columns of the old rows that they replace."""
    old = target.old_rows([*keys.columns, *names], Selection(keys))
    ours, theirs = group_numbers([comparable(values, old[values.name]) for values in keys], keys.height, old.height)
    last = theirs.to_frame("key").with_row_index().unique("key", keep="last")
    places = ours.to_frame("key").join(last, on="key", how="left", maintain_order="left")["index"]
    return rows.with_columns(pl.lit(gathered(old[name], places)).alias(name) for name in names)


def _plan_history(
    rows: pl.LazyFrame, deletes: pl.Series | None, target: TargetTable, columns: ColumnChange, options: WriteOptions
) -> Change:
    _require_no_nulls(only(rows, options.key).collect())
    batch = columns.select(rows).collect()
    if not batch.height:
        key = tuple(map(columns.name_of, (*options.key, history.VALID_FROM)))
        return Change(columns, None, None, batch.lazy(), key)
    deletes = pl.repeat(False, batch.height, eager=True) if deletes is None else deletes
    key, closed_keys, closed, added = history.plan_versions(batch, deletes, target, columns, options)
    if not closed.height:
        return Change(columns, None, None, added.lazy(), key)
    if target.updates_rows:
        return Change(columns, None, closed_keys.hstack([closed[columns.name_of(history.VALID_TO)]]), added.lazy(), key)
    return Change(columns, Selection(closed_keys), closed, added.lazy(), key)


def deletions_in(rows: pl.LazyFrame, options: WriteOptions) -> pl.Series | None:
    """Return for each row whether `delete_when` is true for it; None if it is for none."""
    if not options.delete_when or is_empty(rows):
        return None
    used = list(used_by(options.delete_when, rows.collect_schema()) or options.key)
    deletes = is_true(only(rows, used).collect(), options.delete_when)
    return deletes if deletes.any() else None


def replaced_by(keys: pl.DataFrame, options: WriteOptions) -> Selection:
    """Return the old rows that an upsert with these keys takes out of a target that cannot update any."""
    return Selection(keys.clear(), others=True) if options.delete_missing else Selection(keys)


def selection_where(where: Condition, own: Columns, columns: ColumnChange) -> Selection:
    """Return the old rows that a write with this `where`, and with its `own` columns, replaces."""
    return Selection(renamed(pl.DataFrame(schema=used_by(where, own)), columns), where=where)


def renamed(values: pl.DataFrame, columns: ColumnChange) -> pl.DataFrame:
    """Return some of the rows' columns under the target's names."""
    return pl.DataFrame([column.alias(columns.name_of(column.name)) for column in values])


def require_unique(keys: pl.DataFrame) -> None:
    """Raise unless each row of an upsert has a key of its own."""
    _require_no_nulls(keys)
    if (repeated := keys.filter(keys.is_duplicated())).height:
        advice = "keep one row for each, as `distinct` does"
        raise DataError(f"the key is repeated in the new rows ({format_key(repeated)}); {advice}")


def _require_no_nulls(keys: pl.DataFrame) -> None:
    for column in keys:
        if column.has_nulls():
            raise DataError(f"the key '{column.name}' is null in {column.null_count():,} of the new rows")


def has_nothing_to_add(rows: pl.LazyFrame, options: WriteOptions) -> bool:
    """Return whether a write that only adds has neither rows nor types. A table made of it would lack columns."""
    effect = effect_of(options)
    only_adds = effect.keeps_rows and not effect.by_condition
    return only_adds and all(dtype == EMPTY for dtype in rows.collect_schema().dtypes()) and is_empty(rows)


def exists_error(label: str) -> DataError:
    return DataError(f"{label} exists already; set `mode` to append, replace or upsert to change it")


def lost_partitions_error(label: str, lost: Sequence[str]) -> DataError:
    more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
    return DataError(
        f"{label} has partitions for which the table has no rows: {', '.join(lost[:3])}{more}. "
        "Set `mode: replace_partitions` to keep them, or `mode: replace` to delete them"
    )


def claimed_values(rows: pl.LazyFrame, where: Condition) -> pl.DataFrame:
    """Return the distinct values of the columns that `where` uses."""
    schema = rows.collect_schema()
    return only(rows, list(used_by(where, schema)) or schema.names()[:1]).unique().collect()


def claim_rows(item: LoopItem, place: Hashable, label: str, rows: pl.LazyFrame, where: Condition) -> None:
    """Record the rows that a loop's item writes. Raise if its `where` would remove those of another item."""
    if not item.is_in_loop:
        return
    advice = "give each item a `where` that no other item's rows meet, or write once after the loop"
    item.claim((place, where.text), f"the same rows of {label}", advice)
    schema, own = rows.collect_schema(), claimed_values(rows, where)
    by_columns: dict[Hashable, list[pl.DataFrame]] = {}
    for values in item.share(place, own):
        by_columns.setdefault(tuple(values.schema.items()), []).append(values)
    for values in map(pl.concat, by_columns.values()):
        can_tell = used_by(where, schema).keys() <= set(values.columns)
        if values.height and (not can_tell or where.filter(values).height):
            verb = "would" if can_tell else "might"
            raise UsageError(f"two items of the loop {verb} replace the same rows of {label}; {advice}")
