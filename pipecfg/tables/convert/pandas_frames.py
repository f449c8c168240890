"""Converts to and from pandas, with the types that pandas users expect and without changing a value.

Dates are `datetime64[s]` and timestamps `datetime64[us]`, which is how a date is known when it comes back.
"""

from copy import deepcopy
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa

from pipecfg.tables.convert.records import require_unique_names, series_from_values, without_categories

_PANDAS_ONLY = pd.CategoricalDtype | pd.PeriodDtype | pd.IntervalDtype | pd.SparseDtype


def to_pandas(frame: pl.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({column.name: _column_to_pandas(column) for column in frame}, copy=False)


def _column_to_pandas(column: pl.Series) -> Any:
    dtype = column.dtype
    if dtype.is_nested() or dtype == pl.Null:  # Python's own lists and dicts are what pandas works best with
        return pd.Series(column.to_list(), dtype=object)
    if dtype.is_numeric() and not dtype.is_decimal() and not column.has_nulls() and not _has_nan(column):
        return pd.Series(column.to_numpy(writable=True), copy=False)
    values = column.to_arrow(compat_level=pl.CompatLevel.oldest())
    if dtype == pl.String:
        return pd.Series(pd.array(values, dtype="str"), copy=False)
    # NumPy has no such types, and a float64 column could not tell its nulls from its NaNs.
    if dtype.is_decimal() or dtype in (pl.Time, pl.Binary) or _has_nan(column):
        return pd.Series(pd.arrays.ArrowExtensionArray(values), copy=False)
    if column.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
        return values.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(_nullable_name(dtype))).copy()
    return (values.cast(pa.timestamp("s")) if dtype == pl.Date else values).to_pandas().copy()


def _has_nan(column: pl.Series) -> bool:
    return column.dtype.is_float() and bool(column.is_nan().any())


def _nullable_name(dtype: pl.DataType) -> str:
    return "boolean" if dtype == pl.Boolean else str(dtype)


def from_pandas(frame: pd.DataFrame) -> pl.DataFrame:
    if not pd.api.types.is_integer_dtype(frame.index.dtype) and len(frame):  # labels, as `describe` leaves them
        frame = frame.reset_index(allow_duplicates=True)
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    columns = [
        _column_from_pandas(name, frame.iloc[:, index]) for index, name in enumerate(require_unique_names(names))
    ]
    return without_categories(pl.DataFrame(columns))


def _column_from_pandas(name: str, column: "pd.Series[Any]") -> pl.Series:
    dtype = column.dtype
    if dtype.kind == "c" or pd.api.types.is_object_dtype(dtype) or isinstance(dtype, _PANDAS_ONLY):
        values = column.astype(object)
        return series_from_values(name, values.where(values.notna(), None).tolist())
    if str(dtype) == "datetime64[s]":
        dates = (column.dropna() == column.dropna().dt.normalize()).all()
        return pl.Series(name, pa.array(column).cast(pa.date32() if dates else pa.timestamp("us")))
    array = pa.array(column)
    return pl.Series(
        name, array.cast(pa.timestamp(array.type.unit, "UTC")) if getattr(array.type, "tz", None) else array
    )


def copy_with_cells(frame: pd.DataFrame, *, deep: bool) -> pd.DataFrame:
    """Copy the frame and the lists and dicts in its cells, which even pandas' deep copy shares."""
    frame = frame.copy(deep=deep)
    for index, dtype in enumerate(frame.dtypes):
        if pd.api.types.is_object_dtype(dtype) and {list, dict, set} & set(map(type, frame.iloc[:, index])):
            frame.isetitem(index, pd.Series(deepcopy(frame.iloc[:, index].tolist()), dtype=object).to_numpy())
    return frame


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Move a named index into the columns."""
    levels = [name for name in frame.index.names if name is not None]
    if not levels:
        return frame
    for index, name in enumerate(frame.index.names):  # unnamed integers are row numbers; anything else is a label
        if name is None and not pd.api.types.is_integer_dtype(frame.index.get_level_values(index)):
            levels.append(f"level_{index}")
            frame = frame.set_axis(frame.index.set_names(levels[-1], level=index))
    for level in levels:
        if level in frame.columns and not frame.index.get_level_values(level).equals(pd.Index(frame[level])):  # type: ignore[arg-type]
            frame = frame.rename_axis([f"{name}_index" if name == level else name for name in frame.index.names])
    new = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(level=new) if new else frame).reset_index(drop=True)
