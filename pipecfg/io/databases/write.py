"""Writes a table to a database, in one transaction."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.io.databases.column_types import ColumnType, canonical_type, cast_for_column
from pipecfg.io.databases.connection import database_label, require_writable, transaction
from pipecfg.io.databases.database import Writable
from pipecfg.io.spool import Spool, batch_rows
from pipecfg.tables.columns import EMPTY, TEXT, Columns, find_column
from pipecfg.tables.source_sink import Sink

_STAGING = "pipecfg_new_rows"


class DatabaseSink(Sink):
    """Stages the rows in a temporary file, and writes them to the table at `commit`."""

    def __init__(self, url: str, folder: Path, table: str, mode: str, key: Sequence[str]) -> None:
        require_writable(url, "database")
        if not table or "\0" in table:
            raise UsageError("the table needs a name", "table")
        self.url, self.folder, self.table, self.mode, self.key = url, folder, table, mode, key
        self.label = f"table {table} in {database_label(url)}"
        self._spool: Spool | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._spool = Spool()
        return rows.sink_ipc(self._spool.folder / "rows.arrow", lazy=True)

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._spool
        rows = pl.scan_ipc(self._spool.folder / "rows.arrow", glob=False)
        with transaction(self.url, self.folder, writes=True) as database:
            assert isinstance(database, Writable)
            write_rows(database, rows, self.table, self.mode, self.key)

    def discard(self) -> None:
        if self._spool:
            self._spool.remove()
        self._spool = None


def write_rows(database: Writable, rows: pl.LazyFrame, table: str, mode: str, key: Sequence[str] = ()) -> None:
    """Write the rows in the given `mode`, creating the table if needed. `rows` is scanned more than once."""
    columns = rows.collect_schema()
    types = {name: database.sql_type(name, dtype) for name, dtype in columns.items()}
    database.lock_table(database.find_table(table)[0])
    target, exists = database.find_table(table)
    if exists and mode == "create":
        raise DataError(f"the table '{table}' exists already; set `mode` to append, replace or upsert")
    if not columns and not exists:
        raise DataError(f"the table '{table}' cannot be created from rows that have no columns")
    if not exists:
        database.create_table(target, types, key)
    elif mode == "replace":
        _prepare_replace(database, target, rows, types)
    if not columns:
        return
    existing = database.column_types(target)
    names = _match_columns(columns, existing, table)
    target_names = list(names.values())
    batches = (
        list(map(cast_for_column, target_names, batch, (existing[name] for name in target_names)))
        for batch in _batches(rows)
    )
    if mode == "upsert":
        key = [names[name] for name in key]
        _upsert(database, target, target_names, key, batches)
    else:
        database.bulk_insert(target, target_names, batches)


def _batches(rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
    """Yield slices whose columns are named by position, since Polars takes a name such as `*` for a pattern."""
    size = batch_rows(len(rows.collect_schema()))
    for start in range(0, rows.select(pl.len()).collect().item(), size):
        yield [values.alias(str(index)) for index, values in enumerate(rows.slice(start, size).collect())]


def _match_columns(columns: Columns, existing: Mapping[str, ColumnType], table: str) -> dict[str, str]:
    """Map each new column to the table's column of that name, which may differ in letter case."""
    names: dict[str, str] = {}
    for name in columns:
        try:
            target_name = find_column(name, existing)
        except UnknownColumn as error:
            hint = f". Did you mean '{error.suggestion}'?" if error.suggestion else ""
            raise DataError(f"the table '{table}' has no column '{name}'; drop or rename it first{hint}") from None
        if target_name in names.values():
            raise DataError(
                f"two columns would go into '{target_name}' of the table '{table}'; drop or rename one first"
            )
        names[name] = target_name
    return names


def _prepare_replace(database: Writable, target: str, rows: pl.LazyFrame, types: Mapping[str, str]) -> None:
    """Empty the table, and alter the columns that do not suit the new rows."""
    database.truncate(target)
    existing = database.column_types(target)
    unchanged = [name for name in types if name in existing and _can_keep_column(existing[name], rows, name)]
    if types and not len(unchanged) == len(types) == len(existing):
        database.alter_columns(target, types, unchanged)


def _can_keep_column(column_type: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
    """Return whether a column is of the same kind as the new values, and holds them all."""
    columns = rows.collect_schema()
    new, old = canonical_type(columns[name]), column_type.dtype and canonical_type(column_type.dtype)
    if old is None:  # `numeric`, or in SQLite no type at all
        same_kind = (new.is_numeric() and not column_type.name.endswith("[]")) or (new == TEXT and not column_type.name)
    else:
        same_kind = old == new or (old.is_decimal() and new.is_numeric())
    if not same_kind:
        return columns[name] == EMPTY
    try:
        for (values,) in _batches(rows.select(pl.nth(columns.names().index(name)))):
            cast_for_column(name, values, column_type)
    except DataError:
        return False
    return True


def _upsert(
    database: Writable, target: str, names: list[str], key: list[str], batches: Iterator[list[pl.Series]]
) -> None:
    """Update and insert by way of a temporary table, since `on conflict` would need a unique index."""
    column_list, quoted_keys = database.quote_all(names), [database.quote(name) for name in key]
    database.execute(f"create temp table {_STAGING} as select {column_list} from {target} limit 0")
    database.bulk_insert(_STAGING, names, batches)
    for name, quoted in zip(key, quoted_keys, strict=True):
        if nulls := database.execute(f"select count(*) from {_STAGING} where {quoted} is null").scalar():
            raise DataError(f"the key '{name}' is null in {nulls:,} of the new rows")
    key_list = database.quote_all(key)
    duplicates = f"select {key_list} from {_STAGING} group by {key_list} having count(*) > 1 limit 1"
    if repeated := database.execute(duplicates).first():
        values = ", ".join(f"{name} = {value}" for name, value in zip(key, repeated, strict=True))
        raise DataError(f"the key is repeated in the new rows ({values}); keep one row for each, as `distinct` does")
    keys_match = " and ".join(f"present.{name} = fresh.{name}" for name in quoted_keys)
    if others := [database.quote(name) for name in names if name not in key]:
        changes = ", ".join(f"{name} = fresh.{name}" for name in others)
        database.execute(f"update {target} as present set {changes} from {_STAGING} as fresh where {keys_match}")
    database.execute(
        f"insert into {target} ({column_list}) select fresh.* from {_STAGING} as fresh "
        f"left join {target} as present on {keys_match} where present.{quoted_keys[0]} is null"
    )
    database.execute(f"drop table {_STAGING}")
