"""Opens a DuckDB file, and presents it to SQLAlchemy, which has no dialect for it."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import duckdb
from sqlalchemy import URL, Connection, NullPool
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql.compiler import SQLCompiler
from xxhash import xxh64_hexdigest

from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import raise_if_late
from pipecfg.security.confinement import guard
from pipecfg.storage.files import Spool

_BUSY_TIMEOUT = "30"  # seconds to wait for another program
_SETTINGS = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
_CONFINED = {
    "enable_external_access": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "allowed_configs": ["timezone"],
    "lock_configuration": True,
}
_IN_SCHEMA = "database_name = current_database() and lower(schema_name) = lower(coalesce(?, current_schema()))"
OF_TABLE = f"{_IN_SCHEMA} and lower(table_name) = lower(?)"  # a condition on DuckDB's catalog functions
_spill_folder = cache(Spool)


def open_file(path: str, *, read_only: bool, options: Mapping[str, Any]) -> duckdb.DuckDBPyConnection:
    """Connect to a file, and wait while another program has it. The `options` are `timeout` and DuckDB's settings."""
    settings = dict(options)
    if not re.fullmatch(r"\d+(\.\d+)?", timeout := str(settings.pop("timeout", _BUSY_TIMEOUT))):
        raise UsageError(f"the timeout in a DuckDB URL is a number of seconds, not '{timeout}'")
    settings |= _SETTINGS
    if guard().confines:  # SQL may still write to the folder for spilled rows, so that must not be a served one
        settings["temp_directory"] = str(_spill_folder().folder / xxh64_hexdigest(os.fsencode(path)))
        settings |= _CONFINED
    end = time.monotonic() + float(timeout)
    while True:
        try:
            connection = _open(path, read_only, settings)
        except duckdb.IOException as error:
            if "Could not set lock" not in str(error):
                raise
            if time.monotonic() >= end:
                holder = re.search(r"held in (.+? \(PID \d+\))", str(error))
                raise DataError(
                    f"{holder[1] if holder else 'another program'} has had {path} open for {timeout} seconds, and a "
                    "DuckDB file takes one writer or else readers; close it there, or wait longer with ?timeout=600"
                ) from None
            raise_if_late()
            time.sleep(0.05)
        else:
            connection.execute("set timezone = 'UTC'")
            return connection


def _open(path: str, read_only: bool, settings: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    """Open the file, or join a connection of this process that has it open, whose settings must then be taken."""
    if path == ":memory:":
        return duckdb.connect(config=settings)
    for mode in dict.fromkeys([read_only, False]):
        with suppress(duckdb.ConnectionException, duckdb.ResourceInUseException):
            connection = duckdb.connect(path, mode, settings)
            # A CSV file would be shown in a database in memory, and a SQLite file by an extension.
            query = "select type = 'duckdb' and path is not null from duckdb_databases() where database_name = "
            if connection.execute(f"{query} current_database()").fetchall() != [(True,)]:
                connection.close()
                raise DataError(f"{os.path.basename(path)} is not a valid DuckDB database")
            return connection
    for mode in () if guard().confines else dict.fromkeys([False, read_only]):
        with suppress(duckdb.ConnectionException, duckdb.ResourceInUseException):
            connection = duckdb.connect(path, mode)
            connection.execute("".join(f"set {name} = {value};" for name, value in _SETTINGS.items()))
            return connection
    raise DataError(f"this program has {path} open already, for reading or with other settings; close it first")


class _Cursor:
    """A cursor within its connection's transaction. DuckDB's own is another connection."""

    def __init__(self, driver: duckdb.DuckDBPyConnection) -> None:
        self._driver = driver
        self.description: Any = None
        self.rowcount, self._rows = -1, iter(list[Any]())

    def execute(self, statement: str, values: Sequence[object] = ()) -> None:
        result = self._driver.execute(statement, values)
        self.description = [(name, str(kind), *rest) for name, kind, *rest in result.description]
        self._rows, self.rowcount = iter(result.fetchall()), result.rowcount

    def executemany(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        self._driver.executemany(statement, rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def close(self) -> None:
        pass


class Session:
    """A connection that begins a transaction with its first statement, as the DB-API has it."""

    def __init__(self, driver: duckdb.DuckDBPyConnection, read_only: bool) -> None:
        self.driver, self._read_only, self._has_begun = driver, read_only, False

    def cursor(self) -> _Cursor:
        if not self._has_begun:
            self.driver.execute(f"begin transaction {'read only' * self._read_only}")
            self._has_begun = True
        return _Cursor(self.driver)

    def commit(self) -> None:
        self._end("commit")

    def rollback(self) -> None:
        self._end("rollback")

    def close(self) -> None:
        self.driver.close()

    def _end(self, statement: str) -> None:
        if self._has_begun:
            self._has_begun = False
            self.driver.execute(statement)


class _Compiler(SQLCompiler):
    def update_from_clause(
        self, update_stmt: Any, from_table: Any, extra_froms: Any, from_hints: Any, **kw: Any
    ) -> str:
        return "FROM " + ", ".join(self.process(other, **kw | {"asfrom": True}) for other in extra_froms)


class Dialect(DefaultDialect):
    """As much of DuckDB as pipecfg asks SQLAlchemy about. A connection has the file open until it is closed."""

    name, driver = "duckdb", "pipecfg"
    statement_compiler = _Compiler
    poolclass = NullPool
    supports_statement_cache = supports_native_boolean = supports_native_decimal = insert_returning = True

    @classmethod
    def import_dbapi(cls) -> Any:
        return duckdb

    def create_connect_args(self, url: URL) -> Any:
        return [url.database or ":memory:"], {"options": url.query}

    def connect(self, path: str, options: Mapping[str, Any], read_only: bool = False) -> Any:
        return Session(open_file(path, read_only=read_only, options=options), read_only)

    def has_table(self, connection: Connection, table_name: str, schema: str | None = None, **options: Any) -> bool:
        names = [*self.get_table_names(connection, schema), *self.get_view_names(connection, schema)]
        return table_name.lower() in map(str.lower, names)

    def _get_default_schema_name(self, connection: Connection) -> str:
        return "main"

    def get_schema_names(self, connection: Connection, **options: Any) -> list[str]:
        return _values(connection, "select schema_name from duckdb_schemas() where database_name = current_database()")

    def get_table_names(self, connection: Connection, schema: str | None = None, **options: Any) -> list[str]:
        return _values(connection, f"select table_name from duckdb_tables() where {_IN_SCHEMA}", schema)

    def get_view_names(self, connection: Connection, schema: str | None = None, **options: Any) -> list[str]:
        return _values(connection, f"select view_name from duckdb_views() where {_IN_SCHEMA}", schema)

    def get_pk_constraint(
        self, connection: Connection, table_name: str, schema: str | None = None, **options: Any
    ) -> Any:
        query = f"select unnest(constraint_column_names) from duckdb_constraints() where {OF_TABLE}"
        names = _values(connection, f"{query} and constraint_type = 'PRIMARY KEY'", schema, table_name)
        return {"name": None, "constrained_columns": names}


def _values(connection: Connection, query: str, *values: object) -> list[Any]:
    return list(connection.exec_driver_sql(query, values or None).scalars())
