"""Matches the columns of new rows to those of a table, and finds the table's columns that must change for them."""

from collections.abc import Mapping
from contextlib import suppress

import polars as pl

from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.io.databases.batches import column_batches, only_columns
from pipecfg.io.databases.column_types import WIDER_TYPES, ColumnType, canonical_type, cast_for_column, wider_types
from pipecfg.io.databases.database import Writable
from pipecfg.io.notices import report
from pipecfg.tables.columns import FLOAT, INTEGER, TEXT, Columns, find_column


def column_for(name: str, existing: Mapping[str, ColumnType]) -> str | None:
    with suppress(UsageError):
        return find_column(name, existing)
    return None


def match_columns(columns: Columns, existing: Mapping[str, ColumnType], table: str) -> dict[str, str]:
    """Map each new column to the table's column of that name, which may differ in letter case."""
    names: dict[str, str] = {}
    for name in columns:
        try:
            target_name = find_column(name, existing)
        except UnknownColumn as error:
            hint = f". Did you mean '{error.suggestion}'?" if error.suggestion else ", or set `new_columns: add`"
            raise DataError(f"the table '{table}' has no column '{name}'; drop or rename it first{hint}") from None
        if existing[target_name].generated:
            raise DataError(f"the table '{table}' computes its column '{target_name}' itself; drop it first")
        if target_name in names.values():
            raise DataError(
                f"two columns would go into '{target_name}' of the table '{table}'; drop or rename one first"
            )
        names[name] = target_name
    return names


def fit_columns(database: Writable, target: str, rows: pl.LazyFrame, types: Mapping[str, str]) -> None:
    """Alter the columns of an empty table that do not suit the rows. Those that stay keep their names and places."""
    existing = database.column_types(target)
    spelled = {name: name for name in types}
    for name in types:
        if (found := column_for(name, existing)) and found not in spelled.values():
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
    if dropped := [f"'{name}'" for name in existing if name not in kept]:
        report(f"the new rows lack {', '.join(dropped)}, which {target} loses, with any index or constraint on it")
    if not len(unchanged) == len(new_types) == len(existing):
        database.alter_columns(target, new_types, unchanged)


def _can_keep_column(column_type: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
    """Return whether a column is of the same kind as the new values, and holds them all."""
    columns = rows.collect_schema()
    new, old = canonical_type(columns[name]), column_type.dtype and canonical_type(column_type.dtype)
    if old is None:  # `numeric`, an array, or in SQLite no type at all
        same_kind = new == TEXT or (isinstance(new, pl.List | pl.Array) if column_type.item else new.is_numeric())
    else:
        same_kind = (
            old in (new, *WIDER_TYPES.get(new, ()))
            or (old.is_numeric() and new.is_numeric())
            or (new.is_nested() and column_type.is_json)
            or (new == TEXT and (old.is_temporal() or old.is_decimal()))
        )
    has_values = only_columns(rows, [name]).select(pl.first().count().alias("count")).collect().item()
    return (same_kind or not has_values) and _holds(column_type, rows, name)


def wider_sql_types(database: Writable, target: str, rows: pl.LazyFrame) -> dict[str, str]:
    """Return a new SQL type for each column that cannot hold its new values, if one holds the old and the new."""
    existing, wider = database.column_types(target), {}
    for name, dtype in rows.collect_schema().items():
        if not (column := column_for(name, existing)) or _holds(existing[column], rows, name):
            continue
        for candidate in wider_types(existing[column], dtype):
            inexact = f"select 1 from {target} where {database.quote(column)} not between {-(2**53)} and {2**53}"
            if _holds(ColumnType("", candidate), rows, name) and not (
                candidate == FLOAT and existing[column].dtype == INTEGER and database.execute(inexact).first()
            ):
                wider[column] = database.sql_type(column, candidate)
                break
    return wider if wider and database.can_alter(target) else {}


def _holds(column_type: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
    try:
        for (values,) in column_batches(only_columns(rows, [name])):
            cast_for_column(name, values, column_type)
    except DataError:
        return False
    return True
