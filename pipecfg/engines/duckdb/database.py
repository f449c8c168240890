"""An in-memory DuckDB that reaches no file, network or extension, and the queries that run in it."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import polars as pl

from pipecfg.engines.duckdb.types import ResultColumn, exported, imported, quote_name, quote_text
from pipecfg.protocols import TimedOut, deadline
from pipecfg.tables.columns import Columns

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # with more, the order of rows and the last digits of sums change from run to run
    "async_threads": 0,
    "error_on_division_by_zero": False,
    "lambda_syntax": "ENABLE_SINGLE_ARROW",
}


class DuckError(pl.exceptions.ComputeError):
    """DuckDB refused a query or failed on a value. It is a Polars error, so that the failing step is looked for."""

    @property
    def reason(self) -> str:
        """Return the message without DuckDB's name for its kind, and without the SQL that it quotes."""
        return re.sub(r"^[A-Za-z ]+ Error: ", "", str(self).split("\n\n")[0]).strip()


@cache
def _database(zone: str, process: int) -> "DuckDBPyConnection":
    import duckdb

    database = duckdb.connect(config=_SETTINGS)
    database.execute(f"set global timezone = {quote_text(zone)}")
    for sign in ("/", "%", "mod"):  # the setting for division by zero leaves out floats
        database.execute(f'create macro "{sign}"(a, b) as system.main."{sign}"(a, if(b = 0, null, b))')
    database.execute("set lock_configuration = true")
    return database


@contextmanager
def session(zone: str = "UTC") -> Iterator["DuckDBPyConnection"]:
    """Open a connection whose tables are its own. It is interrupted at the step's deadline."""
    import duckdb

    with _database(zone, os.getpid()).cursor() as connection:
        ended = threading.Event()

        def interrupt_after(seconds: float) -> None:
            while not ended.wait(seconds):  # again and again, since one that falls between two statements is lost
                connection.interrupt()
                seconds = 0.05

        timer = threading.Thread(target=interrupt_after, args=[deadline.get() - time.monotonic()])
        if deadline.get() < math.inf:
            timer.start()
        try:
            yield connection
        except (duckdb.Error, RuntimeError) as error:
            if time.monotonic() >= deadline.get():
                raise TimedOut from None
            if str(error) == "Query interrupted":  # which DuckDB raises in place of what a signal's handler did
                raise KeyboardInterrupt from None
            raise DuckError(str(error)) from None
        finally:
            ended.set()
            if timer.ident:
                timer.join()


class _ArrowStream:
    """Rows that DuckDB takes as Arrow, without importing pyarrow or pandas."""

    def __init__(self, rows: pl.DataFrame) -> None:
        # DuckDB rejects the way in which Polars itself exports a column of the type Null.
        self.rows = rows.to_arrow() if "Null" in repr(rows.dtypes) else rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.rows.__arrow_c_stream__(requested_schema)


def _add_tables(connection: "DuckDBPyConnection", tables: Mapping[str, pl.DataFrame]) -> None:
    """Copy the tables in. The copies have statistics for the planner, and do not depend on how rows were batched."""
    for name, rows in tables.items():
        connection.register(" rows", _ArrowStream(pl.DataFrame({f"c{i}": column for i, column in enumerate(rows)})))
        values = (f"{imported(f'c{i}', column.dtype)} as {quote_name(column.name)}" for i, column in enumerate(rows))
        connection.execute(f'create temp table {quote_name(name)} as select {", ".join(values)} from " rows"')
        connection.unregister(" rows")


def _result_columns(connection: "DuckDBPyConnection", query: str, zone: str) -> list[ResultColumn]:
    result = connection.sql(query)
    pairs = enumerate(zip(result.columns, result.types, strict=True))
    return [exported(name, f"c{index}", kind, zone) for index, (name, kind) in pairs]


def describe(query: str, tables: Mapping[str, Columns], zone: str = "UTC") -> list[ResultColumn]:
    """Return the columns that the query would give. No row is computed."""
    with session(zone) as connection:
        _add_tables(connection, {name: pl.DataFrame(schema=columns) for name, columns in tables.items()})
        return _result_columns(connection, query, zone)


def run(query: str, tables: Mapping[str, pl.DataFrame], columns: Columns, zone: str = "UTC") -> pl.DataFrame:
    """Return the query's rows, under the names and types of `columns`."""
    try:
        with session(zone) as connection:
            _add_tables(connection, tables)
            found = _result_columns(connection, query, zone)
            values, names = (column.sql for column in found), (f"c{index}" for index in range(len(found)))
            rows = pl.DataFrame(
                connection.sql(
                    f"select {', '.join(f'{value} as r{index}' for index, value in enumerate(values))} "
                    f"from ({query}\n) as result({', '.join(names)})"
                )
            )
    except DuckError as error:
        raise DuckError(error.reason) from None
    pairs = zip(rows, found, columns.items(), strict=True)
    return pl.DataFrame([values.cast(own.type).cast(dtype).alias(name) for values, own, (name, dtype) in pairs])
