"""A model's fields, and values held to them. A value that would change on the way is an error."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.column_types import UTC_TIMESTAMP, cast_lossless
from pipecfg.tables.columns import BOOLEAN, TEXT, TIMESTAMP, parse_type


@dataclass(frozen=True)
class Field:
    type: str
    required: bool = False

    @property
    def is_uuid(self) -> bool:
        return self.type.strip().lower() == "uuid"

    @property
    def dtype(self) -> pl.DataType:
        try:
            return TEXT if self.is_uuid else parse_type(self.type)
        except UsageError as error:
            error.args = (str(error).replace("(there are: ", "(there are: uuid, "),)
            raise

    def validated(self, name: str, values: pl.Series) -> pl.Series:
        converted = self._converted(values)
        wrong = converted.is_null() & (values.is_not_null() | self.required)
        if not wrong.any():
            return converted
        row = wrong.arg_true()[0]
        others = f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
        if values[row] is None:
            raise DataError(f"row {row + 1:,}{others}: '{name}' is required")
        shown = str(cast_lossless(values[row : row + 1], TEXT).item() or values.to_list()[row])
        shown = shown if len(shown) <= 200 else f"{shown[:60]}…"
        raise DataError(f"row {row + 1:,}{others}: '{name}' is {self.type}, which cannot hold '{shown}' unchanged")

    def _converted(self, values: pl.Series) -> pl.Series:
        dtype = self.dtype
        if self.is_uuid:
            return pl.Series([_uuid(each) for each in values], dtype=TEXT)
        if values.dtype == BOOLEAN and dtype.is_numeric():
            return pl.Series(dtype=dtype).clear(len(values))
        converted = cast_lossless(values, dtype)
        if values.dtype != TEXT or not (dtype == TIMESTAMP or dtype.is_numeric()):
            return converted
        respelled = (
            cast_lossless(cast_lossless(values, UTC_TIMESTAMP), dtype)
            if dtype == TIMESTAMP
            else _numbers(values, dtype)
        )
        return converted.zip_with(converted.is_not_null(), respelled)


def _numbers(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """1.5 is 1.50, but 00420 is not 420."""
    texts = texts.str.extract(r"^(-?(0|[1-9][0-9]*)(\.[0-9]+)?)$").str.replace(r"\.0+$", "")
    numbers = texts.cast(dtype, strict=False)
    same = [each is not None and Decimal(str(each)) == Decimal(text) for text, each in zip(texts, numbers, strict=True)]
    return numbers.set(~pl.Series(same, dtype=BOOLEAN), None)


def _uuid(text: Any) -> str | None:
    try:
        spelled = str(UUID(text)) if isinstance(text, str) else None
    except ValueError:
        return None
    return spelled if spelled and text.lower() in (spelled, spelled.replace("-", "")) else None
