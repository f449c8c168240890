"""The fields of a database resource's model, and the validation of their values."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.column_types import cast_lossless
from pipecfg.tables.columns import BOOLEAN, TEXT, TIMESTAMP, TIMESTAMPTZ, parse_type


@dataclass(frozen=True)
class ModelField:
    """A field of a model, with its type as the config names it."""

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
            error.reword(str(error).replace("(there are: ", "(there are: uuid, "))
            raise

    def validate(self, name: str, values: pl.Series) -> pl.Series:
        """Return the values as the field's type. Raise `DataError` if one would change, or is required and null."""
        converted = self._convert(values)
        invalid = converted.is_null() & (values.is_not_null() | self.required)
        if not invalid.any():
            return converted
        row = invalid.arg_true()[0]
        others = f" (and {invalid.sum() - 1:,} more)" if invalid.sum() > 1 else ""
        if values[row] is None:
            raise DataError(f"row {row + 1:,}{others}: '{name}' is required")
        shown = str(cast_lossless(values[row : row + 1], TEXT).item() or values.to_list()[row])
        shown = shown if len(shown) <= 200 else f"{shown[:60]}…"
        raise DataError(f"row {row + 1:,}{others}: '{name}' is {self.type}, which cannot hold '{shown}' unchanged")

    def _convert(self, values: pl.Series) -> pl.Series:
        """Return the values as the field's type, with a null for each one that does not fit."""
        dtype = self.dtype
        if self.is_uuid:
            return pl.Series([_normalize_uuid(value) for value in values], dtype=TEXT)
        if values.dtype == BOOLEAN and dtype.is_numeric():
            return pl.Series(dtype=dtype).clear(len(values))
        converted = cast_lossless(values, dtype)
        if values.dtype != TEXT or not (dtype == TIMESTAMP or dtype.is_numeric()):
            return converted
        if dtype == TIMESTAMP:
            parsed = cast_lossless(cast_lossless(values, TIMESTAMPTZ), dtype)
        else:
            parsed = _parse_numbers(values, dtype)
        return converted.zip_with(converted.is_not_null(), parsed)


def _parse_numbers(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse text as numbers of the same value: 1.5 is 1.50, but 00420 is not 420 and becomes null."""
    texts = texts.str.extract(r"^(-?(0|[1-9][0-9]*)(\.[0-9]+)?)$").str.replace(r"\.0+$", "")
    numbers = texts.cast(dtype, strict=False)
    same = [
        value is not None and Decimal(str(value)) == Decimal(text) for text, value in zip(texts, numbers, strict=True)
    ]
    return numbers.set(~pl.Series(same, dtype=BOOLEAN), None)


def _normalize_uuid(text: Any) -> str | None:
    """Return a UUID in lower case with hyphens, or None if the value is not a UUID."""
    try:
        normalized = str(UUID(text)) if isinstance(text, str) else None
    except ValueError:
        return None
    return normalized if normalized and text.lower() in (normalized, normalized.replace("-", "")) else None
