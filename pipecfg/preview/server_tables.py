"""A table on a database server as it would be after a rehearsal's writes. The server is only read."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import polars as pl
from sqlalchemy import inspect

from pipecfg.column import EMPTY, TEXT, Columns
from pipecfg.databases.column_types import ColumnType, canonical_type
from pipecfg.databases.database import database_label
from pipecfg.databases.read import read_database
from pipecfg.databases.writable import writable_transaction
from pipecfg.errors import DataError
from pipecfg.formats.options import WriteOptions
from pipecfg.storage.locations import Location
from pipecfg.strategies.comparing import Comparison, places_among, shared_names
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.table import LazyTable
from pipecfg.write.change import Change, effect_of, has_nothing_to_add, plan_change
from pipecfg.write.columns import is_untyped
from pipecfg.write.database_table import DatabaseTable
from pipecfg.write.description import Selection, TargetTable, cast_exactly, comparable, gathered


class ServerTable(TargetTable):
    """Describes itself to the planner as the real table would, and applies each change to its rows in memory."""

    updates_rows = True
    columns: dict[str, ColumnType] | None

    def __init__(self, location: Location) -> None:
        self.location, name = location, str(location.table)
        self.label = f"table {name} in {database_label(location.text)}"
        with writable_transaction(location.text, location.folder, writes=False) as database:
            self._real, self._sql_type = DatabaseTable(database, name, self.label, effect_of({}), {}), database.sql_type
        self.columns = self.stored = None
        if self._real.columns is not None:
            self.stored = read_database(location.text, location.folder, name, None).collect()
            self.columns = {
                name: replace(column, dtype=EMPTY) if column.untyped and not self.stored[name].count() else column
                for name, column in self._real.columns.items()
            }
        self.rows = pl.DataFrame() if self.stored is None else self.stored
        self.filled: set[str] = set()  # the columns that the server would fill in new rows, and that are null here

    def old_rows(self, names: Sequence[str], selection: Selection) -> pl.DataFrame:
        rows = pl.DataFrame([self.rows[name] for name in names])
        return rows if rows.height else pl.DataFrame(schema=dict.fromkeys(names, EMPTY))

    def caster(self, name: str, column: ColumnType) -> Callable[[pl.Series], pl.Series]:
        return self._real.caster(name, column)

    def _respelt(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return values as the server spells them, such as a UUID or a `char(5)`, and JSON as in an equal old row."""
        real, name, columns = self._real.columns or {}, str(self.location.table), self.columns or {}
        if any(real[own].dtype in (None, TEXT) for own in rows.columns if own in real):
            with writable_transaction(self.location.text, self.location.folder) as database:
                table = DatabaseTable(database, name, self.label, effect_of({"mode": "history"}), {})
                rows = table.as_stored(rows, columns)  # through a temporary table
                database.connection.rollback()
        old = pl.DataFrame() if self.stored is None else self.stored
        for own in (own for own in rows.columns if columns[own].is_json and old.schema.get(own) == TEXT):
            spellings = {_plain_json(text): text for text in old[own].drop_nulls().unique()}
            texts = [text and spellings.get(_plain_json(text), text) for text in rows[own].alias("").cast(TEXT)]
            rows = rows.with_columns(pl.Series(own, texts, TEXT))
        return rows

    def write(self, rows: pl.DataFrame, options: WriteOptions, planned: Columns | None = None) -> None:
        for name, dtype in rows.schema.items():
            if not is_untyped(dtype):
                self._sql_type(name, dtype)  # for its error
        if self.columns is None and has_nothing_to_add(rows.lazy(), options):
            return
        before = self.columns, self.rows
        try:
            if self.columns is not None and not (effect_of(options).keeps_rows or effect_of(options).must_be_new):
                self._clear_for(rows)
                options = WriteOptions(mode="append", new_columns="add")
            self._apply(plan_change(rows.lazy(), self, options, planned), options)
        except BaseException:
            self.columns, self.rows = before
            raise

    def become(self, copy: Location, key: Sequence[str]) -> dict[str, int]:
        """Take the rows of a replica, as `replicate` would: a column that those lack stays. Return its counts."""
        old, new = self.rows, read_database(copy.text, copy.folder, copy.table, None).collect()
        given = shared_names(old.columns, new.columns)
        lacking = [name for name, kind in (self.columns or {}).items() if name not in given and not kind.has_default]
        self.write(new.with_columns(pl.lit(None).alias(name) for name in lacking), WriteOptions(mode="replace"))
        paired_by = list(shared_names(key, list(given)).values())
        found = Comparison(self.rows, old, paired_by if key and len(paired_by) == len(key) else None)
        return {"added": len(found.added), "changed": len(found.changed), "deleted": len(found.removed)}

    def _clear_for(self, rows: pl.DataFrame) -> None:
        """Delete all rows. A column stays if the server fills it, and keeps its type if that holds the new values."""
        old = self.columns or {}
        if not rows.width:
            self.rows = self.rows.clear()
            return
        sources, kept = shared_names(list(old), rows.columns), dict[str, ColumnType]()
        for name, column in old.items():
            if name in sources:
                kept[name] = column if self._holds(column, values := rows[sources[name]]) else _new(values.dtype)
            elif column.has_default or column.generated:
                kept[name] = column
        dtypes = {name: self.rows[name].dtype if kept[name] is old[name] else EMPTY for name in kept}
        self.columns, self.rows = kept, pl.DataFrame(schema=dtypes)

    def _holds(self, column: ColumnType, values: pl.Series) -> bool:
        new = canonical_type(values.dtype)
        is_other_kind = (column.dtype == TEXT) != (new == TEXT) and (new.is_numeric() or not column.is_json)
        if is_other_kind and values.count() and not (new == TEXT and column.dtype not in (pl.Int64, pl.Float64)):
            return False
        with suppress(DataError):
            self.caster(values.name, column)(values.alias(""))
            return True
        return False

    def _apply(self, change: Change, options: WriteOptions) -> None:
        changed = {name: _new(dtype) for name, dtype in (change.columns.added | change.columns.widened).items()}
        self.columns = (self.columns or {}) | changed
        nulls = pl.repeat(None, self.rows.height, eager=True)
        old = {name: self.rows.get_column(name, default=nulls) for name in self.columns}
        old |= {name: cast_exactly(self.label, name, kind.dtype or TEXT, old[name]) for name, kind in changed.items()}
        self.rows = pl.DataFrame([values.alias(name) for name, values in old.items()])
        if change.delete and self.rows.height:
            self.rows = self.rows.filter(~change.delete.mask(self.label, self.rows))
        if change.update is not None:
            self._put(change.update, change.key)
        self._put(change.insert.collect(), () if effect_of(options).keeps_versions else change.key)

    def _put(self, rows: pl.DataFrame, key: Sequence[str]) -> None:
        """Add rows. One whose `key` the table has takes that row's place, and keeps its other values."""
        if not rows.height:
            return
        columns, old = self.columns or {}, self.rows
        rows, places = (
            self._respelt(self.as_stored(rows, columns)),
            pl.repeat(None, rows.height, dtype=pl.UInt32, eager=True),
        )
        if key and old.height:
            last = places_among([comparable(old[name], rows[name]) for name in key])
            places = places.scatter(last.drop_nulls(), last.is_not_null().arg_true())
            self.rows = old.filter(last.is_null())
        lacking = [name for name in columns if name not in rows.columns]
        self.filled |= {
            name for name in lacking if columns[name].generated or (columns[name].has_default and places.has_nulls())
        }
        new = {values.name: values for values in (*rows, *(gathered(old[name], places) for name in lacking))}
        self.rows = pl.DataFrame([_stacked(self.rows[name], new[name]).alias(name) for name in columns])


def _plain_json(text: str) -> str:
    with suppress(ValueError):
        return json.dumps(json.loads(text, parse_float=Decimal), sort_keys=True, default=str)
    return text


def _new(dtype: pl.DataType) -> ColumnType:
    return ColumnType(dtype=EMPTY if is_untyped(dtype) else canonical_type(dtype))


def _stacked(old: pl.Series, new: pl.Series) -> pl.Series:
    """Return the old values and then the new ones, in the type with which the old ones were read if that will do."""
    try:
        return pl.concat([old.alias(""), cast_exactly("", "", old.dtype, new)])
    except DataError:
        return pl.concat(values.alias("") for values in comparable(old, new))


class ServerTableSink(Sink):
    """Takes the place of a database's sink."""

    def __init__(self, table: ServerTable, options: WriteOptions, rows: LazyTable) -> None:
        self.label, self._table, self._options, self._rows = table.label, table, options, rows

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows

    def commit(self, staged: pl.DataFrame) -> None:
        self._table.write(staged, self._options, self._rows.columns)

    def discard(self) -> None:
        """Nothing lies anywhere before the commit."""


def primary_key(table: Location) -> list[str]:
    with writable_transaction(table.text, table.folder, writes=False) as database:
        schema, name = database.split_name(str(table.table))
        return inspect(database.connection).get_pk_constraint(name, schema)["constrained_columns"]
