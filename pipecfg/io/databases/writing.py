"""A table written to a database, in one transaction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.io.databases.column_types import ColumnType, canonical_type, cast_for_column
from pipecfg.io.databases.connecting import database_label, require_writable, transaction
from pipecfg.io.databases.database import Writable
from pipecfg.io.spool import Spool, batch_rows
from pipecfg.tables.columns import EMPTY, TEXT, Columns, find_column
from pipecfg.tables.source_sink import Sink

_NEW = "pipecfg_new_rows"


class DatabaseSink(Sink):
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
    """`rows` is scanned in slices, and more than once."""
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
        _make_room(database, target, rows, types)
    if not columns:
        return
    existing = database.column_types(target)
    names = _matched(columns, existing, table)
    own = list(names.values())
    batches = (list(map(cast_for_column, own, batch, (existing[name] for name in own))) for batch in _batches(rows))
    if mode == "upsert":
        key = [names[name] for name in key]
        _upsert(database, target, own, key, lambda: database.bulk_insert(_NEW, own, batches))
    else:
        database.bulk_insert(target, own, batches)


def _batches(rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
    """The columns are named by place, since Polars takes a name such as `*` for a pattern."""
    size = batch_rows(len(rows.collect_schema()))
    for start in range(0, rows.select(pl.len()).collect().item(), size):
        yield [values.alias(str(place)) for place, values in enumerate(rows.slice(start, size).collect())]


def _matched(columns: Columns, existing: Mapping[str, ColumnType], table: str) -> dict[str, str]:
    """The table's own name for each column."""
    names: dict[str, str] = {}
    for name in columns:
        try:
            own = find_column(name, existing)
        except UnknownColumn as unknown:
            guess = f". Did you mean '{unknown.suggestion}'?" if unknown.suggestion else ""
            raise DataError(f"the table '{table}' has no column '{name}'; drop or rename it first{guess}") from None
        if own in names.values():
            raise DataError(f"two columns would go into '{own}' of the table '{table}'; drop or rename one first")
        names[name] = own
    return names


def _make_room(database: Writable, target: str, rows: pl.LazyFrame, types: Mapping[str, str]) -> None:
    database.truncate(target)
    existing = database.column_types(target)
    unchanged = [name for name in types if name in existing and _suits(existing[name], rows, name)]
    if types and not len(unchanged) == len(types) == len(existing):
        database.alter_columns(target, types, unchanged)


def _suits(declared: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
    """Whether the column can stay as it is: it is of the same kind as the new values, and holds them all."""
    columns = rows.collect_schema()
    new, old = canonical_type(columns[name]), declared.dtype and canonical_type(declared.dtype)
    if old is None:  # `numeric`, or in SQLite no type at all
        alike = (new.is_numeric() and not declared.name.endswith("[]")) or (new == TEXT and not declared.name)
    else:
        alike = old == new or (old.is_decimal() and new.is_numeric())
    if not alike:
        return columns[name] == EMPTY
    try:
        for (values,) in _batches(rows.select(pl.nth(columns.names().index(name)))):
            cast_for_column(name, values, declared)
    except DataError:
        return False
    return True


def _upsert(database: Writable, target: str, names: list[str], key: list[str], load: Callable[[], None]) -> None:
    """Through a temporary table, since `on conflict` would need a unique index."""
    listed, keys = database.quote_all(names), [database.quote(name) for name in key]
    database.execute(f"create temp table {_NEW} as select {listed} from {target} limit 0")
    load()
    for name, quoted in zip(key, keys, strict=True):
        if nulls := database.execute(f"select count(*) from {_NEW} where {quoted} is null").scalar():
            raise DataError(f"the key '{name}' is null in {nulls:,} of the new rows")
    by_key = database.quote_all(key)
    if repeated := database.execute(
        f"select {by_key} from {_NEW} group by {by_key} having count(*) > 1 limit 1"
    ).first():
        values = ", ".join(f"{name} = {value}" for name, value in zip(key, repeated, strict=True))
        raise DataError(f"the key is repeated in the new rows ({values}); keep one row for each, as `distinct` does")
    same = " and ".join(f"present.{name} = fresh.{name}" for name in keys)
    if others := [database.quote(name) for name in names if name not in key]:
        changes = ", ".join(f"{name} = fresh.{name}" for name in others)
        database.execute(f"update {target} as present set {changes} from {_NEW} as fresh where {same}")
    database.execute(
        f"insert into {target} ({listed}) select fresh.* from {_NEW} as fresh "
        f"left join {target} as present on {same} where present.{keys[0]} is null"
    )
    database.execute(f"drop table {_NEW}")
