"""Writes a table to a database, in one transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.io.databases.column_types import WIDER_TYPES, ColumnType, canonical_type, cast_for_column
from pipecfg.io.databases.connection import database_label, require_writable, transaction
from pipecfg.io.databases.database import Writable
from pipecfg.io.spool import Spool, batch_rows
from pipecfg.tables.columns import TEXT, Columns, find_column
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.written import respelt_cell

Batches = Iterator[list[pl.Series]]


class DatabaseSink(Sink):
    """Stages the rows in a temporary file, and writes them to the table at `commit`."""

    def __init__(
        self, url: str, folder: Path, table: str, mode: str, key: Sequence[str], planned: Callable[[], Columns] = dict
    ) -> None:
        require_writable(url, "database")
        if not table or "\0" in table:
            raise UsageError("the table needs a name", "table")
        self.url, self.folder, self.table, self.mode, self.key = url, folder, table, mode, key
        self.label = f"table {table} in {database_label(url)}"
        self._planned = planned  # gives the types as the plan has them, which remember a file's spellings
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
            _refuse_respelling(database, self.table, self._planned())

    def discard(self) -> None:
        if self._spool:
            self._spool.remove()
        self._spool = None


def write_rows(database: Writable, rows: pl.LazyFrame, table: str, mode: str, key: Sequence[str] = ()) -> None:
    """Write the rows in the given `mode`, creating the table if needed. `rows` is scanned more than once.

    `key` is the columns that identify a row for `upsert`, or a partition for `replace_partitions`.
    """
    columns = rows.collect_schema()
    types = {name: database.sql_type(name, dtype) for name, dtype in columns.items()}
    target, _ = database.find_table(table)
    with database.replacing(target) if mode in ("replace", "replace_partitions") else nullcontext():
        database.lock_table(target)
        target, exists = database.find_table(table)
        if exists and mode == "create":
            raise DataError(f"the table '{table}' exists already; set `mode` to append, replace or upsert")
        if not columns and not exists:
            raise DataError(f"the table '{table}' cannot be created from rows that have no columns")
        if not exists:
            database.create_table(target, types, key if mode == "upsert" else ())
        elif mode == "replace":
            database.delete_rows(target)
            if columns and database.can_alter(target):
                _fit_columns(database, target, rows, types)
        if columns:
            _add_rows(database, rows, table, target, mode, key)


def _add_rows(database: Writable, rows: pl.LazyFrame, table: str, target: str, mode: str, key: Sequence[str]) -> None:
    """Put the rows into the table, in place of those that have their `key`."""
    columns, existing = rows.collect_schema(), database.column_types(target)
    matched = _match_columns(columns, existing, table)
    names = list(matched.values())
    batches = (list(map(cast_for_column, names, batch, map(existing.__getitem__, names))) for batch in _batches(rows))
    dtypes = {column: columns[name] for name, column in matched.items()}
    dtypes |= {name: each.dtype for name, each in existing.items() if each.dtype and each.dtype.is_temporal()}

    def with_functions(key: Iterable[str]) -> dict[str, str]:
        return {name: database.key_function(target, name, dtypes[name]) for name in key}

    unique_keys = [each for each in database.keys_unique_by_spelling(target) if set(each) <= set(names)]
    if key or unique_keys:
        with database.staging(target, names, batches) as staging:
            if mode == "upsert":
                _update_matches(database, target, staging, names, with_functions(map(matched.__getitem__, key)))
            elif mode == "replace_partitions":
                _delete_partitions(database, target, staging, with_functions(map(matched.__getitem__, key)))
            for each in unique_keys:
                if taken := database.execute(_matches(database, target, staging, with_functions(each))).first():
                    raise DataError(f"the table '{table}' has the unique key ({_show_key(each, taken)}) already")
            database.insert_from(target, names, f"select * from {staging}")
    else:
        database.bulk_insert(target, names, batches)
    database.advance_sequences(target, names)


def _refuse_respelling(database: Writable, table: str, columns: Columns) -> None:
    """Fail the transaction if a guessed float, such as the code 1.10, has gone into a text column as 1.1."""
    if not any(dtype.is_float() for dtype in columns.values()):
        return
    existing = database.column_types(database.find_table(table)[0])
    for name, column in _match_columns(columns, existing, table).items():
        if existing[column].dtype == TEXT and (cell := respelt_cell(columns[name])):
            raise DataError(
                f"'{name}' was read as a float, so {cell} would be respelt in the text column of '{table}'; "
                f"set `types: {{{name}: text}}` in `read`"
            )


def _batches(rows: pl.LazyFrame) -> Batches:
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
        if existing[target_name].generated:
            raise DataError(f"the table '{table}' computes its column '{target_name}' itself; drop it first")
        if target_name in names.values():
            raise DataError(
                f"two columns would go into '{target_name}' of the table '{table}'; drop or rename one first"
            )
        names[name] = target_name
    return names


def _fit_columns(database: Writable, target: str, rows: pl.LazyFrame, types: Mapping[str, str]) -> None:
    """Alter the columns of an empty table that do not suit the rows. Those that stay keep their names and places."""
    existing = database.column_types(target)
    spelled = {name: name for name in types}
    for name in types:
        with suppress(UnknownColumn, UsageError):
            if (found := find_column(name, existing)) not in spelled.values():
                spelled[name] = found
    sources = {column: name for name, column in spelled.items()}
    kept = {name: old for name, old in existing.items() if name in sources or old.has_default or old.generated}
    unchanged = [
        name
        for name, old in kept.items()
        if name not in sources or old.generated or _can_keep_column(old, rows, sources[name])
    ]
    new_types = {name: old.name for name, old in kept.items()}
    new_types |= {column: types[name] for column, name in sources.items() if column not in unchanged}
    if not len(unchanged) == len(new_types) == len(existing):
        database.alter_columns(target, new_types, unchanged)


def _can_keep_column(column_type: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
    """Return whether a column is of the same kind as the new values, and holds them all."""
    columns = rows.collect_schema()
    new, old = canonical_type(columns[name]), column_type.dtype and canonical_type(column_type.dtype)
    if old is None:  # `numeric`, an array, or in SQLite no type at all
        same_kind = new == TEXT or (new.is_numeric() and not column_type.name.endswith("[]"))
    else:
        same_kind = (
            old in (new, *WIDER_TYPES.get(new, ()))
            or (old.is_numeric() and new.is_numeric())
            or (new == TEXT and (old.is_temporal() or old.is_decimal()))
        )
    try:
        for (values,) in _batches(rows.select(pl.nth(columns.names().index(name)))):
            if not same_kind and values.null_count() < len(values):
                return False
            cast_for_column(name, values, column_type)
    except DataError:
        return False
    return True


def _update_matches(database: Writable, target: str, staging: str, names: list[str], key: Mapping[str, str]) -> None:
    """Update the table's rows that have a staged row's key, and leave staged only the rows that are new.

    `key` has each column's `key_function`. `on conflict` is not used, since it would need a unique index.
    """
    for name in key:
        if nulls := database.execute(f"select count(*) from {staging} where {database.quote(name)} is null").scalar():
            raise DataError(f"the key '{name}' is null in {nulls:,} of the new rows")
    key_list = database.quote_all(key)
    # The first half has no rows, and lends the table's collations to the second.
    keys = f"select {key_list} from {target} where 1 = 0 union all select {key_list} from {staging}"
    duplicates = f"select {key_list} from ({keys}) as fresh group by {key_list} having count(*) > 1 limit 1"
    if repeated := database.execute(duplicates).first():
        shown = _show_key(key, repeated)
        raise DataError(f"the key is repeated in the new rows ({shown}); keep one row for each, as `distinct` does")
    if others := [name for name in names if name not in key]:
        database.update_from(target, staging, others, database.match_keys(staging, key))
    database.execute(f"delete from {staging} where ({key_list}) in ({_matches(database, target, staging, key)})")


def _matches(database: Writable, target: str, staging: str, key: Mapping[str, str]) -> str:
    """Return a SELECT of the staged keys that the table has."""
    columns = ", ".join(f"fresh.{database.quote(name)}" for name in key)
    return f"select {columns} from {staging} as fresh join {target} as present on {database.match_keys(staging, key)}"


def _show_key(names: Iterable[str], values: Iterable[object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))


def _delete_partitions(database: Writable, target: str, staging: str, key: Mapping[str, str]) -> None:
    """Delete the table's rows whose values of the `key` are those of a staged row. Null is a value too."""
    values = [f"{function}({database.quote(name)})" for name, function in key.items()]
    null_tests = ", ".join(f"{value} is null" for value in values)
    for are_null in database.execute(f"select distinct {null_tests} from {staging}").all():
        nulls = [f"{value} is null" for value, is_null in zip(values, are_null, strict=True) if is_null]
        others = ", ".join(value for value, is_null in zip(values, are_null, strict=True) if not is_null)
        staged = f"select {others} from {staging} where {' and '.join(nulls) or '1 = 1'}"
        database.delete_rows(target, " and ".join([*nulls, f"({others}) in ({staged})"] if others else nulls))
