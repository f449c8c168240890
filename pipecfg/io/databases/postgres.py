"""PostgreSQL, through psycopg."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
import psycopg
from psycopg.abc import Buffer
from psycopg.types.datetime import IntervalLoader
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection, CursorResult, NullPool, create_engine

from pipecfg.errors import DataError
from pipecfg.io.databases.column_types import UTC_TIMESTAMP, ColumnType, canonical_type, decimal_type, type_parameters
from pipecfg.io.databases.database import DESCRIBE_TIMEOUT, Description, Writable
from pipecfg.io.databases.parameters import bind_parameters
from pipecfg.protocols import Sql
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_MAX_NAME_BYTES = 63
_SETTINGS = "set timezone = 'UTC'; set datestyle = 'ISO'; set intervalstyle = 'postgres'; set extra_float_digits = 3"
_DTYPES: dict[str, pl.DataType] = {
    **dict.fromkeys(["int8", "oid"], INTEGER),
    "int2": pl.Int16(),
    "int4": pl.Int32(),
    "float4": pl.Float32(),
    "float8": FLOAT,
    "bool": BOOLEAN,
    "date": DATE,
    "time": pl.Time(),
    "timestamp": TIMESTAMP,
    "timestamptz": UTC_TIMESTAMP,
    "interval": pl.Duration("us"),
    "bytea": pl.Binary(),
}
# Columns that an index, a constraint, a default, a view or a grant depends on.
_COLUMNS_IN_USE = """
    select attname from pg_attribute
    where attrelid = %s::regclass and attnum > 0 and not attisdropped and (
        attnotnull or attacl is not null or exists (
            select from pg_depend
            where refclassid = 'pg_class'::regclass and refobjid = attrelid and refobjsubid = attnum))
"""


class _IntervalOrTextLoader(IntervalLoader):
    """Loads an interval with months as text, since a month has no fixed length."""

    def load(self, data: Buffer) -> Any:
        return bytes(data).decode() if re.search(b"mon|year", data) else super().load(data)


class Postgres(Writable):
    type_names: ClassVar = {
        pl.Int64: "bigint",
        pl.Float64: "double precision",
        pl.String: "text",
        pl.Decimal: "decimal",
        pl.Datetime: "timestamp",
        pl.Boolean: "boolean",
        pl.Date: "date",
        pl.Time: "time",
        pl.Duration: "interval",
        pl.Binary: "bytea",
    }

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        url = url.set(query={"connect_timeout": "10", **url.query, "client_encoding": "utf8"})
        with create_engine(url, poolclass=NullPool, use_native_hstore=False).connect() as connection:
            adapters = _driver_connection(connection).adapters
            for info in adapters.types:
                if info.name not in (*_DTYPES, "numeric"):
                    adapters.register_loader(info.oid, TextLoader)
            adapters.register_loader("interval", _IntervalOrTextLoader)
            connection.exec_driver_sql(_SETTINGS if writes else f"set transaction read only; {_SETTINGS}")
            yield connection

    @staticmethod
    def error_message(error: BaseException) -> str:
        if not isinstance(error, psycopg.Error) or not error.diag.message_primary:
            return Writable.error_message(error)
        message = "; ".join(filter(None, [error.diag.message_primary, error.diag.message_detail]))
        if re.search(r'syntax error at or near "\$\d', message):
            return f"{message}; a ${{}} is a value, and cannot stand for a name or for SQL"
        if message.startswith("cannot truncate a table referenced"):
            return f"{message} Use `mode: upsert`, which removes no rows"
        column = re.match(r"COPY .*?, column (.+?): ", error.diag.context or "")
        return f"column '{column[1]}': {message}" if column else message

    def quote(self, name: str) -> str:
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise DataError(f"PostgreSQL would cut the name '{name}' to {_MAX_NAME_BYTES} bytes; use a shorter one")
        return super().quote(name)

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = bind_parameters(query, "postgresql", "format")
        result = self.execute(statement, *values, stream=True)
        columns = result.cursor.description
        return result, [_column_type(column.type_display) for column in columns]  # type: ignore[attr-defined]

    def describe_query(self, query: Sql) -> Description | None:
        """Declare a cursor, as `select` does, but fetch nothing: the server plans the query and does not run it."""
        statement, values = bind_parameters(query, "postgresql", "format")
        self.execute(f"set local statement_timeout = '{DESCRIBE_TIMEOUT}s'")
        with _driver_connection(self.connection).cursor("pipecfg_describe") as cursor:
            cursor.execute(statement.encode(), values or None)
            return [(column.name, _certain_dtype(column.type_display)) for column in cursor.description or ()]

    def lock_table(self, table: str) -> None:
        self.execute("select pg_advisory_xact_lock(hashtext(%s))", f"pipecfg {table}")

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        statement = f"copy {table} ({self.quote_all(names)}) from stdin (format csv)"
        with _driver_connection(self.connection).cursor().copy(statement.encode()) as copy:
            for batch in batches:
                csv = BytesIO()
                rows = pl.DataFrame(list(map(_for_copy, names, batch)))
                rows.write_csv(csv, include_header=False, quote_style="non_numeric")  # only a null is bare
                copy.write(csv.getbuffer())

    def truncate(self, table: str) -> None:
        self.execute(f"truncate {table}")  # `delete` would cascade into other tables

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        """Alter the table in place.

        A column can only be added at the end, so one that is out of order is dropped and added, unless it is in use.
        """
        old, in_use = self.column_types(table), self.execute(_COLUMNS_IN_USE, table).scalars().all()
        kept: list[str] = []
        for name in old:
            if name in types and (name in in_use or list(types).index(name) == len(kept)):
                kept.append(name)
        changes = [f"drop column {self.quote(name)}" for name in old if name not in kept]
        changes += [f"alter {self.quote(name)} type {types[name]} using null" for name in kept if name not in unchanged]
        changes += [f"add column {self.quote(name)} {sql_type}" for name, sql_type in types.items() if name not in kept]
        if changes:
            self.execute(f"alter table {table} {', '.join(changes)}")


def _driver_connection(connection: Connection) -> psycopg.Connection[Any]:
    driver = connection.connection.driver_connection
    assert isinstance(driver, psycopg.Connection)
    return driver


def _column_type(name: str) -> ColumnType:
    """Parse a type's name as psycopg displays it."""
    base, size = name.partition("(")[0], next(iter(type_parameters(name)), None)
    if name.endswith("[]"):
        return ColumnType(name)
    if base == "numeric":
        return ColumnType(name, decimal_type(name), scale=size and [*type_parameters(name), 0][1])
    if base == "money":
        return ColumnType(name, pl.Decimal(19, 2))
    if base in _DTYPES:
        return ColumnType(name, _DTYPES[base], scale=size if base.startswith("time") else None)
    return ColumnType(name, TEXT, length=size if base in ("varchar", "bpchar") else None)


def _certain_dtype(name: str) -> pl.DataType | None:
    """Return the type that a column is read as whatever its values. A decimal's NaN or a month would make it text."""
    dtype = _column_type(name).dtype
    return None if dtype is None or dtype in (pl.Decimal, pl.Duration) else canonical_type(dtype)


def _for_copy(name: str, values: pl.Series) -> pl.Series:
    """Return the values in a form that COPY reads from CSV."""
    if values.dtype == TEXT and values.str.contains("\0", literal=True).any():
        raise DataError(f"PostgreSQL cannot hold the NUL character in column '{name}'")
    if values.dtype == pl.Duration:
        return values.dt.total_microseconds().cast(TEXT) + " microseconds"
    return ("\\x" + values.bin.encode("hex")).alias(values.name) if values.dtype == pl.Binary else values
