"""Python values to columns, without loss: a column's type is what all of its values allow."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from typing import Any

import polars as pl

from pipecfg.errors import DataError
from pipecfg.spec.scalars import as_text
from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, common_type

_SCALARS: dict[type, pl.DataType] = {  # a subclass stands before its base
    type(None): EMPTY,
    bool: BOOLEAN,
    int: INTEGER,
    float: FLOAT,
    str: TEXT,
    datetime: TIMESTAMP,
    date: DATE,
    time: pl.Time(),
    timedelta: pl.Duration("us"),
    bytes: pl.Binary(),
}


def frame_of_records(records: Sequence[Mapping[Any, Any]]) -> pl.DataFrame:
    keys = dict.fromkeys(key for record in records for key in record)
    return pl.DataFrame([series_of(as_text(key), [record.get(key) for record in records]) for key in keys])


def series_of(name: str, values: list[Any]) -> pl.Series:
    """Scalars of kinds that do not mix, such as 10115 and "00420", become the text that they were typed as.

    >>> series_of("zip", [10115, "00420", None]).to_list()
    ['10115', '00420', None]
    """
    kinds = set(map(type, values)) - {type(None)}
    if any(kind.__module__.startswith(("numpy", "pandas")) for kind in kinds):
        values = [_native(value) for value in values]
        kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pl.Series(name, values, EMPTY)
    if all(issubclass(kind, Mapping) for kind in kinds):
        return _records(name, values)
    if all(issubclass(kind, list | tuple) for kind in kinds):
        return _lists(name, values)
    if any(issubclass(kind, Mapping | list | tuple) for kind in kinds):
        raise DataError(f"column '{name}' mixes lists, records and single values")
    return _scalars(name, values, kinds)


def _scalars(name: str, values: list[Any], kinds: set[type]) -> pl.Series:
    dtypes = [_dtype_of(name, kind, values) for kind in kinds]
    dtype = reduce(lambda one, other: one and other and common_type(one, other), dtypes)
    if INTEGER in dtypes and dtype is not None:
        integers = values if kinds == {int} and None not in values else [v for v in values if isinstance(v, int)]
        limit = 2**53 if dtype == FLOAT else 2**63 - 1
        dtype = dtype if -limit - 1 <= min(integers) and max(integers) <= limit else None
    if dtype is None or (dtype == TEXT and kinds != {str}):
        return pl.Series(name, [None if value is None else as_text(value) for value in values], TEXT)
    if isinstance(dtype, pl.Datetime):
        stamps = [_timestamp(value) for value in values]
        return pl.Series(name, stamps, TIMESTAMP).dt.replace_time_zone(dtype.time_zone)
    if len(kinds) > 1 and dtype.is_numeric():
        number = float if dtype == FLOAT else Decimal if dtype.is_decimal() else int
        values = [None if value is None else number(value) for value in values]
    return pl.Series(name, values, dtype)


def _dtype_of(name: str, kind: type, values: list[Any]) -> pl.DataType | None:
    if issubclass(kind, Decimal):
        shapes = [value.as_tuple() for value in values if isinstance(value, Decimal)]
        if not all(isinstance(shape.exponent, int) for shape in shapes):
            return FLOAT  # not a number, or infinite
        scale = max(0, *(-int(shape.exponent) for shape in shapes))
        whole = max(len(shape.digits) + int(shape.exponent) for shape in shapes)
        return pl.Decimal(MAX_DIGITS, scale) if max(whole, 0) + scale <= MAX_DIGITS else None
    if issubclass(kind, datetime) and any(isinstance(value, datetime) and value.tzinfo for value in values):
        return pl.Datetime("us", "UTC")
    if kind.__module__ in ("uuid", "pathlib", "pathlib._local"):
        return TEXT
    for base, dtype in _SCALARS.items():
        if issubclass(kind, base):
            return dtype
    raise DataError(f"column '{name}' holds a {kind.__name__}, which a table cannot")


def _timestamp(value: date | None) -> datetime | None:
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
    return None if value is None else datetime.combine(value, time())


def _records(name: str, values: list[Any]) -> pl.Series:
    fields = frame_of_records([value or {} for value in values])
    if not fields.width:
        return pl.Series(name, [None if value is None else {} for value in values], pl.Struct({}))
    present = pl.Series([value is not None for value in values])
    return pl.select(pl.when(present).then(fields.to_struct()).alias(name)).to_series()


def _lists(name: str, values: list[Any]) -> pl.Series:
    items = series_of(name, [item for value in values for item in value or ()])
    lengths = pl.Series([None if value is None else len(value) for value in values], dtype=INTEGER)
    rows = pl.DataFrame({"length": lengths}).with_row_index("row")
    owners = rows.filter(pl.col("length") > 0).select(pl.col("row").repeat_by("length").explode())
    lists = owners.with_columns(items=items).group_by("row").agg("items")
    filled = pl.when(pl.col("length") == 0).then(pl.lit([], pl.List(items.dtype))).otherwise("items")
    return rows.join(lists, on="row", how="left", maintain_order="left").select(filled.alias(name)).to_series()


def _native(value: Any) -> Any:
    """NumPy's and pandas' scalars as Python's."""
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind in ("Period", "Interval"):
        return str(value)
    if kind == "datetime64":
        value = value.astype("datetime64[us]")
    return value.tolist() if type(value).__module__.startswith("numpy") else value


def without_categories(frame: pl.DataFrame) -> pl.DataFrame:
    """Categories are text: they compare, sort and join as text does."""
    names = [name for name, dtype in frame.schema.items() if isinstance(dtype, pl.Categorical | pl.Enum)]
    return frame.cast(dict.fromkeys(names, TEXT)) if names else frame
