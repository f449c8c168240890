"""A table as a sheet: where its rows stand, and each column's format, width and total."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple
from unicodedata import east_asian_width

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.charts import Chart
from pipecfg.io.formats.excel.display import default_format, show_date, show_number, suits
from pipecfg.tables.columns import FLOAT, TEXT, type_name

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_MIN_WIDTH, _MAX_WIDTH = 10, 60


@dataclass(frozen=True)
class Layout:
    """What the user asks of a sheet. Columns are named as the table spells them."""

    title: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    totals: tuple[str, ...] = ()
    charts: tuple[Chart, ...] = ()


class OldColumn(NamedTuple):
    """How a column looked in the sheet that is being replaced. Styles are that workbook's numbers."""

    width: float | None = None
    format: str | None = None
    style: int = 0
    header_style: int = 0
    hidden: bool = False


class Column(NamedTuple):
    values: pl.Series
    format: str
    is_default: bool  # nobody chose the format
    width: float
    total: float | None
    old: OldColumn


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: pl.DataFrame
    layout: Layout = field(default_factory=Layout)
    old: Mapping[str, OldColumn] = field(default_factory=dict)
    hidden: bool = False

    def __post_init__(self) -> None:
        check_columns(self.rows.schema)
        check_height(self.name, self.rows.height, self.layout)

    @property
    def header_row(self) -> int:
        """Return the row of the names. Rows count from 1."""
        return 3 if self.layout.title else 1

    @property
    def last_row(self) -> int:
        """Return the last row above any totals."""
        return self.header_row + self.rows.height

    @property
    def has_totals(self) -> bool:
        return bool(self.layout.totals and self.rows.height)

    @cached_property
    def columns(self) -> dict[str, Column]:
        # Polars would take a name such as ^a$ for a pattern.
        return {values.name: self._column(values.name, values.alias("")) for values in self.rows}

    def _column(self, name: str, values: pl.Series) -> Column:
        old = self.old.get(name, OldColumn())
        kept = old.format if old.format and suits(old.format, values.dtype) else None
        chosen = self.layout.formats.get(name, kept)
        format = chosen or default_format(name, values)
        total = _total(values) if name in self.layout.totals else None
        shown = _shown_width(values, format, total)
        width: float
        if old.width is None:
            width = min(max(shown + 2, text_width(name) + 5, _MIN_WIDTH), _MAX_WIDTH)  # with the filter's button
        else:  # a number or date without room would show as ####
            width = max(old.width, shown * (values.dtype.is_numeric() or values.dtype.is_temporal()))
        return Column(values, format, chosen is None, width, total, old)


def check_columns(columns: Mapping[str, pl.DataType]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise DataError(f"a sheet holds {MAX_COLUMNS:,} columns, not {len(columns):,}; write CSV or Parquet")
    for name, dtype in columns.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            raise DataError(f"a sheet cannot hold '{name}', which is {type_name(dtype)}; write JSON or Parquet")
        if len(name.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
            raise DataError(f"the name of column '{name[:20]}…' has over {MAX_CHARACTERS:,} characters")


def check_height(sheet: str, height: int, layout: Layout) -> None:
    if height + 1 + 2 * bool(layout.title) + bool(layout.totals) > MAX_ROWS:
        raise DataError(
            f"sheet '{sheet}' holds {MAX_ROWS:,} rows with its header, and the table has {height:,}; "
            "write CSV or Parquet"
        )


def text_width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (east_asian_width(each) in "WF") for each in text)


def _total(values: pl.Series) -> float:
    numbers = values.drop_nulls()
    if numbers.dtype.is_float():  # a float32 is the decimal that it prints as
        numbers = numbers.cast(TEXT).cast(FLOAT) if numbers.dtype == pl.Float32 else numbers
        return math.fsum(numbers.filter(numbers.is_finite()))
    return float(sum(numbers))


def _shown_width(values: pl.Series, format: str, total: float | None) -> int:
    """Return the number of characters that the widest value takes."""
    if values.dtype.is_numeric():
        ends = [float(each) for each in (values.min(), values.max(), total) if each is not None]  # type: ignore[arg-type]
        return max((len(show_number(each, format)) for each in ends), default=0)
    if values.dtype.is_temporal():
        is_text = isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone
        return 32 if is_text else len(show_date(datetime(2000, 9, 27, 22), format))
    texts = values.cast(TEXT).drop_nulls()
    return max(map(text_width, texts.gather(texts.str.len_bytes().arg_sort().tail(20))), default=0)
