"""Partition keys as the text of key=value folders, and Parquet files that leave them to their folders.

pyarrow refuses a key that is in the files too. So a file's metadata keeps the keys' types and places instead.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import polars as pl

from pipecfg.io.discovery import values_in
from pipecfg.io.files import File

METADATA_KEY = "pipecfg.partition_keys.v1"  # JSON: for each key its name, position, type and the type's parameters
_PARAMETERS = {"Decimal": ("precision", "scale"), "Datetime": ("time_unit", "time_zone")}
_TYPES = ("String", "Int64", "Float64", "Boolean", "Date", "Time", "Null", *_PARAMETERS)
_TIME = "%H:%M:%S%.f"


def to_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return values.dt.to_string(_TIME) if dtype == pl.Time else values.cast(pl.String)


def from_text(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return the values that `to_text` spells so, and null for any other text."""
    if dtype == pl.Boolean:
        return texts.replace_strict({"true": True, "false": False}, default=None, return_dtype=dtype)
    if dtype == pl.Time:
        return texts.str.to_time(_TIME, strict=False)
    if dtype == pl.Date:
        return texts.str.to_date("%Y-%m-%d", strict=False)
    if isinstance(dtype, pl.Datetime):
        format = f"%Y-%m-%d {_TIME}{'%:z' if dtype.time_zone else ''}"
        return texts.str.to_datetime(format, time_unit=dtype.time_unit, time_zone=dtype.time_zone, strict=False)
    return texts.cast(dtype, strict=False)


def save_without_keys(rows: pl.LazyFrame, path: Path, keys: Sequence[str]) -> None:
    """Write one partition as Parquet. A table of nothing but keys keeps them, since a file needs a column."""
    schema = rows.collect_schema()
    if len(schema) == len(keys):
        rows.sink_parquet(path)
        return
    described = [[name, place, *_describe(dtype)] for place, (name, dtype) in enumerate(schema.items()) if name in keys]
    others = [pl.nth(place) for place, name in enumerate(schema) if name not in keys]
    rows.select(others).sink_parquet(path, metadata={METADATA_KEY: json.dumps(described)})


def with_keys(rows: pl.LazyFrame, file: File, metadata: Mapping[str, str]) -> pl.LazyFrame:
    """Return the rows of a Parquet file with the keys that `save_without_keys` has left out."""
    if (described := metadata.get(METADATA_KEY)) is None:
        return rows
    values = values_in(PurePosixPath(file.label).parent.parts) | dict(file.partition)
    names = rows.collect_schema().names()
    columns = [pl.nth(place) for place in range(len(names))]
    for name, place, kind, *parameters in json.loads(described):
        if name in values and name not in names and kind in _TYPES:
            text = pl.Series([values[name]], dtype=pl.String)
            value = from_text(text, getattr(pl, kind)(*parameters))
            # Another tool may have copied the metadata into a folder whose value does not fit it.
            columns.insert(place, pl.lit(text if value.null_count() > text.null_count() else value).first().alias(name))
    return rows.select(columns)


def _describe(dtype: pl.DataType) -> list[object]:
    kind = "Int64" if dtype.is_integer() else "Float64" if dtype.is_float() else dtype.base_type().__name__
    return [kind if kind in _TYPES else "String", *(getattr(dtype, name) for name in _PARAMETERS.get(kind, ()))]
