"""Makes one table equal to its source in a snapshot, in one transaction.

A copy's mark names the source, with its columns and key, that the copy last equalled. While the mark holds, a row
whose key and cursor the copy has is taken to be unchanged. In any other case all rows are compared.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import polars as pl
from sqlalchemy import inspect

from pipecfg.column import BOOLEAN, DATE, EMPTY, TEXT, Columns, only
from pipecfg.databases.column_types import ColumnType, cast_lossless
from pipecfg.databases.database import database_label
from pipecfg.databases.marks import REPLICA_MARK, Marks
from pipecfg.databases.read import fetch, from_mark, joined
from pipecfg.databases.snapshot import Snapshot, TableName
from pipecfg.databases.writable import Writable, writable_transaction
from pipecfg.errors import CannotKeepMarks, DataError
from pipecfg.formats.options import WriteOptions
from pipecfg.protocols import Increment, MarkMove, Sql, report
from pipecfg.storage.files import Spool, scan_spooled
from pipecfg.storage.locations import Location
from pipecfg.tables.source_sink import Source
from pipecfg.write.change import effect_of, plan_change
from pipecfg.write.database_table import DatabaseTable, names_in_table
from pipecfg.write.description import Selection, is_empty
from pipecfg.write.difference import Difference

_LOOK_BACK = 1000  # of the copy's newest rows, which may have changed again within one tick of the cursor
_MAX_CHANGES = 5_000_000  # whose keys are held in memory; with more, the table is replaced
_MAX_LISTED_KEYS = 10_000
_APPEND = WriteOptions(mode="append")
Origin = tuple[str, str | None, str]  # a table's database, schema and name, however its URL is spelled


class Counts(NamedTuple):
    added: int
    changed: int
    deleted: int


class Outcome(NamedTuple):
    counts: Counts
    has_cursor: bool  # and a key


def replicate_table(
    snapshot: Snapshot, table: TableName, origin: Origin, target: Location, cursor: str | None
) -> Outcome:
    """Make the `target`'s table equal to one of the snapshot's, and count the rows that differed."""
    with writable_transaction(target.text, target.folder) as database:
        source = _SourceTable(snapshot, table, database, cursor)
        return Outcome(_Replication(source, database, target).run(origin), bool(source.key and source.cursor))


class _SourceTable:
    """A table of the snapshot, with its columns as they are fetched for a database of the target's kind."""

    def __init__(self, snapshot: Snapshot, table: TableName, target: Writable, cursor: str | None) -> None:
        self._snapshot, self._table, self.dialect = snapshot, table, snapshot.dialect
        self.label = f"table {table} in {database_label(snapshot.url)}"
        self.types: dict[str, ColumnType] = {}
        self.sql_types: dict[str, str] = {}  # of the copy's columns, where they do not follow from the values
        self._selected: dict[str, str] = {}
        self.is_verbatim = snapshot.dialect == target.connection.dialect.name == "postgresql"
        with snapshot.reading() as source:
            self.key = _primary_key(source, *table)
            declared = source.column_types(quoted := source.qualified(*table))
            if self.key and self.dialect == "sqlite":  # whose key may be null in any number of rows
                is_null = " or ".join(f"{source.quote(name)} is null" for name in self.key)
                self.key = () if source.execute(f"select 1 from {quoted} where {is_null} limit 1").first() else self.key
            for name, column in declared.items():
                self._add_column(source, target, name, column)
        if not declared:
            raise DataError(f"{self.label} has no columns")
        alike = (name for name in declared if cursor and name.casefold() == cursor.casefold())
        self.cursor = cursor if cursor in declared else next(alike, None)
        self.declared = [[name, column.name] for name, column in declared.items()]

    def _add_column(self, source: Writable, target: Writable, name: str, column: ColumnType) -> None:
        selected, origin, destination = source.quote(name), self.dialect, target.connection.dialect.name
        has_rich_types = destination in ("postgresql", "duckdb")
        if self.is_verbatim:
            query = "select typnamespace = 'pg_catalog'::regnamespace and typname !~ '^_?reg' from pg_type"
            is_built_in = source.execute(f"{query} where oid = %s::regtype", column.name).scalar()
            self.sql_types[name] = column.name if is_built_in else "text[]" if column.item else "text"
            column = _verbatim(column)
        elif has_rich_types and column.name.lower() == "uuid" and origin != "sqlite":
            self.sql_types[name] = target.uuid_type
        elif has_rich_types and origin == "postgresql":
            if column.is_json:
                self.sql_types[name] = "json"
            elif column.dtype and column.dtype in (pl.Date, pl.Datetime):  # which `infinity` would make text
                self.sql_types[name] = target.sql_type(name, column.dtype)
        elif column.item and origin == "postgresql":
            selected, column = f"to_json({selected})::text", ColumnType(dtype=TEXT)
        elif column.dtype == pl.Duration and not (has_rich_types or origin == destination):
            column = ColumnType(dtype=TEXT)
        elif origin in ("mysql", "mariadb") and column.name == "tinyint(1)":
            column = replace(column, dtype=BOOLEAN)  # as `read` has it
        self.types[name], self._selected[name] = column, selected

    def rows(self, names: Sequence[str], since: object = None, keys: Sequence[object] = ()) -> Source:
        """Fetch these columns. Rows below `since` may be left out, unless their key starts with one of `keys`."""
        with self._snapshot.reading() as source:
            table, columns = source.qualified(*self._table), [self._selected[name] for name in names]
            types = {name: self.types[name] for name in names}
            select = whole = Sql((f"select {', '.join(columns)} from {table}",))
            if since is not None:
                select = from_mark(source, whole, Increment(self.cursor, since), self.types)
            if keys and select is not whole:
                select = joined(select, Sql((f" or {source.quote(self.key[0])} in ", ""), (list(keys),)))
            batches = source.bulk_table(table, columns, list(types.values())) if select is whole else None
            return fetch(source, self.label, select, types, batches)


def _verbatim(column: ColumnType) -> ColumnType:
    """Return a PostgreSQL column as text, if pipecfg has no type that holds each of its values as it is spelled."""
    if column.dtype is None or column.dtype in (pl.Duration, pl.Time):
        return replace(column, dtype=TEXT, scale=None, step=None, literals=None, item=None)
    return column


def _primary_key(database: Writable, schema: str | None, name: str) -> tuple[str, ...]:
    return tuple(inspect(database.connection).get_pk_constraint(name, schema)["constrained_columns"])


class _Copy(DatabaseTable):
    """The target's table, which gets the source's declared types. `names` has its names for their columns."""

    def __init__(self, database: Writable, target: Location, source: _SourceTable, own: Columns | None = None) -> None:
        self._source, self._retyped = source, set[str]()
        label = f"table {target.table} in {database_label(target.text)}"
        super().__init__(database, str(target.table), label, effect_of(_APPEND), own or {})
        self.names = {own: name for name, own in names_in_table(list(source.types), list(self._declared)).items()}
        self.sql_types = {self.names[name]: sql_type for name, sql_type in source.sql_types.items()}

    def _declare(self, columns: dict[str, ColumnType]) -> None:
        if self._source.is_verbatim:
            columns = {name: _verbatim(column) for name, column in columns.items()}
        super()._declare(columns)

    def _sql_types(self, columns: Columns) -> dict[str, str]:
        declared = {name: self.sql_types[name] for name in columns if name in self.sql_types}
        others = super()._sql_types({name: dtype for name, dtype in columns.items() if name not in declared})
        return {name: declared.get(name) or others[name] for name in columns}

    def _unsuited(self, rows: pl.LazyFrame, sources: Mapping[str, str]) -> set[str]:
        retyped = {name for name, own in sources.items() if own in self._retyped}
        tested = {name: own for name, own in sources.items() if name not in retyped and own not in self.sql_types}
        return retyped | super()._unsuited(rows, tested)

    def retype(self, names: Collection[str]) -> None:
        """Have `clear_for` give these columns the source's types, even if their own would hold the values."""
        self._retyped = set(names)

    def rows(self, names: Sequence[str], cursor: str | None = None, since: object = None) -> Source:
        database = self._database
        select = Sql((f"select {database.quote_all(names)} from {self._quoted}",))
        if cursor:
            select = from_mark(database, select, Increment(cursor, since), self._declared)
        return fetch(database, self.label, select, {name: self._declared[name] for name in names})


class _Replication:
    def __init__(self, source: _SourceTable, database: Writable, target: Location) -> None:
        self._source, self._database, self._target = source, database, target
        self._quoted, _ = database.find_table(str(target.table))
        database.lock_table(self._quoted)
        self._keeps_mark = True
        self._names = [*source.key, *(name for name in source.types if name not in source.key)]

    def run(self, origin: Origin) -> Counts:
        source, copy, marks = self._source, self._describe(), Marks(self._database, self._target.table)
        wanted = {"source": source.label, "origin": list(origin), "columns": source.declared, "key": list(source.key)}
        try:
            mark = json.loads(marks.read().get(REPLICA_MARK, "{}"))
        except CannotKeepMarks as error:
            report(f"all rows are compared in each run, since {error}")
            mark, self._keeps_mark = {}, False
        is_alike = mark == wanted and copy.columns is not None and set(copy.names.values()) <= set(copy.columns)
        if is_alike and source.key and source.cursor and (counts := self._send_changes(copy, source.cursor)):
            return counts
        if mark and mark["source"] != source.label:
            report(f"{copy.label} was a copy of {mark['source']}, and is now one of {source.label}")
        counts = self._send_all(copy, dict(mark.get("columns", ())))
        if self._keeps_mark and not mark and (lost := counts.changed + counts.deleted):
            report(f"{copy.label} was no copy, and {lost:,} of its rows have given way to those of {source.label}")
        if self._keeps_mark and (before := marks.read().get(REPLICA_MARK)) != (after := json.dumps(wanted)):
            marks.move([MarkMove(REPLICA_MARK, before, after)])
        return counts

    def _describe(self, own: Columns | None = None) -> _Copy:
        return _Copy(self._database, self._target, self._source, own)

    def _send_changes(self, copy: _Copy, cursor: str) -> Counts | None:
        """Compare the keys with their cursors, and upsert the rows that differ. Return None if that will not do."""
        source, size = self._source, len(self._source.key)
        names = list(dict.fromkeys([*source.key, cursor]))
        new_keys, old_keys = source.rows(names), copy.rows([copy.names[name] for name in names])
        old_cursor = pl.nth(names.index(cursor))
        since = _look_back(old_keys.scan().select(old_cursor.alias("cursor")))
        source_since = cast_lossless(since, new_keys.columns[cursor])
        if source_since.is_empty() or source_since.has_nulls():
            return None
        keys = Difference(new_keys.scan(), old_keys.scan(), size, (old_cursor >= pl.lit(since).first()).fill_null(True))
        if keys.added + keys.changed + keys.deleted > _MAX_CHANGES:
            return None
        wanted, spool = keys.rows.collect(), Spool()
        fetched = source.rows(self._names, *_bounds(wanted, cursor, source_since))
        rows = _with_keys(only(fetched.scan(), self._names), wanted[:, :size])
        rows.sink_ipc(spool.folder / "rows")
        if _height(rows := scan_spooled(spool.folder / "rows")) != wanted.height:
            return None  # the database compares a cursor or a key in its own way
        newest = copy.rows([copy.names[name] for name in self._names], copy.names[cursor], since.item())
        changes = Difference(rows, newest.scan(), size)
        rows, key = changes.rows.rename(copy.names), tuple(copy.names[name] for name in source.key)
        copy = self._describe(rows.collect_schema())
        try:
            change = plan_change(
                rows, copy, WriteOptions(mode="upsert", key=key, missing_columns="keep", new_columns="add")
            )
        except DataError:
            return None
        if change.columns.widened or self._would_respell(rows, copy):  # all of a column's values decide its type
            return None
        copy.apply(replace(change, delete=Selection(keys.deleted_keys.collect()) if keys.deleted else None))
        self._require_height(copy, new_keys)
        return Counts(keys.added, changes.added + changes.changed - keys.added, keys.deleted)

    def _would_respell(self, rows: pl.LazyFrame, copy: _Copy) -> bool:
        """Return whether values were parsed, in a column that other rows have made one of text."""
        return any(
            (copy.columns or {})[name].dtype == TEXT and name not in copy.sql_types
            for name, dtype in rows.collect_schema().items()
            if not (dtype in (TEXT, EMPTY) or dtype.is_integer() or dtype.is_nested())
        )

    def _require_height(self, copy: _Copy, fetched: Source) -> None:
        """Raise unless the copy has as many rows as the source, two of whose keys may be one in the copy."""
        height = self._database.execute(f"select count(*) from {self._quoted}").scalar_one()
        if height != (wanted := _height(fetched.scan())):
            raise DataError(
                f"{copy.label} would have {height:,} rows, and its source has {wanted:,}; either two of the source's "
                "keys are one in the copy, such as 1 and '1', or a trigger or a policy of the copy drops rows"
            )

    def _send_all(self, copy: _Copy, old_types: Mapping[str, str]) -> Counts:
        """Replace the copy's rows, unless they equal the source's."""
        source, database = self._source, self._database
        fetched = source.rows(list(source.types))
        rows, key = fetched.scan().rename(copy.names), tuple(copy.names[name] for name in source.key)
        if (old := copy.columns) is None:
            self._insert(rows, key)
            return Counts(_height(rows), 0, 0)
        names = [copy.names[name] for name in self._names]
        dropped = [name for name, kind in old.items() if name not in names and not (kind.has_default or kind.generated)]
        rows = rows.with_columns(pl.lit(None).alias(name) for name in dropped)
        names += dropped
        stored = copy.rows([name for name in names if name in old] or list(old)[:1])
        old_rows = stored.scan().with_columns(pl.lit(None).alias(name) for name in names if name not in old)
        difference = Difference(only(rows, names), only(old_rows, names), len(key))
        retyped = self._retyped(copy, old_types)
        has_key = set(_primary_key(database, *database.unquote(self._quoted))) == set(key)
        if difference or retyped or not has_key or not set(names) <= set(old):
            for name in dropped:
                if not is_empty(only(stored.scan(), [name]).drop_nulls()):
                    report(f"{source.label} has no column '{name}', so its values in {copy.label} are now null")
            with database.replacing(self._quoted):
                if has_key:
                    copy.retype(retyped)
                    copy.clear_for(rows)
                else:
                    report(f"{copy.label} is made anew, since its source has another primary key")
                    database.execute(f"drop table {self._quoted}")
                self._insert(rows, key)
            for name, column in (self._describe().columns or {}).items():
                if name in old and old[name].name != column.name and not old[name].untyped:
                    report(f"column '{name}' of {copy.label} was {old[name].name}, and is now {column.name}")
        self._require_height(copy, fetched)
        return Counts(difference.added, difference.changed, difference.deleted)

    def _retyped(self, copy: _Copy, old_types: Mapping[str, str]) -> set[str]:
        """Return the copy's columns that do not have the source's type, or whose type has changed in the source."""
        old, retyped = copy.columns or {}, set()
        for own, declared in self._source.declared:
            if (name := copy.names[own]) in old and name in copy.sql_types:
                retyped |= {name} if old[name].name.casefold() != copy.sql_types[name].casefold() else set()
            elif name in old and old_types.get(own, declared) != declared:
                retyped.add(name)
        return retyped

    def _insert(self, rows: pl.LazyFrame, key: tuple[str, ...]) -> None:
        """Fill a table that is empty, or create it with this key."""
        copy = self._describe(rows.collect_schema())
        database, key = self._database, key if copy.columns is None else ()
        change = replace(plan_change(rows, copy, _APPEND), key=() if database.adds_keys else key)
        copy.apply(change, keeps_marks=self._keeps_mark)
        if key and database.adds_keys:
            database.execute(f"alter table {self._quoted} add primary key ({database.quote_all(key)})")


def _height(rows: pl.LazyFrame) -> int:
    return int(rows.select(pl.len()).collect().item())


def _look_back(cursors: pl.LazyFrame) -> pl.Series:
    """Return the cursor from which the copy's rows may have changed without a new one; nothing if no row has one.

    That is the highest, and below it as many whole values as the newest rows have. A time in the future does not count.
    """
    values, dtype = pl.col("cursor"), cursors.collect_schema()["cursor"]
    tomorrow = pl.Series([datetime.now(UTC).replace(microsecond=0, tzinfo=None) + timedelta(days=1)])
    cursors = cursors.drop_nulls()
    if dtype in (pl.Date, pl.Datetime, TEXT):
        is_past = values <= tomorrow.cast(dtype).item()
        cursors = cursors.filter(is_past | ~values.str.contains(r"^\d{4}-") if dtype == TEXT else is_past)
    newest = pl.Series(dtype=dtype)
    for batch in cursors.collect_batches():  # a lazy `top_k` takes ten times as long on rising values
        newest = batch.to_series().append(newest).top_k(_LOOK_BACK + 1).sort()
    above = newest.filter(newest > newest[0]) if len(newest) > _LOOK_BACK else newest
    return (above if len(above) else newest).head(1)


def _bounds(wanted: pl.DataFrame, cursor: str, since: pl.Series) -> tuple[object, Sequence[object]]:
    """Return the least cursor to ask for, and the first key column's values in the wanted rows that lie below it."""
    late = wanted.filter(wanted[cursor] < since)
    first = late.to_series().unique()
    if len(first) <= _MAX_LISTED_KEYS and (first.dtype.is_integer() or first.dtype in (TEXT, DATE)):
        return since.item(), first.to_list()
    return late[cursor].min() if late.height else since.item(), ()


def _with_keys(rows: pl.LazyFrame, keys: pl.DataFrame) -> pl.LazyFrame:
    """Return the rows whose first columns have one of the keys, which may have been fetched as other types."""
    dtypes = rows.collect_schema().dtypes()
    keys = pl.DataFrame([cast_lossless(values.alias(str(at)), dtypes[at]) for at, values in enumerate(keys)])
    return rows.join(keys.lazy(), left_on=[pl.nth(at) for at in range(keys.width)], right_on=keys.columns, how="semi")
