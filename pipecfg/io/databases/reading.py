"""A table or a query's result, read once, so that every scan gives the same rows."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from decimal import Decimal
from functools import reduce
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any

import polars as pl

from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.io.databases.column_types import UTC_TIMESTAMP, ColumnType, canonical_type, cast_lossless
from pipecfg.io.databases.connecting import check_url, database_class, database_label, parse_url, transaction
from pipecfg.io.databases.database import DESCRIBE_TIMEOUT, Database, Description
from pipecfg.io.spool import Spool, batch_rows
from pipecfg.protocols import Sql
from pipecfg.security.confinement import guard
from pipecfg.spec.scalars import as_text
from pipecfg.tables.columns import DATE, EMPTY, TEXT, TIMESTAMP, common_type
from pipecfg.tables.convert.records import series_of
from pipecfg.tables.source_sink import Source

_WIDER: dict[pl.DataType, list[pl.DataType]] = {DATE: [TIMESTAMP, UTC_TIMESTAMP], TIMESTAMP: [UTC_TIMESTAMP]}


def read_database(url: str, folder: Path, table: str | None, query: Sql | None) -> Source:
    label = database_label(url) if table is None else f"table {table} in {database_label(url)}"
    with transaction(url, folder, writes=False) as database:
        result, types = database.select(query or Sql((f"select * from {_existing_table(database, str(table), url)}",)))
        with result:
            if not types:
                raise UsageError("the query must be one that gives rows, such as a SELECT", "query")
            columns = dict(zip(_distinct(list(result.keys())), types, strict=True))
            return _Result(label, columns, result.partitions(batch_rows(len(types))))


def describe(url: str, folder: Path, table: str | None, query: Sql | None) -> dict[str, pl.DataType | None] | None:
    """Return the columns that `read_database` would give, each with its type if no value can change that.

    No row is fetched and nothing is changed. The result is None if the database cannot be reached in a few seconds,
    cannot tell, or rejects the query. A missing table or SQLite file raises `NotFound`.
    """
    guard().database(url, folder)
    check_url(url)
    if database_class(url) is Database and not parse_url(url).host:
        return None  # an unknown driver may create the file that it is pointed to
    answer: Future[Description | None] = Future()

    def ask() -> None:
        try:
            with transaction(url, folder, writes=False) as database:
                if query:
                    found = database.describe_query(query)
                else:
                    found = database.describe_table(_existing_table(database, str(table), url))
            answer.set_result(found)
        except Exception as error:
            answer.set_exception(error)

    # No driver's own timeout covers all of a name's look-up, the login and a server that falls silent.
    Thread(target=copy_context().run, args=(ask,), daemon=True).start()
    try:
        description = answer.result(DESCRIBE_TIMEOUT)
    except (TimeoutError, DataError):
        return None
    if not description:
        return None
    names, dtypes = zip(*description, strict=True)
    return dict(zip(_distinct(names), dtypes, strict=True))


def _existing_table(database: Database, table: str, url: str) -> str:
    """Return the table's quoted name, or raise `NotFound` with a suggestion."""
    quoted, exists = database.find_table(table)
    if not exists:
        raise NotFound(f"there is no table '{table}' in {database_label(url)}", table, database.table_names(table))
    return quoted


def _distinct(names: Sequence[str]) -> list[str]:
    """
    >>> _distinct(["id", "id", "id_2"])
    ['id', 'id_3', 'id_2']
    """
    taken: list[str] = []
    for name in names:
        free = (new for number in count(2) if (new := f"{name}_{number}") not in names and new not in taken)
        taken.append(next(free) if name in taken else name)
    return taken


class _Batch:
    """Some rows, each column typed by its own values, since only the last batch settles the types.

    The columns are named by place, since Polars takes a name such as `*` for a pattern.
    """

    def __init__(self, names: Iterable[str], rows: Sequence[Sequence[Any]]) -> None:
        typed = [_typed(name, list(values)) for name, values in zip(names, zip(*rows, strict=True), strict=True)]
        self.dtypes = [dtype for _, dtype in typed]
        self.rows = pl.LazyFrame({str(place): values for place, (values, _) in enumerate(typed)})

    def move_to(self, path: Path) -> None:
        self.rows.collect().write_ipc(path)
        self.rows = pl.scan_ipc(path, glob=False)

    def cast_lossless(self, place: int, dtype: pl.DataType) -> pl.Series | None:
        values = self.rows.select(str(place)).collect().to_series()
        if dtype == TEXT and values.dtype.is_float():  # spelled as in a batch that mixes them with text
            return _texts(values.name, values.to_list())
        converted = cast_lossless(values if dtype == TEXT else values.cast(self.dtypes[place]), dtype)
        return converted if converted.null_count() == values.null_count() else None


class _Result(Source):
    def __init__(self, label: str, declared: dict[str, ColumnType], fetched: Iterator[Sequence[Any]]) -> None:
        self.label = label
        self._spool: Spool | None = None
        self._batches: list[_Batch] = []
        for rows in fetched:
            self._batches.append(_Batch(declared, rows))
            if len(self._batches) > 1:  # the first stays in memory, so a small result needs no folder
                self._spool = self._spool or Spool()
                self._batches[-1].move_to(self._spool.folder / f"{len(self._batches)}.arrow")
        self.columns = {name: self._dtype(place, name, declared[name].dtype) for place, name in enumerate(declared)}
        dtypes = list(self.columns.values())
        for number, batch in enumerate(self._batches):
            if batch.rows.collect_schema().dtypes() != dtypes:
                batch.rows = pl.DataFrame([batch.cast_lossless(*column) for column in enumerate(dtypes)]).lazy()
                if self._spool:
                    batch.move_to(self._spool.folder / f"{number}-typed.arrow")

    def scan(self) -> pl.LazyFrame:
        if not self._batches:
            return pl.LazyFrame(schema=dict(self.columns))
        names = {str(place): name for place, name in enumerate(self.columns)}
        return pl.concat(batch.rows for batch in self._batches).rename(names)

    def _dtype(self, place: int, name: str, declared: pl.DataType | None) -> pl.DataType:
        """The declared type if it holds every value; otherwise the narrowest that does."""
        found: list[pl.DataType | None] = [batch.dtypes[place] for batch in self._batches]
        common = reduce(lambda one, other: one and other and common_type(one, other), [EMPTY, *found])
        declared = declared and canonical_type(declared)
        for dtype in (declared, *_WIDER.get(declared or EMPTY, ()), common, TEXT):
            if dtype is not None and all(
                batch.dtypes[place] == dtype or batch.cast_lossless(place, dtype) is not None for batch in self._batches
            ):
                return dtype
        raise DataError(f"column '{name}' mixes values that no one type holds; cast it in a `query`")


def _typed(name: str, values: list[Any]) -> tuple[pl.Series, pl.DataType]:
    """The values, and their type. Mixed numbers are kept as text, which they may yet have to become."""
    kinds = set(map(type, values)) - {type(None)}
    if bytes in kinds and len(kinds) > 1:
        raise DataError(f"column '{name}' mixes binary and other values; cast it in a `query`")
    series = series_of(name.lstrip("*^"), values)  # so that Polars sees no pattern
    if Decimal in kinds and not series.dtype.is_decimal():  # NaN is among them, and a float would round the rest
        return _texts(name, values), TEXT
    return _texts(name, values) if kinds == {int, float} else series, series.dtype


def _texts(name: str, values: list[Any]) -> pl.Series:
    return pl.Series(name, [None if value is None else as_text(value) for value in values], TEXT)
