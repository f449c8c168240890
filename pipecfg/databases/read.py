"""Reads a table or a query's result, leaves to the database what it can filter, and describes the columns."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Any

import polars as pl
from sqlalchemy import inspect
from sqlalchemy.exc import NoSuchTableError

from pipecfg.column import EMPTY, TEXT, Columns, common_type, deduplicate_names, find_column, only
from pipecfg.databases.catalogue import ask
from pipecfg.databases.column_types import WIDER_TYPES, ColumnType, canonical_type, cast_lossless, to_sql_text
from pipecfg.databases.database import (
    Batches,
    Database,
    Description,
    FetchedColumn,
    check_url,
    database_class,
    database_label,
    parse_url,
    transaction,
)
from pipecfg.databases.parameters import split_statements
from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.expressions.signatures import MIRRORED
from pipecfg.expressions.tree import Call, Column, Expression, Literal
from pipecfg.protocols import Increment, Sql
from pipecfg.security.confinement import guard
from pipecfg.spec.scalars import as_text
from pipecfg.storage.files import Spool, batch_rows
from pipecfg.tables.records import series_from_values
from pipecfg.tables.source_sink import Source

# Gets a table's columns. Returns those that are used, and conditions that each row which is used meets.
Narrowing = Callable[[Columns], tuple[Container[str], Sequence[Expression]]]
_MAX_TESTS = 200  # a database takes only so many in one statement
Types = Mapping[str, ColumnType]


def read_database(
    url: str,
    folder: Path,
    table: str | None,
    query: Sql | None,
    increment: Increment | None = None,
    narrowing: Narrowing | None = None,
) -> Source:
    """Fetch the rows of the `table` or the `query` once, so that every scan gives the same rows.

    Rows below the increment's mark may be left out, and so may the rows and values that `narrowing` has no use for.
    """
    label = database_label(url) if table is None else f"table {table} in {database_label(url)}"
    with transaction(url, folder, writes=False) as database:
        if query:
            return _fetch_query(database, label, query, increment)
        target = _existing_table(database, str(table), url)
        if increment:
            increment.key = _primary_key(database, str(table))
        increment = increment if increment and increment.since is not None else None
        select = whole = Sql((f"select * from {target}",))
        types = database.table_types(target) if increment or narrowing else None
        if increment and types:
            select = from_mark(database, whole, increment, types)
        elif increment and type(database) is Database and not isinstance(increment.since, str):
            names = dict(database.describe_table(target) or ())  # the mark's own type stands for the column's
            select = from_mark(database, whole, increment, dict.fromkeys(names, ColumnType()))
        elif narrowing and types:
            used, conditions = narrowing({name: canonical_type(kind.dtype or TEXT) for name, kind in types.items()})
            # Without a declared type, a column's values decide what the steps may do with it.
            used = {name for name, kind in types.items() if name in used or kind.dtype is None}
            columns = ", ".join(f"{'null as ' * (name not in used)}{database.quote(name)}" for name in types)
            whole = Sql((f"select {columns} from {target}",))
            select = restricted(database, whole, conditions, types)
        if types and (order := database.row_order(target, filtered=select is not whole)):
            select = joined(select, f" order by {order}")
        source = fetch(database, label, select, types)
        if increment:
            _note_highest(database, whole, source, increment)
        return source


def fetch(
    database: Database,
    label: str,
    query: Sql,
    types: dict[str, ColumnType] | None = None,
    batches: Batches | None = None,
) -> Source:
    """Fetch all rows. `types` are given for the SELECT of a table, and `batches` if they are a quicker way to it."""
    if not types and (own := database.bulk_types(query)):
        names, kinds = zip(*own, strict=True)
        types = dict(zip(deduplicate_names(names, start=2), kinds, strict=True))
    if types and (batches := batches or database.bulk_select(query, list(types.values()))):
        with closing(batches):
            return _QueryResult(label, types, batches)
    result, found = database.select(query)
    with result:
        if not found:
            raise UsageError("the query must be one that gives rows, such as a SELECT", "query")
        columns = types or dict(zip(deduplicate_names(list(result.keys()), start=2), found, strict=True))
        parts = result.partitions(batch_rows(len(found)))
        return _QueryResult(label, columns, (list(zip(*rows, strict=True)) for rows in parts))


def _fetch_query(database: Database, label: str, query: Sql, increment: Increment | None) -> Source:
    statements = split_statements(query, [database.connection.dialect.name]) if increment else []
    if increment and increment.since is not None and len(statements) == 1:
        whole = joined("select * from (", statements[0], "\n) as pipecfg_rows")
        types = database.result_types(statements[0])
        if types and (select := from_mark(database, whole, increment, types)) is not whole:
            _note_highest(database, whole, source := fetch(database, label, select), increment)
            return source
    return fetch(database, label, query)


def _primary_key(database: Database, table: str) -> tuple[str, ...]:
    schema, name = database.split_name(table)
    with suppress(NotImplementedError, NoSuchTableError):
        return tuple(inspect(database.connection).get_pk_constraint(name, schema)["constrained_columns"])
    return ()


def _note_highest(database: Database, whole: Sql, fetched: Source, increment: Increment) -> None:
    """Tell the increment the highest id if none from its bound on was fetched, as when the ids have started again."""
    if isinstance(increment.since, int):
        name = find_column(str(increment.column), fetched.columns)
        if only(fetched.scan(), [name]).drop_nulls().head(1).collect().is_empty():
            select = joined(f"select max({database.quote(name)}) from (", whole, ") as pipecfg_all")
            with database.select(select)[0] as result:
                increment.highest = result.scalar()


def describe(url: str, folder: Path, table: str | None, query: Sql | None) -> dict[str, pl.DataType | None] | None:
    """Return the columns that `read_database` would give, each with its type if no value can change that.

    No row is fetched and nothing is changed. The result is None if the database cannot be reached in a few seconds,
    cannot tell, or rejects the query. A missing table or file raises `NotFound`.
    """
    guard().database(url, folder)
    check_url(url)
    if database_class(url) is Database and not parse_url(url).host:
        return None  # an unknown driver may create the file that it is pointed to

    def fetch_description(database: Database) -> Description | None:
        if query:
            return database.describe_query(query)
        return database.describe_table(_existing_table(database, str(table), url))

    description = ask(url, folder, fetch_description)
    if not description:
        return None
    names, dtypes = zip(*description, strict=True)
    return dict(zip(deduplicate_names(names, start=2), dtypes, strict=True))


def _existing_table(database: Database, table: str, url: str) -> str:
    """Return the table's quoted name, or raise `NotFound` with a suggestion."""
    quoted, exists = database.find_table(table)
    if not exists:
        raise NotFound(f"there is no table '{table}' in {database_label(url)}", table, database.table_names(table))
    return quoted


class _FetchedBatch:
    """Rows with each column typed by its own values, since the final types depend on all batches.

    The columns are named by position, since Polars takes a name such as `*` for a pattern.
    """

    def __init__(self, names: Iterable[str], columns: Sequence[FetchedColumn]) -> None:
        typed = [
            (values, values.dtype) if isinstance(values, pl.Series) else _to_series(name, list(values))
            for name, values in zip(names, columns, strict=True)
        ]
        self.dtypes = [dtype for _, dtype in typed]
        self.hold(pl.DataFrame({str(index): values for index, (values, _) in enumerate(typed)}))

    def hold(self, rows: pl.DataFrame) -> None:
        self.rows, self._held = rows.lazy(), rows.get_columns()  # a query for each column is slow in a wide table

    def spill(self, path: Path) -> None:
        """Move the rows from memory to a file."""
        self.rows.collect().write_ipc(path)
        self.rows, self._held = pl.scan_ipc(path, glob=False), []

    def cast_column(self, index: int, dtype: pl.DataType) -> pl.Series | None:
        """Return a column as `dtype`, or None if that would change a value."""
        values = self._held[index] if self._held else self.rows.select(str(index)).collect().to_series()
        if dtype == TEXT and (values.dtype.is_float() or values.dtype == pl.Duration):
            # spelled as in a batch that mixes them with text
            return _text_series(values.name, values.to_list())
        converted = cast_lossless(values if dtype == TEXT else values.cast(self.dtypes[index]), dtype)
        return converted if converted.null_count() == values.null_count() else None


class _QueryResult(Source):
    """All rows of a query. Batches after the first are kept in temporary files."""

    is_fetched = True

    def __init__(self, label: str, declared: dict[str, ColumnType], fetched: Iterator[Sequence[FetchedColumn]]) -> None:
        self.label = label
        self._spool: Spool | None = None
        self._batches: list[_FetchedBatch] = []
        for columns in fetched:
            self._batches.append(_FetchedBatch(declared, columns))
            if len(self._batches) > 1:  # the first stays in memory, so a small result needs no folder
                self._spool = self._spool or Spool()
                self._batches[-1].spill(self._spool.folder / f"{len(self._batches)}.arrow")
        self.columns = {
            name: self._choose_dtype(index, name, declared[name].dtype) for index, name in enumerate(declared)
        }
        dtypes = list(self.columns.values())
        for number, batch in enumerate(self._batches):
            if batch.rows.collect_schema().dtypes() != dtypes:
                batch.hold(pl.DataFrame([batch.cast_column(*column) for column in enumerate(dtypes)]))
                if self._spool:
                    batch.spill(self._spool.folder / f"{number}-typed.arrow")

    def scan(self) -> pl.LazyFrame:
        if not self._batches:
            return pl.LazyFrame(schema=dict(self.columns))
        names = {str(index): name for index, name in enumerate(self.columns)}
        return pl.concat(batch.rows for batch in self._batches).rename(names)

    def _choose_dtype(self, index: int, name: str, declared: pl.DataType | None) -> pl.DataType:
        """Return the declared type if it holds every value, or else the narrowest type that does."""
        found: list[pl.DataType | None] = [batch.dtypes[index] for batch in self._batches]
        common = reduce(lambda one, other: one and other and common_type(one, other), [EMPTY, *found])
        declared = declared and canonical_type(declared)
        for dtype in (declared, *WIDER_TYPES.get(declared or EMPTY, ()), common, TEXT):
            if dtype is not None and all(
                batch.dtypes[index] == dtype or batch.cast_column(index, dtype) is not None for batch in self._batches
            ):
                return dtype
        raise DataError(f"column '{name}' mixes values that no one type holds; cast it in a `query`")


def _to_series(name: str, values: list[Any]) -> tuple[pl.Series, pl.DataType]:
    """Return the values as a series, and their type. Mixed numbers are kept as text, which they may yet become."""
    classes = set(map(type, values)) - {type(None)}
    if bytes in classes and len(classes) > 1:
        raise DataError(f"column '{name}' mixes binary and other values; cast it in a `query`")
    if str in classes and classes & {date, datetime, time}:  # spelled as in a batch that has no text
        moments = to_sql_text(pl.Series([None if isinstance(value, str) else value for value in values]))
        values = [moment or value for moment, value in zip(moments, values, strict=True)]
    series = series_from_values(name.lstrip("*^"), values)  # so that Polars sees no pattern
    if classes == {int} and series.dtype == TEXT:  # some are beyond 64 bits
        series = series_from_values(series.name, [None if value is None else Decimal(value) for value in values])
    if Decimal in classes and not series.dtype.is_decimal():  # NaN is among them, and a float would round the rest
        return _text_series(name, values), TEXT
    return _text_series(name, values) if classes == {int, float} else series, series.dtype


def _text_series(name: str, values: list[Any]) -> pl.Series:
    return pl.Series(name, [None if value is None else as_text(value) for value in values], TEXT)


# Narrows a SELECT to the rows that are wanted.
#
# A database has its own collations, affinities and time zone. So it is only asked for a condition that lets at least
# those rows through, and pipecfg applies the real one afterwards.


def restricted(database: Database, select: Sql, conditions: Sequence[Expression], types: Types) -> Sql:
    """Return the SELECT, which has no WHERE, with one for as much of the conditions as the database can test."""
    condition = _combined("and", (_loosely(database, wanted, types) for wanted in conditions))
    is_usable = condition and "".join(condition.pieces).count("(") < _MAX_TESTS
    return joined(select, " where ", condition) if condition and is_usable else select


def from_mark(database: Database, select: Sql, increment: Increment, types: Types) -> Sql:
    """Return the SELECT, which has no WHERE, with one for the rows from the mark on and those without a value."""
    try:
        name = find_column(increment.column or "", types)
    except UsageError:
        return select  # the run reports it
    column, since, declared = database.quote(name), increment.since, types[name]
    if isinstance(since, str) and re.match(r"\d{4}-\d\d-\d\d", since):
        with suppress(ValueError):
            since = datetime.fromisoformat(since)
    elif isinstance(since, str) and re.fullmatch(r"-?\d+(\.\d+)?", since):
        since = Decimal(since)
    if not (condition := database.at_least_where(column, declared, ">=", since)):
        return select
    other_lengths = f" or length({column}) <> {len(since)}" if isinstance(since, str) else ""  # which the run refuses
    return joined(select, " where ", condition, f" or {column} is null{other_lengths}")


def joined(*parts: Sql | str) -> Sql:
    pieces, values = [""], list[object]()
    for part in (Sql((given,)) if isinstance(given, str) else given for given in parts):
        pieces[-1:] = [pieces[-1] + part.pieces[0], *part.pieces[1:]]
        values += part.values
    return Sql(tuple(pieces), tuple(values))


def _loosely(database: Database, condition: Expression, types: Types) -> Sql | None:
    """Return a condition in the database's SQL that is true wherever this one is."""
    match condition:
        case Call(function="and", arguments=parts):
            return _combined("and", (_loosely(database, part, types) for part in parts))
        case Call(function="or", arguments=parts):
            options = [_loosely(database, part, types) for part in parts]
            return None if None in options else _combined("or", options)
        case Call(function="is_null", arguments=(Column(name=name),)):
            return Sql((f"{database.quote(name)} is null",))
        case Call(function="not", arguments=(Call(function="is_null", arguments=(Column(name=name),)),)):
            is_postgres = (
                database.connection.dialect.name == "postgresql"
            )  # where a record with a null field is neither
            return Sql((f"{database.quote(name)} {'is distinct from' if is_postgres else 'is not'} null",))
        case Call(function="in", arguments=(Column(name=name), Literal(value=tuple(values)))):
            return _comparison(database, name, types[name], "=", values)
        case Call(function=test, arguments=(Column(name=name), Literal(value=value))) if test in MIRRORED:
            return _comparison(database, name, types[name], test, [value])
        case Call(function=test, arguments=(Literal(value=value), Column(name=name))) if test in MIRRORED:
            return _comparison(database, name, types[name], MIRRORED[test], [value])
    return None


def _comparison(database: Database, name: str, declared: ColumnType, test: str, values: Sequence[object]) -> Sql | None:
    values = [value for value in values if value is not None]
    if not values or declared.dtype is None or isinstance(values[0], str) != (declared.dtype == TEXT):
        return None
    return database.at_least_where(database.quote(name), declared, test, values if test == "=" else values[0])


def _combined(operator: str, conditions: Iterable[Sql | None]) -> Sql | None:
    parts = [part for condition in conditions if condition for part in (f" {operator} ", "(", condition, ")")]
    return joined(*parts[1:]) if parts else None
