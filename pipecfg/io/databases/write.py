"""Writes rows to a table in each `mode`, within an open transaction."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import polars as pl

from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.io.conditions import Condition
from pipecfg.io.databases.batches import column_batches, only_columns
from pipecfg.io.databases.column_types import canonical_type, cast_for_column
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.pushdown import restricted
from pipecfg.io.databases.read import fetch
from pipecfg.io.databases.staged_rows import (
    delete_flagged,
    delete_partitions,
    format_key,
    matching_keys,
    partition_conditions,
    require_unique_keys,
    update_matches,
)
from pipecfg.io.databases.table_columns import column_for, fit_columns, match_columns, wider_sql_types
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import Sql
from pipecfg.tables.columns import EMPTY, INTEGER, TEXT, Columns, find_column
from pipecfg.tables.expr.tree import referenced_columns

DELETED = " deleted"  # a last column, true in the rows that stand for a deletion


def write_rows(database: Writable, rows: pl.LazyFrame, table: str, options: WriteOptions) -> list[str]:
    """Write the rows, creating the table if needed, and return the columns that were written.

    `options.key` is the columns that identify a row for `upsert`, or a partition for `replace_partitions`.
    """
    mode, columns = options.mode, {name: dtype for name, dtype in rows.collect_schema().items() if name != DELETED}
    types = {name: database.sql_type(name, dtype) for name, dtype in columns.items()}
    target, exists = database.find_table(table)
    replaces_all = mode == "replace" and not options.where
    grows = options.new_columns == "add" and not replaces_all
    widens = grows and exists and bool(wider_sql_types(database, target, rows))
    with database.replacing(target) if widens or mode in ("replace", "replace_partitions") else nullcontext():
        database.lock_table(target)
        target, exists = database.find_table(table)
        if exists and mode == "create":
            raise DataError(f"the table '{table}' exists already; set `mode` to append, replace or upsert")
        if not columns and not exists:
            raise DataError(f"the table '{table}' cannot be created from rows that have no columns")
        existing = database.column_types(target) if exists else {}
        lacking = [name for name in columns if not column_for(name, existing)]
        left_out = _left_out(columns, lacking, options) if grows or (exists and not replaces_all) else set()
        types = {name: each for name, each in types.items() if name not in left_out}
        rows = only_columns(rows, [*types, DELETED])
        if not exists:
            database.create_table(target, types, options.key if mode == "upsert" else ())
        elif replaces_all:
            database.delete_rows(target)
            if columns and database.can_alter(target):
                fit_columns(database, target, rows, types)
        if exists and grows:
            database.add_columns(target, {name: types[name] for name in lacking if name in types})
        if widens and (wider := wider_sql_types(database, target, rows)):
            database.widen_columns(target, wider)
        if exists and options.where:
            _delete_where(database, target, options.where)
        if (
            not exists
            and mode == "upsert"
            and DELETED not in rows.collect_schema()
            and _has_unique_keys(rows, options.key)
        ):
            options = replace(options, key=())  # there is nothing to match
        if types:
            _add_rows(database, rows, table, target, options)
    return list(types)


def _left_out(columns: Columns, lacking: Sequence[str], options: WriteOptions) -> set[str]:
    """Return those of the `lacking` columns that are not written: empty ones, or those that only `delete_when` uses."""
    if options.new_columns == "add":  # until it has a value, a column's type is not known
        empty = {name for name in lacking if columns[name] == EMPTY and name not in options.key}
        return empty if len(empty) < len(columns) else set()
    if options.delete_when and lacking:
        return referenced_columns(options.delete_when.bind(columns)).intersection(lacking) - set(options.key)
    return set()


def _has_unique_keys(rows: pl.LazyFrame, key: Sequence[str]) -> bool:
    """Return whether each row has a key of its own."""
    keys = only_columns(rows, key).collect()
    return not any(each.has_nulls() for each in keys) and not keys.is_duplicated().any()


def _add_rows(database: Writable, rows: pl.LazyFrame, table: str, target: str, options: WriteOptions) -> None:
    """Put the rows into the table, in place of those that have their key."""
    columns, existing = dict(rows.collect_schema()), database.column_types(target)
    flag = "pipecfg_deleted" if columns.pop(DELETED, None) else None
    matched = match_columns(columns, existing, table)
    names, key = list(matched.values()), [matched[name] for name in options.key]
    batches = (
        [
            *map(cast_for_column, names, batch, map(existing.__getitem__, names)),
            *(each.cast(INTEGER) for each in batch[len(names) :]),
        ]
        for batch in column_batches(rows)
    )
    dtypes = {column: columns[name] for name, column in matched.items()}
    dtypes |= {name: each.dtype for name, each in existing.items() if each.dtype and each.dtype.is_temporal()}

    def with_functions(key: Iterable[str]) -> dict[str, str]:
        return {name: database.key_function(target, name, dtypes[name]) for name in key}

    unique_keys = [each for each in database.keys_unique_by_spelling(target) if set(each) <= set(names)]
    if key or unique_keys:
        with database.staging(target, names, batches, flag) as staging:
            if key and options.mode == "upsert":
                require_unique_keys(database, target, staging, key)
                if flag:
                    delete_flagged(database, target, staging, flag, with_functions(key))
                update_matches(database, target, staging, names, with_functions(key))
            elif options.mode == "replace_partitions":
                delete_partitions(database, target, staging, with_functions(key))
            for each in unique_keys:
                if taken := database.execute(matching_keys(database, target, staging, with_functions(each))).first():
                    raise DataError(f"the table '{table}' has the unique key ({format_key(each, taken)}) already")
            database.insert_from(target, names, f"select {database.quote_all(names)} from {staging}")
    else:
        database.bulk_insert(target, names, batches)
    database.advance_sequences(target, names)


def _delete_where(database: Writable, target: str, where: Condition) -> None:
    """Delete the rows for which a condition in pipecfg's SQL is true, by the values that they have in its columns."""
    existing = database.column_types(target)
    try:
        names = list(dict.fromkeys(find_column(name, existing) for name in where.names))
    except UnknownColumn as error:
        raise DataError(f"'where' uses the column '{error.near}', which the table lacks") from None
    names, conditions = names or list(existing)[:1], []
    with suppress(UsageError):  # a column's type may follow from its values
        declared = {name: canonical_type(existing[name].dtype or TEXT) for name in names}
        conditions.append(where.bind(declared))
    query = restricted(database, Sql((f"select {database.quote_all(names)} from {target}",)), conditions, existing)
    values = fetch(database, target, query).scan().collect()
    if not values.height or not (old := where.filter(values)).height:
        return
    batches = (
        list(map(cast_for_column, names, batch, map(existing.__getitem__, names)))
        for batch in column_batches(old.unique().lazy())
    )
    key = {name: database.key_function(target, name, old.schema[name]) for name in names}
    with database.staging(target, names, batches) as staging:
        counts = (
            f"select count(*) from {target} where {each}" for each in partition_conditions(database, staging, key)
        )
        if sum(database.execute(each).scalar_one() for each in counts) != old.height:
            raise DataError(
                "the database compares the columns of 'where' in another way than pipecfg, as with a collation that "
                "ignores case; make it true for all spellings, or delete the rows with `execute`"
            )
        delete_partitions(database, target, staging, key)
