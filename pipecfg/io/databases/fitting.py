"""Columns as a database's table needs them. A value that would change on the way is an error."""

from fractions import Fraction

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.declared import UTC_TIMESTAMP, Declared, exactly
from pipecfg.tables.columns import EMPTY, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, type_name

_NUMBER = r"^\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*$"


def standard(dtype: pl.DataType) -> pl.DataType:
    """The one type of its kind that tables are created with."""
    if dtype.is_integer():
        return pl.Decimal(MAX_DIGITS, 0) if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else INTEGER
    if isinstance(dtype, pl.Datetime):
        return UTC_TIMESTAMP if dtype.time_zone else TIMESTAMP
    if dtype == pl.Duration:
        return pl.Duration("us")
    return FLOAT if dtype.is_float() else TEXT if dtype in (EMPTY, pl.Categorical, pl.Enum) else dtype


def sql_type(database: Writable, name: str, dtype: pl.DataType) -> str:
    dtype = standard(dtype)
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.Datetime):
        return "timestamptz" if dtype.time_zone else "timestamp"
    if dtype.base_type() not in database.type_names:
        cure = "`explode`, `unnest` or drop it" if dtype.is_nested() else "make a number or text of it"
        raise DataError(f"the database cannot hold '{name}', which is {type_name(dtype)}; {cure} first")
    return database.type_names[dtype.base_type()]


def fitted(name: str, values: pl.Series, declared: Declared) -> pl.Series:
    if values.dtype in (pl.Categorical, pl.Enum):
        values = values.cast(TEXT)
    converted = exactly(values, declared.dtype or standard(values.dtype))
    changed = converted.is_null() & values.is_not_null()
    if declared.length is not None:
        changed |= converted.str.len_chars() > declared.length
    if converted.dtype in (pl.Datetime, pl.Time):
        digits = 6 if declared.scale is None else declared.scale
        changed |= converted.dt.nanosecond() % 10 ** (9 - digits) != 0
    if declared.dtype is None and declared.name:
        changed |= _changed_as_numeric(converted, declared.scale)
    if changed.any():
        first = values.filter(changed).head(1)
        shown = str(exactly(first, TEXT).item() or first.item())
        shown = shown if len(shown) <= 60 else f"{shown[:60]}…"
        raise DataError(
            f"column '{name}' is {declared.name or 'untyped'} in the database, which cannot hold the "
            f"{type_name(values.dtype)} '{shown}' unchanged; convert the values first, or change the table"
        )
    return converted


def _changed_as_numeric(values: pl.Series, scale: int | None) -> pl.Series:
    """For `numeric`, and for a type that SQLite does not know: both make a number of text that looks like one."""
    changed = pl.repeat(False, len(values), eager=True)
    if values.dtype == TEXT:
        changed = values.str.contains(_NUMBER) & exactly(values, INTEGER).is_null() & exactly(values, FLOAT).is_null()
    if scale is not None:
        numbers = exactly(values, TEXT).str.extract(_NUMBER, 0)
        changed |= pl.Series([bool(each and Fraction(each) * Fraction(10) ** scale % 1) for each in numbers])
    return changed
