"""SQLite, which keeps any value in any column, and has no types for dates, booleans and decimals."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
from sqlalchemy import URL, Connection, CursorResult, NullPool, create_engine
from sqlalchemy.exc import OperationalError

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.declared import UTC_TIMESTAMP, Declared, as_text, decimal_of
from pipecfg.io.databases.queries import bind
from pipecfg.protocols import Sql
from pipecfg.security.confinement import guard
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_SECONDS_TO_WAIT = "30"  # for another writer
_DTYPES: dict[str, pl.DataType] = {  # the first four are SQLite's own rules, in its order
    "int": INTEGER,
    "char|clob|text": TEXT,
    "blob": pl.Binary(),
    "real|floa|doub": FLOAT,
    "^bool": BOOLEAN,
    "^timestamptz|with time zone": UTC_TIMESTAMP,
    "^timestamp|^datetime": TIMESTAMP,
    "^date": DATE,
    "^time": pl.Time(),
}


class Sqlite(Writable):
    type_names: ClassVar = {
        pl.Int64: "BIGINT",  # an INTEGER key would become the row's id, and reorder the rows
        pl.Float64: "REAL",
        pl.String: "TEXT",
        pl.Boolean: "BOOLEAN",
        pl.Date: "DATE",
        pl.Time: "TIME",
        pl.Binary: "BLOB",
    }

    @classmethod
    @contextmanager
    def connect(cls, address: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        name = address.database or ":memory:"
        name = name.removeprefix("file:") if "uri" in address.query else name
        path = (folder / Path(name).expanduser()).absolute()
        if name == ":memory:":
            if writes:
                raise UsageError(
                    "a database in memory would lose the rows at once; name a file, as in sqlite:///shop.db"
                )
        elif writes:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise DataError(f"there is no database file {name} in {folder}")
        # A reader too needs "rw", to roll back what a killed writer left.
        options = {"mode": "rwc" if writes else "rw", "timeout": _SECONDS_TO_WAIT, **address.query, "uri": "true"}
        address = address.set(database="file::memory:" if name == ":memory:" else path.as_uri(), query=options)
        with guard().engine(create_engine(address, poolclass=NullPool)).connect() as connection:
            connection.exec_driver_sql("begin immediate" if writes else "begin")  # the driver would leave DDL out
            yield connection

    def split(self, table: str) -> tuple[str | None, str]:
        return super().split(table) if table.startswith("main.") else (None, table)

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[Declared]]:
        statement, values = bind(query, "sqlite", "qmark")
        types = self._declared(bind(Sql(query.pieces, (None,) * len(query.values)), "sqlite", "qmark")[0])
        self.run("pragma query_only = on")
        result = self.run(statement, *map(_bindable, values))
        return result, types or [Declared()] * (len(result.keys()) if result.returns_rows else 0)

    def columns(self, table: str) -> dict[str, Declared]:
        return {row.name: _declared(row.type) for row in self._pragma("table_info", table)}

    def _declared(self, statement: str) -> list[Declared]:
        """The driver does not tell a query's types, but a view of it does."""
        with suppress(OperationalError):  # then the query itself will say what is wrong
            self.run(f"create temp view pipecfg_query as {statement}")
            return list(self.columns("pipecfg_query").values())
        return []

    def _pragma(self, name: str, table: str) -> Sequence[Any]:
        return self.run(f"""pragma {name}({table.removeprefix('"main".')})""").all()

    def lock(self, table: str) -> None:
        """The transaction began with the lock of the whole file."""

    def load(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        # "or abort" overrules a table's own "on conflict ignore", which would drop rows.
        insert = f"insert or abort into {table} ({self.listed(names)}) values ({', '.join('?' * len(names))})"
        for batch in batches:
            stored = map(_stored, names, batch)
            self.connection.connection.cursor().executemany(insert, zip(*stored, strict=True))  # type: ignore[arg-type]

    def clear(self, table: str) -> None:
        self.run(f"delete from {table}")

    def reshape(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        """SQLite cannot change a column's type, so the table is made anew."""
        name = table.removeprefix('"main".')[1:-1].replace('""', '"')
        attached = "select type, name, sql from sqlite_master where tbl_name = ? collate nocase and type <> 'table'"
        parts = self.run(attached, name).all()
        indexed = {
            part.name: [row.name for row in self._pragma("index_info", self.quote(part.name)) if row.name]
            for part in parts
        }
        old = self._pragma("table_info", table)
        key = [row.name for row in sorted(old, key=lambda row: row.pk) if row.pk]
        types = {**types, **{row.name: _definition(row, types[row.name]) for row in old if row.name in unchanged}}
        views = self._working_views()
        self.run(f"drop table {table}")
        self.create(table, types, key if set(key) <= set(types) else ())
        for part in parts:
            names = indexed[part.name]
            if not set(names) <= set(types):
                continue
            if part.sql:
                self.run(part.sql)
            elif names != key:  # from a `unique` in the table's definition
                index = self.quote("_".join([name, *names, "key"]))
                self.run(f"create unique index {index} on {self.quote(name)} ({self.listed(names)})")
        for view in sorted(views - self._working_views()):
            raise DataError(f"the view '{view}' needs a column of '{name}' that the new rows lack")

    def _working_views(self) -> set[str]:
        working = set()
        for view in self.run("select name from sqlite_master where type = 'view'").scalars().all():
            with suppress(OperationalError):
                self.run(f"select * from {self.quote(view)} limit 0").close()
                working.add(view)
        return working


def _definition(column: Any, kind: str) -> str:
    default = "" if column.dflt_value is None else f" default ({column.dflt_value})"
    return kind + (" not null" if column.notnull else "") + default


def _declared(name: str) -> Declared:
    dtype = next((dtype for words, dtype in _DTYPES.items() if re.search(words, name.lower())), None)
    return Declared(
        "" if name.lower() == "any" else name,
        dtype or (decimal_of(name) if re.match("dec|num", name.lower()) else None),
    )


def _bindable(value: object) -> object:
    if isinstance(value, datetime | time):
        return as_text(pl.Series([value])).item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"SQLite cannot hold {value}, which has more than 64 bits")
    return str(value) if isinstance(value, date) else float(value) if isinstance(value, Decimal) else value


def _stored(name: str, values: pl.Series) -> list[Any]:
    if values.dtype.is_float() and values.is_nan().any():
        raise DataError(f"SQLite cannot hold the NaN in column '{name}'; make it null first")
    if values.dtype.is_decimal():
        return [None if value is None else _number(value, name) for value in values]
    return (as_text(values) if values.dtype.is_temporal() else values).to_list()


def _number(value: Decimal, column: str) -> int | float:
    if value == int(value) and -(2**63) <= value < 2**63:
        return int(value)
    if Decimal(repr(float(value))) != value:
        raise DataError(f"SQLite keeps 15 digits, so it would round {value} in column '{column}'; cast it to text")
    return float(value)
