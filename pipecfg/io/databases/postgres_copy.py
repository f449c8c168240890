"""Fetches rows with COPY and parses them a column at a time, which spares making a Python object of each value."""

from collections.abc import Iterator, Sequence
from selectors import EVENT_READ, DefaultSelector
from typing import Any

import polars as pl
import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format

from pipecfg.io.databases.column_types import ColumnType, canonical_type
from pipecfg.io.databases.database import FetchedColumn
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ

_BATCH_BYTES = 8 << 20


def copy_out(
    connection: psycopg.Connection[Any], statement: str, values: Sequence[object], types: Sequence[ColumnType]
) -> Iterator[list[FetchedColumn]]:
    """Yield the columns of each batch of a SELECT's rows."""
    with psycopg.ClientCursor(connection) as cursor:  # COPY takes no parameters
        # The first column keeps a row that is one null from being an empty line.
        query = f"select 1, * from ({cursor.mogrify(statement.encode(), values or None)}) as wanted"
        oids = [each.type_code for each in cursor.execute(f"{query} limit 0".encode()).description or ()][1:]
    loaders = [Transformer(connection).get_loader(oid, Format.TEXT) for oid in oids]
    schema = dict.fromkeys(map(str, range(len(types) + 1)), TEXT)
    for lines in _copied(connection, f"copy ({query}) to stdout (format csv)"):
        columns = pl.read_csv(lines, has_header=False, schema=schema).get_columns()[1:]
        yield [
            [None if each is None else loader.load(each.encode()) for each in texts.to_list()]
            if (parsed := _parsed(texts, declared)) is None
            else parsed
            for texts, declared, loader in zip(columns, types, loaders, strict=True)
        ]


def _copied(connection: psycopg.Connection[Any], statement: str) -> Iterator[bytes]:
    """Yield whole rows. psycopg's own iterator takes several times as long for each."""
    wire, rows = connection.pgconn, bytearray()
    wire.send_query(statement.encode())
    with DefaultSelector() as selector:
        selector.register(wire.socket, EVENT_READ)

        def receive() -> None:
            selector.select(0.05)  # briefly, so that a timeout can interrupt
            wire.consume_input()

        while wire.flush() or wire.is_busy():
            receive()
        result = wire.get_result()
        while result and result.status == ExecStatus.COPY_OUT:
            size, row = wire.get_copy_data(1)
            if size > 0:
                rows += row
                if len(rows) > _BATCH_BYTES:
                    yield bytes(rows)
                    rows.clear()
            elif size == 0:
                receive()
            else:
                result = wire.get_result()
    wire.get_result()  # the end of the results
    if result and result.status != ExecStatus.COMMAND_OK:
        raise psycopg.errors.error_from_result(result)
    if rows:
        yield bytes(rows)


def _parsed(texts: pl.Series, declared: ColumnType) -> pl.Series | None:
    """Return the values in their declared type; None if it is an unusual one, or does not hold them all."""
    dtype = declared.dtype and canonical_type(declared.dtype)
    if dtype == BOOLEAN:
        return texts == "t"
    if dtype in (DATE, TIMESTAMP, TIMESTAMPTZ):
        if not texts.str.contains(r"^\d{4}-[^B]*$").all():  # infinity, or a year that Python has not
            return None
        layout = "%Y-%m-%d" + " %H:%M:%S%.f" * (dtype != DATE) + "%#z" * (dtype == TIMESTAMPTZ)
        parsed = texts.str.strptime(dtype, layout, strict=False)  # type: ignore[arg-type]
    elif dtype and (dtype in (INTEGER, FLOAT, TEXT) or (dtype.is_decimal() and declared.name != "money")):
        parsed = texts.cast(dtype, strict=False)
    else:
        return None
    return parsed if parsed.null_count() == texts.null_count() else None
