"""A database's column types, and casts that change no value."""

import json
import re
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from fractions import Fraction
from itertools import islice

import polars as pl

from pipecfg.column import (
    BOOLEAN,
    DATE,
    EMPTY,
    FLOAT,
    INTEGER,
    MAX_DIGITS,
    TEXT,
    TIMESTAMP,
    TIMESTAMPTZ,
    type_name,
)
from pipecfg.errors import DataError
from pipecfg.tables.records import series_from_values
from pipecfg.text import truncate

UNTYPED_COMMENT = "pipecfg: text until its first values give it a type"
WIDER_TYPES: dict[pl.DataType, list[pl.DataType]] = {DATE: [TIMESTAMP, TIMESTAMPTZ], TIMESTAMP: [TIMESTAMPTZ]}
_TIMESTAMP_PATTERN = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6}0*)?"
_NUMBER_PATTERN = r"^\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*$"


@dataclass(frozen=True)
class ColumnType:
    """A column's declared type in the database. Without a `dtype`, the type is inferred from the values."""

    name: str = ""
    dtype: pl.DataType | None = None
    length: int | None = None  # of text
    scale: int | None = None  # digits after the point, in seconds or in a number that has no `dtype`
    step: int | None = None  # in microseconds: an interval is cut to a multiple of it
    literals: str | None = None  # a pattern for values that the column holds and `dtype` does not, such as infinity
    spelling: str | None = None  # a pattern for the values that it keeps as they are, as text or as hex digits
    has_default: bool = False  # the database fills it in a row that lacks it
    generated: bool = False  # the database computes it, and takes no value for it
    untyped: bool = False  # pipecfg made it for nulls of no type, and its first values may still give it one
    item: "ColumnType | None" = None  # of an array

    @property
    def is_json(self) -> bool:
        return self.name.lower() in ("json", "jsonb")

    @property
    def certain_dtype(self) -> pl.DataType | None:
        """The type that it is read as whatever its values. NaN, infinity or a month would make it text."""
        return None if self.dtype is None or self.literals or self.step else canonical_type(self.dtype)


def type_parameters(name: str) -> list[int]:
    """Return the numbers in a type's parentheses, such as its precision and scale."""
    return [int(size) for size in re.findall(r"-?\d+", name.partition("(")[2])]


def decimal_type(name: str) -> pl.DataType | None:
    """Return the Polars decimal for a SQL type, or None if it has no precision that Polars can hold.

    >>> decimal_type("numeric(10, 2)"), decimal_type("numeric")
    (Decimal(precision=10, scale=2), None)
    """
    precision, scale, *_ = *type_parameters(name), 0, 0
    return pl.Decimal(precision, scale) if 0 <= scale <= precision and 0 < precision <= MAX_DIGITS else None


def cast_lossless(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast the values, with a null for each one that the cast would change.

    >>> cast_lossless(pl.Series([2.0, 2.5]), INTEGER).to_list()
    [2, None]
    >>> cast_lossless(pl.Series(["420", "00420"]), INTEGER).to_list()
    [420, None]
    """
    source = values.dtype
    if source == dtype:
        return values
    nulls = pl.Series(values.name, dtype=dtype).clear(len(values))
    if values.null_count() == len(values):
        return nulls
    if source == TEXT and dtype.is_temporal():
        return _parse_temporal(values, dtype) if dtype != pl.Duration else nulls
    if source.is_nested() and dtype.is_nested():
        converted = values.cast(dtype, strict=False)
        return converted.zip_with((converted.cast(source, strict=False) == values).fill_null(False), nulls)
    if dtype == TEXT and not (source.is_nested() or source in (pl.Binary, pl.Duration)):
        return to_sql_text(values)
    if _type_family(source) != _type_family(dtype) and not (source == TEXT and _type_family(dtype) == "number"):
        return nulls
    converted = _cast(values, dtype)
    return converted.zip_with((_cast(converted, source) == values).fill_null(False), nulls)


def to_sql_text(values: pl.Series) -> pl.Series:
    """Cast to text. Times are spelled as in SQL, so that they compare with `datetime('now')` and the like."""
    if isinstance(values.dtype, pl.Datetime):
        return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + ("%:z" if values.dtype.time_zone else ""))
    return values.dt.to_string("%H:%M:%S%.f") if values.dtype == pl.Time else values.cast(TEXT)


def day_near(moment: date, days: int) -> str:
    """Return the ISO date that many days later. Two days off is a bound for any spelling of a time, in any zone."""
    return date.fromordinal(min(max(moment.toordinal() + days, 1), date.max.toordinal())).isoformat()


def _type_family(dtype: pl.DataType) -> object:
    """Return a key that is equal for types between which a cast can keep the value."""
    if dtype.is_numeric() or dtype == BOOLEAN:
        return "number"
    return "moment" if dtype in (pl.Date, pl.Datetime) else dtype.base_type()


def _cast(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast the values, with a null for each one that cannot be cast. The caller checks for rounding."""
    if dtype == BOOLEAN:
        return values.cast(TEXT).str.contains(r"^(true|1(\.0*)?)$")
    if values.dtype == BOOLEAN and dtype != TEXT:
        values = values.cast(INTEGER)
    if any(item.is_decimal() or item == pl.Float32 for item in (values.dtype, dtype)) and not dtype.is_integer():
        values = values.cast(TEXT)  # 0.1 means the digits that it shows, not its binary neighbour
    if values.dtype.is_integer() and dtype == FLOAT:
        values = values.set((values.cast(pl.Int128).abs() > 2**53).fill_null(False), None)
    return values.cast(dtype, strict=False)


def _parse_temporal(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse ISO dates, times or timestamps, with a null for any other text."""

    def matching(pattern: str) -> pl.Series:
        return text.str.extract(f"({pattern})")

    if dtype == DATE:
        return matching(r"^\d{4}-\d\d-\d\d$").str.to_date("%Y-%m-%d", strict=False)
    if dtype == pl.Time:
        return matching(r"^\d\d:\d\d:[0-5]\d(\.\d{1,6})?$").str.to_time("%H:%M:%S%.f", strict=False)
    text = text.str.replace(r"^(.{10})$", "${1} 00:00").str.replace(r"^(.{16})$", "${1}:00").str.replace("T", " ")
    if dtype == TIMESTAMP:
        return matching(_TIMESTAMP_PATTERN + "$").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    text = text.str.replace(f"({_TIMESTAMP_PATTERN})Z?$", "${1}+00:00")
    timestamps = matching(_TIMESTAMP_PATTERN + r"[-+]\d\d(:?\d\d)?$")
    return timestamps.str.to_datetime("%Y-%m-%d %H:%M:%S%.f%#z", time_unit="us", time_zone="UTC", strict=False)


def canonical_type(dtype: pl.DataType) -> pl.DataType:
    """Return the widest type of the same kind, with which columns are created and read."""
    if dtype.is_integer():
        return pl.Decimal(MAX_DIGITS, 0) if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else INTEGER
    if isinstance(dtype, pl.Datetime):
        return TIMESTAMPTZ if dtype.time_zone else TIMESTAMP
    if dtype == pl.Duration:
        return pl.Duration("us")
    return FLOAT if dtype.is_float() else TEXT if dtype in (EMPTY, pl.Categorical, pl.Enum) else dtype


def cast_for_column(name: str, values: pl.Series, column_type: ColumnType) -> pl.Series:
    """Cast the values to a table column's type, or raise `DataError` if that would change one."""
    limits = (column_type.length, column_type.scale, column_type.step, column_type.spelling, column_type.item)
    may_have_nanoseconds = values.dtype == pl.Time or getattr(values.dtype, "time_unit", None) == "ns"
    if values.dtype == column_type.dtype and set(limits) == {None} and not may_have_nanoseconds:
        return values
    if values.dtype in (pl.Categorical, pl.Enum):
        values = values.cast(TEXT)
    if values.dtype.is_nested() and column_type.is_json:
        return pl.Series(
            values.name, [None if value is None else _json(name, value) for value in values.to_list()], TEXT
        )
    if column_type.item and isinstance(values.dtype, pl.List | pl.Array):
        return _cast_items(name, values.arr.to_list() if values.dtype == pl.Array else values, column_type.item)
    if values.dtype == pl.Time and column_type.name.startswith("time") and column_type.dtype == pl.Duration:
        values = values.cast(pl.Duration("ns"))  # MySQL has one type for both
    if values.dtype == TEXT and column_type.name == "tinyint(1)":  # which is MySQL's boolean
        values = values.replace({"true": "1", "false": "0"})
    if column_type.literals and values.dtype == TEXT:
        is_literal = values.str.contains(column_type.literals).fill_null(False)
        if is_literal.any():
            others = cast_for_column(name, values.set(is_literal, None), column_type)
            return values.zip_with(is_literal, cast_lossless(others, TEXT))
    converted = cast_lossless(values, column_type.dtype or canonical_type(values.dtype))
    changed = converted.is_null() & values.is_not_null()
    if column_type.length is not None:
        changed |= converted.str.len_chars() > column_type.length
    if column_type.spelling:
        texts = converted.bin.encode("hex") if converted.dtype == pl.Binary else converted.cast(TEXT)
        changed |= ~texts.str.contains(f"^(?:{column_type.spelling})$")
    if converted.dtype in (pl.Datetime, pl.Time):
        digits = 6 if column_type.scale is None else column_type.scale
        changed |= converted.dt.nanosecond() % 10 ** (9 - digits) != 0
    if column_type.step:
        changed |= converted.dt.total_microseconds() % column_type.step != 0
    if column_type.dtype is None and column_type.name:
        changed |= _changed_by_numeric_column(converted, column_type.scale)
    if changed.any():
        first = values.filter(changed).head(1)
        shown = truncate(str(cast_lossless(first, TEXT).item() or first.item()), 60)
        raise DataError(
            f"column '{name}' is {column_type.name or 'untyped'} in the database, which cannot hold the "
            f"{type_name(values.dtype)} '{shown}' unchanged; convert the values first, or change the table"
        )
    return converted


def _cast_items(name: str, lists: pl.Series, item: ColumnType, /) -> pl.Series:
    """Cast each list's items to the type of an array's items."""
    filled = lists.filter(lists.list.len() > 0).explode()
    has_more_dimensions = isinstance(filled.dtype, pl.List) and not item.is_json
    items = iter((_cast_items if has_more_dimensions else cast_for_column)(name, filled, item).to_list())
    rows = [None if size is None else list(islice(items, size)) for size in lists.list.len()]
    return series_from_values(lists.name, rows)


def _json(name: str, value: object) -> str:
    """Return a value as JSON, in which a decimal keeps all its digits."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)}: {_json(name, item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(_json(name, item) for item in value)}]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    try:
        return json.dumps(value.isoformat() if isinstance(value, date | time) else value, allow_nan=False)
    except (TypeError, ValueError):
        raise DataError(f"JSON cannot hold the value {value!r} in column '{name}'") from None


def _changed_by_numeric_column(values: pl.Series, scale: int | None) -> pl.Series:
    """Return a mask of the values that a column would round or respell.

    This is for `numeric` and for types that SQLite does not know: both make a number of text that looks like one.
    """
    changed = pl.repeat(False, len(values), eager=True)
    if values.dtype == TEXT:
        changed = (
            values.str.contains(_NUMBER_PATTERN)
            & cast_lossless(values, INTEGER).is_null()
            & cast_lossless(values, FLOAT).is_null()
        )
    if scale is not None:
        numbers = cast_lossless(values, TEXT).str.extract(_NUMBER_PATTERN, 0)
        changed |= pl.Series([bool(item and Fraction(item) * Fraction(10) ** scale % 1) for item in numbers])
    return changed
