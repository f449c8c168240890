"""Fetches a whole PostgreSQL table by columns, some pages at a time, which costs the client a third of what COPY does.

The server joins a column's values: integers and times in binary, and others as text. Pages with a value that does not
survive this, such as `infinity` or text with the separator in it, are fetched by COPY afterwards.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import date, datetime
from typing import Any, cast

import polars as pl
import psycopg

from pipecfg.column import DATE, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, canonical_type
from pipecfg.databases.database import Batches
from pipecfg.databases.postgres_types import copy_out, parse_texts

_PAGES = 512  # of 8 kB
_SEPARATOR, _NULL = "\x1f", "\x1e"
_DAYS = pl.Series([date.min, date(2000, 1, 1), date.max]).to_physical()
_MOMENTS = pl.Series([datetime.min, datetime(2000, 1, 1), datetime.max]).to_physical()
# The function that sends each type, and in Polars' numbers its least value, the server's zero and its greatest value.
_BINARY = {
    INTEGER: ("int8send({}::int8)", pl.Series([-(2**63), 0, 2**63 - 1])),
    DATE: ("date_send({})", _DAYS),
    TIMESTAMP: ("timestamp_send({})", _MOMENTS),
    TIMESTAMPTZ: ("timestamptz_send({})", _MOMENTS),
}


def can_join(column: ColumnType, *, has_long_values: bool) -> bool:
    """Return whether a column's values can be parsed in bulk, and those of some pages fit in memory."""
    if has_long_values:
        return _dtype(column) in _BINARY or column.name == "uuid"
    return column.dtype is not None and parse_texts(pl.Series(dtype=TEXT), column) is not None


def fetch_pages(
    connection: psycopg.Connection[Any], table: str, pages: int, columns: Sequence[str], types: Sequence[ColumnType]
) -> Batches:
    """Yield the values of these expressions for all rows of a table that has so many pages."""

    def rows_from(page: object) -> str:
        first, end = (f"format('(%s,0)', {page} + {offset})::tid" for offset in (0, _PAGES))
        return f"from {table} where ctid >= (select {first}) and ctid < (select {end})"

    joined = ", ".join(f"count({column}), {_joined(column, kind)}" for column, kind in zip(columns, types, strict=True))
    query = f"select * from generate_series(0, {pages}::int8, {_PAGES}) as pipecfg_pages(pipecfg_page), "
    query += f"lateral (select count(*), {joined} {rows_from('pipecfg_page')} having count(*) > 0) as pipecfg_joined"
    odd = []
    stream = cast(Generator[Any, None, None], connection.cursor().stream(query.encode(), binary=True))
    with closing(stream) as results:  # it holds the connection's lock
        for page, height, *found in results:
            split = [_split(kind, height, *found[2 * place : 2 * place + 2]) for place, kind in enumerate(types)]
            if len(batch := [values for values in split if values is not None]) == len(types):
                yield batch
            else:
                odd.append(page)
    for page in odd:
        yield from copy_out(connection, f"select {', '.join(columns)} {rows_from(page)}", (), types)


def _dtype(column: ColumnType) -> pl.DataType:
    return canonical_type(column.dtype or TEXT)


def _joined(column: str, kind: ColumnType) -> str:
    """Return the aggregate for a column. In binary a null is the least number, which for a time is also -infinity."""
    if (dtype := _dtype(kind)) in _BINARY:
        null = "80".ljust(8 if dtype == DATE else 16, "0")
        return f"string_agg(coalesce({_BINARY[dtype][0].format(column)}, decode('{null}', 'hex')), '')"
    if kind.name.partition("(")[0] in ("text", "character varying", "numeric", "uuid"):
        return f"string_agg(coalesce({column}::text, '{_NULL}'), '{_SEPARATOR}')"
    # A cast would respell a boolean or a padded text, and a record of nulls `is null`.
    text = f"case when {column} is distinct from null then concat({column}) else '{_NULL}' end"
    return f"string_agg({text}, '{_SEPARATOR}')"


def _split(kind: ColumnType, height: int, count: int, joined: bytes | str) -> pl.Series | None:
    """Return `height` values, of which `count` are not null, or None if the joined ones do not give just that."""
    if isinstance(joined, str):
        texts = pl.Series([joined]).str.split(_SEPARATOR).explode()
        texts = texts.set(texts == _NULL, None) if count < height else texts
        return parse_texts(texts, kind) if (len(texts), texts.count()) == (height, count) else None
    _, limits = _BINARY[_dtype(kind)]
    least, zero, greatest = limits
    numbers = pl.Series([joined]).bin.reinterpret(dtype=pl.Array(limits.dtype, height), endianness="big").explode()
    if count < height:
        numbers = numbers.set(numbers == numbers.min(), None)
    if numbers.count() != count or (count and not (least - zero <= numbers.min() and numbers.max() <= greatest - zero)):
        return None
    return pl.Series(numbers + zero).cast(_dtype(kind))
