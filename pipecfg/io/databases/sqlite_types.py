"""SQLite's types: what a declared name stands for, and how values are stored and compared."""

import json
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.column_types import ColumnType, decimal_type, to_sql_text
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ

_NANOSECONDS = re.compile(r"\.\d{6}0*[1-9]")
_DTYPES: dict[str, pl.DataType] = {  # the first four are SQLite's own rules, in its order
    "int": INTEGER,
    "char|clob|text": TEXT,
    "blob": pl.Binary(),
    "real|floa|doub": FLOAT,
    "^bool": BOOLEAN,
    "^timestamptz|with time zone": TIMESTAMPTZ,
    "^timestamp|^datetime": TIMESTAMP,
    "^date": DATE,
    "^time": pl.Time(),
}


def column_type(name: str) -> ColumnType:
    """Infer a column's type from the words in its declared name."""
    dtype = next((dtype for pattern, dtype in _DTYPES.items() if re.search(pattern, name.lower())), None)
    return ColumnType(
        "" if name.lower() == "any" else name,
        dtype or (decimal_type(name) if re.match("dec|num", name.lower()) else None),
    )


def to_parameter(value: object) -> object:
    """Convert a query's value to one that the driver binds and that compares with stored values."""
    if isinstance(value, list):
        return json.dumps(list(map(to_parameter, value)), ensure_ascii=False)
    if isinstance(value, datetime | time):
        return to_sql_text(pl.Series([value])).item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"SQLite cannot hold {value}, which has more than 64 bits")
    return str(value) if isinstance(value, date) else float(value) if isinstance(value, Decimal) else value


def to_stored_values(name: str, values: pl.Series) -> list[Any]:
    """Convert a column to values that the driver binds. Raise `DataError` for one that SQLite would change."""
    if values.dtype.is_float() and values.is_nan().any():
        raise DataError(f"SQLite cannot hold the NaN in column '{name}'; make it null first")
    if values.dtype.is_decimal():
        return [None if value is None else _decimal_to_number(value, name) for value in values]
    return (to_sql_text(values) if values.dtype.is_temporal() else values).to_list()


def _decimal_to_number(value: Decimal, column: str) -> int | float:
    """Return the integer or float that equals a decimal, or raise `DataError`."""
    if value == int(value) and -(2**63) <= value < 2**63:
        return int(value)
    if Decimal(repr(float(value))) != value:
        raise DataError(f"SQLite keeps 15 digits, so it would round {value} in column '{column}'; cast it to text")
    return float(value)


def normal_moment(value: Any) -> Any:
    """Return one spelling for all ISO texts of a date or a timestamp, and any other value as it is.

    >>> normal_moment("2024-03-01T02:00+02:00"), normal_moment("2024-03-01")
    ('2024-03-01 00:00:00', '2024-03-01 00:00:00')
    """
    try:
        moment = datetime.fromisoformat(value)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (TypeError, ValueError, OverflowError):
        return value
    return value if _NANOSECONDS.search(value) else str(moment)


def normal_time(value: Any) -> Any:
    return normal_moment(f"2000-01-01 {value}") if isinstance(value, str) else value
