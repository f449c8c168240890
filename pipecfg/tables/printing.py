"""Values as they are printed, in a terminal or as JSON. Python's own types would lose nanoseconds and far years."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import polars as pl

from pipecfg.tables.columns import TEXT

_CLOCK = "%H:%M:%S%.9f"


def printable(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the rows with dates, times, intervals and bytes as exact text, also inside lists and records."""
    columns = [_printable(pl.nth(index), dtype).alias(name) for index, (name, dtype) in enumerate(frame.schema.items())]
    return frame.select(columns) if columns else frame


def format_bytes(value: bytes) -> str:
    r"""Return bytes as DuckDB prints them.

    >>> print(format_bytes(b"a\\\xff"))
    a\x5C\xFF
    """
    return "".join(chr(byte) if 32 <= byte < 127 and byte != ord("\\") else f"\\x{byte:02X}" for byte in value)


def _printable(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    match dtype:
        case pl.List() | pl.Array():
            items = value.arr.to_list() if isinstance(dtype, pl.Array) else value
            return items.list.eval(_printable(pl.element(), dtype.inner))  # type: ignore[arg-type]
        case pl.Struct() if dtype.fields:
            types = pl.Schema(dtype.to_schema())
            plain = value.struct.rename_fields([str(index) for index in range(len(types))])
            fields = [
                _printable(plain.struct.field(str(index)), each).alias(str(index))
                for index, each in enumerate(types.dtypes())
            ]
            return pl.when(value.is_not_null()).then(pl.struct(fields).struct.rename_fields(types.names()))
        case pl.Date():
            return value.cast(TEXT)
        case pl.Datetime() | pl.Time():
            text = value.dt.to_string(_CLOCK if dtype == pl.Time else f"%Y-%m-%dT{_CLOCK}")
            text = text.str.strip_suffix("000").str.strip_suffix(".000000")
            return text + value.dt.to_string("%:z") if getattr(dtype, "time_zone", None) else text
        case pl.Duration() if dtype.time_unit == "ns":
            return value.to_physical().map_batches(
                lambda each: _texts(each, _format_nanoseconds), TEXT, is_elementwise=True
            )
        case pl.Binary():
            return value.map_batches(lambda each: _texts(each, format_bytes), TEXT, is_elementwise=True)
        case pl.Float32():
            return value.cast(TEXT).cast(pl.Float64)
    return value


def _texts(values: pl.Series, format: Callable[[Any], str]) -> pl.Series:
    return pl.Series([None if value is None else format(value) for value in values], dtype=TEXT)


def _format_nanoseconds(count: int) -> str:
    whole = timedelta(microseconds=count // 1000)
    return f"{whole}{'' if whole.microseconds else '.000000'}{count % 1000:03}" if count % 1000 else str(whole)
