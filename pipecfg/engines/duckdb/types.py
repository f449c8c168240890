"""Values and types on their way into DuckDB and out of it."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import polars as pl

from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, TEXT, TIMESTAMP

_DAY = 86_400_000_000  # microseconds
_SIGNED = ("tinyint", "smallint", "integer", "bigint")
_SAME: dict[str, pl.DataType] = {
    **dict.fromkeys([*_SIGNED, "utinyint", "usmallint", "uinteger"], INTEGER),
    "double": FLOAT,
    "float": pl.Float32(),
    "boolean": BOOLEAN,
    "varchar": TEXT,
    "blob": pl.Binary(),
    **dict.fromkeys(["time", "time_ns"], pl.Time()),
    "null": EMPTY,
}
_MOMENTS: dict[str, pl.DataType] = {
    **dict.fromkeys(["timestamp", "timestamp_s", "timestamp_ms"], TIMESTAMP),
    "timestamp_ns": pl.Datetime("ns"),
    "date": DATE,
}
_MONTHS = "an interval of months or years has no fixed length; add it to a date, take a part of it or cast it to text"


class ResultColumn(NamedTuple):
    name: str
    sql: str  # converts DuckDB's value to one that Polars can cast to `type`
    type: pl.DataType
    real_type: str | None = None  # DuckDB's, if `type` only stands in for it, as text does for JSON


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def literal_sql(value: object) -> str:
    """Return a constant as SQL.

    >>> literal_sql([-1, "it's", None])
    "[(-1), 'it''s', null]"
    """
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return quote_text(value)
        case int() | Decimal():
            digits = f"{Decimal(value):f}"
            return f"({digits})" if digits.startswith("-") else digits
        case float():
            return f"cast('{value!r}' as double)"
        case datetime():
            return f"cast('{value}' as timestamp{'tz' * bool(value.tzinfo)})"
        case date():
            return f"cast('{value}' as date)"
        case timedelta():
            return _interval(f"({value // timedelta(microseconds=1)})")
    assert isinstance(value, list | tuple)
    return f"[{', '.join(map(literal_sql, value))}]"


def _interval(microseconds: str) -> str:
    """Return the interval with its whole days apart, as DuckDB has the difference of two timestamps."""
    return f"(to_days(cast({microseconds} // {_DAY} as integer)) + to_microseconds({microseconds} % {_DAY}))"


def imported(value: str, dtype: pl.DataType) -> str:
    """Return SQL that restores what Arrow does not tell DuckDB about a column."""
    if isinstance(dtype, pl.Enum) and len(dtype.categories):
        return f"cast({value} as enum({', '.join(map(quote_text, dtype.categories))}))"
    if dtype == pl.Time:  # few functions take DuckDB's times with nanoseconds
        return f"cast({value} as time)"
    return _interval(f"epoch_us({value})") if isinstance(dtype, pl.Duration) else value


def exported(name: str, value: str, kind: Any, zone: str) -> ResultColumn:
    """Return how a value of DuckDB's type `kind` becomes a column. Text stands in for a type that tables lack."""
    if kind.id in _SAME:
        return ResultColumn(name, value, _SAME[kind.id], "JSON" if str(kind) == "JSON" else None)
    if kind.id in _MOMENTS or kind.id == "timestamp with time zone":
        finite = f"if(isinf({value}), error('a table cannot hold the date infinity'), {value})"
        return ResultColumn(name, finite, _MOMENTS.get(kind.id, pl.Datetime("us", zone)))
    match kind.id:
        case "decimal":
            return ResultColumn(name, value, pl.Decimal(*dict(kind.children).values()))
        case "hugeint":
            overflow = f"error('integer overflow: ' || {value} || ' does not fit in 64 bits')"
            whole = f"if({value} is null, null, coalesce(try_cast({value} as bigint), {overflow}))"
            return ResultColumn(name, whole, INTEGER, str(kind))
        case "ubigint":
            return ResultColumn(name, value, pl.UInt64(), str(kind))
        case "uhugeint":
            return ResultColumn(name, f"cast({value} as varchar)", pl.UInt128(), str(kind))
        case "enum":
            return ResultColumn(name, f"cast({value} as varchar)", pl.Enum(kind.children[0][1]))
        case "interval":
            length = f"if(year({value}) <> 0 or month({value}) <> 0, error('{_MONTHS}'), epoch_us({value}))"
            return ResultColumn(name, length, pl.Duration("us"), str(kind))
        case "list" | "array":
            item = exported(name, "item", kind.children[0][1], zone)
            items = value if item.sql == "item" else f"list_transform({value}, lambda item: {item.sql})"
            return ResultColumn(
                name, items, pl.List(item.type), str(kind) if item.real_type or kind.id == "array" else None
            )
        case "map":
            entry = _record(name, "item", kind, zone)
            entries = f"list_transform(map_entries({value}), lambda item: {entry.sql})"
            return ResultColumn(name, entries, pl.List(entry.type), str(kind))
        case "struct" | "tuple" if kind.children:
            return _record(name, value, kind, zone)
    return ResultColumn(name, f"cast({value} as varchar)", TEXT, str(kind))


def _record(name: str, value: str, kind: Any, zone: str) -> ResultColumn:
    fields = [
        exported(field or f"v{number}", f"struct_extract_at({value}, {number})", child, zone)
        for number, (field, child) in enumerate(kind.children, 1)
    ]
    packed = ", ".join(f"{quote_name(field.name)} := {field.sql}" for field in fields)
    dtype = pl.Struct({field.name: field.type for field in fields})
    is_exact = kind.id == "struct" and all(field.real_type is None for field in fields)
    return ResultColumn(
        name, f"if({value} is null, null, struct_pack({packed}))", dtype, None if is_exact else str(kind)
    )
