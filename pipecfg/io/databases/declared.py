"""A database's column types, and conversions that change no value."""

import re
from dataclasses import dataclass

import polars as pl

from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP

UTC_TIMESTAMP = pl.Datetime("us", "UTC")
_STAMP = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6}0*)?"


@dataclass(frozen=True)
class Declared:
    """A column's type in the database. Without a `dtype`, only the values can tell."""

    name: str = ""
    dtype: pl.DataType | None = None
    length: int | None = None  # of text
    scale: int | None = None  # digits after the point, in seconds or in a number that has no `dtype`


def sizes_in(name: str) -> list[int]:
    return [int(size) for size in re.findall(r"-?\d+", name.partition("(")[2])]


def decimal_of(name: str) -> pl.DataType | None:
    """
    >>> decimal_of("numeric(10, 2)"), decimal_of("numeric")
    (Decimal(precision=10, scale=2), None)
    """
    precision, scale, *_ = *sizes_in(name), 0, 0
    return pl.Decimal(precision, scale) if 0 <= scale <= precision and 0 < precision <= MAX_DIGITS else None


def exactly(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values as that type, with a null for each one that it would change.

    >>> exactly(pl.Series([2.0, 2.5]), INTEGER).to_list(), exactly(pl.Series(["420", "00420"]), INTEGER).to_list()
    ([2, None], [420, None])
    """
    source = values.dtype
    if source == dtype:
        return values
    nothing = pl.Series(values.name, dtype=dtype).clear(len(values))
    if values.null_count() == len(values):
        return nothing
    if source == TEXT and dtype.is_temporal():
        return _parsed(values, dtype) if dtype != pl.Duration else nothing
    if source.is_nested() and dtype.is_nested():
        converted = values.cast(dtype, strict=False)
        return converted.zip_with((converted.cast(source, strict=False) == values).fill_null(False), nothing)
    if dtype == TEXT and not (source.is_nested() or source in (pl.Binary, pl.Duration)):
        return as_text(values)
    if _family(source) != _family(dtype) and not (source == TEXT and _family(dtype) == "number"):
        return nothing
    converted = _cast(values, dtype)
    return converted.zip_with((_cast(converted, source) == values).fill_null(False), nothing)


def as_text(values: pl.Series) -> pl.Series:
    """Times are spelled as SQL spells them, so that as text they compare with `datetime('now')` and the like."""
    if isinstance(values.dtype, pl.Datetime):
        return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + ("%:z" if values.dtype.time_zone else ""))
    return values.dt.to_string("%H:%M:%S%.f") if values.dtype == pl.Time else values.cast(TEXT)


def _family(dtype: pl.DataType) -> object:
    if dtype.is_numeric() or dtype == BOOLEAN:
        return "number"
    return "moment" if dtype in (pl.Date, pl.Datetime) else dtype.base_type()


def _cast(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == BOOLEAN:
        return values.cast(TEXT).str.contains(r"^(true|1(\.0*)?)$")
    if values.dtype == BOOLEAN and dtype != TEXT:
        values = values.cast(INTEGER)
    if any(each.is_decimal() or each == pl.Float32 for each in (values.dtype, dtype)) and not dtype.is_integer():
        values = values.cast(TEXT)  # 0.1 means the digits that it shows, not its binary neighbour
    if values.dtype.is_integer() and dtype == FLOAT:
        values = values.set((values.cast(pl.Int128).abs() > 2**53).fill_null(False), None)
    return values.cast(dtype, strict=False)


def _parsed(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    def matching(pattern: str) -> pl.Series:
        return text.str.extract(f"({pattern})")

    if dtype == DATE:
        return matching(r"^\d{4}-\d\d-\d\d$").str.to_date("%Y-%m-%d", strict=False)
    if dtype == pl.Time:
        return matching(r"^\d\d:\d\d:[0-5]\d(\.\d{1,6})?$").str.to_time("%H:%M:%S%.f", strict=False)
    text = text.str.replace(r"^(.{10})$", "${1} 00:00").str.replace(r"^(.{16})$", "${1}:00").str.replace("T", " ")
    if dtype == TIMESTAMP:
        return matching(_STAMP + "$").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    text = text.str.replace(f"({_STAMP})Z?$", "${1}+00:00")
    stamps = matching(_STAMP + r"[-+]\d\d(:?\d\d)?$")
    return stamps.str.to_datetime("%Y-%m-%d %H:%M:%S%.f%#z", time_unit="us", time_zone="UTC", strict=False)
