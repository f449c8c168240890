"""Prints tables and their values, in a terminal or as JSON. Python's types would lose nanoseconds and far years."""

import shutil
import unicodedata
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import polars as pl

from pipecfg.column import INTEGER, TEXT
from pipecfg.spec.scalars import as_text
from pipecfg.text import counting

_CYCLE_DAYS, _CYCLE_YEARS = 146_097, 400  # after which the calendar repeats
_FAR_CYCLES = 600
MAX_CELL = 40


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
                _printable(plain.struct.field(str(index)), inner).alias(str(index))
                for index, inner in enumerate(types.dtypes())
            ]
            return pl.when(value.is_not_null()).then(pl.struct(fields).struct.rename_fields(types.names()))
        case pl.Date():
            return _with_any_year(value, dtype, 1, lambda day: day.cast(TEXT))
        case pl.Datetime():
            ticks_per_day = 86_400 * 1000 ** (1 + ("ms", "us", "ns").index(dtype.time_unit))
            format = partial(_format_clock, day="%Y-%m-%dT", zoned=bool(dtype.time_zone))
            return format(value) if dtype.time_unit == "ns" else _with_any_year(value, dtype, ticks_per_day, format)
        case pl.Time():
            return _format_clock(value)
        case pl.Duration() if dtype.time_unit == "ns":
            return value.to_physical().map_batches(
                lambda counts: _texts(counts, _format_nanoseconds), TEXT, is_elementwise=True
            )
        case pl.Binary():
            return value.map_batches(lambda values: _texts(values, format_bytes), TEXT, is_elementwise=True)
        case pl.Float32():
            return value.cast(TEXT).cast(pl.Float64)
    return value


def _format_clock(value: pl.Expr, day: str = "", zoned: bool = False) -> pl.Expr:
    text = value.dt.to_string(f"{day}%H:%M:%S%.9f").str.strip_suffix("000").str.strip_suffix(".000000")
    return text + value.dt.to_string("%:z") if zoned else text


def _with_any_year(
    value: pl.Expr, dtype: pl.DataType, ticks_per_day: int, format: Callable[[pl.Expr], pl.Expr]
) -> pl.Expr:
    """Format also the years beyond 262,000, at which Polars panics. Databases store `infinity` as such a date."""
    ticks, cycle = value.to_physical().cast(INTEGER), _CYCLE_DAYS * ticks_per_day
    is_far = (ticks // cycle).abs() > _FAR_CYCLES
    text = format(pl.when(is_far).then(ticks % cycle).otherwise(ticks).cast(dtype))
    year = text.str.head(4).cast(INTEGER, strict=False) + ticks // cycle * _CYCLE_YEARS
    return pl.when(is_far).then(("+" + year.cast(TEXT)).str.replace(r"\+-", "-") + text.str.slice(4)).otherwise(text)


def _texts(values: pl.Series, format: Callable[[Any], str]) -> pl.Series:
    return pl.Series([None if value is None else format(value) for value in values], dtype=TEXT)


def _format_nanoseconds(count: int) -> str:
    whole = timedelta(microseconds=count // 1000)
    return f"{whole}{'' if whole.microseconds else '.000000'}{count % 1000:03}" if count % 1000 else str(whole)


def preview(shown: pl.DataFrame, total: int) -> str:
    count = counting(total, "row") if total == shown.height else f"the first {shown.height} of {total:,} rows"
    return f"{grid(shown)}\n({count})".lstrip("\n")


def grid(frame: pl.DataFrame) -> str:
    """Return the rows as aligned text. Columns that do not fit the terminal go on below."""
    room, blocks = shutil.get_terminal_size((120, 0)).columns, [[""] * (frame.height + 2)]
    for column in printable(frame):
        cells = [_cell(column.name), *map(_cell, column.to_list())]
        width = max(map(display_width, cells))
        gaps = [" " * (width - display_width(cell)) for cell in cells]
        head, *body = (
            gap + cell if column.dtype.is_numeric() else cell + gap for gap, cell in zip(gaps, cells, strict=True)
        )
        if blocks[-1][1] and len(blocks[-1][1]) + width > room:
            blocks.append([""] * (frame.height + 2))
        blocks[-1] = [f"{line}{cell}  " for line, cell in zip(blocks[-1], [head, "-" * width, *body], strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks).strip("\n")


def _cell(value: object) -> str:
    text = repr(float(f"{value:.15g}")) if isinstance(value, float) else as_text(value)
    text = text if len(text) <= MAX_CELL else f"{text[: MAX_CELL - 1]}…"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def display_width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
