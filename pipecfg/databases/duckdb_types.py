"""DuckDB's types: what each holds, how it is spelled, and how its values are fetched as Arrow."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from duckdb import DuckDBPyConnection

from pipecfg.column import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType
from pipecfg.databases.database import FetchedColumn
from pipecfg.storage.files import batch_rows

_INTERVAL = pl.Duration("us")
# The first name of a type is the one with which columns are created.
_DTYPES: dict[str, pl.DataType] = {
    **{"tinyint": pl.Int8(), "smallint": pl.Int16(), "integer": pl.Int32(), "bigint": INTEGER, "hugeint": pl.Int128()},
    **{"utinyint": pl.UInt8(), "usmallint": pl.UInt16(), "uinteger": pl.UInt32(), "ubigint": pl.UInt64()},
    **{"uhugeint": pl.UInt128(), "float": pl.Float32(), "double": FLOAT, "boolean": BOOLEAN, "varchar": TEXT},
    **{"blob": pl.Binary(), "date": DATE, "time": pl.Time(), "time_ns": pl.Time(), "interval": _INTERVAL},
    **dict.fromkeys(["timestamp", "timestamp_s", "timestamp_ms"], TIMESTAMP),
    **{"timestamp_ns": pl.Datetime("ns"), "timestamp with time zone": TIMESTAMPTZ, "null": EMPTY},
}
_NAMES = {dtype: name for name, dtype in reversed(_DTYPES.items())} | {EMPTY: '"NULL"', pl.Struct({}): '"NULL"'}
_DIGITS = {"timestamp_s": 0, "timestamp_ms": 3, "timestamp_ns": 9, "time_ns": 9}
_WIDE_INTEGERS = ("ubigint", "hugeint", "uhugeint")
_FAR_DAY = r"^(-?infinity$|\d{5,}-\d\d-\d\d|\d+-\d\d-\d\d \(BC\))"
# For a type with values that Polars' type lacks: the test for the others, and the pattern of the text of those.
_LIMITS = {
    **dict.fromkeys(
        ["date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp with time zone"],
        ("{0} >= '0001-01-01' and {0} < '10000-01-01'", _FAR_DAY),
    ),
    **dict.fromkeys(_WIDE_INTEGERS, ("try_cast({0} as bigint) is not null", r"^-?\d{19,}$")),
    "timestamp_ns": ("isfinite({0})", _FAR_DAY),
    "time": ("{0} < '24:00:00'", "^24:00:00$"),
    "interval": ("year({0}) = 0 and month({0}) = 0", r"^[^.]*(year|mon|\d:\d\d:)[^.]*(\.\d{1,6})?$"),
}


def column_type(kind: Any) -> ColumnType:
    """Describe a table's column of this type. Text stands in for a type that Polars lacks."""
    literals = _LIMITS[kind.id][1] if kind.id in _LIMITS else None
    dtype = _dtype(kind) or TEXT
    return ColumnType(str(kind), dtype, scale=_DIGITS.get(kind.id), literals=literals)


def result_type(kind: Any) -> ColumnType:
    """Describe a query's column. An integer of over 64 bits, as each sum is, is an ordinary one if its values allow."""
    return replace(column_type(kind), dtype=INTEGER) if kind.id in _WIDE_INTEGERS else column_type(kind)


def _dtype(kind: Any, *, is_part: bool = False) -> pl.DataType | None:
    """Return the type of a column, or of a part of a list or a record; None if that makes the whole column text."""
    match kind.id:
        case "decimal":
            return pl.Decimal(*dict(kind.children).values())
        case "list" | "array":
            return (item := _dtype(kind.children[0][1], is_part=True)) and pl.List(item)
        case "struct":
            fields = {name: dtype for name, child in kind.children if (dtype := _dtype(child, is_part=True))}
            return pl.Struct(fields) if 0 < len(fields) == len(kind.children) else None
        case "uuid" | "enum":
            return TEXT
        case "hugeint" | "uhugeint" if is_part:
            return pl.Decimal(38, 0)
    return None if is_part and kind.id == "interval" else _DTYPES.get(kind.id)


def type_sql(dtype: Any) -> str | None:
    """Spell a type, if DuckDB has it.

    >>> type_sql(pl.List(pl.Struct({"a b": pl.Int32, "c": pl.Null})))
    'struct("a b" integer, "c" "NULL")[]'
    """
    if isinstance(dtype, pl.List | pl.Array):
        return None if dtype.inner == pl.Duration or not (item := type_sql(dtype.inner)) else f"{item}[]"
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = {field.name.replace('"', '""'): type_sql(field.dtype) for field in dtype.fields}
        if None in fields.values() or any(field.dtype == pl.Duration for field in dtype.fields):
            return None
        return "struct({})".format(", ".join(f'"{name}" {kind}' for name, kind in fields.items()))
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or dtype.time_unit == "ms"):
        return _NAMES[TIMESTAMPTZ if dtype.time_zone else TIMESTAMP]
    return (
        "varchar" if dtype in (pl.Categorical, pl.Enum) else next((_NAMES[own] for own in _NAMES if own == dtype), None)
    )


def fetch_batches(driver: DuckDBPyConnection, query: str, values: Sequence[object]) -> Iterator[list[FetchedColumn]]:
    """Yield the columns of each batch of a SELECT's rows. A value that its column's type lacks comes as text."""
    kinds = driver.sql(query, params=values).types
    names, selected = [f"c{place}" for place in range(len(kinds))], []
    for name, kind in zip(names, kinds, strict=True):
        dtype = result_type(kind).dtype
        value = f"epoch_us({name})" if dtype == _INTERVAL else f"cast({name} as {type_sql(dtype)})"
        value = name if kind.id == "time_ns" else value
        if kind.id in _LIMITS:
            fits = _LIMITS[kind.id][0].format(name)
            selected.append(f"if({fits}, null, cast({name} as varchar)) as odd_{name}")
            value = f"if({fits}, {value}, null)"
        elif dtype and dtype.is_nested() and (odd := _has_odd_time(kind, name)):
            message = f"'a list or a record cannot hold ' || cast({name} as varchar) || '; cast it to text in a query'"
            value = f"if({odd}, error({message}), {value})"
        selected.append(f"{value} as {name}")
    rows = driver.sql(f"select {', '.join(selected)} from ({query}\n) as wanted({', '.join(names)})", params=values)
    with rows.to_arrow_reader(batch_rows(len(kinds))) as reader:
        for batch in map(pl.DataFrame, reader):
            yield [_column(batch, name, kind) for name, kind in zip(names, kinds, strict=True)]


def _has_odd_time(kind: Any, value: str, item: str = "item") -> str | None:
    """Return the condition that a value has a time, such as `infinity`, that Polars lacks; None if it never has."""
    if kind.id in ("list", "array"):
        odd = _has_odd_time(kind.children[0][1], item, f"{item}_")
        return odd and f"list_bool_or(list_transform({value}, lambda {item}: {odd}))"
    if kind.id == "struct":
        fields = (
            (child, f"struct_extract_at({value}, {place})") for place, (_, child) in enumerate(kind.children, start=1)
        )
        return " or ".join(filter(None, (_has_odd_time(*field, item) for field in fields)))
    return f"not ({_LIMITS[kind.id][0].format(value)})" if kind.id in _LIMITS.keys() - _WIDE_INTEGERS else None


def may_round(kind: Any) -> bool:
    """Return whether DuckDB may round a value for such a column, though it suits the `column_type`."""
    dtype = _dtype(kind)
    return dtype is None or (dtype.is_nested() and re.search(r"\bTIME(STAMP_M?S)?\b", str(kind)) is not None)


def _column(batch: pl.DataFrame, name: str, kind: Any) -> FetchedColumn:
    values = batch[name].cast(_INTERVAL) if kind.id == "interval" else batch[name]
    if kind.id not in _LIMITS or not (odd := batch[f"odd_{name}"]).count():
        return values
    parse = int if kind.id in _WIDE_INTEGERS else str
    return [value if text is None else parse(text) for value, text in zip(values.to_list(), odd, strict=True)]
